"""State as transformers holds it. This serves every backend, and is imported when first used."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache, DynamicCache

from kvgrove.batch import StateLayout
from kvgrove.errors import InvalidRequest

_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}

Centers = Mapping[int, NDArray[np.float32]]  # See `CenteringBackend`.


class ExportedCache(DynamicCache):  # type: ignore[misc]
    """A `DynamicCache` that takes on the dtype and the device of the model that extends it."""

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self.get_seq_length(layer_idx):
            layer = self.layers[layer_idx]
            layer.keys, layer.values = layer.keys.to(key_states), layer.values.to(value_states)
            layer.device = key_states.device
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


def export_cache(state: memoryview, layout: StateLayout, centers: Centers) -> ExportedCache:
    """Widen to float32, which holds both 16-bit types exactly."""
    cache = ExportedCache()
    for index, (keys, values) in enumerate(_by_layer(state, layout)):
        if index in centers:
            keys = keys + torch.from_numpy(centers[index])
        cache.update(keys.float(), values.float(), index)
    return cache


def import_cache(past: Any, layout: StateLayout, most_tokens: int, centers: Centers) -> memoryview:
    """Check `past` against the model, and round it to the engine's type."""
    length = _length_of(past, layout, most_tokens)
    state = np.empty(length * layout.bytes_per_token, np.uint8).data
    for index, (layer, sides) in enumerate(zip(past.layers, _by_layer(state, layout), strict=True)):
        for name, rounded in zip(("keys", "values"), sides, strict=True):
            tensor: Any = getattr(layer, name, None)
            # A static cache has room past its last token.
            found = list(tensor[..., :length, :].shape) if torch.is_tensor(tensor) else None
            if found != list(rounded.shape):
                raise InvalidRequest(
                    f"The {name} of layer {index} in past have the shape {found}, and this model "
                    f"needs {list(rounded.shape)}: one sequence, with the state of every token."
                )
            tensor = tensor.detach()[:, :, :length]
            if name == "keys" and index in centers:
                tensor = tensor.cpu() - torch.from_numpy(centers[index][:, :length])
            rounded.copy_(tensor)
        if not all(rounded.isfinite().all() for rounded in sides):
            raise InvalidRequest(
                f"Layer {index} of past holds values that are not finite in {layout.dtype}. "
                "Use engine.context(ids) to compute the state here."
            )
    return state


def _by_layer(state: memoryview, layout: StateLayout) -> list[tuple[Any, Any]]:
    """Views of each layer's keys and values."""
    shapes = layout.tensors(len(state) // layout.bytes_per_token).values()
    parts = torch.frombuffer(state, dtype=_TYPES[layout.dtype]).split([*map(math.prod, shapes)])
    views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return list(zip(views[::2], views[1::2], strict=True))


def _length_of(past: Any, layout: StateLayout, most_tokens: int) -> int:
    if not isinstance(past, Cache) or not hasattr(past, "layers"):
        raise InvalidRequest(
            f"past must be a transformers Cache, such as output.past_key_values, "
            f"not {type(past).__name__}."
        )
    length = int(past.get_seq_length())
    if not 0 < length <= most_tokens:
        raise InvalidRequest(
            f"past holds {length} tokens and ids has {most_tokens}. Give all the ids that past was "
            "computed from, with use_cache=True."
        )
    if len(past.layers) != len(layout.layers):
        raise InvalidRequest(
            f"past has {len(past.layers)} layers and this model has {len(layout.layers)}. "
            "Load the model that computed it."
        )
    return length
