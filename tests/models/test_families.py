"""Each native family computes what transformers does."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import kvgrove
from tests.support.checks import assert_same_bits, work
from tests.support.families import FAMILIES, WINDOW, assert_close, float32_model, logits_of
from tests.support.tiny import random_ids

PROMPT = random_ids(330)  # Past every window, and into a second segment.


@pytest.fixture
def load(new_engine):
    return lambda folder, **keywords: new_engine(
        folder, precision="portable", backend="native", **keywords
    )


def rewrite(folder, copy, change):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(change(config)))
    return copy


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(load, family_folder, family):
    folder = family_folder(family)
    ours = load(folder).logits(PROMPT, last=len(PROMPT))
    assert_close(ours, logits_of(float32_model(folder), PROMPT))


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_rolling_back_to_before_the_window_equals_a_cold_run(load, family_folder, family):
    folder, branch = family_folder(family), [*PROMPT[: WINDOW + 9], 7, 8]
    engine = load(folder)
    engine.logits(PROMPT)

    with work(engine) as counts:
        warm = engine.logits(branch)

    assert counts.computed == 2
    assert_same_bits(warm, load(folder).logits(branch))


def test_a_window_hides_the_tokens_before_it(load, family_folder):
    engine = load(family_folder("mistral", num_hidden_layers=1))
    seen, hidden = list(PROMPT), list(PROMPT)
    seen[-WINDOW], hidden[-WINDOW - 1] = 1, 1
    assert_same_bits(engine.logits(hidden), engine.logits(PROMPT))
    assert (engine.logits(seen) != engine.logits(PROMPT)).any()


def test_gemma_as_published_with_a_vision_tower_and_the_older_config(load, family_folder, tmp_path):
    def as_published(config):
        for name in ("rope_parameters", "layer_types", "tie_word_embeddings", "head_dim"):
            del config[name]
        scaling = {"rope_type": "linear", "factor": 8.0}
        text = {**config, "rope_scaling": scaling, "sliding_window_pattern": 2}
        return {"model_type": "gemma3", "text_config": text}

    folder = family_folder("gemma3_text")
    copy = rewrite(folder, tmp_path / "copy", as_published)
    weights = load_file(folder / "model.safetensors")
    save_file({f"language_model.{k}": v for k, v in weights.items()}, copy / "model.safetensors")

    engine = load(copy)

    assert_same_bits(engine.logits(PROMPT), load(folder).logits(PROMPT))
    with pytest.raises(kvgrove.ContextOverflow, match="2048"):
        engine.logits(random_ids(2049))


@pytest.mark.parametrize("family", ["qwen2", "smollm3"])
def test_a_config_without_lists_of_layers_is_the_same_model(load, family_folder, tmp_path, family):
    def without_lists(config):
        return {k: v for k, v in config.items() if k not in ("layer_types", "no_rope_layers")}

    folder = family_folder(family)
    copy = rewrite(folder, tmp_path / "copy", without_lists)
    assert_same_bits(load(copy).logits(PROMPT), load(folder).logits(PROMPT))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "layer_types", ["full_attention"]),
        ("mistral", "sliding_window", 0),
        ("phi3", "partial_rotary_factor", 2),
        ("smollm3", "no_rope_layers", [1, None, 0]),
        ("granite", "logits_scaling", 0),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(
    load, family_folder, tmp_path, family, field, value
):
    def change(config):
        return {**config, "rope_parameters": None, field: value}

    with pytest.raises(kvgrove.ModelError, match=field):
        load(rewrite(family_folder(family), tmp_path / "copy", change))
