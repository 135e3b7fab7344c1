"""`POST /v1/score` and `POST /v1/fill`: the library's calls, with the Python names as JSON."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove.api.fill import Row
from kvgrove.api.scores import Scores, score_quietly
from kvgrove.server.fields import ForModel, Messages, Prompts, split_prompts
from kvgrove.server.prompts import Prompted
from kvgrove.server.service import CurrentCall
from kvgrove.server.settings import MAX_OPTIONS, MAX_RECORDS
from kvgrove.server.wire import Json, Refusal, finite, json_response

router = APIRouter()

# A mean of larger numbers would not be a finite float.
Number = Annotated[int, Field(gt=-(2**63), lt=2**63)] | Annotated[float, Field(gt=-1e30, lt=1e30)]


class ScoreRequest(Prompted):
    prompt: Prompts | None = None  # type: ignore[assignment]
    options: Annotated[list[str | Number], Field(min_length=1, max_length=MAX_OPTIONS)]
    end: str | None = None


class FillRequest(ForModel):
    template: str | Messages
    records: Annotated[list[dict[str, Any]], Field(max_length=MAX_RECORDS)]
    on_error: Literal["raise", "record"] = "raise"


@router.post("/v1/score")
async def score(request: ScoreRequest, call: CurrentCall) -> Response:
    """How likely each option is to follow the prompt. A list of prompts gets a list."""
    prompts, is_batch = split_prompts(request.prompt or "")
    if len(prompts) * len(request.options) > 16 * MAX_OPTIONS:
        message = f"Prompts times options may be {16 * MAX_OPTIONS:,}. Send fewer at a time."
        raise Refusal(400, message, param="options", code="batch_too_large")
    call.enter_queue(len(prompts))
    results = await call.run(
        lambda: score_quietly(call.engine, request.contexts(call), request.options, end=request.end)
    )
    for result in results:
        call.tenant.count(result.scores.prompt_tokens, result.scores.cached_tokens)
    answers = [_scores(result.scores) | {"warning": result.warning} for result in results]
    return json_response(answers if is_batch else answers[0])


@router.post("/v1/fill")
async def fill(request: FillRequest, call: CurrentCall) -> Response:
    """Run each record through the template. The rows come back in the same order."""
    call.service.check_model(request.model)
    given = request.template
    template = given if isinstance(given, str) else [message.for_template() for message in given]

    def fill_rows() -> list[Json]:
        rows = call.engine.fill(
            template, request.records, scope=call.tenant.scope, on_error=request.on_error
        )
        filled = []
        for row in rows:
            call.check_connected()
            filled.append(_row(row))
        return filled

    # The library takes the records a batch at a time, so no more than that is ever in flight.
    call.enter_queue(max(1, min(len(request.records), 64, call.service.limits.queue)))
    rows = await call.run(fill_rows)
    for row in rows:
        call.tenant.count(row["prompt_tokens"], row["cached_tokens"])
    return json_response({"rows": rows})


def _scores(scores: Scores) -> Json:
    return {
        "probs": {str(option): prob for option, prob in scores.probs.items()},
        "best": scores.best,
        "expected": scores.expected,
        "logprobs": {str(option): finite(value) for option, value in scores.logprobs.items()},
        "mass": scores.mass,
        "prompt_tokens": scores.prompt_tokens,
        "cached_tokens": scores.cached_tokens,
    }


def _row(row: Row) -> Json:
    return {
        "values": row.values,
        "scores": {name: _scores(scores) for name, scores in row.scores.items()},
        "text": row.text,
        "prompt_tokens": row.prompt_tokens,
        "cached_tokens": row.cached_tokens,
        "error": None if row.error is None else str(row.error),
    }
