"""A Llama with random weights, as files. Writing it takes no more than the disk does."""

import json
import math
from pathlib import Path

import numpy as np

from kvgrove.models import build_model, ops
from tests.support.tiny import write_tiny

_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
SHAPES = {
    "Llama-3-8B": (32, 4096, 14336, 32, 8, 128256),
    "Llama-3.2-1B": (16, 2048, 8192, 32, 8, 128256),
    "SmolLM2-135M": (30, 576, 1536, 9, 3, 49152),
    "toy": (1, 32, 32, 2, 1, 448),
}
_POOL = 1 << 22


def write_model(folder: Path, shape: str) -> None:
    """Every matrix is cut from one pool of random numbers, in runs that begin at random."""
    write_tiny(folder, layers=1, tied=False, positions=1 << 15)  # For its tokenizer and config.
    config = json.loads((folder / "config.json").read_bytes())
    config |= dict(zip(_FIELDS, SHAPES[shape], strict=True))
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    shapes: dict[str | None, tuple[int, ...]] = {}
    for op in build_model(config, (), None).ops:
        shapes |= {vector.name: (vector.size,) for vector in ops.vectors_of(op)}
        for matrix in ops.matrices_of(op):
            shapes |= {part.name: (part.size, matrix.in_features) for part in matrix.parts}
    header: dict[str | None, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name, sizes in shapes.items():
        offsets = [at, at := at + 2 * math.prod(sizes)]
        header[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    pool = _bf16(0.02 * random.standard_normal(2 * _POOL, np.float32))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for sizes in shapes.values():
            if len(sizes) == 1:
                file.write(_bf16(np.ones(sizes, np.float32)).data)
                continue
            for left in range(math.prod(sizes), 0, -_POOL):
                file.write(pool[random.integers(_POOL) :][: min(left, _POOL)].data)


def _bf16(values: np.ndarray) -> np.ndarray:
    return (values.view("<u4") >> 16).astype("<u2")
