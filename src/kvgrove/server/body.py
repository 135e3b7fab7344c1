"""Read a request's body within the limits, and make sure that it is JSON we can handle."""

import asyncio
import contextlib
import json
import math
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from kvgrove.server.settings import Limits
from kvgrove.server.wire import Refusal, too_busy

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CONTAINERS = (dict, list)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


async def read_body(
    headers: Headers, receive: Receive, limits: Limits, make_room: Callable[[int], Awaitable[None]]
) -> bytes:
    """The body, decompressed. The rest of a large one stays unread until `make_room` returns."""
    declared = headers.get("content-length", "")
    most = int(declared) if declared.isdecimal() else limits.body_bytes
    _check_size(most, limits)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "zstd"):
        message = f"The Content-Encoding '{encoding}' is not supported. Use zstd, or none."
        raise Refusal(415, message)
    body = bytearray()
    has_more = await _read_past(limits.small_body_bytes, body, receive, limits)
    if encoding == "zstd" and not has_more and (small := _unpack(body, limits.small_body_bytes)):
        return small
    if encoding == "zstd" or len(body) > limits.small_body_bytes:
        try:
            size = limits.body_bytes if encoding == "zstd" else most
            await asyncio.wait_for(make_room(size), limits.stall_seconds)
        except asyncio.TimeoutError:
            raise too_busy("Too many large requests are running. Try again.", "too_busy") from None
    if has_more:
        await _read_past(limits.body_bytes, body, receive, limits)
    _check_size(len(body), limits)
    if encoding != "zstd":
        return bytes(body)
    if (whole := _unpack(body, limits.body_bytes)) is None:
        raise _too_large(limits)
    return whole


def parse_json(body: bytes, limits: Limits) -> object:
    """Refuse what Python's parser lets through, but no answer could quote: NaN, half characters."""
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, parse_float=_finite_number, parse_constant=_finite_number)
        _check_shape(value, limits)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise _too_deep(limits) from None
    except UnicodeEncodeError:
        message = "A string holds half of a surrogate pair. Send whole characters."
        raise Refusal(400, message, code="invalid_json") from None
    except ValueError as error:
        message = f"The body is not JSON in UTF-8: {error}."
        raise Refusal(400, message, code="invalid_json") from None
    return value


async def _read_past(size: int, body: bytearray, receive: Receive, limits: Limits) -> bool:
    """Add to `body` until it ends or is longer than `size`. Returns whether there is more."""

    async def read() -> bool:
        while len(body) <= size:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                return False
        return True

    try:
        return await asyncio.wait_for(read(), limits.stall_seconds)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {limits.stall_seconds:g} seconds."
        raise Refusal(408, message, headers={"Connection": "close"}) from None


def _unpack(packed: bytearray, most: int) -> bytes | None:
    """What zstd packed, or None if that is over `most` bytes."""
    try:
        body = zstd.ZstdDecompressor().decompress(packed, most + 1)
    except zstd.ZstdError as error:
        raise Refusal(400, f"The body is not in zstd: {error}.", code="invalid_json") from None
    return body if len(body) <= most else None


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise _too_large(limits)


def _too_large(limits: Limits) -> Refusal:
    message = f"The body is larger than {limits.body_bytes:,} bytes. Send less at a time."
    return Refusal(413, message, code="body_too_large")


def _finite_number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _check_shape(value: object, limits: Limits) -> None:
    """Validation runs on the event loop, and takes time for each object, list and key."""
    level, parts = [value], 0
    for _ in range(limits.nesting):
        parts += len(level) + sum(len(parent) for parent in level if isinstance(parent, dict))
        if parts > limits.json_parts:
            message = f"The JSON has more than {limits.json_parts:,} objects, lists and keys."
            raise Refusal(413, f"{message} Send less at a time.", code="body_too_large")
        level = [
            child
            for parent in level
            if isinstance(parent, _CONTAINERS)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        ]
        if not level:
            return
    raise _too_deep(limits)


def _too_deep(limits: Limits) -> Refusal:
    return Refusal(400, f"The JSON nests deeper than {limits.nesting} levels.", code="too_deep")


class ByteBudget:
    """Bytes that requests wait for, first come, first served. Used on the event loop only."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._turn, self._returned = asyncio.Lock(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        async with self._turn:
            while size > self._free:
                self._returned.clear()
                await self._returned.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._returned.set()
