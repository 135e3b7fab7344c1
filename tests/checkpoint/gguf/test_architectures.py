"""A GGUF file is the model that it was converted from."""

import subprocess
import sys

import numpy as np
import pytest

import kvgrove
from tests.support import converter
from tests.support.checks import assert_same_bits, work
from tests.support.families import (
    WRAPPERS,
    assert_close,
    float32_model,
    logits_of,
    mean_kl,
    wrap,
    write_family,
)
from tests.support.gguf_files import write_quantized
from tests.support.interpreter import assert_as_near_as_8_bits_allow
from tests.support.tiny import random_ids

IDS = random_ids(90)
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
# GGUF has no field for some settings, so these are as in each family's published models.
FAMILIES = {
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"attention_bias": False},
    "mistral": {"sliding_window": None},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "num_hidden_layers": 7,
        "layer_types": None,
    },
    "phi3": {
        "sliding_window": 40,
        "original_max_position_embeddings": 64,
        "rope_scaling": LONG_ROPE,
    },
    "smollm3": {"use_sliding_window": False, "no_rope_layer_interval": 4, "num_hidden_layers": 5},
    "granite": {},
    "olmo2": {"head_dim": 16},
}
NEWER = {
    "gemma4_text": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "granitemoe": {},
    "lfm2": {},
    "ministral3": {},
    "qwen3_5_moe_text": {},
    "qwen3_5_text": {},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_next": {},
    "qwen3_vl_text": {},
}
SCALINGS = {
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 2048},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, convert, new_engine, tmp_path):
    folder = write_family(tmp_path / family, family, **FAMILIES[family])

    ours = new_engine(convert(folder), context_size=256).logits(IDS, last=len(IDS))

    assert_close(ours, logits_of(float32_model(folder), IDS))


@pytest.mark.parametrize("family", NEWER)
def test_each_newer_family_is_its_checkpoint(family, convert, new_engine, family_folder):
    folder = family_folder(family, **NEWER[family])
    engines = (new_engine(each, precision="portable") for each in (convert(folder), folder))
    assert mean_kl(*(engine.logits(IDS, last=len(IDS)) for engine in engines)) < 1e-6


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each family: its folder, and what llama.cpp's converter makes of the hub's form."""
    folders, sources = {}, []
    for family, fields in (FAMILIES | NEWER).items():
        room = tmp_path_factory.mktemp(family)
        folders[family] = folder = write_family(room / "text", family, **fields)
        sources.append(wrap(folder, room / "hub") if family in WRAPPERS else folder)
    files = converter.convert(sources)
    return {family: (folders[family], file) for family, file in zip(folders, files, strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | NEWER)
def test_each_family_through_llama_cpps_converter(family, converted, new_engine):
    folder, path = converted[family]
    ours = new_engine(path, precision="portable", context_size=256).logits(IDS, last=len(IDS))
    assert mean_kl(ours, logits_of(float32_model(folder), IDS)) <= 2e-4


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_5_moe_text"])
def test_experts_and_hybrids_in_a_mix_of_quantised_types(
    family, convert, new_engine, family_folder
):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 16}
    sizes |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32)
    sizes |= {"linear_value_head_dim": 16, "hidden_size_per_layer_input": 32}
    kinds = {"gate": "MXFP4", "up": "IQ4_NL", "down": "Q5_0"}
    path = convert(
        family_folder(family, **NEWER[family], **sizes),
        kind=lambda name: next((kinds[x] for x in kinds if f"{x}_exps" in name), "Q8_0"),
    )

    assert_as_near_as_8_bits_allow(new_engine(path).logits(IDS, last=len(IDS)), path, IDS)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_reads_each_family_as_we_do(family, convert, new_engine, tmp_path):
    """Shows that our writer and our reader share no mistake. Needs the bench extra."""
    from llama_cpp import Llama

    path = convert(write_family(tmp_path / family, family, **FAMILIES[family]))
    ids = IDS[:40] if family == "phi3" else IDS  # llama.cpp ignores its window.
    peer = Llama(
        str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(ids)

    assert_close(
        new_engine(path, context_size=256).logits(ids, last=len(ids)), peer.scores[: len(ids)]
    )


def test_llama_has_the_bits_of_its_checkpoint(convert, new_engine, tiny_model):
    odd = {"hidden": 54, "heads": 6, "head_dim": 10, "intermediate": 77, "vocab_padding": 5}
    folder = tiny_model(**odd, tied=False, attention_bias=True, mlp_bias=True)

    ours, original = new_engine(convert(folder, kind="BF16")), new_engine(folder)

    assert_same_bits(ours.logits(IDS, last=90), original.logits(IDS, last=90))


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling_is_read(kind, convert, new_engine, tiny_model):
    folder = tiny_model(rope_scaling={"rope_type": kind, **SCALINGS[kind]})

    ours, original = new_engine(convert(folder)), new_engine(folder, precision="portable")

    assert_close(ours.logits(IDS, last=90), original.logits(IDS, last=90))
    assert ours.context_size == original.context_size


def test_a_split_file_is_the_same_model(convert, new_engine, tmp_path):
    whole = new_engine(convert(kind="Q8_0"))
    convert(kind="Q8_0", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*-of-00003.gguf"))

    assert [new_engine(part).fingerprint for part in parts] == [whole.fingerprint] * 3
    parts[1].unlink()
    with pytest.raises(kvgrove.ModelError, match=r"00002-of-00003\.gguf is missing"):
        new_engine(parts[0])
    with pytest.raises(kvgrove.ModelError, match="one of 3 parts"):
        new_engine(parts[0].rename(tmp_path / "renamed.gguf"))


def test_the_fingerprint_follows_the_bytes_and_not_the_name(convert, new_engine, tmp_path):
    path = convert(kind="Q4_0")
    copy, changed = tmp_path / "sha256-0123", tmp_path / "changed.gguf"
    data = bytearray(path.read_bytes())
    copy.write_bytes(data)
    data[-1000] ^= 1
    changed.write_bytes(data)

    first, second, third = (new_engine(file).fingerprint for file in (path, copy, changed))

    assert first == second != third


def test_state_from_another_process_continues_here_and_in_transformers(new_engine, tmp_path):
    import torch

    path, state = write_quantized(tmp_path, "Q4_K"), tmp_path / "saved.kv"
    program = (
        "import kvgrove, sys;"
        f"kvgrove.load(sys.argv[1], threads=1).context({IDS[:80]}).save(sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", program, path, state], check=True)
    engine, model = new_engine(path), float32_model(tmp_path)

    with work(engine) as counts:
        context = engine.restore(state)
        warm = engine.logits(IDS, last=10)
    with torch.inference_mode():
        output = model(torch.tensor([IDS[80:]]), past_key_values=context.to_transformers())

    assert counts.computed == 10
    assert_same_bits(warm, new_engine(path).logits(IDS, last=10))
    expected = logits_of(model, IDS, last=10)
    assert np.abs(output.logits[0].numpy() - expected).mean() < 0.03 * expected.std()
