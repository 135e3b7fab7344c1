"""Each native family computes what transformers does."""

import contextlib

import numpy as np
import pytest

import kvgrove
from kvgrove.models import build_model
from kvgrove.models.lowering import lower
from tests.support.checks import assert_same_bits, work
from tests.support.families import (
    FAMILIES,
    NATIVE_FAMILIES,
    WINDOW,
    WRAPPERS,
    assert_close,
    copy_model,
    float32_model,
    logits_of,
    mean_kl,
    read_config,
    wrap,
)
from tests.support.interpreter import assert_as_near_as_8_bits_allow, interpret
from tests.support.tiny import random_ids

PROMPT = random_ids(330)  # Past every window, and into a second segment.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
PLAIN_GEMMA = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "final_logit_softcapping": None,
}
# The settings that `NATIVE_FAMILIES` does not have.
OPTIONS = [
    ("gemma3_text", {"final_logit_softcapping": 3.0}),
    ("gemma4_text", PLAIN_GEMMA),
    (
        "gemma4_text",
        {**PLAIN_GEMMA, "head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2},
    ),
    (
        "gemma4_text",
        {"num_kv_shared_layers": 1, "use_double_wide_mlp": False, "attention_bias": True},
    ),
    ("gemma4_text", {"tie_word_embeddings": False, "use_bidirectional_attention": "vision"}),
    (
        "gemma4_text",
        {
            "hidden_activation": "silu",
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 2e4,
                    "partial_rotary_factor": 0.55,
                    "factor": 2.0,
                },
            },
        },
    ),
    ("gpt_oss", {"attention_bias": False, "swiglu_alpha": 1.0, "num_experts_per_tok": 1}),
    ("gpt_oss", {"layer_types": ["full_attention", "full_attention", "sliding_attention"]}),
    ("granitemoe", {"attention_bias": True, "num_experts_per_tok": 7, "tie_word_embeddings": True}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    ("lfm2", {"full_attn_idxs": [0, 2], "tie_word_embeddings": False, "conv_L_cache": 2}),
    ("ministral3", {"sliding_window": WINDOW, "tie_word_embeddings": True}),
    (
        "qwen3_5_text",
        {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2, "attention_bias": True},
    ),
    ("qwen3_5_text", {"layer_types": None, "num_hidden_layers": 4, "tie_word_embeddings": True}),
    ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": WINDOW, "attention_bias": True}),
    ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [0], "rope_parameters": YARN}),
    ("qwen3_next", {"partial_rotary_factor": 0.5, "hidden_act": "gelu_pytorch_tanh"}),
]


@pytest.fixture
def load(new_engine):
    return lambda folder, **keywords: new_engine(
        folder, precision="portable", backend="native", **keywords
    )


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_logits_match_transformers(load, family_folder, family):
    folder = family_folder(family)
    ours, theirs = (
        load(folder).logits(PROMPT, last=len(PROMPT)),
        logits_of(float32_model(folder), PROMPT),
    )
    assert mean_kl(ours, theirs) <= 2e-4
    assert_close(ours, theirs)


@pytest.mark.parametrize(("family", "fields"), OPTIONS, ids=lambda each: str(each)[:40])
def test_each_option_matches_transformers(load, family_folder, family, fields):
    folder, prompt = family_folder(family, **fields), PROMPT[:90]
    theirs = logits_of(float32_model(folder), prompt)
    assert mean_kl(load(folder).logits(prompt, last=len(prompt)), theirs) <= 2e-4
    assert abs(interpret(folder, prompt) - theirs).max() < 1e-3  # No 16-bit state blurs these.


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_of_a_multimodal_checkpoint(load, family_folder, tmp_path, family):
    folder = family_folder(family)
    assert_same_bits(
        load(wrap(folder, tmp_path / "copy")).logits(PROMPT), load(folder).logits(PROMPT)
    )


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gemma4_text", "gpt_oss"])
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
    copy = copy_model(
        folder,
        tmp_path / "copy",
        as_published,
        lambda weights: {f"language_model.{k}": v for k, v in weights.items()},
    )

    engine = load(copy)

    assert_same_bits(engine.logits(PROMPT), load(folder).logits(PROMPT))
    with pytest.raises(kvgrove.ContextOverflow, match="2048"):
        engine.logits(random_ids(2049))


