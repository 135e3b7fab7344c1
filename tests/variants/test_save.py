"""A saved variant gives the variant's logits, in kvgrove and in transformers."""

import json
from pathlib import Path

import pytest

import kvgrove
from kvgrove.variants import save
from tests.models.test_adapters import adapt
from tests.support.checks import assert_same_bits
from tests.support.families import (
    NATIVE_FAMILIES,
    copy_model,
    float32_model,
    logits_of,
    mean_kl,
    wrap,
)
from tests.support.gguf_files import write_gguf
from tests.support.tiny import random_ids, write_tiny

PROMPT = random_ids(70)  # Longer than the families' windows.
REPEAT = [0, 1, 1, 0, 2, 1]
GEMMA4_REPEAT = [0, 1, 0, 1, 2, 3, 3]  # Its last layer is global, and may share keys.


def logits(engine):
    return engine.logits(PROMPT, last=len(PROMPT))


def assert_saves(new_engine, variant, folder):
    variant.save(folder)
    assert_same_bits(logits(new_engine(folder)), logits(variant))
    assert mean_kl(logits(variant), logits_of(float32_model(folder), PROMPT)) < 2e-4


@pytest.mark.parametrize("family", ["llama", *NATIVE_FAMILIES])
def test_repeated_layers_of_each_family(new_engine, family_folder, tmp_path, family):
    fields = {"hidden_size_per_layer_input": 0} if family == "gemma4_text" else {}
    layers = GEMMA4_REPEAT if family.startswith("gemma4") else REPEAT
    base = new_engine(family_folder(family, **fields), precision="portable")
    variant = base.variant(layers=layers)

    variant.save(tmp_path / "saved")

    saved = new_engine(tmp_path / "saved", precision="portable")
    assert_same_bits(logits(saved), logits(variant))
    assert mean_kl(logits(variant), logits_of(float32_model(tmp_path / "saved"), PROMPT)) < 2e-4
    assert saved.layer_count == len(layers)


def test_gpt2_into_an_empty_folder(new_engine, tiny_gpt2_folder, tmp_path):
    assert_saves(new_engine, new_engine(tiny_gpt2_folder, layers=[1, 0, 1]), tmp_path)


def test_a_multimodal_model_whose_config_only_has_a_pattern(new_engine, family_folder, tmp_path):
    def as_pattern(config):
        return {**config, "layer_types": None, "sliding_window_pattern": 2}

    text = copy_model(family_folder("gemma3_text"), tmp_path / "text", as_pattern)
    variant = new_engine(wrap(text, tmp_path / "whole"), layers=REPEAT)

    variant.save(tmp_path / "saved")

    assert_same_bits(logits(new_engine(tmp_path / "saved")), logits(variant))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_rope_scaling(new_engine, family_folder, tmp_path, family):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    variant = new_engine(family_folder(family)).variant(rope_scaling=scaling)
    assert_saves(new_engine, variant, tmp_path)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({"tied": True}, {"target_modules": ["lm_head", "v_proj"]}),
        ({"family": "gpt2", "dtype": "f32"}, {"fan_in_fan_out": True}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "q_proj"]}),
    ],
    ids=["all", "tied head", "gpt2", "hybrid"],
)
def test_an_adapter_is_merged_into_each_copy_of_a_layer(
    new_engine, tiny_model, family_folder, tmp_path, monkeypatch, model, options
):
    folder = family_folder(model) if isinstance(model, str) else tiny_model(**model)
    adapt(folder, tmp_path / "lora", **options)
    variant = new_engine(folder, layers=[0, 1, 0], adapter=tmp_path / "lora")
    monkeypatch.setattr(save, "_BLOCK_VALUES", 500)

    variant.save(tmp_path / "saved")

    assert mean_kl(logits(new_engine(tmp_path / "saved")), logits(variant)) < 2e-4
    assert mean_kl(logits_of(float32_model(tmp_path / "saved"), PROMPT), logits(variant)) < 2e-4
    assert mean_kl(logits(new_engine(folder, layers=[0, 1, 0])), logits(variant)) > 1e-2


@pytest.mark.all_backends
def test_the_tokenizer_and_the_engines_template_go_along(new_engine, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}")
    engine, chat = (
        new_engine(chat_template=tmp_path / "own.jinja"),
        [{"role": "user", "content": "Hi"}],
    )

    engine.save(tmp_path / "a" / "saved")

    saved, theirs = (
        load(tmp_path / "a/saved") for load in (new_engine, AutoTokenizer.from_pretrained)
    )
    assert (saved.fingerprint, saved.eos_tokens) == (engine.fingerprint, engine.eos_tokens)
    assert saved.chat(chat).tokens == engine.chat(chat).tokens
    assert theirs.apply_chat_template(chat, tokenize=False) == "Q: Hi"


def test_what_no_checkpoint_can_hold_is_refused_by_name(
    new_engine, engine, tiny_folder, tiny_model, family_folder, tmp_path
):
    write_gguf(tmp_path / "model.gguf", tiny_folder)
    by_depth = tiny_model(family="gpt2", config={"scale_attn_by_inverse_layer_idx": True})
    refused = {
        "steered": engine.variant(steer={1: [1] * 64}),
        "quantised": new_engine(quantize="int8"),
        "GGUF": new_engine(tmp_path / "model.gguf"),
        "loaded model": new_engine(float32_model(tiny_folder), tokenizer=tiny_folder),
        "no gpt2 config can express the layers 1,0": new_engine(by_depth, layers=[1, 0]),
        "layers 0-2": new_engine(family_folder("gemma4_unified_text"), layers=[0, 1, 2]),
        "embedding for each": new_engine(family_folder("gemma4_text"), layers=[0, 1]),
    }

    for cause, variant in refused.items():
        with pytest.raises(kvgrove.InvalidRequest, match=cause):
            variant.save(tmp_path / "saved")

    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]


def test_a_folder_in_use_is_never_overwritten(engine, tiny_folder):
    for path in (tiny_folder, tiny_folder / "config.json"):
        with pytest.raises(kvgrove.InvalidRequest, match="exists already"):
            engine.save(path)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_files_that_changed_since_the_load_leave_nothing_saved(new_engine, tmp_path, file):
    path = write_tiny(tmp_path / "model") / file
    engine, stored = new_engine(path.parent), path.read_bytes()
    if file == "config.json":
        path.write_text(json.dumps(json.loads(stored) | {"rms_norm_eps": 0.5}))
    else:
        path.write_bytes(stored[:-2] + b"\1\1")

    with pytest.raises(kvgrove.ModelError, match="have changed"):
        engine.save(tmp_path / "saved")

    assert [each.name for each in tmp_path.iterdir()] == ["model"]


def test_an_empty_folder_is_filled_and_not_replaced(engine, new_engine, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    parent_changed = tmp_path.stat().st_mtime_ns

    engine.save(".")

    assert Path("config.json").is_file()
    assert not list(Path().glob("*.partial"))
    assert tmp_path.stat().st_mtime_ns == parent_changed  # It may be another file system.
    assert_same_bits(logits(new_engine(Path.cwd())), logits(engine))
