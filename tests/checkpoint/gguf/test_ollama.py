"""Ollama's files are the models that llama.cpp's are, and are found by their names."""

import json
import re

import numpy as np
import pytest

import kvgrove
from kvgrove.checkpoint import open_checkpoint
from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.gguf.ollama import translate_keys
from kvgrove.text.gguf import tokenizer_from_metadata
from tests.checkpoint.gguf.test_architectures import FAMILIES, NEWER
from tests.support.checks import assert_same_bits
from tests.support.gguf_files import with_keys
from tests.support.tiny import random_ids

IDS = random_ids(70)
SSM_DT = {r"ssm_dt\.bias": "ssm_dt"}
HYBRID = {"attention.recurrent_layers": None, "attention.head_count_kv": [0, 2, 0]}
QWEN35 = HYBRID | {"ssm.v_head_reordered": True, "mrope_sections": [1, 1, 1], "image_token_id": 5}
# For each family: Ollama's name for its architecture, its own keys, and its own names of tensors.
FORMS = {
    "gemma3_text": (
        "gemma3",
        {
            **dict.fromkeys(("rope.freq_base", "rope.scaling.type", "rope.scaling.factor")),
            "attention.layer_norm_rms_epsilon": None,
            "context_length": 131072,
            "mm.tokens_per_image": 256,
        },
        {},
    ),
    "gemma4_text": (
        "gemma4",
        {"audio.block_count": 1},
        {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
    ),
    "gpt_oss": (
        "gptoss",
        {"rope.scaling.type": None, "pooling_type": 0},
        {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"},
    ),
    "lfm2": ("lfm2", {"feed_forward_length": 96}, {"token_embd_norm": "output_norm"}),
    "ministral3": (
        "mistral3",
        {
            "attention.temperature_scale": None,
            "rope.scaling_beta": 0.3,
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling.mscale": 1.0,
            "rope.scaling.mscale_all_dim": 1.0,
            "rope.scaling.beta_fast": 32.0,
            "image_token_index": 10,
            "spatial_merge_size": 2,
        },
        {},
    ),
    "mistral": ("llama", {"attention.head_dim": 32, "vocab_size": 448}, {}),
    "qwen3_5_text": ("qwen35", QWEN35, SSM_DT),
    "qwen3_5_moe_text": ("qwen35moe", QWEN35 | {"norm_top_k_prob": True}, SSM_DT),
    "qwen3_moe": ("qwen3moe", {"expert_feed_forward_length": None, "norm_top_k_prob": True}, {}),
    "qwen3_next": ("qwen3next", HYBRID, SSM_DT),
    "qwen3_next as qwen35moe": ("qwen35moe", HYBRID, SSM_DT),
    "qwen3_vl_text": ("qwen3vl", {"rope.mrope_section": [1, 1, 1]}, {}),
}


def as_ollama(name, keys, tensors):
    """An `edit` that gives a file Ollama's form, with a vision tower in it."""

    def edit(writer):
        writer.kv_data[0] = {
            re.sub(rf"^{writer.arch}\.", f"{name}.", key): value
            for key, value in writer.kv_data[0].items()
        }
        own = {f"{name}.{key}": value for key, value in (keys | {"vision.block_count": 1}).items()}
        with_keys(own | {"general.architecture": name})(writer)
        for old, new in tensors.items():
            assert any(re.search(old, tensor) for tensor in writer.tensors[0])
            writer.tensors[0] = {re.sub(old, new, n): t for n, t in writer.tensors[0].items()}
        for tensor in ("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"):
            writer.add_tensor(tensor, np.ones((4, 8), np.float32))

    return edit


@pytest.mark.parametrize("form", FORMS)
def test_each_family_in_ollamas_form_is_the_same_model(form, convert, family_folder, new_engine):
    family = form.split()[0]
    folder = family_folder(family, **(FAMILIES | NEWER)[family])

    ollamas, usual = convert(folder, edit=as_ollama(*FORMS[form])), convert(folder)

    assert_same_bits(new_engine(ollamas).logits(IDS), new_engine(usual).logits(IDS))


def test_gemma3_1b_has_its_own_rope_bases_and_no_soft_cap(convert, family_folder):
    keys = dict.fromkeys(("rope.freq_base", "rope.scaling.type", "rope.scaling.factor"))
    keys |= {"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e4}
    keys |= {"block_count": 26, "final_logit_softcapping": 30.0}
    folder = family_folder("gemma3_text", **FAMILIES["gemma3_text"])

    with open_checkpoint(convert(folder, edit=as_ollama("gemma3", keys, {}))) as checkpoint:
        config = checkpoint.config

    assert (config["rope_theta"], config["rope_local_base_freq"]) == (5e5, 2e4)
    assert config["rope_scaling"] is config["final_logit_softcapping"] is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gemma3", ["a", "bc"]), ("gemma4", ["ab", "c"]), ("llama", ["▁a", "bc"])],
)
def test_gemmas_put_no_space_first_and_gemma4_goes_by_its_merges(name, expected):
    tokens = ["▁", "a", "b", "c", "ab", "bc", "▁a"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [1] * 7, "merges": ["a b"]}
    keys |= {"scores": list(map(float, range(7))), "add_bos_token": False}
    stored = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}

    tokenizer = tokenizer_from_metadata(Metadata("m.gguf", translate_keys(name, stored, {})))

    assert [tokens[token] for token in tokenizer.encode("abc")] == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("gptoss", "gpt-4o"), ("mistral3", "tekken"), ("llama", "llama-bpe")]
)
def test_an_unnamed_pre_tokenizer_is_the_familys(name, expected):
    stored = {"tokenizer.ggml.pre": "default"}
    stored["tokenizer.ggml.tokens"] = ["a"] * 128009 + ["<|eot_id|>"]

    assert translate_keys(name, stored, {})["tokenizer.ggml.pre"] == expected


