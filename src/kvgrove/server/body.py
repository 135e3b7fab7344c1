"""Read a request's body within the limits, and make sure that it is JSON we can handle."""

import asyncio
import json
import math
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from kvgrove.server.settings import Limits
from kvgrove.server.wire import Refusal

_CONTAINERS = (dict, list)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


async def read_body(headers: Headers, receive: Receive, limits: Limits) -> bytes:
    declared = headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared), limits)
    try:
        return await asyncio.wait_for(_read_parts(receive, limits), limits.stall_seconds)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {limits.stall_seconds:g} seconds."
        raise Refusal(408, message, headers={"Connection": "close"}) from None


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


async def _read_parts(receive: Receive, limits: Limits) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        _check_size(len(body), limits)
        if not message.get("more_body"):
            return bytes(body)


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        message = f"The body is larger than {limits.body_bytes:,} bytes. Send less at a time."
        raise Refusal(413, message, code="body_too_large")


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
