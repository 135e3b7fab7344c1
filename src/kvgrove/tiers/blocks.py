"""How every tier names and packs state: in blocks of tokens, keyed by all that came before."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from blake3 import blake3

from kvgrove.checkpoint.fingerprint import digest

# Part of the stored format, and unrelated to the size of a page in memory.
BLOCK_TOKENS = 32

_TOKEN_BYTES = 4
_MAGIC = b"KVGBLK01"
# Magic, fingerprint, parent's key, first position, token count, tokens (padded with zeros).
_HEAD = struct.Struct(f"<8s32s32sII{BLOCK_TOKENS * _TOKEN_BYTES}s")
_CHECKSUM_BYTES = 32
SNAPSHOT_FLAG = 1 << 31  # Added to the first position, wherever that is stored.
HEAD_BYTES = _HEAD.size


@dataclass(slots=True)
class Block:
    """Up to BLOCK_TOKENS tokens from position `start`. Only a full block has children.

    Its state is its tokens' keys and values, or for a snapshot the recurrent state after them.
    """

    fingerprint: bytes
    parent: bytes
    start: int
    packed: bytes  # The tokens, as little-endian 32-bit integers.
    is_snapshot: bool = False
    key: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.key = blake3(self.parent + self.packed).digest()

    @property
    def count(self) -> int:
        return len(self.packed) // _TOKEN_BYTES

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def stored_start(self) -> int:
        return self.start + SNAPSHOT_FLAG * self.is_snapshot

    @property
    def tokens(self) -> tuple[int, ...]:
        return struct.unpack(f"<{self.count}I", self.packed)

    def sibling(self, packed: bytes) -> "Block":
        """The block with other tokens after the same prefix."""
        return Block(self.fingerprint, self.parent, self.start, packed, self.is_snapshot)

    def snapshot(self, stop: int) -> "Block":
        """The snapshot at position `stop` in this block. Its parent is one that no block has."""
        parent = blake3(b"snapshot" + self.parent).digest()
        packed = self.packed[: (stop - self.start) * _TOKEN_BYTES]
        return Block(self.fingerprint, parent, self.start, packed, is_snapshot=True)

    def shorter(self) -> list[bytes]:
        """The packed tokens of the siblings that this block makes redundant."""
        ends = range(_TOKEN_BYTES, 0 if self.is_snapshot else len(self.packed), _TOKEN_BYTES)
        return [self.packed[:end] for end in ends]

    def begins_with(self, packed: object) -> bool:
        """Whether `packed`, which a damaged tier may have given, is a start of these tokens."""
        if not isinstance(packed, bytes) or not packed or len(packed) % _TOKEN_BYTES:
            return False
        return self.packed.startswith(packed)

    def shared(self, other: "Block") -> int:
        """How many leading tokens two siblings have in common."""
        pairs = enumerate(zip(self.tokens, other.tokens, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(self.count, other.count))


def chain_of(fingerprint: str, scope: str | None, tokens: Sequence[int]) -> list[Block]:
    """Cut `tokens` into blocks. Each key covers the fingerprint, the scope and the whole prefix."""
    model = bytes.fromhex(fingerprint)
    scopes = () if scope is None else (scope,)
    parent = bytes.fromhex(digest("kvgrove-blocks-1", fingerprint, *scopes))
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    chain = []
    for start in range(0, len(tokens), BLOCK_TOKENS):
        run = packed[start * _TOKEN_BYTES : (start + BLOCK_TOKENS) * _TOKEN_BYTES]
        chain.append(Block(model, parent, start, run))
        parent = chain[-1].key
    return chain


def matched_tokens(chain: Sequence[Block], found: Sequence[Block]) -> int:
    """How many leading tokens of `chain` are in `found`, which a tier's `match` returned."""
    return found[-1].start + found[-1].shared(chain[len(found) - 1]) if found else 0


def seal(block: Block, state: bytes | memoryview) -> bytes:
    """Pack a block's state into a record that says what it is and shows any damage."""
    head = _head_of(block)
    return b"".join((head, state, blake3(head).update(state).digest()))


def unseal(block: Block, record: bytes) -> memoryview | None:
    """The state in `record`, or None unless it is whole and belongs to `block`."""
    body = memoryview(record)[:-_CHECKSUM_BYTES]
    if body[:HEAD_BYTES] != _head_of(block) or blake3(body).digest() != record[-_CHECKSUM_BYTES:]:
        return None
    return body[HEAD_BYTES:]


def record_size(state_bytes: int) -> int:
    return HEAD_BYTES + state_bytes + _CHECKSUM_BYTES


def block_in(record: bytes) -> Block | None:
    """The block that a record claims to hold. Its first HEAD_BYTES are enough."""
    if len(record) < HEAD_BYTES:
        return None
    magic, fingerprint, parent, start, count, padded = _HEAD.unpack_from(record)
    if magic != _MAGIC or not 0 < count <= BLOCK_TOKENS:
        return None
    packed = padded[: count * _TOKEN_BYTES]
    return Block(fingerprint, parent, start % SNAPSHOT_FLAG, packed, start >= SNAPSHOT_FLAG)


def _head_of(block: Block) -> bytes:
    fields = (block.fingerprint, block.parent, block.stored_start, block.count, block.packed)
    return _HEAD.pack(_MAGIC, *fields)
