"""What the server sends: JSON, server-sent events and errors."""

import json
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse

from kvgrove.errors import CacheFull, ContextOverflow, InvalidRequest

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # What OpenAI sends for minus infinity, which JSON lacks.
END_OF_STREAM = "data: [DONE]\n\n"
PING = ": ping\n\n"  # A comment, which clients skip.

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}


class Refusal(Exception):
    """An answer other than success. `param` names the request's field that is at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        usual = "server_error" if status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(status, usual)
        self.error: Json = {"message": message, "type": kind, "param": param, "code": code}

    def response(self, path: str) -> Response:
        """The refusal in the shape of the API that `path` belongs to."""
        return json_response(self._body(path), self.status, self.headers)

    def event(self, path: str) -> str:
        """The refusal as the last event of a stream."""
        body = self._body(path)
        return event(body, body.get("type"))

    def _body(self, path: str) -> Json:
        if not path.startswith("/v1/messages"):
            return {"error": self.error}
        kind, message = _ANTHROPIC_TYPES.get(self.status, self.error["type"]), str(self)
        if self.error["code"] == "context_length_exceeded":
            message = f"prompt is too long. {message}"  # Anthropic's words, which clients look for.
        details = {"details": {"error_code": self.error["code"]}} if self.error["code"] else {}
        return {"type": "error", "error": {"type": kind, "message": message} | details}


def unsupported(param: str, reason: str) -> Refusal:
    message = f"Cannot honour '{param}': {reason}"
    return Refusal(400, message, param=param, code="unsupported_parameter")


def too_busy(message: str, code: str, seconds: float = 1) -> Refusal:
    return Refusal(429, message, code=code, headers={"Retry-After": str(math.ceil(seconds))})


def at_most(limit: int, amount: int, param: str, what: str) -> None:
    if amount > limit:
        message = f"This request has {amount:,} {what}, and the limit is {limit:,}."
        raise Refusal(400, f"{message} Send less at a time.", param=param, code="batch_too_large")


def refusal_for(error: Exception) -> Refusal:
    """Word any error for the client. One that is not the client's fault is logged instead."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextOverflow):
        return Refusal(400, str(error), code="context_length_exceeded")
    if isinstance(error, CacheFull):
        return Refusal(400, str(error), code="cache_full")
    if isinstance(error, InvalidRequest):
        return Refusal(400, str(error))
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return Refusal(500, "The server failed on this request. Its log has the cause.")


def finite(logprob: float) -> float:
    return float(logprob) if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(value), status, headers, media_type="application/json")


def event(value: Json, name: str | None = None) -> str:
    data = f"data: {_encode(value)}\n\n"
    return data if name is None else f"event: {name}\n{data}"


def event_stream(events: AsyncIterator[str], failure: Callable[[Refusal], str]) -> Response:
    """Stream `events`. The status line is gone by the time one fails, so `failure` ends them."""

    async def to_the_end() -> AsyncIterator[str]:
        try:
            async for text in events:
                yield text
        except Exception as error:
            yield failure(refusal_for(error))

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(to_the_end(), headers=headers, media_type="text/event-stream")


def _encode(value: object) -> str:
    # ASCII only: some clients would take U+2028 in a model's text for the end of a line.
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def refusal_of_fields(errors: Sequence[Any], body: object) -> Refusal:
    """Turn Pydantic's list of complaints into one refusal that names the field."""
    if not isinstance(body, dict):
        return Refusal(400, "The body must be a JSON object.", code="invalid_json")
    located = [(_path(error, body), error) for error in errors]
    # A union complains once for each of its members. The one that got furthest was meant.
    field = located[0][0][:1]
    path, error = max(
        (pair for pair in located if pair[0][:1] == field), key=lambda pair: len(pair[0])
    )
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    if error["type"] == "missing":
        message = f"The parameter '{param}' is missing."
        return Refusal(400, message, param=param, code="missing_required_parameter")
    wishes = dict.fromkeys(other["msg"] for place, other in located if place == path)
    wish = " or ".join(wishes).replace(" or Input should be ", " or ")
    return Refusal(400, f"Invalid '{param}': {wish}.", param=param, code="invalid_value")


def _path(error: Any, body: object) -> list[str | int]:
    """The error's place in `body`, without the names that Pydantic gives to members of a union."""
    path, value, steps = [], body, error["loc"][1:]
    for number, step in enumerate(steps, 1):
        in_list = isinstance(value, list) and isinstance(step, int)
        if in_list or (isinstance(value, dict) and step in value):
            path.append(step)
            value = value[step]  # type: ignore[index]
        elif error["type"] == "missing" and number == len(steps):
            path.append(step)
    return path
