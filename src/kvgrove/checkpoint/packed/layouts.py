"""How each scheme lays a matrix out in several tensors, and the checks that those fit together.

Every layout is read as unsigned codes with scales and zero points:
weight[n, k] = scale[n, group[k]] * (code[n, k] - zero[n, group[k]]). FP8 has no zero points, and
its codes stand for floats. N is the number of outputs, K of inputs, and G of groups.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint.packed.scheme import Grouping, Scheme
from kvgrove.checkpoint.tensor import Tensor, as_float32
from kvgrove.errors import ModelError

Array = NDArray[Any]
Shape = tuple[int, ...]
# Opens the tensor of this name, which must have one of these types. None if there is none.
Opener = Callable[[str, tuple[str, ...]], Tensor | None]

_FLOATS = ("f32", "bf16", "f16")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where outputs 0 to 7 of a word lie.
_LARGEST_SCALE = 65504 / 448  # GGUF's blocks have f16 scales.


class Layout(ABC):
    """The tensors of one matrix. Opening it checks their types and shapes."""

    shape: Shape  # [N, K], or [experts, N, K].
    grouping: Grouping
    codes: Tensor
    is_float = False
    _scales: Tensor
    _zeros: Tensor | None = None
    _groups: Tensor | None = None

    def __init__(self, name: str, scheme: Scheme, open_tensor: Opener) -> None:
        self.scheme, self._open_tensor = scheme, open_tensor
        self._name = name
        self._open(name.removesuffix("weight"))

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self._scales, self._zeros, self._groups) if each]

    def groups(self) -> NDArray[np.intp]:
        """The group of each input."""
        if self._groups is None:
            return np.arange(self.shape[-1]) // self.grouping.inputs
        groups, count = self._groups.read().ravel(), self._grid(self.grouping)[-1]
        if groups.min() < 0 or groups.max() >= count:
            raise _damaged(self._groups, f"has a group index outside 0 to {count - 1}")
        return groups.astype(np.intp)

    def scales(self) -> NDArray[np.float32]:
        """[..., N, G]."""
        stored = self._scales.read()
        with np.errstate(over="ignore"):  # A byte is a power of two.
            is_byte = stored.dtype == np.uint8
            scales = np.ldexp(np.float32(1), stored.astype(int) - 127) if is_byte else stored
        scales = as_float32(np.asarray(scales))
        if not (np.abs(scales) <= _LARGEST_SCALE).all():
            raise _damaged(self._scales, "has a scale that is not finite, or far too large")
        return self._by_output(scales)

    def zeros(self) -> Array:
        """[..., N, G], as int16."""
        middle = np.int16(1 << self.grouping.bits - 1)
        return np.broadcast_to(middle, (*self.shape[:-1], self._grid(self.grouping)[-1]))

    @abstractmethod
    def code_blocks(self, rows: int) -> Iterator[NDArray[np.uint8]]:
        """The codes, `rows` entries of the first axis at a time."""

    @abstractmethod
    def _open(self, module: str) -> None: ...

    @abstractmethod
    def _expected_shapes(self, grouping: Grouping) -> list[tuple[Tensor | None, Shape]]:
        """Set `shape` as it is under this grouping, and list the shape that each tensor needs."""

    def _by_output(self, grid: Array) -> Array:
        """From one value for each block of outputs to one for each output."""
        blocks = np.arange(self.shape[-2]) // self.grouping.outputs
        return grid.reshape(self._grid(self.grouping)).take(blocks, axis=-2)

    def _grid(self, grouping: Grouping) -> Shape:
        *stack, outputs, inputs = self.shape
        return *stack, -(-outputs // grouping.outputs), -(-inputs // grouping.inputs)

    def _required(self, name: str, types: tuple[str, ...], rank: int | None = None) -> Tensor:
        if (tensor := self._open_tensor(name, types)) is None:
            raise ModelError(
                f"Tensor {name!r} is missing, and the quantised {self._name!r} needs it. "
                "Download the model again."
            )
        if rank not in (None, len(tensor.shape)) or 0 in tensor.shape:
            raise _damaged(tensor, f"has the shape {list(tensor.shape)}")
        return tensor

    def _choose_grouping(self) -> None:
        """Take the scheme's grouping that fits the tensors, or else name one that does not fit."""
        misfits = []
        for grouping in self.scheme.groupings:
            expected = self._expected_shapes(grouping)
            wrong = [(t, shape) for t, shape in expected if t and _axes(t.shape) != _axes(shape)]
            if not wrong and (grouping.symmetric or self._zeros):
                self.grouping = grouping
                return
            misfits += wrong[:1]
        if not misfits:
            raise _damaged(self.codes, "lacks its zero points, or an entry in quantization_config")
        tensor, shape = misfits[0]
        raise _damaged(
            tensor,
            f"has the shape {list(tensor.shape)}, but quantization_config and "
            f"{self.codes.name!r} imply {list(shape)}",
        )


