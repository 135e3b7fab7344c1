"""The state of a running server, and of one call to it."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from kvgrove.api.engine import Engine
from kvgrove.errors import Error
from kvgrove.server.metrics import Metrics
from kvgrove.server.settings import Settings
from kvgrove.server.tenant import Pins, Responses, Tenant
from kvgrove.server.tools import find_call_format
from kvgrove.server.wire import Refusal, too_busy

T = TypeVar("T")


def scope_of(api_key: bytes) -> str:
    """A scope is written to the disk tier, so it must not give the key away."""
    return f"key:{hashlib.sha256(api_key).hexdigest()}"


class Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.limits = engine, settings, settings.limits
        self.core = engine._core
        self.name: str = self.core.name
        self.names = tuple(dict.fromkeys([self.name, *settings.aliases]))
        self.started = int(time.time())
        self.call_format = find_call_format(engine)
        self.queued = 0
        self.metrics = Metrics(engine, lambda: self.queued)
        # A thread for each place in the queue, so that long calls never hold up short ones.
        self.threads = ThreadPoolExecutor(self.limits.queue, thread_name_prefix="kvgrove-call")
        scopes: list[str | None] = [scope_of(key.encode()) for key in set(settings.api_keys)]
        scopes = scopes or [None]
        pin_budget = int(engine.stats().memory_limit * self.limits.pinned_share / len(scopes))
        self.tenants = {
            scope: Tenant(scope, Pins(pin_budget), Responses(self.limits.stored_bytes))
            for scope in scopes
        }

    def check_model(self, name: str) -> None:
        if name and name not in self.names and name != PurePath(self.name).name:
            raise Refusal(
                404,
                f"The model '{name}' is not served here. Ask for '{self.name}', or start the "
                "server with --alias and the name that your client sends.",
                param="model",
                code="model_not_found",
            )


class Call:
    """One request's places in the queue and its jobs. The guard ends both, however it ends."""

    def __init__(self, service: Service, tenant: Tenant) -> None:
        self.service, self.tenant, self.engine = service, tenant, service.engine
        self.began = time.perf_counter()
        self.abandoned = False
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
        if self.service.queued + sequences > limit:
            raise too_busy(f"The queue of {limit} sequences is full. Try again.", "queue_full")
        self._places += sequences
        self.service.queued += sequences

    def leave_queue(self) -> None:
        self.service.queued -= self._places
        self._places = 0

    async def run(self, work: Callable[[], T]) -> T:
        """Do blocking `work` off the event loop. What it asks of the model ends with the call."""

        def watched() -> T:
            with self.service.core.on_submit(self._adopt):
                return work()

        threads = self.service.threads if self._places else None
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, watched)
        except Error:
            self.check_connected()  # Then the error only says that the work was cancelled.
            raise

    def abandon(self) -> None:
        self.abandoned = True
        for cancel in list(self._cancels):
            cancel()

    def check_connected(self) -> None:
        if self.abandoned:
            raise Refusal(499, "The client closed the connection.")

    def _adopt(self, cancel: Callable[[], object]) -> None:
        self._cancels.append(cancel)
        if self.abandoned:  # Read after the write above, so one of the two threads cancels.
            cancel()


async def _current_call(request: Request) -> Call:
    call: Call = request.scope["kvgrove.call"]
    return call


CurrentCall = Annotated[Call, Depends(_current_call)]
