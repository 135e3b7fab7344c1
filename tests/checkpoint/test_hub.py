import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

from kvgrove.checkpoint import open_checkpoint
from kvgrove.errors import ModelError

NAME = "owner/tiny"


class Hub:
    """Stands in for `snapshot_download`: copies a folder's files into the cache's layout."""

    def __init__(self, source):
        self.source, self.fetched, self.error = source, [], None

    def __call__(self, name, *, revision, allow_patterns, cache_dir):
        if self.error:
            raise self.error
        repository = cache_dir / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / "abc"
        snapshot.mkdir(parents=True, exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text("abc")
        for file in allow_patterns:
            if (self.source / file).exists() and not (snapshot / file).exists():
                shutil.copy(self.source / file, snapshot)
                self.fetched.append(file)
        return str(snapshot)


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    hub = Hub(shutil.copytree(tiny_model(shards=2), tmp_path / "remote"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    return hub


def test_only_needed_files_are_fetched_and_only_once(hub):
    (hub.source / "consolidated.safetensors").write_bytes(b"the weights again")
    open_checkpoint(NAME).close()
    hub.error = AssertionError("the network was used")

    with open_checkpoint(NAME) as checkpoint:
        assert "model.norm.weight" in checkpoint
    assert "tokenizer.json" in hub.fetched
    assert "consolidated.safetensors" not in hub.fetched


def test_a_download_that_broke_off_is_completed(hub):
    with open_checkpoint(NAME) as checkpoint:
        shard = next(checkpoint.folder.glob("*.safetensors"))
    shard.unlink()
    hub.fetched.clear()

    open_checkpoint(NAME).close()

    assert hub.fetched == [shard.name]


def test_a_refused_model_costs_no_download_of_weights(hub):
    def refuse(config):
        raise ModelError(f"{config['model_type']} is unsupported")

    with pytest.raises(ModelError, match="llama is unsupported"):
        open_checkpoint(NAME, refuse)
    assert not any(file.endswith(".safetensors") for file in hub.fetched)


@pytest.mark.parametrize(
    ("absent", "cause"),
    [("config.json", "unsupported"), ("model.safetensors.index.json", "weights .* are missing")],
)
def test_a_repository_in_another_format_says_so(hub, absent, cause):
    (hub.source / absent).unlink()

    with pytest.raises(ModelError, match=cause):
        open_checkpoint(NAME)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (errors.RepositoryNotFoundError, "no model on the hub"),
        (errors.GatedRepoError, "gated"),
        (errors.LocalEntryNotFoundError, "downloading it failed"),
    ],
)
def test_a_failed_download_says_why(hub, kind, cause):
    hub.error = kind.__new__(kind)  # The constructors differ between releases.

    with pytest.raises(ModelError, match=f"{NAME}.*{cause}"):
        open_checkpoint(NAME)


def test_a_cached_model_opens_without_the_hub_library(smollm_folder):
    program = (
        "import sys; from kvgrove.checkpoint import open_checkpoint;"
        "print(open_checkpoint('HuggingFaceTB/SmolLM2-135M-Instruct').config['model_type'],"
        "'huggingface_hub' in sys.modules)"
    )

    output = subprocess.check_output([sys.executable, "-c", program], text=True)

    assert output.split() == ["llama", "False"]
