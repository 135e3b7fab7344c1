"""The forms a model comes in, and the ones that are refused."""

import os

import numpy as np
import pytest

import kvgrove
from tests.support.checks import assert_same_bits
from tests.support.tiny import random_ids, write_tiny

PROMPT = random_ids(70)
LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"shards": 3}),
        ({"rope_theta": 5e4}, {"rope_theta": 5e4, "rope_form": "rope_parameters"}),
        ({"rope_scaling": LINEAR}, {"rope_scaling": LINEAR, "rope_form": "rope_parameters"}),
        ({"rope_scaling": LINEAR}, {"rope_scaling": {"type": "linear", "factor": 4}}),
        ({}, {"head_dim": 16}),
        ({}, {"config": {"transformers_version": "9", "_name_or_path": "elsewhere"}}),
    ],
    ids=str,
)
def test_two_spellings_are_one_model(new_engine, tiny_model, first, second):
    one, other = new_engine(tiny_model(**first)), new_engine(tiny_model(**second))
    assert_same_bits(one.logits(PROMPT), other.logits(PROMPT))
    assert one.fingerprint == other.fingerprint


def test_gpt2_names_with_and_without_their_prefix(new_engine, tiny_model):
    folders = [tiny_model(family="gpt2", name_prefix=prefix) for prefix in ("", "transformer.")]
    assert_same_bits(*(new_engine(folder).logits(PROMPT) for folder in folders))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_equal_weights_in_another_width_give_equal_bits(new_engine, tiny_model, family, dtype):
    folders = [tiny_model(family=family, dtype=each, coarse=True) for each in (dtype, "f32")]
    assert_same_bits(*(new_engine(each, precision="portable").logits(PROMPT) for each in folders))


def test_rope_scaling_at_load_is_rope_scaling_in_the_config(new_engine, tiny_model):
    asked, configured = new_engine(rope_scaling=LINEAR), new_engine(tiny_model(rope_scaling=LINEAR))
    assert_same_bits(asked.logits(PROMPT), configured.logits(PROMPT))
    assert asked.fingerprint == configured.fingerprint != new_engine().fingerprint


def test_linear_rope_scaling_lengthens_the_context(new_engine, tiny_model):
    engine = new_engine(tiny_model(positions=50), rope_scaling=LINEAR)
    assert np.isfinite(engine.logits(random_ids(200))).all()
    with pytest.raises(kvgrove.ContextOverflow, match="200"):
        engine.logits(random_ids(201))


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"rope_theta": 5e4},
        {"add_bos": True},
        {"config": {"rms_norm_eps": 1e-3}},
        {"config": {"num_hidden_layers": 1}},
        {"config": {"num_attention_heads": 8, "num_key_value_heads": 4}},
    ],
    ids=str,
)
def test_what_changes_the_model_changes_the_fingerprint(new_engine, tiny_model, options):
    assert new_engine(tiny_model(**options)).fingerprint != new_engine().fingerprint


def test_a_loaded_model_does_not_need_its_files(new_engine, tmp_path):
    engine = new_engine(write_tiny(tmp_path))
    for file in tmp_path.iterdir():
        os.truncate(file, 0)
    assert_same_bits(engine.logits(PROMPT), new_engine().logits(PROMPT))


def test_a_missing_model(new_engine, tmp_path):
    with pytest.raises(kvgrove.ModelError, match="nowhere"):
        new_engine(tmp_path / "nowhere")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_or_missing_is_named(new_engine, tmp_path, file):
    path = write_tiny(tmp_path) / file
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(kvgrove.ModelError, match=file):
        new_engine(tmp_path)
    path.unlink()
    with pytest.raises(kvgrove.ModelError, match=file.removeprefix("model.")):
        new_engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"model_type": ["llama"]}, "model"),
        ("llama", {"hidden_act": "relu6"}, "relu6"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quanti"),
        ("llama", {"rope_scaling": {"rope_type": "spiral", "factor": 2}}, "spiral"),
        ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "long_factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "freq_factor|original"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama", {"rope_theta": -1}, "rope_theta"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"hidden_size": 32}, "shape"),
        ("llama", {"vocab_size": 10**12}, "shape|vocab_size"),
        ("llama", {"num_hidden_layers": 3}, r"layers\.2"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 3}, "heads"),
        ("llama", {"max_position_embeddings": -1}, "max_position_embeddings"),
        ("llama", {"tie_word_embeddings": False}, "lm_head"),
        ("llama", {"attention_bias": True}, "bias"),
        ("gpt2", {"activation_function": "relu6"}, "relu6"),
        ("gpt2", {"n_head": 5}, "head"),
        ("gpt2", {"n_positions": 2048}, "shape"),
    ],
    ids=str,
)
def test_an_unsupported_or_wrong_config_is_named(new_engine, tmp_path, family, config, named):
    with pytest.raises(kvgrove.ModelError, match=named):
        new_engine(write_tiny(tmp_path, family=family, config=config), backend="native")


@pytest.mark.parametrize(
    "scaling", [{"rope_type": "ntk", "factor": 2}, {"rope_type": "linear", "factor": -1}], ids=str
)
def test_unsupported_rope_scaling_at_load(new_engine, scaling):
    with pytest.raises(kvgrove.Error, match=r"ntk|factor"):
        new_engine(rope_scaling=scaling)


def test_rope_scaling_for_a_model_without_rope(new_engine, tiny_gpt2_folder):
    with pytest.raises(kvgrove.Error, match="rope_scaling"):
        new_engine(tiny_gpt2_folder, rope_scaling=LINEAR)


def test_a_tokenizer_with_more_tokens_than_the_model(new_engine, tmp_path):
    with pytest.raises(kvgrove.Error, match=r"tokenizer|range|vocab"):
        new_engine(write_tiny(tmp_path, vocab_padding=-100)).logits(" first time")


def test_values_too_large_for_16_bit_state_stay_finite(new_engine, tmp_path):
    def enlarge(weights):
        for name in ("k_proj", "v_proj"):
            weights[f"model.layers.0.self_attn.{name}.weight"] *= 2**17

    engine = new_engine(write_tiny(tmp_path, edit=enlarge), precision="portable")
    assert np.isfinite(engine.logits(PROMPT, last=70)).all()


@pytest.mark.parametrize("matrix", ["mlp.up_proj", "self_attn.k_proj", "self_attn.v_proj"])
def test_weights_that_are_not_numbers_give_an_error_and_no_tokens(new_engine, tmp_path, matrix):
    def damage(weights):
        weights[f"model.layers.1.{matrix}.weight"][3, 3] = np.nan

    with pytest.raises(kvgrove.ModelError, match="finite"):
        new_engine(write_tiny(tmp_path, edit=damage)).generate(PROMPT)
