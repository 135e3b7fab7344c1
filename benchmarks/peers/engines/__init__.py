"""One driver per engine. Only a worker process imports one, since each brings its own threads."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version


@dataclass(frozen=True)
class Entry:
    module: str
    package: str
    label: str
    needs_gguf: bool = False


OURS = "kvgrove"
OUR_TORCH = "kvgrove-transformers"  # No peer: it is compared with plain transformers only.
ENGINES = {
    OURS: Entry("kvgrove_driver", "kvgrove", "kvgrove"),
    "llama.cpp": Entry("llama_driver", "llama-cpp-python", "llama.cpp", needs_gguf=True),
    "openvino": Entry("openvino_driver", "openvino-genai", "OpenVINO GenAI", needs_gguf=True),
    "transformers": Entry("transformers_driver", "transformers", "transformers"),
    OUR_TORCH: Entry("kvgrove_driver", "transformers", "kvgrove on transformers"),
}
PEERS = [name for name in ENGINES if name not in (OURS, OUR_TORCH)]


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
