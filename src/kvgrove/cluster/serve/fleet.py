"""The replicas as the front sees them: which are alive, whom to ask, and what if that one dies."""

import asyncio
import contextlib
import contextvars
import json
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from kvgrove.cluster.serve.placement import (
    BLOCK_BYTES,
    Holder,
    Placement,
    Prefix,
    best_holder,
    prefix_of,
)
from kvgrove.cluster.serve.replica import Facts, Relayed, ReplicaRequest
from kvgrove.frontend import PAGE_SIZE
from kvgrove.server.wire import Refusal

T = TypeVar("T")

_ATTEMPTS = 3  # A request that kills its replica must not kill them all.
_POLL_SECONDS = 1
_POLLED_A_SECOND = 50  # Replicas. With more, the roll call would take the time of the requests.
_BYTES_OF_A_TOKEN = 8  # Generous: to forget what a replica holds is the costlier mistake.


class ReplicaLost(Exception):
    pass


class Transport(Protocol):
    async def describe(self) -> Sequence[Facts] | None:
        """The living replicas, or None if that cannot be told now."""

    def ask(self, replica_id: str, relayed: ReplicaRequest) -> AsyncGenerator[list[Relayed], None]:
        """Yield a replica's answer, or raise `ReplicaLost`. Closing it cancels the work."""


class Member(Holder):
    def __init__(self, facts: Facts) -> None:
        tokens = facts.memory // facts.page_bytes * PAGE_SIZE
        super().__init__(max(1, tokens * _BYTES_OF_A_TOKEN // BLOCK_BYTES))
        self.facts = facts
        self.gone = asyncio.Event()


class Fleet:
    """The living replicas, and the way to ask them. Used on the event loop only."""

    def __init__(self, transport: Transport, wait_seconds: float) -> None:
        self.members: dict[str, Member] = {}
        self.retries = 0
        self._transport, self._wait_seconds = transport, wait_seconds
        self._placement = Placement()
        self._failed: set[Member] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def living(self) -> list[Member]:
        return [member for member in self.members.values() if member not in self._failed]

    async def start(self) -> None:
        await self._refresh()
        self.spawn(self._watch())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Ask replicas only from such a task, which is outside the request's context.

        Inside it, Serve gives all requests one id, confuses them, and cancels them together.
        """
        task = contextvars.Context().run(asyncio.create_task, work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def some(self) -> list[Member]:
        """The living replicas. If there are none, wait a while for one."""
        for _ in range(round(self._wait_seconds * 10)):
            if living := self.living:
                return living
            await asyncio.sleep(0.1)
        raise unavailable("No replica is running.")

    async def prefix(self, scope: str | None, prompt: bytes) -> Prefix:
        longest = (await self.some())[0].facts.context_size * _BYTES_OF_A_TOKEN
        return prefix_of(scope, prompt[:longest])

    async def relay(
        self, relayed: ReplicaRequest, prefix: Prefix, load: int, deliver: Callable[[Relayed], None]
    ) -> Member:
        """Deliver one replica's answer. `load` is 0 for a request that computes nothing."""
        for attempt in range(_ATTEMPTS):
            self.retries += attempt > 0
            living = await self.some()
            member = self._placement.place(prefix, living) if load else best_holder(prefix, living)
            has_begun = False
            member.load += load
            try:
                async with contextlib.aclosing(self.ask(member, relayed)) as parts:
                    async for part in parts:
                        has_begun = True
                        deliver(part)
                return member
            except ReplicaLost:
                if has_begun:
                    raise unavailable("The replica failed in the middle of this answer.") from None
            finally:
                member.load -= load
        raise unavailable(f"{_ATTEMPTS} replicas failed while they had this request.")

    async def ask(self, member: Member, relayed: ReplicaRequest) -> AsyncGenerator[Relayed, None]:
        batches = self._transport.ask(member.facts.id, relayed)
        try:
            async with contextlib.aclosing(batches):
                async for batch in batches:
                    for part in batch:
                        yield part
        except ReplicaLost:
            self._failed.add(member)  # Until it answers a roll call again.
            raise

    async def ask_all(self, relayed: ReplicaRequest, seconds: float = 10) -> dict[str, bytes]:
        """The bodies of those replicas that answer with success and in time, by id."""

        async def body(member: Member) -> bytes:
            return body_of([part async for part in self.ask(member, relayed)])

        members = self.living
        asked = (asyncio.wait_for(self.spawn(body(member)), seconds) for member in members)
        answers = zip(members, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        return {member.facts.id: answer for member, answer in answers if isinstance(answer, bytes)}

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(max(_POLL_SECONDS, len(self.members) / _POLLED_A_SECOND))
            try:
                await self._refresh()
            except Exception:
                logging.getLogger(__name__).exception("Could not list the replicas.")

    async def _refresh(self) -> None:
        failed_before = set(self._failed)
        described = await self._transport.describe()
        if described is None:
            return
        before = self.members
        self.members = {facts.id: before.get(facts.id) or Member(facts) for facts in described}
        self._failed -= failed_before
        for replica_id in before.keys() - self.members.keys():
            before[replica_id].gone.set()


def body_of(parts: Sequence[Relayed]) -> bytes:
    """The body of a whole answer. If that is a refusal, raise it."""
    start, *rest = (part for part in parts if isinstance(part, dict))
    body = b"".join(message["body"] for message in rest)
    if start["status"] != 200:
        error = json.loads(body)["error"]
        raise Refusal(start["status"], error["message"], param=error["param"], code=error["code"])
    return body


def unavailable(reason: str) -> Refusal:
    message = f"{reason} Try again."
    return Refusal(503, message, code="replica_unavailable", headers={"Retry-After": "1"})
