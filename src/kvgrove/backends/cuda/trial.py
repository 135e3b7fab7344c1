"""The check at load, which protects cards and Triton versions that nobody has tried.

It also compiles the kernels that the model needs. Triton keeps them on disk.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from kvgrove.backends.base import Backend
from kvgrove.backends.cpu.backend import CpuBackend, CpuModel
from kvgrove.backends.cuda.arena import Arena
from kvgrove.backends.cuda.backend import CudaBackend, CudaModel
from kvgrove.backends.cuda.kernels.linear import Finish, Operand, linear
from kvgrove.backends.cuda.plan import PLACE_BYTES, SEGMENT
from kvgrove.backends.cuda.tiles import SIZES
from kvgrove.backends.cuda.weights import Piece, Weights
from kvgrove.backends.quant_layout import dequantize
from kvgrove.batch import PAGE_SIZE, Asks, Batch, Extra, Scan
from kvgrove.checkpoint import open_checkpoint
from kvgrove.models import build_model, ops
from kvgrove.models.lowering import lower
from kvgrove.sampling import GREEDY

Floats = NDArray[np.float32]

_LENGTH = SEGMENT + 40
_NEAR = 0.05  # Of the largest result. Rounding to bf16 costs a tenth of it, and a fault all of it.
_PROBE = {
    **{"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True},
    **{"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2},
    **{"num_key_value_heads": 1, "max_position_embeddings": _LENGTH},
}


def unequal_way(shared: CudaModel, model: ops.Model) -> str | None:
    """The first way to compute a sequence that changes its bits, on one layer of each kind."""
    layers, length = _one_of_each(model, shared.weights), min(_LENGTH, model.context_size)
    layout = lower(model, layers).layout("bf16")
    size = (length + PAGE_SIZE) * layout.bytes_per_token + layout.snapshot_bytes + PLACE_BYTES
    arena = Arena(size, shared.card.device)
    tokens = np.arange(length) * 7919 % model.vocab_size
    cuts = sorted({min(length - 1, 13), max(length - 2, 0), length - 1} - {0})
    ways = [("in chunks and forks", shared.tiling, cuts)]
    sizes = SIZES if shared.tiling.size is None else [shared.tiling.size]
    ways += [(f"with tiles of size {s}", shared.tiling._replace(size=s), []) for s in sizes]
    found = set()
    label = "Compiling and checking kernels"
    for way, tiling, ends in tqdm(ways, label, leave=False, delay=2, disable=None):
        with closing(CudaBackend(replace(shared, tiling=tiling), arena, model, layers)) as backend:
            found |= {row.tobytes() for row in _last_logits(backend, tokens, ends)}
        if len(found) > 1:
            return str(way)
    return None


def wrong_part(shared: CudaModel) -> str | None:
    """The first part of the arithmetic that is far from what the CPU's kernels compute."""
    for what, ours, theirs in (*_quantized_products(shared), _probe(shared)):
        if np.isfinite(theirs).all() and not abs(ours - theirs).max() <= _NEAR * abs(theirs).max():
            return what
    return None


def _one_of_each(model: ops.Model, weights: Weights) -> list[int]:
    """Layers that between them launch every kernel of the model, and those that they read."""

    def kind(op: ops.Op) -> tuple[object, ...]:
        if isinstance(op, ops.Attend):
            return op.head_dim, op.window is None, op.rotary is None, op.keys is None
        matrices = [*ops.matrices_of(op)]
        kinds = (piece.kind for each in matrices for piece in weights.pieces[each])
        return type(op), any(each in weights.input_orders for each in matrices), *kinds

    firsts: dict[object, int] = {}
    for number, layer in enumerate(model.layers):
        firsts.setdefault(tuple(map(kind, layer)), number)
    chosen = set(firsts.values())
    attends = (op for n in chosen for op in model.layers[n] if isinstance(op, ops.Attend))
    return sorted(chosen | {op.shares for op in attends if op.shares is not None})


