"""A file is read whole or refused, and a missing key takes its family's value."""

import numpy as np
import pytest

from kvgrove.checkpoint import open_checkpoint
from kvgrove.checkpoint.gguf import reader
from kvgrove.checkpoint.gguf.header import GgufHeader, read_header
from kvgrove.errors import ModelError
from kvgrove.models import build_model, ops
from kvgrove.models.tensors import StoredPart, check_vector
from tests.checkpoint.gguf.test_architectures import FAMILIES, NEWER, SCALINGS
from tests.support.gguf_files import with_keys

FIELDS = FAMILIES | NEWER
# For each architecture, the published values of those keys that the tiny models set otherwise.
PUBLISHED = {
    "gemma3": {"rope.scaling.factor": 8.0},
    "gemma4": {"final_logit_softcapping": 30.0, "attention.sliding_window_pattern": 6},
    "gpt-oss": {"attention.sliding_window": 128},
    "mistral3": {"attention.temperature_scale": 0.1},
    "llama": {"rope.scaling.original_context_length": 8192},  # The model's whole context.
    "phi3": {
        "attention.sliding_window": 0,
        "rope.scaling.original_context_length": 4096,
    },
    **{
        name: {"attention.recurrent_layers": [True] * 3}
        for name in ("qwen35", "qwen35moe", "qwen3next")
    },
    "qwen2": {"rope.freq_base": 1e6},
}


@pytest.fixture
def model_of(monkeypatch):
    """`model_of(path, changes)` is the ops of a file whose keys are changed, or the refusal."""

    def open_changed(path, changes):
        def read_changed(file):
            entries, keys = read_header(file)
            return GgufHeader(entries, {k: v for k, v in (keys | changes).items() if v is not None})

        monkeypatch.setattr(reader, "read_header", read_changed)
        try:
            with open_checkpoint(path) as checkpoint:
                model = build_model(checkpoint.config, checkpoint, None)
                for op in model.ops:
                    for matrix in ops.matrices_of(op):
                        for part in matrix.parts:
                            StoredPart(checkpoint, matrix, part)
                    for vector in ops.vectors_of(op):
                        check_vector(checkpoint, vector)
        except ModelError as error:
            return error
        return model

    return open_changed


def assert_same_ops(ours, theirs, key):
    """A file keeps its numbers as float32, so a default may differ from them in the last bits."""
    assert ours.context_size == theirs.context_size, key
    for one, other in zip(ours.ops, theirs.ops, strict=True):
        for name, value in vars(one).items():
            if value and (name in ("frequencies", "growth") or isinstance(value, float)):
                assert value == pytest.approx(getattr(other, name), rel=1e-6), key
            elif name != "rotary" and not isinstance(one, ops.Rotary):  # Names with such numbers.
                assert value == getattr(other, name), key


@pytest.mark.parametrize("family", [*FIELDS, "llama"])
def test_a_missing_key_is_the_familys_or_refused_and_an_unknown_one_refused(
    family, convert, family_folder, tiny_model, model_of
):
    if family == "llama":
        path = convert(tiny_model(rope_scaling={"rope_type": "yarn", **SCALINGS["yarn"]}))
    else:
        path = convert(family_folder(family, **FIELDS[family]))
    with path.open("rb", buffering=0) as file:
        stored = read_header(file).metadata
    name = stored["general.architecture"]
    own = [key for key in stored if key.startswith(f"{name}.")]
    assert len(own) > 8

    for key in own:
        renamed = model_of(path, {key: None, f"{key}_x": stored[key]})
        without = model_of(path, {key: None})

        assert isinstance(renamed, ModelError), key
        if not isinstance(without, ModelError):
            published = PUBLISHED.get(name, {}).get(key.removeprefix(f"{name}."), stored[key])
            assert_same_ops(without, model_of(path, {key: published}), key)
    assert f"{name}.new.trick = 3" in str(model_of(path, {f"{name}.new.trick": 3}))


@pytest.mark.parametrize(
    "keys",
    [
        {"llama.attention.sliding_window": 16},
        {"llama.attention.scale": 0.5},
        {"llama.rope.freq_base_swa": 100.0},
        {"llama.rope.scaling.yarn_ext_factor": 0.0},
        {"tokenizer.ggml.normalizer.lowercase": True},
    ],
    ids=str,
)
def test_a_key_that_only_other_models_read_is_refused_by_name(keys, convert, new_engine):
    with pytest.raises(ModelError, match=f"{next(iter(keys))}.* is unsupported"):
        new_engine(convert(edit=with_keys(keys)))


def test_harmless_keys_leave_the_fingerprint_alone(convert, new_engine):
    keys = {"vocab_size": 448, "pooling_type": 0, "attention.causal": True, "vision.patch_size": 14}
    path = convert(edit=with_keys({f"llama.{key}": value for key, value in keys.items()}))

    assert new_engine(path).fingerprint == new_engine(convert()).fingerprint


def test_two_tensors_for_one_weight_are_refused(convert, family_folder, new_engine):
    def add_norm(writer):
        writer.add_tensor("output_norm.weight", np.ones(60, np.float32))

    with pytest.raises(ModelError, match=r"_norm\.weight' is unsupported"):
        new_engine(convert(family_folder("lfm2"), edit=add_norm))


def test_an_end_is_known_by_its_text_whatever_its_type(convert, new_engine):
    keys = {"tokenizer.ggml.token_type": [1] * 448, "tokenizer.ggml.eos_token_id": 70}
    keys |= {"tokenizer.chat_template": None, "tokenizer.ggml.eos_token_ids": [71]}

    assert new_engine(convert(edit=with_keys(keys))).eos_tokens == (0, 2, 70, 71)
