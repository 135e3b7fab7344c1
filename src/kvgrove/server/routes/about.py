"""Routes that compute nothing: the model's name and tokenizer, health and metrics."""

from datetime import date

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from kvgrove import frontend
from kvgrove.errors import Error
from kvgrove.server.fields import Items, RouteRequest
from kvgrove.server.metrics import tenant_metrics
from kvgrove.server.service import CurrentCall, Service
from kvgrove.server.wire import Json, Refusal, json_response

router = APIRouter()


class TokenizeRequest(RouteRequest):
    computes = False

    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(RouteRequest):
    computes = False

    tokens: Items[int]


@router.get("/v1/models")
async def list_models(call: CurrentCall) -> Response:
    models = [_model(call.service, name) for name in call.service.names]
    # System One's clients read `models`. Like `created`, the date is that of the server's start.
    since = date.fromtimestamp(call.service.started).isoformat()
    cards = [
        {"name": name, "description": "", "release_date": since} for name in call.service.names
    ]
    return json_response({"object": "list", "data": models, "models": cards})


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, call: CurrentCall) -> Response:
    call.service.check_model(model)
    return json_response(_model(call.service, model or call.service.name))


@router.get("/health")
async def health(request: Request) -> Response:
    """Answers without a key, and without waiting for the engine."""
    try:
        frontend.check_open(request.app.state.service.engine)
    except Error as error:
        raise Refusal(503, str(error)) from None
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(call: CurrentCall) -> Response:
    if not call.access.totals:
        return Response(tenant_metrics(call.tenant), media_type=CONTENT_TYPE_LATEST)
    return Response(await call.run(call.service.metrics.render), media_type=CONTENT_TYPE_LATEST)


@router.get("/tokenizer_info")
async def tokenizer_info(call: CurrentCall) -> Response:
    """With `/tokenize` and `/detokenize`, this is what lm-eval's remote tokenizer calls."""
    tokenizer = call.service.tokenizer
    names = {name: tokenizer.names.get(name) for name in ("bos_token", "eos_token", "pad_token")}
    return json_response(names | {"chat_template": tokenizer.chat_templates.get("default")})


@router.post("/tokenize")
async def tokenize(request: TokenizeRequest, call: CurrentCall) -> Response:
    call.service.check_model(request.model)
    call.enter_queue(1)

    def encode() -> Response:
        call.service.check_token_count(request.prompt, "prompt")
        ids = call.engine.tokenize(request.prompt, request.add_special_tokens)
        call.service.check_token_count(ids, "prompt")
        return json_response({"tokens": ids, "count": len(ids)})

    return await call.run(encode)


@router.post("/detokenize")
async def detokenize(request: DetokenizeRequest, call: CurrentCall) -> Response:
    call.service.check_model(request.model)
    call.service.check_token_count(request.tokens, "tokens")
    call.enter_queue(1)
    return json_response({"prompt": await call.run(lambda: call.engine.detokenize(request.tokens))})


def _model(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "kvgrove",
        "max_model_len": service.engine.context_size,  # Front ends read this name.
    }
