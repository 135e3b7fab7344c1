"""The shared tier: a value per block in Valkey or Redis, and a sorted set of each one's children.

The server may evict any key at any time, and other processes write too. So nothing here is a
transaction, and a set is only a hint, which is checked against the values.
"""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvgrove.errors import InvalidRequest
from kvgrove.tiers.blocks import Block
from kvgrove.tiers.tier import Write
from kvgrove.tiers.valkey.address import Address
from kvgrove.tiers.valkey.connection import Command, Connection, Misconfigured

# A later format takes another prefix, so that releases can share a server.
_PREFIX = "kvgrove:v1"
# With an expiry, a server whose policy is volatile-lru can evict our keys too.
_LIFE_SECONDS = 7 * 24 * 3600
_RENEW_UNDER_SECONDS = 6 * 24 * 3600
_ABSENT = -2  # As the answer to TTL.
_NEIGHBOURS = 4
_SAMPLES = 3  # More are checked than added, so the members of evicted blocks cannot pile up.


class ValkeyTier:
    """A `Tier` whose size is the server's `maxmemory`."""

    def __init__(self, address: Address) -> None:
        self._connection = Connection(address)

    def match(self, chain: Sequence[Block]) -> list[Block]:
        lives = self._lives(chain)
        found = list(chain[: lives.index(_ABSENT) if _ABSENT in lives else len(chain)])
        if len(found) < len(chain) and (closest := self._closest(chain[len(found)])):
            lives[len(found)] = closest[1]
            found.append(closest[0])
        self._renew(found, lives)
        return found

    def starts_of(self, blocks: Sequence[Block]) -> list[Block]:
        # A start sorts between the first token alone and the whole.
        ranges = [
            ("ZRANGEBYLEX", _siblings(b), b"[" + b.packed[:4], b"[" + b.packed) for b in blocks
        ]
        listed = [
            member
            for block, reply in zip(blocks, self._connection.send(ranges), strict=True)
            for member in _members(block, reply)
            if block.begins_with(member.packed)
        ]
        self._renew(listed, lives := self._lives(listed))
        return [block for block, life in zip(listed, lives, strict=True) if life != _ABSENT]

    def read(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[bytes | None]:
        # One byte too many shows a value that is too long, and does not fetch it all.
        pairs = zip(blocks, sizes, strict=True)
        commands = [("GETRANGE", _value(block), 0, size) for block, size in pairs]
        replies = self._connection.send(commands, sum(sizes))
        return [b"" if _is_wrong_type(reply) else reply or None for reply in _check(replies)]

    def write(self, writes: Sequence[Write]) -> None:
        for write in writes:
            self._write(*write)

    def discard(self, block: Block) -> None:
        _check(self._connection.send(_removal([block])))

    def shrink(self) -> bool:
        return False  # The server evicts.

    def close(self) -> None:
        self._connection.close()

    def _write(self, chain: Sequence[Block], records: Mapping[bytes, bytes]) -> None:
        blocks = [block for block in chain if block.key in records]
        touch: Command = ("TOUCH", *_names(chain))
        if not blocks:
            _check(self._connection.send([touch]))
            return
        first = blocks[0]  # The parents of the others are new too, and have no other children.
        _, sample, *sizes = self._connection.send(
            [
                touch,
                ("ZRANDMEMBER", _siblings(first), _SAMPLES),
                *(("STRLEN", _value(block)) for block in blocks),
            ]
        )
        commands: list[Command] = []
        if _is_wrong_type(sample):
            commands.append(("DEL", _siblings(first)))
        for block, size in zip(blocks, sizes, strict=True):
            # It is there if another process came first, or only an earlier block was evicted.
            if size != len(records[block.key]):
                commands.append(("SET", _value(block), records[block.key], "EX", _LIFE_SECONDS))
            commands.append(("ZADD", _siblings(block), 0, block.packed))
            commands.append(("EXPIRE", _siblings(block), _LIFE_SECONDS))
        _check(self._connection.send(commands, sum(map(len, records.values()))))
        self._tidy(first, _members(first, sample))

    def _renew(self, blocks: Sequence[Block], lives: Sequence[int]) -> None:
        pairs = zip(blocks, lives, strict=False)
        aged = [block for block, life in pairs if life < _RENEW_UNDER_SECONDS]
        self._connection.send([("EXPIRE", name, _LIFE_SECONDS) for name in _names(aged)])

    def _lives(self, blocks: Sequence[Block]) -> list[int]:
        """The seconds that each has left."""
        return _check(self._connection.send([("TTL", _value(block)) for block in blocks]))

    def _closest(self, block: Block) -> tuple[Block, int] | None:
        """The stored sibling that shares the longest start with `block`, and its life."""
        name, limit = _siblings(block), ("LIMIT", 0, _NEIGHBOURS)
        after, before = self._connection.send(
            [
                ("ZRANGEBYLEX", name, b"[" + block.packed, "+", *limit),
                ("ZREVRANGEBYLEX", name, b"(" + block.packed, "-", *limit),
            ]
        )
        alike = list(filter(block.shared, _members(block, after) + _members(block, before)))
        pairs = zip(alike, self._lives(alike), strict=True)
        stored = (pair for pair in pairs if pair[1] != _ABSENT)
        return max(stored, key=lambda pair: block.shared(pair[0]), default=None)

    def _tidy(self, new: Block, sample: Sequence[Block]) -> None:
        """Remove the siblings that `new` makes redundant, and members whose value is gone."""
        if not sample:
            return
        pairs = zip(sample, self._lives(sample), strict=True)
        commands = _removal([new.sibling(packed) for packed in new.shorter()])
        if gone := [block.packed for block, life in pairs if life == _ABSENT]:
            commands.append(("ZREM", _siblings(new), *gone))
        self._connection.send(commands)


def check_server(address: Address) -> None:
    """Raise InvalidRequest if the settings can never work, or OSError if it is out of reach."""
    with contextlib.closing(Connection(address)) as connection:
        try:
            # A cluster refuses this, since the two keys belong to different slots.
            (reply,) = connection.send([("EXISTS", f"{_PREFIX}:a", f"{_PREFIX}:b")])
        except Misconfigured as error:
            reply = error
    if not isinstance(reply, OSError):
        return
    if str(reply).startswith(("CROSSSLOT", "MOVED", "CLUSTERDOWN")):
        raise InvalidRequest(
            f"The server at {address.place} is in cluster mode, which cache_url does not support. "
            "Give a single server."
        )
    is_barred = "permission" in str(reply) or str(reply).startswith("DENIED")
    if not isinstance(reply, Misconfigured) and not is_barred:
        raise reply
    raise InvalidRequest(
        f"The shared store at {address.place} cannot be used ({reply}). Check the user, password, "
        "port, database and certificates in cache_url."
    )


def _value(block: Block) -> str:
    return f"{_PREFIX}:block:{block.key.hex()}"


def _siblings(block: Block) -> str:
    return f"{_PREFIX}:children:{block.parent.hex()}"


def _names(blocks: Sequence[Block]) -> Iterable[str]:
    return itertools.chain(map(_value, blocks), map(_siblings, blocks))


def _members(block: Block, reply: object) -> list[Block]:
    """The siblings of `block` that a reply lists. A damaged set lists none."""
    members = reply if isinstance(reply, list) else []
    return [block.sibling(packed) for packed in members if packed and len(packed) % 4 == 0]


def _removal(siblings: Sequence[Block]) -> list[Command]:
    if not siblings:
        return []
    members = (block.packed for block in siblings)
    return [("DEL", *map(_value, siblings)), ("ZREM", _siblings(siblings[0]), *members)]


def _is_wrong_type(reply: object) -> bool:
    return isinstance(reply, OSError) and str(reply).startswith("WRONGTYPE")


def _check(replies: list[Any]) -> list[Any]:
    """Raise the first refusal. A key of the wrong type is damage, and no fault of the server."""
    for reply in replies:
        if isinstance(reply, OSError) and not _is_wrong_type(reply):
            raise reply
    return replies
