"""The state of a running server, and of one call to it.

The base classes need no engine, so the front of several replicas builds on them too.
"""

import asyncio
import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from kvgrove import Engine, frontend
from kvgrove.errors import Error
from kvgrove.server.body import ByteBudget
from kvgrove.server.metrics import Metrics
from kvgrove.server.misses import MissLog
from kvgrove.server.settings import MAX_TOKENIZED, Settings
from kvgrove.server.stored import ResponseStore
from kvgrove.server.tenant import Access, Pins, Tenant, scope_of
from kvgrove.server.wire import Refusal, too_busy

T = TypeVar("T")

_QUICK_TO_TOKENIZE = 16 << 10  # Bytes of a body.


class BaseService(ABC):
    """The tenants and the queue."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.limits = settings, settings.limits
        self.queued = 0
        scopes: list[str | None] = [scope_of(key.encode()) for key in set(settings.api_keys)]
        self.tenants = {
            scope: Tenant(scope, Pins(0), ResponseStore(self.limits.stored_bytes))
            for scope in scopes or [None]
        }
        self.calls: set[BaseCall] = set()
        self.is_stopping = False
        everyone = self.limits.all_bodies_bytes
        each = max(self.limits.body_bytes, everyone // len(self.tenants))
        self._all_bodies = ByteBudget(everyone)
        self._bodies = {scope: ByteBudget(each) for scope in self.tenants}

    @contextlib.asynccontextmanager
    async def room_for_body(self, tenant: Tenant, size: int) -> AsyncIterator[None]:
        """Wait until there is room for a large body. Parsed, it takes some ten times its size."""
        own = self._bodies.get(tenant.scope)  # None on a replica, whose front has waited.
        async with contextlib.AsyncExitStack() as held:
            for budget in (own, self._all_bodies) if own else ():
                await held.enter_async_context(budget.taken(size))
            yield

    def has_places(self, tenant: Tenant, sequences: int) -> bool:
        """Whether the queue takes that many more sequences from `tenant` now.

        An even share is always its own. Beyond that it may borrow free places, for its only
        request or up to half the queue. So the total stays under twice `limits.queue`.
        """
        limit, wanted = self.limits.queue, tenant.queued + sequences
        if not sequences or wanted <= limit // len(self.tenants):
            return True
        return self.queued + sequences <= limit and (not tenant.queued or wanted <= limit // 2)

    def end_calls(self) -> int:
        """End every call with an error, also those yet to come. Returns how many there were."""
        self.is_stopping = True
        for call in self.calls:
            call.abandon()
        return len(self.calls)

    def why_abandoned(self) -> Refusal:
        if self.is_stopping:
            message = "The server stopped before this request was done. Send it again."
            return Refusal(503, message, code="server_stopping")
        return Refusal(499, "The client closed the connection.")

    def share_pins(self, memory: int) -> None:
        for tenant in self.tenants.values():
            tenant.pins.budget = int(memory * self.limits.pinned_share / len(self.tenants))

    def admit(self, tenant: Tenant) -> "BaseCall":
        return BaseCall(self, tenant)

    @abstractmethod
    def count_request(self, route: str, status: int) -> None: ...


class Service(BaseService):
    """A server that has an engine."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        super().__init__(settings)
        self.engine = engine
        self.tokenizer = frontend.tokenizer_of(engine)
        self.name = engine.name
        self.names = tuple(dict.fromkeys([self.name, *settings.aliases]))
        self.started = int(time.time())
        self.metrics = Metrics(engine, lambda: self.queued)
        # A thread for each place in the queue, so that long calls never hold up short ones.
        self.threads = ThreadPoolExecutor(2 * self.limits.queue, thread_name_prefix="kvgrove-call")
        self.misses = MissLog(self.tokenizer)
        self.sampling = {"temperature": 1.0, "top_p": 1.0} | frontend.model_sampling(engine)
        self._tenant_turns: dict[str | None, threading.Lock] = defaultdict(threading.Lock)
        self._all_turns = threading.Semaphore(2)
        self.share_pins(engine.stats().memory_limit)

    def admit(self, tenant: Tenant) -> "Call":
        return Call(self, tenant)

    def count_request(self, route: str, status: int) -> None:
        self.metrics.requests.labels(route, status).inc()

    @contextlib.contextmanager
    def turn_to_tokenize(self, tenant: Tenant) -> Iterator[None]:
        """Wait for a turn to work on a long body, since tokenizing takes 200 times its size.

        There are two turns and a tenant takes only one, so it cannot make another tenant wait.
        """
        with self._tenant_turns[tenant.scope], self._all_turns:
            yield

    def check_token_count(self, given: str | list[int], param: str) -> None:
        """Refuse ids, or a text that is sure to have as many, past the limit of `/tokenize`."""
        most = max(MAX_TOKENIZED, self.engine.context_size)
        if self.tokenizer.exceeds(given, most) if isinstance(given, str) else len(given) > most:
            message = f"'{param}' has more than {most:,} tokens. Send it in parts."
            raise Refusal(400, message, param=param, code="too_many_tokens")

    def check_model(self, name: str) -> None:
        if name and name not in self.names and name != PurePath(self.name).name:
            raise Refusal(
                404,
                f"The model '{name}' is not served here. Ask for '{self.name}', or start the "
                "server with --alias and the name that your client sends.",
                param="model",
                code="model_not_found",
            )


