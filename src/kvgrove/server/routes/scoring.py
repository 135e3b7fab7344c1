"""`POST /v1/score` and `POST /v1/fill`: the library's calls, with the Python names as JSON."""

from collections import Counter
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Row, Scores
from kvgrove.frontend import check_lengths, score_quietly
from kvgrove.labels.templates.parse import Choice, parse_template
from kvgrove.server.dialects.chat import ChatMessages
from kvgrove.server.fields import Items, Prompts, RouteRequest, split_prompts
from kvgrove.server.prompts import Prompted
from kvgrove.server.service import CurrentCall
from kvgrove.server.settings import (
    FILL_BATCH,
    MAX_FIELDS,
    MAX_OPTIONS,
    MAX_RECORDS,
    MAX_SCORED,
    Limits,
)
from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Json, at_most, finite, json_response

router = APIRouter()

# A mean of larger numbers would not be a finite float.
Number = Annotated[int, Field(gt=-(2**63), lt=2**63)] | Annotated[float, Field(gt=-1e30, lt=1e30)]


class ScoreRequest(Prompted):
    computes = True

    prompt: Prompts | None = None  # type: ignore[assignment]
    options: Annotated[Items[str | Number], Field(min_length=1, max_length=MAX_OPTIONS)]
    end: str | None = None


class FillRequest(RouteRequest):
    template: str | ChatMessages
    records: Annotated[Items[dict[str, Any]], Field(max_length=MAX_RECORDS)]
    on_error: Literal["raise", "record"] = "raise"

    def places(self, queue: int) -> int:
        return max(1, min(len(self.records), FILL_BATCH, queue))

    def prefix(self, responses: ResponseStore) -> bytes:
        return str(self.template).encode()


@router.post("/v1/score")
async def score(request: ScoreRequest, call: CurrentCall) -> Response:
    """How likely each option is to follow the prompt. A list of prompts gets a list."""
    prompts, is_batch = split_prompts(request.prompt or "")
    at_most(MAX_SCORED, len(prompts) * len(request.options), "options", "prompts times options")
    length = sum(len(str(option)) + len(request.end or "") for option in request.options)
    at_most(call.service.limits.body_bytes, len(prompts) * length, "options", "characters scored")
    call.enter_queue(request.places(call.service.limits.queue))
    results = await call.run(
        lambda: score_quietly(
            call.engine, check_lengths(request.contexts(call)), request.options, end=request.end
        )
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

    batch = min(len(request.records), FILL_BATCH)

    def fill_rows() -> list[Json]:
        _check_growth(template, request.records, batch, call.service.limits)
        rows = call.engine.fill(
            template, request.records, scope=call.tenant.scope, on_error=request.on_error
        )
        filled = []
        for row in rows:
            call.check_connected()
            filled.append(_row(row))
        return filled

    call.enter_queue(request.places(call.service.limits.queue))
    rows = await call.run(fill_rows)
    for row in rows:
        call.tenant.count(row["prompt_tokens"], row["cached_tokens"])
    return json_response({"rows": rows})


def _check_growth(
    template: str | list[Json], records: list[Json], batch: int, limits: Limits
) -> None:
    """A template multiplies its records, so a small body could ask for any amount of memory."""
    texts = [template] if isinstance(template, str) else [turn["content"] for turn in template]
    braces = sum(text.replace("{{", "").count("{") for text in texts)
    at_most(MAX_FIELDS, braces, "template", "fields")
    fields = list(parse_template(template).fields())
    options = max((len(field.options) for field in fields if isinstance(field, Choice)), default=0)
    at_most(MAX_SCORED, batch * options, "template", "records of a batch times a slot's options")
    fixed, uses = sum(map(len, texts)), Counter(field.name for field in fields)
    values = (uses[name] * len(str(value)) for row in records for name, value in row.items())
    length = fixed * len(records) + sum(values)
    at_most(4 * limits.body_bytes, length, "records", "characters in all rows")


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