@pytest.mark.parametrize("family", ["qwen2", "smollm3"])
def test_a_config_without_lists_of_layers_is_the_same_model(load, family_folder, tmp_path, family):
    def without_lists(config):
        return {k: v for k, v in config.items() if k not in ("layer_types", "no_rope_layers")}

    folder = family_folder(family)
    copy = copy_model(folder, tmp_path / "copy", without_lists)
    assert_same_bits(load(copy).logits(PROMPT), load(folder).logits(PROMPT))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gemma3_text", "attn_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "layer_types", ["full_attention"]),
        ("mistral", "sliding_window", 0),
        ("phi3", "partial_rotary_factor", 2),
        ("smollm3", "no_rope_layers", [1, None, 0]),
        ("granite", "logits_scaling", 0),
        ("qwen3", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4_text", "per_layer_config", [1]),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "vocab_size_per_layer_input", 100),
        ("gemma4_text", "rope_parameters", {"rope_theta": 1e4}),
        ("gpt_oss", "quantization_config", {"quant_method": "quark"}),
        ("gpt_oss", "num_experts_per_tok", 8),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("lfm2", "layer_types", ["conv"] * 3),
        ("lfm2", "block_use_swiglu", False),
        ("ministral3", "quantization_config", {"quant_method": "mxfp4"}),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "linear_num_key_heads", 4),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("qwen3_moe", "mlp_only_layers", "1"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(
    load, family_folder, tmp_path, family, field, value
):
    def change(config):
        return {**config, "rope_parameters": None, field: value}

    with pytest.raises(kvgrove.ModelError, match=field):
        load(copy_model(family_folder(family), tmp_path / "copy", change))


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(NATIVE_FAMILIES.keys() - FAMILIES.keys()))
def test_any_value_in_any_field_builds_or_is_a_model_error(family_folder, family):
    config = read_config(family_folder(family))
    for field in config:
        for value in (None, 0, -1, 1.5, "x", [], [None], {"x": 1}):
            with contextlib.suppress(kvgrove.ModelError):
                assert lower(build_model({**config, field: value}, (), None)).widths


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_experts_may_be_quantised_at_load(load, family_folder, family):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 32}
    folder, prompt = family_folder(family, **sizes, moe_intermediate_size=32), PROMPT[:90]
    ours = load(folder, quantize="int8").logits(prompt, last=90)
    assert_as_near_as_8_bits_allow(ours, folder, prompt)


def test_layers_that_share_state_follow_their_source_in_a_variant(load, family_folder):
    folder, layers = family_folder("gemma4_text", enable_moe_block=False), [0, 1, 3, 0, 2, 2]
    with load(folder).variant(layers=layers) as variant:
        ours = variant.logits(PROMPT[:70], last=70)
    assert mean_kl(ours, interpret(folder, PROMPT[:70], layers)) <= 2e-4


@pytest.mark.parametrize(
    ("family", "layers", "message"),
    [
        ("gemma4_text", [0, 3, 1], "Layer 3 reads the keys and values of layer 1"),
        ("gemma4_text", [1, 2], "Layer 2 reads the keys and values of layer 0"),
        ("lfm2", [0, 2], r"layers with attention, which are \[1\]"),
    ],
)
def test_a_variant_that_lacks_a_needed_layer_is_refused(
    load, family_folder, family, layers, message
):
    engine = load(family_folder(family))
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        engine.variant(layers=layers)
    assert np.isfinite(engine.logits(PROMPT[:5])).all()


def test_rope_scaling_lengthens_gemma_4_by_its_global_layers(load, family_folder, tmp_path):
    def scaled(config):
        config["rope_parameters"]["full_attention"]["factor"] = 2.0
        return config

    folder = family_folder("gemma4_text")
    asked = load(folder, rope_scaling={"rope_type": "linear", "factor": 2.0})
    configured = load(copy_model(folder, tmp_path / "copy", scaled))
    assert_same_bits(asked.logits(PROMPT), configured.logits(PROMPT))
    assert (asked.context_size, configured.context_size) == (4096, 2048)
