"""Picks the few layers of a model that between them launch all of its kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kvgrove.checkpoint import Checkpoint
from kvgrove.models import ops
from kvgrove.models.tensors import read_vector

# How a matrix lies on the card: the type of each piece, and whether its inputs are permuted.
Storage = Callable[[ops.Matrix], object]

_WINDOW = 16  # So short that a window which is one token off shows.
_LARGEST_BIAS = 4.0


def sample_layers(model: ops.Model, storage: Storage) -> ops.Model:
    """A model of two layers or more, whose sliding windows are short enough to slide."""
    chosen, seen = set(range(min(2, len(model.layers)))), set[str]()
    for number, layer in enumerate(model.layers):
        if own := {describe(op, storage) for op in layer} - seen:
            seen |= own
            chosen.add(number)
    attends = [op for n in chosen for op in model.layers[n] if isinstance(op, ops.Attend)]
    numbers = sorted(chosen | {op.shares for op in attends if op.shares is not None})

    def adapted(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Attend) and op.shares is not None:
            op = replace(op, shares=numbers.index(op.shares))
        if isinstance(op, ops.Attend) and op.window and op.window < model.context_size:
            # Triton compiles anew for a number that is no multiple of 16, so keep the remainder.
            op = replace(op, window=min(op.window, _WINDOW + op.window % 16))
        return op

    layers = tuple(tuple(map(adapted, model.layers[number])) for number in numbers)
    return replace(model, layers=layers, settings={})


def with_small_biases(model: ops.Model, checkpoint: Checkpoint) -> ops.Model:
    """`model` with its products' large biases scaled down.

    Some keys have biases in the hundreds. Rounding those to bf16 would look like a fault.
    """

    def scaled(bias: ops.Vector) -> ops.Vector:
        excess = float(abs(read_vector(checkpoint, bias)).max()) / _LARGEST_BIAS
        return replace(bias, factor=bias.factor / max(excess, 1))

    def adapted(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Linear):
            return replace(op, biases=tuple(map(scaled, op.biases)))
        return op

    return replace(model, layers=tuple(tuple(map(adapted, layer)) for layer in model.layers))


def describe(op: ops.Op, storage: Storage) -> str:
    """An op's shapes, types and options, without what differs between layers of one kind."""
    fields = (part for name, field in vars(op).items() for part in _parts(name, field, storage))
    return repr((type(op).__name__, *fields))


def _parts(name: str, field: object, storage: Storage) -> Iterator[object]:
    if isinstance(field, ops.Matrix):
        yield [part.size for part in field.parts], replace(field, parts=()), storage(field)
    elif isinstance(field, ops.Vector | ops.Slice):
        yield field.size
    elif isinstance(field, tuple):
        yield len(field)
    elif isinstance(field, float) or name == "shares":
        yield field is None
    else:
        yield field
