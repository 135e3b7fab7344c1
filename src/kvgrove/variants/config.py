"""Writes the config.json of a variant, and checks that it builds the variant's very ops."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvgrove.backends.base import Variant, describe_layers
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.models import build_model, ops
from kvgrove.models.layer_types import FULL, SLIDING
from kvgrove.models.lowering import lower

# In a tensor's name, what stands before the number of its layer, and that number.
LAYER_NAME = re.compile(r"([\w.]*?\b(?:layers|h)\.)(\d+)\.")

Layer = Sequence[ops.Op]


def variant_config(
    source: Mapping[str, Any], model: ops.Model, variant: Variant, names: Collection[str]
) -> dict[str, Any]:
    """The config under which the saved tensors `names` run as `variant` of `model` does.

    `source` is the config of `model`. Raises InvalidRequest if the family has no such config.
    """
    config = copy.deepcopy(dict(source))
    text = config.get("text_config") or config
    family, layers = model.settings["model_type"], [model.layers[n] for n in variant.layers]
    is_reordered = variant.layers != tuple(range(len(model.layers)))
    if is_reordered and model.settings.get("hidden_size_per_layer_input"):
        raise InvalidRequest(
            f"Other layers of this {family} model cannot be saved, since one table holds an "
            "embedding for each of its layers. Give layers= to load instead."
        )
    if is_reordered:
        text.update(_layer_fields(text, model, variant.layers))
    if variant.rope_scaling is not None:
        _set_rope(text, variant.rope_scaling)
    wanted = _describe_ops(model, variant.layers)
    # Some families refuse layer_types, so it is added only if the config is wrong without it.
    for extra in ({}, {"layer_types": [*map(_layer_type, layers)]}):
        text.update(extra)
        try:
            if _describe_ops(build_model(config, names, None), None) == wanted:
                return config
        except ModelError:
            continue
    scaled = "" if variant.rope_scaling is None else f" with rope_scaling {variant.rope_scaling}"
    raise InvalidRequest(
        f"The variant cannot be saved: no {family} config can express the layers "
        f"{describe_layers(variant.layers)}{scaled}. Give the variant's keywords to load instead."
    )


def _layer_fields(
    text: Mapping[str, Any], model: ops.Model, numbers: Sequence[int]
) -> dict[str, Any]:
    """The fields that say how many layers there are, and which kind stands where."""
    layers = [model.layers[number] for number in numbers]
    kinds, attentions = [*map(_layer_type, layers)], [*map(_attention, layers)]
    counts = {"n_layer", "num_hidden_layers"} & {*text, *model.settings}
    fields: dict[str, Any] = dict.fromkeys(counts, len(layers))
    if text.get("layer_types") is not None:
        fields["layer_types"] = kinds
    if text.get("full_attn_idxs") is not None:
        fields["full_attn_idxs"] = [place for place, kind in enumerate(kinds) if kind == FULL]
    if model.settings["model_type"] == "smollm3":
        fields["no_rope_layers"] = [int(bool(op and op.rotary)) for op in attentions]
    if "mlp_only_layers" in model.settings:
        dense = [place for place, layer in enumerate(layers) if not _has(layer, ops.Experts)]
        fields |= {"mlp_only_layers": dense, "decoder_sparse_step": 1}
    if text.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = sum(bool(op and not op.keys) for op in attentions)
    if text.get("per_layer_config"):
        own = {int(number): changes for number, changes in text["per_layer_config"].items()}
        fields["per_layer_config"] = {str(p): own[n] for p, n in enumerate(numbers) if n in own}
    return fields


def _set_rope(text: dict[str, Any], scaling: Mapping[str, Any]) -> None:
    """Replace the config's scaling, in the form that the config has. Its theta stays."""
    older, holder, key = text.pop("rope_scaling", None), text, "rope_parameters"
    if not text.get(key):
        key = "rope_scaling"
    elif FULL in text[key]:  # A scaling changes only Gemma's global layers.
        holder, key = text[key], FULL
    own = {**(holder.get(key) or {}), **(older or {})}
    kept = own.keys() & {"rope_theta", "partial_rotary_factor", "mrope_section"}
    holder[key] = {**{name: own[name] for name in sorted(kept)}, **scaling}


def _describe_ops(model: ops.Model, layers: Sequence[int] | None) -> list[tuple[str, int | None]]:
    """Each op of the layers and the state that it uses, without the numbers in tensors' names."""
    lowered, found = lower(model, layers), []
    for each in lowered.instructions[lowered.layer_starts[0] : lowered.layer_starts[-1]]:
        op = replace(each.op, shares=None) if isinstance(each.op, ops.Attend) else each.op
        found.append((LAYER_NAME.sub(r"\1", repr(op)), each.slot))
    return found


def _layer_type(layer: Layer) -> str:
    if attention := _attention(layer):
        return FULL if attention.window is None else SLIDING
    return "linear_attention" if _has(layer, ops.DeltaNet) else "conv"


def _attention(layer: Layer) -> ops.Attend | None:
    return next((op for op in layer if isinstance(op, ops.Attend)), None)


def _has(layer: Layer, kind: type) -> bool:
    return any(isinstance(op, kind) for op in layer)
