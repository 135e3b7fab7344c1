"""State as transformers holds it. Only `exchange` imports this, and only when it is called."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache, DynamicCache

from kvgrove.batch import KvShape
from kvgrove.errors import InvalidRequest

_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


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


def export_cache(kv: NDArray[np.uint16], dtype: str) -> ExportedCache:
    """Widen to float32, which holds both 16-bit types exactly."""
    cache = ExportedCache()
    for index, layer in enumerate(torch.from_numpy(kv.view(np.int16)).view(_TYPES[dtype])):
        cache.update(layer[0:1].float(), layer[1:2].float(), index)
    return cache


def import_cache(past: Any, shape: KvShape, most_tokens: int) -> NDArray[np.uint16]:
    """Check `past` against the model, and round it to the engine's type."""
    length = _length_of(past, shape, most_tokens)
    kv = np.empty((shape.layers, 2, shape.heads, length, shape.head_dim), np.uint16)
    rounded = torch.from_numpy(kv.view(np.int16)).view(_TYPES[shape.dtype])
    expected = [1, shape.heads, length, shape.head_dim]
    for index, layer in enumerate(past.layers):
        for side, name in enumerate(("keys", "values")):
            tensor: Any = getattr(layer, name, None)
            # A static cache has room past its last token.
            found = list(tensor[..., :length, :].shape) if torch.is_tensor(tensor) else None
            if found != expected:
                raise InvalidRequest(
                    f"The {name} of layer {index} in past have the shape {found}, and this model "
                    f"needs {expected}: one sequence, with the state of every token."
                )
            rounded[index, side].copy_(tensor.detach()[0, :, :length])
        if not rounded[index].isfinite().all():
            raise InvalidRequest(
                f"Layer {index} of past holds values that are not finite in {shape.dtype}. "
                "Use engine.context(ids) to compute the state here."
            )
    return kv


def _length_of(past: Any, shape: KvShape, most_tokens: int) -> int:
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
    if len(past.layers) != shape.layers:
        raise InvalidRequest(
            f"past has {len(past.layers)} layers and this model has {shape.layers}. "
            "Load the model that computed it."
        )
    return length