@pytest.fixture
def pull(tmp_path, monkeypatch, convert):
    """`pull(name, *kinds of layer)` puts the tiny model into Ollama's folder."""
    folder, blob = tmp_path / "ollama", convert(edit=with_keys({"tokenizer.chat_template": None}))
    (folder / "blobs").mkdir(parents=True)
    (folder / "blobs" / f"sha256-{'5a' * 32}").write_bytes(blob.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(folder))

    def write(name, *kinds, digest=f"sha256:{'5a' * 32}"):
        manifest = folder / "manifests" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{k}", "digest": digest} for k in kinds
        ]
        manifest.write_text(json.dumps({"layers": layers}))
        return blob

    return write


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("host/library/tiny/4b", "tiny:4b"),
        ("host/library/tiny/latest", "tiny"),
        ("host/library/tiny/4b-Q8_0", "Tiny:4b-q8_0"),
        ("host/me/tiny/latest", "me/tiny"),
        ("hf.co/me/tiny-GGUF/Q8_0", "hf.co/me/tiny-GGUF:Q8_0"),
    ],
)
def test_a_model_is_found_by_its_name(pull, new_engine, stored, name):
    blob = pull(stored, "template", "model", "params")

    assert new_engine(f"ollama:{name}").fingerprint == new_engine(blob).fingerprint


def test_what_cannot_be_loaded_by_name_says_why(pull, new_engine):
    pull("host/library/tuned/latest", "model", "adapter")
    pull("host/library/cloud/latest")
    pull("host/library/damaged/latest", "model", digest="../0.gguf")
    pull("host/library/gone/latest", "model", digest=f"sha256:{'0' * 64}")

    for name, cause in [
        ("tuned", "has an adapter"),
        ("cloud", "does not list one GGUF file"),
        ("damaged", "does not list one GGUF file"),
        ("gone", "sha256-0+ is missing"),
        ("other:1b", "holds cloud:latest, .*ollama pull"),
    ]:
        with pytest.raises(kvgrove.ModelError, match=cause):
            new_engine(f"ollama:{name}")
    with pytest.raises(kvgrove.InvalidRequest, match="needs the native backend"):
        new_engine("ollama:tuned", backend="transformers")
