"""The layer around every route: it admits a request, and cleans up after it however it ends."""

import asyncio
import contextlib

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvgrove.server.access import check_source, find_tenant
from kvgrove.server.admission import Admission, Visit
from kvgrove.server.body import parse_json, read_body
from kvgrove.server.wire import refusal_for

# These hold nothing of any tenant. The page asks for a key itself.
PUBLIC_PATHS = frozenset({"/", "/page/script.js", "/page/style.css", "/health", "/openapi.json"})


class Guard:
    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self._app, self._admission = app, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        sender = _Sender(send, self._admission.limits.stall_seconds)
        try:
            await self._admit(scope, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = refusal_for(error)
            if sender.status is None:
                with contextlib.suppress(ClientDisconnect):
                    await refusal.response()(scope, receive, sender)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._admission.count_request(route, sender.status or 499)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission, headers = self._admission, Headers(scope=scope)
        check_source(admission.settings, headers)
        if scope["path"] in PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        # A replica is told the tenant by its front, which has checked the key.
        tenant = scope.get("kvgrove.tenant") or find_tenant(admission, headers)
        body = await read_body(headers, receive, admission.limits)
        if body:
            parse_json(body, admission.limits)
            # JSON is all we take, so `curl -d` works without a header.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        visit = scope["kvgrove.visit"] = admission.admit(tenant)
        watcher = asyncio.create_task(_abandon_on_disconnect(receive, visit))
        try:
            await self._app(scope, _replay(body, watcher), send)
        finally:
            watcher.cancel()
            visit.abandon()
            visit.leave_queue()


class _Sender:
    """Sends an answer, notes its status, and gives up on a client that has stopped reading."""

    def __init__(self, send: Send, stall_seconds: float) -> None:
        self._send, self._stall_seconds = send, stall_seconds
        self.status: int | None = None

    async def __call__(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        try:
            await asyncio.wait_for(self._send(message), self._stall_seconds)
        except asyncio.TimeoutError:
            raise ClientDisconnect from None


async def _abandon_on_disconnect(receive: Receive, visit: Visit) -> Message:
    while (message := await receive())["type"] != "http.disconnect":
        pass
    visit.abandon()
    return message


def _replay(body: bytes, disconnect: "asyncio.Task[Message]") -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.shield(disconnect)

    return receive
