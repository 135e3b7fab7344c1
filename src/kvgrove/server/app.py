"""Put the routes, the error handlers and the middleware together."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

import kvgrove
from kvgrove.server.middleware import Middleware
from kvgrove.server.routes import (
    about,
    cache,
    chat,
    completions,
    messages,
    page,
    responses,
    scoring,
    systemone,
)
from kvgrove.server.service import BaseService
from kvgrove.server.wire import Refusal, refusal_of_fields

Endpoint = Callable[..., Any]

_MODULES = (completions, chat, responses, messages, scoring, systemone, cache, about, page)
_ERRORS = {"description": 'A refusal: {"error": {"message", "type", "param", "code"}}.'}


def create_app(
    service: BaseService,
    stand_in: Callable[[Endpoint], Endpoint] = lambda own: own,
    lifespan: Any = None,
) -> FastAPI:
    """The server's application. `stand_in` may give a route another endpoint than its own."""
    app = FastAPI(
        title="kvgrove",
        version=kvgrove.__version__,
        docs_url=None,  # Both pages would load their scripts from the network.
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        responses={"4XX": _ERRORS},
        exception_handlers={HTTPException: _no_such_route, RequestValidationError: _bad_fields},
    )
    app.state.service = service
    app.router.route_class = _Route
    for route in (route for module in _MODULES for route in module.router.routes):
        assert isinstance(route, APIRoute)
        endpoint, methods, shown = (
            stand_in(route.endpoint),
            [*(route.methods or ())],
            route.include_in_schema,
        )
        app.add_api_route(route.path, endpoint, methods=methods, include_in_schema=shown)
    app.add_middleware(Middleware, service=service)
    if service.settings.api_keys:
        # A browser never adds the key by itself, so other sites' pages gain nothing from this.
        app.add_middleware(
            CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
        )
    return app


class _ParsedRequest(Request):
    async def json(self) -> Any:
        """What the middleware has parsed."""
        return self.scope.get("kvgrove.json")


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle = super().get_route_handler()

        async def handle_parsed(request: Request) -> Response:
            return await handle(_ParsedRequest(request.scope, request.receive))

        return handle_parsed


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']}. See /openapi.json."
    return Refusal(error.status_code, message, headers=error.headers).response(
        request.scope["path"]
    )


async def _bad_fields(request: Request, error: RequestValidationError) -> Response:
    given = dict(request.query_params) if request.method == "GET" else error.body
    return refusal_of_fields(error.errors(), given).response(request.scope["path"])
