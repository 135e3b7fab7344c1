"""Reads the vectors of `steer`, from a mapping or from a control vector in llama.cpp's format."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.gguf.header import read_header
from kvgrove.checkpoint.header import FormatError, read_into
from kvgrove.checks import refuse, unwrap, whole_number
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.files import open_regular

# The vector to add to each hidden state. 0 is the embeddings, and n the output of layer n - 1.
Steering = Mapping[int, NDArray[np.float32]]

_SCALED_PATH = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.DOTALL)
_DIRECTION = re.compile(r"direction\.([1-9]\d{0,8})", re.ASCII)


def read_steering(given: Any, layer_count: int) -> Steering:
    """Check the keyword `steer` for a variant of `layer_count` layers, and copy its vectors."""
    if isinstance(given, str | os.PathLike):
        given = _read_control_vector(os.fspath(given), layer_count)
    if not isinstance(given, Mapping):
        raise refuse("steer", given, "a dict from layer numbers to vectors, or a GGUF file's path")
    steering: dict[int, NDArray[np.float32]] = {}
    for key, values in given.items():
        number = whole_number("Each key of steer", key, -layer_count - 1, layer_count)
        number %= layer_count + 1
        if number in steering:
            raise InvalidRequest(f"steer has two vectors for the number {number}. Add them up.")
        steering[number] = _read_vector(f"steer[{key}]", values)
    return dict(sorted(steering.items()))


def follow_layers(steering: Steering, places: Sequence[int]) -> Steering:
    """The steering of a variant that runs these `places`. A vector stays after its layer."""
    sources = enumerate([0, *(place + 1 for place in places)])
    return {number: steering[source] for number, source in sources if source in steering}


def check_steering(steering: Steering, hidden_size: int) -> None:
    for number, vector in steering.items():
        if len(vector) != hidden_size:
            raise InvalidRequest(
                f"steer[{number}] has {len(vector)} values, but this model's hidden states have "
                f"{hidden_size}. Use a vector that was made for this model."
            )


def steering_digest(steering: Steering) -> str:
    fields = ((str(number), vector.tobytes()) for number, vector in steering.items())
    return digest(*(field for pair in fields for field in pair))


def _read_vector(name: str, given: Any) -> NDArray[np.float32]:
    try:
        values = np.array(unwrap(given))
    except ValueError:
        raise refuse(name, given, "a vector of numbers") from None
    if values.dtype.kind not in "fiu":
        raise refuse(name, given, "a vector of numbers")
    if values.ndim != 1:
        raise InvalidRequest(f"{name} must be one vector, but has the shape {list(values.shape)}.")
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise InvalidRequest(f"{name} has a value that is NaN, infinite or too large for float32.")
    return values.astype(np.float32)


def _read_control_vector(text: str, layer_count: int) -> dict[int, NDArray[np.float64]]:
    """Read "PATH" or "PATH:SCALE". llama.cpp adds `direction.N` to the output of layer N."""
    scaled = None if os.path.exists(text) else _SCALED_PATH.fullmatch(text)
    path = Path(os.path.expanduser(scaled[1] if scaled else text))
    scale, vectors = float(scaled[2]) if scaled else 1.0, {}
    try:
        with open_regular(path) as file:
            for name, entry in read_header(file).entries.items():
                direction = _DIRECTION.fullmatch(name)
                if direction is None or entry.dtype != "F32" or len(entry.shape) != 1:
                    raise FormatError(f"has the tensor {name[:200]!r}, which is no F32 direction.N")
                if int(direction[1]) >= layer_count:
                    raise FormatError(f"has {name}, but the last layer here is {layer_count - 1}")
                values = np.empty(entry.shape, "<f4")
                read_into(file, values.view(np.uint8).data, entry.start)
                vectors[int(direction[1]) + 1] = values.astype(np.float64) * scale
        if not vectors:
            raise FormatError("has no directions")
    except OSError as error:
        raise ModelError(f"Cannot read the control vector {path}: {error.strerror}.") from error
    except FormatError as error:
        raise ModelError(f"The control vector {path} {error}.") from error
    return vectors
