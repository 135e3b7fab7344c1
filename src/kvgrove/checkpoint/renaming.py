"""Gives transformers' names to tensors that a training tool or MLX saved under others."""

import re
from collections.abc import Collection

# Where a family looks for its tensors: a bare decoder has no prefix, a multimodal model a long one.
ROOTS = ("model.", "", "language_model.model.", "model.language_model.")

_REWRITES = (
    # The wrappers of torch.compile, FSDP and activation checkpointing, at any depth.
    (r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    (r"(\.language_model){2,}\.", ".language_model."),
    # MLX's stacks of experts.
    (
        r"\.(?:switch_mlp|experts(?:\.switch_glu)?)\.(gate|up|down)_proj\.weight$",
        r".experts.\1_proj",
    ),
    (r"\.experts\.(gate|up|down)_proj\.bias$", r".experts.\1_proj_bias"),
)
_EMBEDDING = re.compile(r"(.*\.|)(?:embed_tokens|wte)\.weight")
_CONVOLUTIONS = ("conv1d.weight", "conv.conv.weight")
_NORMS_THAT_ADD_ONE = ("_layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")


def usual_names(stored: Collection[str]) -> dict[str, str]:
    """Map each tensor's usual name to its stored one. If two would clash, none is renamed."""
    names = list(stored)
    for pattern, replacement in _REWRITES:
        names = [re.sub(pattern, replacement, name) for name in names]
    prefix = _extra_prefix(names)
    renamed = {name.removeprefix(prefix): old for name, old in zip(names, stored, strict=True)}
    return renamed if len(renamed) == len(stored) else {name: name for name in stored}


def is_mlx_convolution(name: str, shape: tuple[int, ...]) -> bool:
    """Whether this is a filter as MLX saves it: [channels, taps, 1], not [channels, 1, taps]."""
    return name.endswith(_CONVOLUTIONS) and len(shape) == 3 and shape[1] > shape[2] == 1


def is_mlx_gain(name: str) -> bool:
    """Whether MLX adds 1 to this tensor when it saves a Qwen hybrid."""
    return name.endswith(_NORMS_THAT_ADD_ONE)


def _extra_prefix(names: Collection[str]) -> str:
    """What stands before the model's own root, such as "module." or "base_model.model."."""
    found = [match[1] for match in map(_EMBEDDING.fullmatch, names) if match]
    if len(found) != 1:
        return ""
    roots = (root for root in (*ROOTS, "transformer.") if f".{found[0]}".endswith(f".{root}"))
    return str(found[0].removesuffix(max(roots, key=len)))
