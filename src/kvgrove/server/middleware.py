"""The layer around every route: it admits a request, and cleans up after it however it ends."""

import asyncio
import contextlib

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvgrove.server.auth import check_source, identify
from kvgrove.server.body import parse_json, read_body
from kvgrove.server.service import BaseCall, BaseService
from kvgrove.server.wire import refusal_for

# These hold nothing of any tenant. The page asks for a key itself.
PUBLIC_PATHS = frozenset({"/", "/page/script.js", "/page/style.css", "/health", "/openapi.json"})


class Middleware:
    def __init__(self, app: ASGIApp, service: BaseService) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status: int | None = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            async with contextlib.AsyncExitStack() as held:
                await self._admit(scope, receive, send_and_note, held)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = refusal_for(error).response(scope["path"])
            _forget_frames(error)
            if status is None:
                await response(scope, receive, send_and_note)
        finally:
            scope.pop("kvgrove.json", None)  # The connection keeps `scope` until its next request.
            route = getattr(scope.get("route"), "path", "other")
            self._service.count_request(route, status or 499)

    async def _admit(
        self, scope: Scope, receive: Receive, send: Send, held: contextlib.AsyncExitStack
    ) -> None:
        service, headers = self._service, Headers(scope=scope)
        check_source(service.settings, headers)
        if scope["path"] in PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        # A replica is told the tenant by its front, which has checked the key.
        tenant, access = scope.get("kvgrove.caller") or identify(service, HTTPConnection(scope))

        async def make_room(size: int) -> None:
            await held.enter_async_context(service.room_for_body(tenant, size))

        body = await read_body(headers, receive, service.limits, make_room)
        if body:
            scope["kvgrove.json"] = parse_json(body, service.limits)
            # JSON is all we take, so `curl -d` works without a header.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        call = scope["kvgrove.call"] = service.admit(tenant)
        call.access, call.body_bytes = access, len(body)
        call.check_connected()
        service.calls.add(call)
        watcher = asyncio.create_task(_abandon_on_disconnect(receive, call))
        try:
            await self._app(scope, replay(body, watcher), send)
        finally:
            service.calls.remove(call)
            watcher.cancel()
            call.abandon()
            call.leave_queue()


def _forget_frames(error: BaseException | None) -> None:
    """An error from a thread is in a cycle with its frames, which hold the whole request."""
    while error is not None:
        error = error.with_traceback(None).__context__


async def _abandon_on_disconnect(receive: Receive, call: BaseCall) -> Message:
    while (message := await receive())["type"] != "http.disconnect":
        pass
    call.abandon()
    return message


def replay(body: bytes, disconnect: "asyncio.Future[Message]") -> Receive:
    """A `receive` that gives a body which was already read, and then waits for `disconnect`."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.shield(disconnect)

    return receive
