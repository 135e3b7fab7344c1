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
ENGINES = {
    OURS: Entry("kvgrove_driver", "kvgrove", "kvgrove"),
    "llama.cpp": Entry("llama_driver", "llama-cpp-python", "llama.cpp", needs_gguf=True),
    "openvino": Entry("openvino_driver", "openvino-genai", "OpenVINO GenAI", needs_gguf=True),
    "transformers": Entry("transformers_driver", "transformers", "transformers"),
}


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