class BaseCall:
    """One request's places in the queue and its work. The middleware ends both, however it ends."""

    def __init__(self, service: BaseService, tenant: Tenant) -> None:
        self.service, self.tenant = service, tenant
        self.began = time.perf_counter()
        self.abandoned = service.is_stopping
        self.access = Access(cached_text=False, totals=False)
        self.body_bytes = 0
        self._places = 0
        self._cancels: list[Callable[[], object]] = []

    def enter_queue(self, sequences: int) -> None:
        limit = self.service.limits.queue
        if sequences > limit:
            raise Refusal(
                400,
                f"This request asks for {sequences} sequences and the queue holds {limit}. "
                "Send fewer prompts at a time, or a smaller 'n'.",
                code="batch_too_large",
            )
        if not self.service.has_places(self.tenant, sequences):
            whose = "The queue" if len(self.service.tenants) == 1 else "Your share of the queue"
            raise too_busy(f"{whose} of {limit} sequences is full. Try again.", "queue_full")
        self._take_places(sequences)

    def leave_queue(self) -> None:
        self._take_places(-self._places)

    def _take_places(self, count: int) -> None:
        self._places += count
        self.tenant.queued += count
        self.service.queued += count

    def on_abandon(self, cancel: Callable[[], object]) -> None:
        self._cancels.append(cancel)
        if self.abandoned:  # Read after the write above, so one of the two threads cancels.
            cancel()

    def abandon(self) -> None:
        self.abandoned = True
        for cancel in list(self._cancels):
            cancel()

    def check_connected(self) -> None:
        if self.abandoned:
            raise self.service.why_abandoned()


class Call(BaseCall):
    """A request to a server that has an engine."""

    service: Service

    def __init__(self, service: Service, tenant: Tenant) -> None:
        super().__init__(service, tenant)
        self.engine = service.engine
        self.has_output = False  # Whether there is a token or a ping to send.

    async def run(self, work: Callable[[], T]) -> T:
        """Do blocking `work` off the event loop. What it asks of the model ends with the call.

        A request with a long body holds a turn to tokenize until it hands work to the model.
        """

        def watched() -> T:
            with contextlib.ExitStack() as turn:

                def submitted(cancel: Callable[[], None]) -> None:
                    turn.close()
                    self.on_abandon(cancel)

                if self.body_bytes > _QUICK_TO_TOKENIZE:
                    turn.enter_context(self.service.turn_to_tokenize(self.tenant))
                self.check_connected()
                with frontend.cancellable(self.engine, submitted):
                    return work()

        threads = self.service.threads if self._places else None
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, watched)
        except Error:
            self.check_connected()  # Then the error only says that the work was cancelled.
            raise


async def _current_call(request: Request) -> BaseCall:
    call: BaseCall = request.scope["kvgrove.call"]
    return call


# For a route's parameter.
AnyCall = Annotated[BaseCall, Depends(_current_call)]
CurrentCall = Annotated[Call, Depends(_current_call)]
