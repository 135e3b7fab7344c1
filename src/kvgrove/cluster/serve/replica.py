"""One replica: the single server's application, asked by the front instead of over a socket."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from starlette.types import Message, Scope

from kvgrove import Engine, frontend
from kvgrove.server.app import create_app
from kvgrove.server.middleware import replay
from kvgrove.server.service import Service
from kvgrove.server.settings import Settings
from kvgrove.server.stored import ResponseStore, StoredResponse
from kvgrove.server.tenant import Access, Pins, Tenant


class Facts(NamedTuple):
    """What a replica tells the front about itself."""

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
    stored: tuple[StoredResponse, ...] = ()  # Those that the body refers to.
    access: Access = Access(cached_text=False, totals=False)


class PromptCounts(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


Relayed = Message | PromptCounts | StoredResponse  # What a replica sends to the front.


def without_secrets(settings: Settings) -> Settings:
    """The settings for a replica. The front checks the keys and the token."""
    return replace(settings, api_keys=(), token="")


class Replica:
    def __init__(self, engine: Engine, settings: Settings, replica_id: str) -> None:
        self.service = Service(engine, settings)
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

    async def answer(self, relayed: ReplicaRequest) -> AsyncGenerator[list[Relayed], None]:
        """Yield whatever is ready. Closing the generator is the client's disconnect.

        Nothing is yielded before the first token or ping. Until then the front can ask another
        replica.
        """
        parts: list[Relayed] = []
        ready, gone = asyncio.Event(), asyncio.Future[Message]()
        responses = _RelayedStore(relayed.stored, parts.append)
        tenant = _Reporting(
            relayed.scope, self._pins[relayed.scope], responses, report=parts.append
        )
        scope = _http_scope(relayed, tenant)

        async def send(message: Message) -> None:
            parts.append(message)
            if message.get("more_body") and scope["kvgrove.call"].has_output:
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
    """A tenant whose token counts go to the front."""

    report: Callable[[Relayed], None]

    def count(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.report(PromptCounts(prompt_tokens, cached_tokens))


class _RelayedStore(ResponseStore):
    """Holds the responses that a request refers to, and hands a new one to the front."""

    def __init__(self, stored: Iterable[StoredResponse], report: Callable[[Relayed], None]) -> None:
        self._stored = {response.body["id"]: response for response in stored}
        self._report = report

    def find(self, response_id: str) -> StoredResponse | None:
        return self._stored.get(response_id)

    def put(self, response: StoredResponse) -> None:
        self._report(response)


def _http_scope(relayed: ReplicaRequest, tenant: Tenant) -> Scope:
    return {
        "type": "http",
        "method": relayed.method,
        "path": relayed.path,
        "query_string": b"",
        "headers": [(b"host", b"localhost")],
        "kvgrove.caller": (tenant, relayed.access),
    }
