"""Flattens a model and a list of its layers into what a backend runs: ops, buffers and state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from kvgrove.batch import Paged, Recurrent, StateLayout
from kvgrove.errors import InvalidRequest
from kvgrove.models import ops
from kvgrove.models.steering import Steering, check_steering


@dataclass(frozen=True)
class Instruction:
    """An op, with its buffers as numbers and its place in the state."""

    op: ops.Op
    buffers: Mapping[str, int]  # For each name that the op uses, but the logits.
    adds: bool  # To its output, which it otherwise replaces.
    # The entry of `Lowered.state` that it uses. An `Attend` that shares has its source's.
    slot: int | None = None


@dataclass(frozen=True)
class Lowered:
    """A flat list of instructions over numbered buffers, each of one width."""

    instructions: tuple[Instruction, ...]
    widths: tuple[int, ...]
    state: tuple[Paged | Recurrent | None, ...]  # For each layer of the list.
    layer_starts: tuple[int, ...]  # Each layer's first instruction, and then the closing's.

    @property
    def closing(self) -> tuple[Instruction, ...]:
        """The final norm and the head."""
        return self.instructions[self.layer_starts[-1] :]

    def layout(self, dtype: Literal["f16", "bf16"]) -> StateLayout:
        return StateLayout(self.state, dtype)

    def snapshot_offset(self, slot: int, name: str) -> int:
        """How many floats of a snapshot come before a layer's "conv" or "delta"."""
        shapes = self.layout("f16").snapshot_tensors()
        before = list(shapes).index(f"layers.{slot}.{name}")
        return sum(map(math.prod, list(shapes.values())[:before]))


def lower(
    model: ops.Model, layers: Sequence[int] | None = None, steering: Steering | None = None
) -> Lowered:
    """Lower `layers`, or else all. Each entry has state of its own, also where a layer repeats.

    A layer that shares keys and values reads those of the last entry before it that is its source.
    """
    layers = range(len(model.layers)) if layers is None else layers
    state = tuple(_state_of(model, layer) for layer in layers)
    buffers = _Buffers()
    instructions = [buffers.bind(op) for op in model.opening]
    starts: list[int] = []
    latest = {}
    check_steering(steering or {}, model.hidden_size)

    def reach_hidden_state() -> None:
        if steering and len(starts) in steering:
            instructions.append(buffers.bind(ops.Steer(steering[len(starts)])))
        starts.append(len(instructions))

    for slot, layer in enumerate(layers):
        reach_hidden_state()
        latest[layer] = slot
        for op in model.layers[layer]:
            source = op.shares if isinstance(op, ops.Attend) and op.shares is not None else layer
            if source not in latest:
                raise InvalidRequest(
                    f"Layer {layer} reads the keys and values of layer {source}. "
                    f"Put {source} before it in layers, or leave {layer} out."
                )
            stateful = isinstance(op, ops.Attend | ops.Conv | ops.DeltaNet)
            instructions.append(buffers.bind(op, latest[source] if stateful else None))
    if not any(isinstance(each, Paged) for each in state):
        attending = [i for i in range(len(model.layers)) if isinstance(_state_of(model, i), Paged)]
        raise InvalidRequest(
            f"layers must have one of the model's layers with attention, which are {attending}."
        )
    reach_hidden_state()
    instructions += map(buffers.bind, model.closing)
    widths = tuple(width for _, width in buffers.numbers)
    return Lowered(tuple(instructions), widths, state, tuple(starts))


def _state_of(model: ops.Model, layer: int) -> Paged | Recurrent | None:
    shapes: list[tuple[str, tuple[int, ...]]] = []
    for op in model.layers[layer]:
        if isinstance(op, ops.Attend) and op.keys is not None:
            return Paged(op.keys.size // op.head_dim, op.head_dim, _window_of(model, layer, op))
        if isinstance(op, ops.Conv):
            shapes.append(("conv", (op.taps - 1, op.input.size)))
        if isinstance(op, ops.DeltaNet):
            shapes.append(("delta", (op.value_heads, op.key_dim, op.value_dim)))
    return Recurrent(tuple(shapes)) if shapes else None


def _window_of(model: ops.Model, layer: int, own: ops.Attend) -> int:
    """How far back a layer's keys are read, by itself or by any that shares them. 0 is all."""
    later = (op for each in model.layers[layer:] for op in each if isinstance(op, ops.Attend))
    readers = [own, *(op for op in later if op.shares == layer)] if own.window else [own]
    window = max(op.window or model.context_size for op in readers)
    return window if window < model.context_size else 0


class _Buffers:
    """Numbers the buffers. A name that layers write at different widths is one buffer for each."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, int], int] = {}
        self._current: dict[str, int] = {}

    def bind(self, op: ops.Op, slot: int | None = None) -> Instruction:
        if isinstance(op, ops.Scale) or (isinstance(op, ops.Norm) and op.input == op.output):
            return Instruction(op, dict(self._current), adds=False)
        adds = isinstance(op, ops.Embed | ops.Norm) and op.add
        adds |= op.output == ops.RESIDUAL and not isinstance(op, ops.Embed)
        if op.output != ops.LOGITS:
            key = op.output, _output_width(op)
            self._current[op.output] = self.numbers.setdefault(key, len(self.numbers))
        return Instruction(op, dict(self._current), adds, slot)


def _output_width(op: ops.Op) -> int:
    match op:
        case ops.Embed():
            return op.table.in_features
        case ops.Norm():
            return op.groups * op.scale.size
        case ops.Linear():
            return op.matrix.out_features
        case ops.Gate() | ops.Conv():
            return op.input.size
        case ops.Steer():
            return len(op.vector)
        case ops.Rotary():
            return 2 * len(op.frequencies)
        case ops.Attend():
            return op.queries.size
        case ops.DeltaNet():
            return op.value_heads * op.value_dim
        case ops.Experts():
            return op.down.out_features
    raise TypeError(f"{type(op).__name__} has no output of its own.")
