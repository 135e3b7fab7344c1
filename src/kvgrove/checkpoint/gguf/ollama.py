"""Finds a model in Ollama's folder, and translates Ollama's GGUF files to llama.cpp's form.

The differences are those that Ollama lists in its `llama/compat` and `convert` folders.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvgrove.checkpoint.folder import read_json
from kvgrove.checkpoint.header import Entry
from kvgrove.errors import ModelError

PREFIX = "ollama:"

_SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"  # Where its Linux service keeps models.
_LAYER_TYPE = "application/vnd.ollama.image."
# Tensors for images, sound and further tokens, which llama.cpp keeps in other files.
_NOT_TEXT = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")
_TENSORS = {
    **{name: {"ssm_dt": "ssm_dt.bias"} for name in _DELTA_NETS},
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gpt-oss": {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
    "lfm2": {"output_norm.weight": "token_embd_norm.weight"},
}
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}
# Only Ollama writes these. Its Gemma 3 files without any of them lack the norms' epsilon.
_GEMMA3_MARKS = (
    *("gemma3.mm.", "gemma3.vision.", "gemma3.rope.global.", "gemma3.rope.local."),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)
_GEMMA3_1B_LAYERS = 26
_GEMMA3_SCALED_LAYERS = (34, 48, 62)  # 4B, 12B and 27B, whose RoPE is scaled.
_LLAMA3_END_OF_TURN = 128009


def find_blob(name: str) -> Path:
    """The GGUF file of a model like "gemma3:4b" or "user/model", which Ollama has downloaded."""
    own = os.environ.get("OLLAMA_MODELS")
    folders = [Path(os.path.expanduser(own))] if own else _usual_folders()
    wanted = name.lower() if ":" in name.rpartition("/")[2] else f"{name.lower()}:latest"
    known = []
    for folder in folders:
        for manifest in sorted(folder.glob("manifests/*/*/*/*")):
            host, owner, model, tag = manifest.parts[-4:]
            spellings = [f"{model}:{tag}"] * (owner == "library")
            spellings += [f"{owner}/{model}:{tag}", f"{host}/{owner}/{model}:{tag}"]
            if wanted in map(str.lower, spellings):
                return folder / "blobs" / _blob_name(name, manifest)
            known.append(spellings[0])
    raise ModelError(
        f"Ollama's model {name!r} is missing from {' and '.join(map(str, folders))}, which "
        f"holds {', '.join(known[:30]) or 'no models'}. Download it with `ollama pull`, or set "
        "OLLAMA_MODELS to Ollama's folder."
    )


def architecture_name(stored: str) -> str:
    """llama.cpp's name for an architecture."""
    return "gpt-oss" if stored == "gptoss" else stored


def tensor_name(architecture: str, stored: str) -> str | None:
    """llama.cpp's name for a tensor, or None if the tensor is no part of the text model."""
    if stored.startswith(_NOT_TEXT):
        return None
    own = re.sub(r"^blk\.\d+\.", "", stored)
    return stored.removesuffix(own) + _TENSORS.get(architecture, {}).get(own, own)


def translate_keys(
    stored_name: str, stored: Mapping[str, Any], entries: Mapping[str, Entry]
) -> dict[str, Any]:
    """A file's metadata as llama.cpp's converter writes it. Its own files stay as they are."""
    name = architecture_name(stored_name)
    values = {"general.architecture": name}
    for key, value in stored.items():
        if key.startswith(f"{stored_name}."):
            own = key.removeprefix(f"{stored_name}.")
            key = f"{name}.{_KEYS.get(own, own)}"
            if key in stored and own in _KEYS:  # llama.cpp's own key counts.
                continue
        values.setdefault(key, value)
    if name == "gemma3" and _is_ollamas_gemma3(stored):
        _correct_gemma3(values, entries)
    if name == "gemma4" and values.get("tokenizer.ggml.model") == "llama":
        values["tokenizer.ggml.model"] = "gemma4"  # Its merges count. Its scores are just ids.
    if values.get("tokenizer.ggml.pre", "") in ("", "default"):
        _name_pre_tokenizer(name, values)
    return values


def _usual_folders() -> list[Path]:
    own = Path(os.path.expanduser("~/.ollama/models"))
    return [own, Path(_SERVICE_FOLDER)] if os.path.isdir(_SERVICE_FOLDER) else [own]


def _blob_name(name: str, manifest: Path) -> str:
    try:
        layers = [(each["mediaType"], each["digest"]) for each in read_json(manifest)["layers"]]
    except (KeyError, TypeError):
        layers = []
    if any(kind == f"{_LAYER_TYPE}adapter" for kind, _ in layers):
        raise ModelError(
            f"Ollama's model {name!r} has an adapter in GGUF form, which is unsupported. Load its "
            "base model, and give PEFT's folder as adapter=."
        )
    digests = [str(digest) for kind, digest in layers if kind == f"{_LAYER_TYPE}model"]
    if len(digests) != 1 or not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digests[0]):
        raise ModelError(
            f"Ollama's model {name!r} is unsupported: {manifest} does not list one GGUF file. "
            "Choose a tag that is neither a cloud model nor an MLX one."
        )
    return digests[0].replace(":", "-")


def _is_ollamas_gemma3(stored: Mapping[str, Any]) -> bool:
    has_epsilon = "gemma3.attention.layer_norm_rms_epsilon" in stored
    return not has_epsilon or any(key.startswith(_GEMMA3_MARKS) for key in stored)


def _correct_gemma3(values: dict[str, Any], entries: Mapping[str, Entry]) -> None:
    """Make the corrections that Ollama makes when it loads such a file."""
    layers = values.get("gemma3.block_count")
    if values.get("gemma3.context_length") == 131072 or layers in _GEMMA3_SCALED_LAYERS:
        values.setdefault("gemma3.rope.scaling.type", "linear")
    if layers == _GEMMA3_1B_LAYERS:
        values.pop("gemma3.final_logit_softcapping", None)  # The model has none.
    if table := entries.get("token_embd.weight"):  # The tokens for images have no rows.
        for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type")):
            if isinstance(values.get(key), list):
                values[key] = values[key][: table.shape[0]]


def _name_pre_tokenizer(architecture: str, values: dict[str, Any]) -> None:
    tokens = values.get("tokenizer.ggml.tokens")
    if architecture in _PRE_TOKENIZERS:
        values["tokenizer.ggml.pre"] = _PRE_TOKENIZERS[architecture]
    elif isinstance(tokens, list) and tokens[_LLAMA3_END_OF_TURN:][:1] == ["<|eot_id|>"]:
        values["tokenizer.ggml.pre"] = "llama-bpe"
