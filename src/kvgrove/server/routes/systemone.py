"""`POST /v1/systemone`: `Engine.ask` in the wire format of TypeSafe's System One API."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Question, Scores
from kvgrove.errors import InvalidRequest
from kvgrove.frontend import ask_quietly
from kvgrove.server.fields import Items, RequestObject, RouteRequest
from kvgrove.server.service import CurrentCall
from kvgrove.server.settings import MAX_OPTIONS, MAX_QUESTIONS
from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Json, Refusal, at_most, json_response

router = APIRouter()

Content = str | dict[str, Any] | list[Any]

_CLIENTS_DEFAULT_MODEL = "jev-latest"  # typesafe-sdk sends it when its user names none.


class NoulQuestion(RequestObject):
    """Yes or no."""

    type: Literal["noul"]
    instructions: Content = ""
    criteria: dict[Literal["true", "false"], Content | None] = Field(default_factory=dict)

    def options(self) -> Mapping[Any, Content | None] | None:
        described = {True: self.criteria.get("true"), False: self.criteria.get("false")}
        return described if any(described.values()) else None

    def answer(self, scores: Scores) -> Json:
        return {"noul": scores.probs[True]}


class ChoiceQuestion(RequestObject):
    type: Literal["choice"]
    instructions: Content = ""
    criteria: Annotated[dict[str, Content | None], Field(min_length=1)]

    def options(self) -> Mapping[Any, Content | None]:
        return self.criteria

    def answer(self, scores: Scores) -> Json:
        missed = 1 - scores.probs[scores.best]
        confidence = _confidence(missed, 1 - 1 / len(self.criteria))
        return {"choice": scores.best, "confidence": confidence, "probabilities": scores.probs}


class ScoreQuestion(RequestObject):
    """A level from 0 up. `criteria` describes each."""

    type: Literal["score"]
    instructions: Content = ""
    criteria: Annotated[Items[Content], Field(min_length=1)]

    def options(self) -> Mapping[Any, Content | None]:
        return dict(enumerate(self.criteria))

    def answer(self, scores: Scores) -> Json:
        probs, middle = scores.probs, (len(self.criteria) - 1) / 2
        spread = sum(prob * abs(level - scores.best) for level, prob in probs.items())
        even_spread = sum(abs(level - middle) for level in probs) / len(probs)
        return {
            "score": scores.expected,
            "confidence": _confidence(spread, even_spread),
            "legend": self.options(),
            "probabilities": probs,
        }


AnyQuestion = Annotated[NoulQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class SystemOneRequest(RouteRequest):
    state: Content
    questions: Annotated[dict[str, AnyQuestion], Field(min_length=1, max_length=MAX_QUESTIONS)]

    def places(self, queue: int) -> int:
        return min(len(self.questions), queue)

    def prefix(self, responses: ResponseStore) -> bytes:
        return _text(self.state).encode()


@router.post("/v1/systemone")
async def systemone(request: SystemOneRequest, call: CurrentCall) -> Response:
    """Answer typed questions about `state`, which is computed once. Writes no text."""
    if request.model != _CLIENTS_DEFAULT_MODEL:
        call.service.check_model(request.model)
    asked, limits = request.questions, call.service.limits
    at_most(MAX_OPTIONS, sum(len(one.criteria) for one in asked.values()), "questions", "criteria")
    state = _text(request.state)
    if not state.strip():
        raise Refusal(400, "'state' is empty, so there is nothing to ask about.", param="state")
    characters = len(state) * len(asked)
    at_most(limits.body_bytes, characters, "state", "characters of state times questions")
    call.enter_queue(request.places(limits.queue))
    questions = {name: _question(name, one) for name, one in asked.items()}
    row = await call.run(lambda: ask_quietly(call.engine, state, questions, call.tenant.scope))
    call.tenant.count(row.prompt_tokens, row.cached_tokens)
    answers = {
        name: {"type": one.type} | one.answer(row.scores[name]) for name, one in asked.items()
    }
    own_tokens = sum(scores.prompt_tokens - row.prompt_tokens for scores in row.scores.values())
    usage = {"input_tokens": row.prompt_tokens + own_tokens, "output_tokens": 0}
    return json_response({"model": call.service.name, "answers": answers, "usage": usage})


def _question(name: str, asked: AnyQuestion) -> Question:
    text, options = _text(asked.instructions), asked.options()
    try:
        if options is None:
            return Question(text)
        return Question(
            text, {key: _text(about) if about else None for key, about in options.items()}
        )
    except InvalidRequest as error:
        raise Refusal(400, f"Question '{name}': {error}", param=f"questions.{name}") from None


def _text(content: Content) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _confidence(doubt: float, doubt_if_even: float) -> float:
    """1 without doubt, and 0 with as much as even odds have, as `transformers serve` has it."""
    return max(0.0, 1 - doubt / doubt_if_even) if doubt_if_even else 1.0