def _last_logits(backend: Backend, tokens: NDArray[np.int_], cuts: Sequence[int]) -> list[Floats]:
    """Compute `tokens` in chunks that end at `cuts`, and then a lone last token in forks too."""
    pages = np.arange(-(-len(tokens) // PAGE_SIZE), dtype=np.int32)

    def step(start: int, stop: int, copies: int, write_from: int) -> list[Floats]:
        scan = Scan(0 if start else -1, 0 if stop < len(tokens) else -1, stop)
        span = [start, stop - start, 1, write_from, len(pages), *scan]
        extras = dict.fromkeys(range(copies), Extra(logits=True))
        batch = Batch(
            np.tile(tokens[start:stop], copies).astype(np.int32),
            np.array([span] * copies, np.int32),
            np.tile(pages, copies),
            [],
            Asks([0] * copies, [*GREEDY] * copies, extras),
        )
        answers = backend.launch(batch)().answers.values()
        return [answer.logits.copy() for answer in answers if answer.logits is not None]

    for start, stop in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        last = step(start, stop, 1, start)
    if cuts:  # The second time, a graph runs it.
        last += [row for _ in range(2) for row in step(cuts[-1], len(tokens), 3, len(tokens))]
    return last


def _quantized_products(shared: CudaModel) -> Iterator[tuple[str, Floats, Floats]]:
    device = shared.card.device
    for kind, blocks in shared.weights.samples.items():
        values = dequantize(kind, blocks)
        piece = Piece(ops.Matrix((), values.shape[1]), range(len(values)), kind)
        piece.allocate(device)
        piece.write(np.arange(len(values)), blocks)
        x = np.random.default_rng(0).integers(-8, 9, (16, values.shape[1])).astype(np.float32)
        out = torch.zeros((len(x), len(values)), dtype=torch.float32, device=device)
        tile = shared.tiling.linear(len(x), len(values), quantized=True, gated=False)
        operand, rows = Operand(kind, piece.fields), torch.from_numpy(x).bfloat16().to(device)
        linear(rows, out, len(x), operand, None, Finish(), tile)
        yield f"a product with {kind.upper()} weights", out.cpu().numpy(), x @ values.T


def _probe(shared: CudaModel) -> tuple[str, Floats, Floats]:
    """The logits of a tiny random Llama, on the card and on the CPU."""
    config = {**_PROBE, "vocab_size": shared.work.logits.shape[1]}  # As the workspace has it.
    tokens = np.arange(_LENGTH) * 7919 % shared.work.logits.shape[1]
    with tempfile.TemporaryDirectory() as folder:
        model = _write_random(Path(folder), config)
        with open_checkpoint(folder) as checkpoint:
            on_cpu = CpuModel(model, checkpoint, threads=1, portable=True)
            weights = Weights(model, checkpoint, None)
            weights.read(checkpoint, shared.card, threads=1)
    arena = Arena(1 << 20, shared.card.device)
    with closing(CudaBackend(replace(shared, weights=weights), arena, model)) as ours:
        [found] = _last_logits(ours, tokens, [])
    with closing(CpuBackend(on_cpu, [0], 1 << 20)) as theirs:
        [expected] = _last_logits(theirs, tokens, [])
    return "a small Llama", found, expected


def _write_random(folder: Path, config: dict[str, object]) -> ops.Model:
    model, random = build_model(config, (), None), np.random.default_rng(0)
    tensors = {}
    for op in model.ops:
        for vector in ops.vectors_of(op):
            tensors[vector.name] = np.ones(vector.size, "<f2")
        for matrix in ops.matrices_of(op):
            for part in matrix.parts:
                steps = random.integers(-32, 33, (part.size, matrix.in_features), np.int8)
                tensors[part.name] = (steps / np.float32(96)).astype("<f2")
    header, at = {}, 0
    for name, values in tensors.items():
        offsets = [at, at := at + values.nbytes]
        header[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    parts = len(text).to_bytes(8, "little"), text, *(each.tobytes() for each in tensors.values())
    (folder / "model.safetensors").write_bytes(b"".join(parts))
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return model
