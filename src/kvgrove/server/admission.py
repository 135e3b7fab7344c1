"""What a server keeps to admit requests, with or without an engine of its own."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Request

from kvgrove.server.settings import Settings
from kvgrove.server.tenant import Pins, Responses, Tenant
from kvgrove.server.wire import Refusal, too_busy


def scope_of(api_key: bytes) -> str:
    """A scope is written to the disk tier, so it must not give the key away."""
    return f"key:{hashlib.sha256(api_key).hexdigest()}"


class Admission(ABC):
    """The tenants and the queue."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.limits = settings, settings.limits
        self.queued = 0
        scopes: list[str | None] = [scope_of(key.encode()) for key in set(settings.api_keys)]
        self.tenants = {
            scope: Tenant(scope, Pins(0), Responses(self.limits.stored_bytes))
            for scope in scopes or [None]
        }

    def share_pins(self, memory: int) -> None:
        for tenant in self.tenants.values():
            tenant.pins.budget = int(memory * self.limits.pinned_share / len(self.tenants))

    def admit(self, tenant: Tenant) -> "Visit":
        return Visit(self, tenant)

    @abstractmethod
    def count_request(self, route: str, status: int) -> None: ...


class Visit:
    """One request's places in the queue and its work. The guard ends both, however it ends."""

    def __init__(self, admission: Admission, tenant: Tenant) -> None:
        self._admission, self.tenant = admission, tenant
        self.began = time.perf_counter()
        self.abandoned = False
        self._places = 0
        self._cancels: list[Callable[[], object]] = []

    def enter_queue(self, sequences: int) -> None:
        limit = self._admission.limits.queue
        if sequences > limit:
            raise Refusal(
                400,
                f"This request asks for {sequences} sequences and the queue holds {limit}. "
                "Send fewer prompts at a time, or a smaller 'n'.",
                code="batch_too_large",
            )
        if self._admission.queued + sequences > limit:
            raise too_busy(f"The queue of {limit} sequences is full. Try again.", "queue_full")
        self._places += sequences
        self._admission.queued += sequences

    def leave_queue(self) -> None:
        self._admission.queued -= self._places
        self._places = 0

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
            raise Refusal(499, "The client closed the connection.")


async def current_visit(request: Request) -> Visit:
    visit: Visit = request.scope["kvgrove.visit"]
    return visit


CurrentVisit = Annotated[Visit, Depends(current_visit)]
