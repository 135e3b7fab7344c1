"""One replica: the single server's application, asked by the front instead of over a socket."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import NamedTuple

from starlette.types import Message, Scope

from kvgrove import Engine, frontend
from kvgrove.server.app import create_app
from kvgrove.server.middleware import replay
from kvgrove.server.service import Service
from kvgrove.server.settings import Limits, Settings
from kvgrove.server.tenant import Pins, Responses, StoredResponse, Tenant
from kvgrove.server.wire import Json


class Facts(NamedTuple):
    id: str
    name: str
    context_size: int
    memory: int
    page_bytes: int


class ReplicaRequest(NamedTuple):
    """A request that the front has admitted. It carries the tenant's scope and never a key."""

    scope: str | None
    method: str
    path: str
    body: bytes = b""
    previous: StoredResponse | None = None


class TokenCounts(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


class Keep(NamedTuple):
    """A response for the front to store."""

    body: Json
    messages: list[Json]


Part = Message | TokenCounts | Keep


class Replica:
    def __init__(
        self, engine: Engine, aliases: tuple[str, ...], limits: Limits, replica_id: str
    ) -> None:
        self.service = Service(engine, Settings(aliases=aliases, limits=limits))
        self._app = create_app(self.service)
        # The front keeps the budgets.
        self._pins: dict[str | None, Pins] = defaultdict(lambda: Pins(sys.maxsize))
        self.facts = Facts(
            replica_id,
            self.service.name,
            engine.context_size,
            engine.stats().memory_limit,
            frontend.page_bytes(engine),
        )

    async def answer(self, relayed: ReplicaRequest) -> AsyncGenerator[list[Part], None]:
        """Yield whatever is ready. Closing the generator is the client's disconnect.

        Nothing is yielded before the first token, so until then the front can ask another replica.
        """
        parts: list[Part] = []
        ready, gone = asyncio.Event(), asyncio.Future[Message]()
        responses = _Reported(relayed.previous, parts.append)
        tenant = _Reporting(
            relayed.scope, self._pins[relayed.scope], responses, report=parts.append
        )
        scope = _http_scope(relayed, tenant)

        async def send(message: Message) -> None:
            parts.append(message)
            if message.get("more_body") and scope["kvgrove.call"].has_tokens:
                ready.set()

        running = asyncio.ensure_future(self._app(scope, replay(relayed.body, gone), send))
        running.add_done_callback(lambda _: ready.set())
        try:
            while parts or not running.done():
                await ready.wait()
                if not running.done():
                    ready.clear()
                batch = parts.copy()
                parts.clear()
                yield batch
            running.result()
        finally:
            gone.set_result({"type": "http.disconnect"})


@dataclass(kw_only=True)
class _Reporting(Tenant):
    report: Callable[[Part], None]

    def count(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.report(TokenCounts(prompt_tokens, cached_tokens))


class _Reported(Responses):
    """Holds the one response that the request continues."""

    def __init__(self, previous: StoredResponse | None, report: Callable[[Part], None]) -> None:
        super().__init__(sys.maxsize)
        self._report = report
        if previous is not None:
            super().put(previous.body, previous.messages)

    def put(self, body: Json, messages: list[Json]) -> None:
        self._report(Keep(body, messages))


def _http_scope(relayed: ReplicaRequest, tenant: Tenant) -> Scope:
    return {
        "type": "http",
        "method": relayed.method,
        "path": relayed.path,
        "query_string": b"",
        "headers": [(b"host", b"localhost")],
        "kvgrove.tenant": tenant,
    }
