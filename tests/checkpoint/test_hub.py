import pytest
from huggingface_hub import constants, hf_hub_download

from kvgrove.checkpoint import open_checkpoint
from kvgrove.errors import InvalidRequest, ModelError
from tests.support.tiny import write_tiny

NAME = "owner/tiny"


@pytest.fixture
def source(hub, tmp_path):
    folder = write_tiny(tmp_path / "remote", shards=2, eos=[2, 70])
    (folder / "consolidated.safetensors").write_bytes(b"the weights again")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("With tools")
    hub.publish(NAME, folder, "v1")
    return folder


def fill_in_part(source):
    """As a tool does that wants only the weights and the tokenizer."""
    for file in (*source.glob("model*"), *source.glob("tokenizer*"), source / "config.json"):
        hf_hub_download(NAME, file.name)


@pytest.mark.parametrize("prefix", ["", "hf.co/", "https://huggingface.co/"])
def test_only_needed_files_are_fetched_and_only_once(hub, source, prefix):
    open_checkpoint(prefix + NAME).close()
    requests = hub.requests

    with open_checkpoint(NAME) as checkpoint:
        assert "model.norm.weight" in checkpoint
    assert hub.requests == requests
    assert "tokenizer.json" in hub.downloads
    assert "consolidated.safetensors" not in hub.downloads


def test_a_download_that_broke_off_is_completed(hub, source):
    with open_checkpoint(NAME) as checkpoint:
        shard = next(checkpoint.folder.glob("*.safetensors"))
    shard.resolve().unlink()
    shard.unlink(missing_ok=True)
    hub.downloads.clear()

    open_checkpoint(NAME).close()

    assert hub.downloads == [shard.name]


def test_a_cache_that_another_tool_filled_in_part_is_completed_at_its_commit(
    hub, source, new_engine
):
    fill_in_part(source)
    hub.publish(NAME, write_tiny(source, seed=1, shards=2))
    hub.downloads.clear()

    engine = new_engine(NAME)

    assert engine.eos_tokens == (2, 70)
    tool = {"type": "function", "function": {"name": "f"}}
    assert engine.chat([{"role": "user", "content": ""}], tools=[tool]).text == "With tools"
    assert not any("safetensors" in file for file in hub.downloads)


def test_without_the_hub_such_a_cache_loads_with_a_warning(hub, source, new_engine):
    fill_in_part(source)
    hub.is_down = True

    with pytest.warns(RuntimeWarning, match=r"lacks generation_config\.json"):
        assert new_engine(NAME).eos_tokens == (2,)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_revision_picks_a_commit_and_leaves_the_default_alone(hub, source, new_engine, backend):
    first = hub.publish(NAME, source)
    old = new_engine(source, backend=backend).fingerprint
    hub.publish(NAME, write_tiny(source, seed=1, shards=2))

    prints = [
        new_engine(NAME, revision=r, backend=backend).fingerprint for r in ("v1", None, first)
    ]

    assert prints[0] == prints[2] == old != prints[1]


def test_a_revision_that_cannot_be_had_is_named(source, new_engine):
    with pytest.raises(ModelError, match="no revision 'v2'"):
        new_engine(NAME, revision="v2")
    with pytest.raises(InvalidRequest, match="revision is for a model on the hub"):
        new_engine(source, revision="v1")
    with pytest.raises(InvalidRequest, match="revision must be"):
        new_engine(NAME, revision=1)


def test_a_refused_model_costs_no_download_of_weights(hub, source):
    def refuse(config):
        raise ModelError(f"{config['model_type']} is unsupported")

    with pytest.raises(ModelError, match="llama is unsupported"):
        open_checkpoint(NAME, refuse)
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_repository_without_a_tokenizer_needs_one_before_the_download(
    hub, source, new_engine, tiny_folder, backend
):
    (source / "tokenizer.json").rename(source / "tekken.json")
    hub.publish(NAME, source)

    with pytest.raises(ModelError, match=r"tokenizer\.json is missing.*tekken"):
        new_engine(NAME, backend=backend)
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
    assert new_engine(NAME, backend=backend, tokenizer=tiny_folder).tokenize("a")


@pytest.mark.parametrize(
    ("absent", "cause"),
    [("config.json", "unsupported"), ("model.safetensors.index.json", "weights .* are missing")],
)
def test_a_repository_in_another_format_says_so(hub, source, absent, cause):
    (source / absent).unlink()
    hub.publish(NAME, source)

    with pytest.raises(ModelError, match=cause):
        open_checkpoint(NAME)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("owner/absent", "no model on the hub"), ("owner/gated", "gated"), (NAME, "downloading it")],
)
def test_a_failed_download_says_why(hub, name, cause):
    hub.is_down = name == NAME

    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        open_checkpoint(name)


def test_without_a_home_the_message_names_the_variable_to_set(source, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "~/.cache/huggingface/hub")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)

    with pytest.raises(ModelError, match="Set HF_HOME"):
        open_checkpoint(NAME)
