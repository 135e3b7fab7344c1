"""How kernels cut up their work on each kind of card.

Only `keys_in_block` and `part_depth` define bits.
"""

from typing import NamedTuple

_ROOMY = 160 << 10  # Data-centre cards have at least so much shared memory, and the others 99 KB.


class Tile(NamedTuple):
    """One program's part of a product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool = False  # The weights are the left operand.
    waits: bool = False  # For each step's product, before it decodes the next weights.
    apart: bool = False  # Where k is cut into parts, each part has a program of its own.


class Lines(NamedTuple):
    """One program's part of attention. A line is one head of one row."""

    lines: int
    warps: int
    stages: int


_DENSE = (Tile(16, 32, 128, 2, 5), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 8, 3))
_ROOMY_DENSE = (Tile(16, 32, 128, 2, 7), Tile(64, 64, 128, 4, 4), Tile(128, 256, 64, 8, 3))
# Decoded weights reach the tensor cores in an order of k that depends on the instruction. As the
# left operand, 64 or more at a time, they take the same instruction however few the rows are.
_QUANTIZED = (
    Tile(16, 64, 128, 4, 3, swap=True, apart=True),
    Tile(64, 64, 64, 4, 3, swap=True, apart=True),
    Tile(128, 128, 64, 8, 2, swap=True),
)
SIZES = range(3)


class Tiling(NamedTuple):
    """Chooses tiles for a card. With a `size`, one of `SIZES`, every step gets the same ones."""

    architecture: int
    shared_bytes: int
    processors: int
    size: int | None = None

    def linear(self, rows: int, outputs: int, quantized: bool, gated: bool) -> Tile:
        tiles = _QUANTIZED if quantized else _ROOMY_DENSE if self.shared_bytes >= _ROOMY else _DENSE
        size, large = self.size, tiles[2]
        if size is None:
            programs = rows * (outputs << gated) / (large.rows * large.columns)
            size = 0 if rows <= 32 else 2 if rows > 96 and programs >= 0.7 * self.processors else 1
        tile = tiles[size]
        if quantized:
            if gated and size == 0:  # So that two programs fit in 99 KB.
                tile = tile._replace(depth=64, stages=4)
            if gated and size == 2 and self.architecture != 90:  # Or it would spill registers.
                tile = tile._replace(columns=64, depth=128)
            # A wgmma reads decoded weights from registers, which Triton refills too early.
            return tile._replace(waits=self.architecture == 90)
        return tile._replace(columns=tile.columns // 2) if gated else tile

    def attention(self, head_dim: int) -> tuple[Lines, Lines]:
        """The tile for few lines, and the one for many."""
        if head_dim <= 64:
            tiles = Lines(16, 4, 3), Lines(64, 4, 3)
        elif head_dim <= 128:
            tiles = Lines(16, 4, 3), Lines(128, 8, 3)
        elif head_dim <= 256:
            tiles = Lines(16, 4, 2), Lines(32, 4, 2)
        else:
            tiles = Lines(16, 8, 1), Lines(16, 8, 1)
        return tiles if self.size is None else (tiles[self.size > 0], tiles[self.size > 0])


def part_depth(outputs: int, inputs: int) -> int:
    """How many values of k each part of a quantised product takes.

    A matrix with few outputs is cut into up to four parts, or decoding would leave most of a card
    idle.
    """
    return -(-inputs // 512) * 128 if outputs <= 8192 and inputs >= 512 else inputs


def keys_in_block(head_dim: int) -> int:
    """How many keys each update of a softmax takes: one page or two."""
    return 64 if head_dim <= 128 else 32