class GptqLayout(Layout):
    """`qweight` is [K, N], packed along K. `scales` and `qzeros` are [G, N], the latter packed."""

    def zeros(self) -> Array:
        assert self._zeros is not None
        bits, groups = self.grouping.bits, self._grid(self.grouping)[1]
        words = self._zeros.read().view("<u4").reshape(groups, -1)
        if self.scheme.lowers_zeros and self.scheme.borrows:
            words = words + np.uint32(0xFFFFFFFF // (2**bits - 1))  # 1 in each field.
        zeros = self._unpack_outputs(words).T.astype(np.int16)
        return zeros + (self.scheme.lowers_zeros and not self.scheme.borrows)

    def code_blocks(self, rows: int) -> Iterator[NDArray[np.uint8]]:
        words = self.codes.read()
        for at in range(0, self.shape[0], rows):
            yield _unpack(words[:, at : at + rows].T, self.grouping.bits, self.shape[1])

    def _open(self, module: str) -> None:
        self.codes = self._required(f"{module}qweight", ("i32",), 2)
        self._scales = self._required(f"{module}scales", _FLOATS, 2)
        self._zeros = self._required(f"{module}qzeros", ("i32",), 2)
        self._groups = self._open_tensor(f"{module}g_idx", ("i32", "i64"))
        if self._groups is None and self.scheme.act_order:
            self._required(f"{module}g_idx", ())
        self._choose_grouping()

    def _expected_shapes(self, grouping: Grouping) -> list[tuple[Tensor | None, Shape]]:
        self.shape = self._unpacked_shape(32 // grouping.bits)
        outputs, groups = self._grid(grouping)
        return [
            (self._scales, (groups, outputs)),
            (self._zeros, (groups, _words(outputs, grouping))),
            (self._groups, self.shape[1:]),
        ]

    def _unpacked_shape(self, codes_in_a_word: int) -> Shape:
        return self.codes.shape[1], self.codes.shape[0] * codes_in_a_word

    def _unpack_outputs(self, words: Array) -> Array:
        return _unpack(words, self.grouping.bits, self.shape[0])

    def _by_output(self, grid: Array) -> Array:
        return grid.reshape(-1, self.shape[0]).T


class AwqLayout(GptqLayout):
    """As GPTQ, but `qweight` is packed along N, and the nibbles of a word are interleaved."""

    def code_blocks(self, rows: int) -> Iterator[NDArray[np.uint8]]:
        words, step = self.codes.read(), -(-rows // 8)
        for at in range(0, words.shape[1], step):
            yield self._unpack_outputs(words[:, at : at + step]).T.copy()

    def _unpacked_shape(self, codes_in_a_word: int) -> Shape:
        return self.codes.shape[1] * codes_in_a_word, self.codes.shape[0]

    def _unpack_outputs(self, words: Array) -> Array:
        nibbles = _unpack(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(len(words), -1)


class WordLayout(Layout):
    """compressed-tensors' `weight_packed`: [N, K], packed along K. Zeros are packed along N."""

    def zeros(self) -> Array:
        if self._zeros is None:
            return super().zeros()
        stored = self._zeros.read()
        if self._zeros.dtype == "i8":  # Early releases, and a whole tensor's one zero point.
            return self._by_output(stored) + super().zeros()
        words = stored.reshape(_words(self.shape[0], self.grouping), -1).T
        return _unpack(words, self.grouping.bits, self.shape[0]).T.astype(np.int16)

    def code_blocks(self, rows: int) -> Iterator[NDArray[np.uint8]]:
        bits, inputs = self.grouping.bits, self.shape[1]
        return (_unpack(words, bits, inputs) for words in self.codes.blocks(rows))

    def _open(self, module: str) -> None:
        self.codes = self._required(f"{module}weight_packed", ("i32",), 2)
        self._scales = self._required(f"{module}weight_scale", _FLOATS)
        self._zeros = self._open_tensor(f"{module}weight_zero_point", ("i32", "i8"))
        self._groups = self._open_tensor(f"{module}weight_g_idx", ("i32", "i64"))
        if self._groups is None and self.scheme.act_order:
            self._required(f"{module}weight_g_idx", ())
        shape = self._required(f"{module}weight_shape", ("i64", "i32"), 1)
        if shape.shape != (2,) or (sizes := shape.read()).min() < 1:
            raise _damaged(shape, "holds no shape of a matrix")
        self.shape = tuple(sizes.tolist())
        self._choose_grouping()

    def _expected_shapes(self, grouping: Grouping) -> list[tuple[Tensor | None, Shape]]:
        (outputs, inputs), grid = self.shape, self._grid(grouping)
        is_packed = self._zeros is not None and self._zeros.dtype == "i32"
        return [
            (self.codes, (outputs, _words(inputs, grouping))),
            (self._scales, grid),
            (self._zeros, (_words(outputs, grouping), grid[1]) if is_packed else grid),
            (self._groups, (inputs,)),
        ]


class ByteLayout(Layout):
    """A `weight` of FP8 or int8 in its usual shape, with a scale for each block of it."""

    def zeros(self) -> Array:
        shifts = self._by_output(self._zeros.read()) if self._zeros else 0
        return super().zeros() + shifts

    def code_blocks(self, rows: int) -> Iterator[NDArray[np.uint8]]:
        for block in self.codes.blocks(rows):
            if not self.is_float:
                yield block.view(np.uint8) + np.uint8(1 << self.grouping.bits - 1)
            elif (block & 127).max() == 127:
                raise _damaged(self.codes, "holds NaN")
            else:
                yield block

    def _open(self, module: str) -> None:
        name = self._name
        self.codes = self._required(name, ("f8_e4m3", "i8"))
        self.shape, self.is_float = self.codes.shape, self.codes.dtype == "f8_e4m3"
        if len(self.shape) not in (2, 3):
            raise _damaged(self.codes, f"has the shape {list(self.shape)}")
        types = (*_FLOATS, "u8", "f8_e8m0")
        # In spite of its name, `weight_scale_inv` multiplies too.
        inverse = self._open_tensor(f"{name}_scale_inv", types)
        self._scales = inverse or self._required(f"{name}_scale", types)
        if not self.is_float:
            self._zeros = self._open_tensor(f"{name}_zero_point", ("i8",))
        self._groups = self._open_tensor(f"{name}_g_idx", ("i32", "i64"))
        self._choose_grouping()
        self.grouping = self.grouping._replace(bits=8)  # Four-bit codes may take a byte each.

    def _expected_shapes(self, grouping: Grouping) -> list[tuple[Tensor | None, Shape]]:
        grid = self._grid(grouping)
        return [(self._scales, grid), (self._zeros, grid), (self._groups, self.shape[-1:])]


def find_layouts(scheme: Scheme, types: Mapping[str, str]) -> dict[str, type[Layout]]:
    """The quantised matrices among tensors of these `types`, by their names as float weights."""
    words: dict[str, tuple[str, type[Layout]]] = {
        "gptq": (".qweight", GptqLayout),
        "awq": (".qweight", AwqLayout),
    }
    suffix, layout = words.get(scheme.method, (".weight_packed", WordLayout))
    found: dict[str, type[Layout]] = {}
    for name, dtype in types.items():
        if name.endswith(suffix):
            found[f"{name.removesuffix(suffix)}.weight"] = layout
        elif dtype in ("F8_E4M3", "I8") and name.endswith(("weight", "_proj")):
            found.setdefault(name, ByteLayout)
    return found


def _unpack(words: Array, bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` codes of each row of 32-bit words, lowest bits first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = packed.astype("<u2")
        packed = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return packed[:, :count]


def _words(count: int, grouping: Grouping) -> int:
    return -(-count * grouping.bits // 32)


def _axes(shape: Shape) -> Shape:
    """A shape without its axes of length 1, which writers keep or drop as they like."""
    return tuple(size for size in shape if size != 1)


def _damaged(tensor: Tensor, problem: str) -> ModelError:
    return ModelError(
        f"Tensor {tensor.name!r} in {tensor.file.path} {problem}. Download or quantise the model "
        "again."
    )
