"""Writes a Llama-family checkpoint as the 16-bit GGUF file that the peers read."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from kvgrove.checkpoint import Checkpoint

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write_gguf(checkpoint: Checkpoint, path: Path, dtype: str) -> None:
    """`dtype` is "f16" or "bf16". The file appears whole or not at all."""
    import gguf

    kind = gguf.GGMLQuantizationType[dtype.upper()]
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    head_dim = _add_config(writer, checkpoint.config)
    _add_tokenizer(writer, checkpoint)
    for name in checkpoint.names:
        values = checkpoint.tensor(name).read_float32()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves RoPE's halves.
            halves = values.reshape(-1, 2, head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(_gguf_name(name), values)
        elif dtype == "f16":
            writer.add_tensor(_gguf_name(name), values.astype(np.float16))
        else:
            writer.add_tensor(_gguf_name(name), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def _gguf_name(name: str) -> str:
    match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.weight", name)
    if not match or match[2] not in _NAMES:
        raise SystemExit(f"The GGUF writer does not know the tensor {name}. Use a SmolLM2 model.")
    block = "" if match[1] is None else f"blk.{match[1]}."
    return f"{block}{_NAMES[match[2]]}.weight"


def _add_config(writer: Any, config: dict[str, Any]) -> int:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise SystemExit("The GGUF writer does not know RoPE scaling. Use a SmolLM2 model.")
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    return head_dim


def _add_tokenizer(writer: Any, checkpoint: Checkpoint) -> None:
    """The peers get token ids and never tokenize, but they load no model without this."""
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()} | added
    ids = range(checkpoint.config["vocab_size"])
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([3 if index in added else 1 for index in ids])  # Control or normal.
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(checkpoint.config["eos_token_id"])
    writer.add_add_bos_token(False)
