"""The front of several replicas. It keeps keys, limits and stored responses, and relays work."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import get_type_hints

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.responses import Response, StreamingResponse
from starlette.types import Message

from kvgrove.cluster.serve import pins, reports
from kvgrove.cluster.serve.fleet import Fleet, Transport, unavailable
from kvgrove.cluster.serve.replica import PromptCounts, Relayed, ReplicaRequest
from kvgrove.server.app import Endpoint, create_app
from kvgrove.server.fields import RouteRequest
from kvgrove.server.metrics import tenant_metrics
from kvgrove.server.routes import about, cache, page, responses
from kvgrove.server.service import AnyCall, BaseCall, BaseService
from kvgrove.server.settings import Settings
from kvgrove.server.stored import StoredResponse
from kvgrove.server.wire import Refusal, event, json_response, refusal_for

_NEED_NO_ENGINE = (
    *(page.index, page.script, page.style),
    *(responses.retrieve_response, responses.delete_response, cache.delete_pin),
)


class Front(BaseService):
    def __init__(self, transport: Transport, settings: Settings) -> None:
        super().__init__(settings)
        self.fleet = Fleet(transport, self.limits.stall_seconds)
        self._requests: Counter[tuple[str, int]] = Counter()

    def count_request(self, route: str, status: int) -> None:
        self._requests[route, status] += 1

    def create_app(self) -> FastAPI:
        """Every route of the single server. Those that are not named here go to a replica."""
        handlers: dict[Endpoint, Endpoint] = {
            **{endpoint: endpoint for endpoint in _NEED_NO_ENGINE},
            about.health: self._health,
            about.metrics: self._metrics,
            page.state: self._page_state,
            cache.create_pin: self._create_pin,
        }
        app = create_app(
            self, lambda own: handlers.get(own) or self._forwarder(own), self._lifespan
        )
        app.openapi = create_app(self).openapi  # type: ignore[method-assign]
        return app

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        await self.fleet.start()
        try:
            yield
        finally:
            await self.fleet.stop()

    async def _health(self) -> Response:
        if not self.fleet.living:
            raise unavailable("No replica is running.")
        return json_response({"status": "ok"})

    async def _metrics(self, call: AnyCall) -> Response:
        if not call.access.totals:
            return Response(tenant_metrics(call.tenant), media_type=CONTENT_TYPE_LATEST)
        relayed = ReplicaRequest(None, "GET", "/metrics", access=call.access)
        replicas = await self.fleet.ask_all(relayed)
        text = reports.join_metrics(replicas, self._requests, self.queued, self.fleet.retries)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _page_state(self, call: AnyCall) -> Response:
        tenant = call.tenant
        relayed = ReplicaRequest(tenant.scope, "GET", "/page/state", access=call.access)
        replicas = await self.fleet.ask_all(relayed)
        if not replicas:
            raise unavailable("No replica answers.")
        own = {
            "prompt_tokens": tenant.prompt_tokens,
            "cached_tokens": tenant.cached_tokens,
            "queued": self.queued if call.access.totals else tenant.queued,
        }
        return json_response(reports.join_page_states(replicas) | own, headers=page.HEADERS)

    async def _create_pin(self, request: cache.PinRequest, call: AnyCall) -> Response:
        call.enter_queue(1)
        pinning = self.fleet.spawn(pins.create_pin(self.fleet, call, request))
        return await asyncio.shield(pinning)

    def _forwarder(self, endpoint: Endpoint) -> Endpoint:
        """An endpoint that has a replica run `endpoint`. The route's own class reads the body."""
        kind: type[RouteRequest] | None = get_type_hints(endpoint).get("request")

        async def forward(request: Request, call: AnyCall) -> Response:
            store, path, body = call.tenant.responses, request.scope["path"], await request.body()
            places, load, prefix, stored = 0, 0, b"", []
            # What is wrong with a request is left to a replica, so that it is worded as ever.
            with contextlib.suppress(ValidationError, Refusal):
                if kind is not None:
                    asked = kind.model_validate(await request.json())
                    stored = list(filter(None, map(store.find, asked.stored_ids())))
                    places = asked.places(self.limits.queue)
                    load, prefix = places if asked.computes else 0, asked.prefix(store)
            call.enter_queue(places)
            scope = call.tenant.scope
            relayed = ReplicaRequest(scope, request.method, path, body, tuple(stored), call.access)
            return await _Relay(self.fleet, call, relayed, prefix, load).response()

        return forward


class _Relay:
    """Takes in a replica's answer as it comes, so that a slow reader holds up nothing."""

    def __init__(
        self, fleet: Fleet, call: BaseCall, relayed: ReplicaRequest, prompt: bytes, load: int
    ) -> None:
        self._call, self._path = call, relayed.path
        self._messages: asyncio.Queue[Message | Refusal] = asyncio.Queue()
        self._last: Message | None = None
        task = fleet.spawn(self._take_in(fleet, relayed, prompt, load))
        task.add_done_callback(self._end)
        call.on_abandon(task.cancel)

    async def response(self) -> Response:
        start, first = await self._next(), await self._next()
        status, headers = start["status"], Headers(raw=start["headers"])
        if not first.get("more_body"):
            return Response(first["body"], status, headers)
        return StreamingResponse(self._events(first), status, headers)

    async def _take_in(
        self, fleet: Fleet, relayed: ReplicaRequest, prompt: bytes, load: int
    ) -> None:
        prefix = await fleet.prefix(relayed.scope, prompt)
        await fleet.relay(relayed, prefix, load, self._deliver)

    def _deliver(self, part: Relayed) -> None:
        if isinstance(part, PromptCounts):
            self._call.tenant.count(*part)
        elif isinstance(part, StoredResponse):
            self._call.tenant.responses.put(part)
        elif "status" in part or part.get("more_body"):
            self._messages.put_nowait(part)
        else:
            self._last = part  # Sent too soon, it would end the call and so cancel the task.

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._call.leave_queue()
        if self._last is not None:
            self._messages.put_nowait(self._last)
        elif task.cancelled():
            self._messages.put_nowait(self._call.service.why_abandoned())
        elif isinstance(error := task.exception(), Exception):
            self._messages.put_nowait(refusal_for(error))
        else:
            self._messages.put_nowait(unavailable("The replica broke off this answer."))

    async def _next(self) -> Message:
        message = await self._messages.get()
        if isinstance(message, Refusal):
            raise message
        return message

    async def _events(self, message: Message) -> AsyncIterator[bytes]:
        sent = 0
        try:
            while message.get("more_body"):
                yield message["body"]
                sent += 1
                message = await self._next()
            yield message["body"]
        except Refusal as refusal:
            yield _failure(self._path, refusal, sent).encode()


def _failure(path: str, refusal: Refusal, number: int) -> str:
    """The event that ends a stream whose replica is lost, after `number` events."""
    if path != "/v1/responses":
        return refusal.event(path)
    error = refusal.error  # OpenAI's client raises on an event that has the key "error".
    return event(error | {"type": "error", "sequence_number": number, "error": error}, "error")
