"""`/v1/cache`: ask what a prompt would reuse, and keep one from eviction for a while."""

import math
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Explanation, frontend
from kvgrove.server.prompts import Prompted
from kvgrove.server.service import AnyCall, BaseCall, CurrentCall
from kvgrove.server.settings import MAX_PIN_SECONDS
from kvgrove.server.wire import Json, json_response

router = APIRouter()

ADVICE = {  # In place of the library's advice, which names Python's keywords.
    "retokenized": "End the shared part before a space or a line break.",
    "evicted": "To keep it, pin it at /v1/cache/pins, or start the server with more --memory.",
}


class PinRequest(Prompted):
    computes = True

    seconds: Annotated[float, Field(gt=0, le=MAX_PIN_SECONDS)] = 300


@router.post("/v1/cache/explain")
async def explain(request: Prompted, call: CurrentCall) -> Response:
    """How much of the prompt is cached, and why the match ends. Computes nothing."""
    explanation, _ = await call.run(
        lambda: frontend.explain_with(request.contexts(call)[0], ADVICE)
    )
    fields = explanation_fields(explanation)
    if not call.access.cached_text:  # The whole message quotes what other clients have sent.
        counts = fields["message"].partition("\n")[0]
        fields["message"] = f"{counts}\nTo see the text, send the server's token as the API key."
    return json_response(fields)


@router.post("/v1/cache/pins")
async def create_pin(request: PinRequest, call: CurrentCall) -> Response:
    """Compute the prompt, and keep it in memory for `seconds` or until the pin is deleted."""
    call.enter_queue(1)
    [context] = await call.run(lambda: frontend.check_lengths(request.contexts(call)))

    async def place() -> Callable[[], None]:
        return (await call.run(context.pin)).release

    page_bytes = frontend.page_bytes(call.engine)
    return await pin_within_budget(call, len(context), page_bytes, request.seconds, place)


async def pin_within_budget(
    call: BaseCall,
    tokens: int,
    page_bytes: int,
    seconds: float,
    place: Callable[[], Awaitable[Callable[[], None]]],
) -> Response:
    """Charge a pin to the tenant, and then `place` it, which gives the way to release it."""
    pins = call.tenant.pins
    # The most that it can hold: whole pages, none of them shared with another pin.
    pin_id = pins.reserve(math.ceil(tokens / frontend.PAGE_SIZE) * page_bytes, seconds)
    try:
        pins.hold(pin_id, await place(), seconds)
        call.check_connected()  # Nobody could delete a pin whose id was never read.
    except BaseException:
        pins.end(pin_id)
        raise
    return json_response({"id": pin_id, "prompt_tokens": tokens, "seconds": seconds})


@router.delete("/v1/cache/pins/{pin_id}")
async def delete_pin(pin_id: str, call: AnyCall) -> Response:
    await call.tenant.pins.end(pin_id)
    return json_response({"id": pin_id, "deleted": True})


def explanation_fields(explanation: Explanation) -> Json:
    return {
        "prompt_tokens": explanation.prompt_tokens,
        "cached_tokens": explanation.cached_tokens,
        "reason": explanation.reason,
        "message": str(explanation),
    }
