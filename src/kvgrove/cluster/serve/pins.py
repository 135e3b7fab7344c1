"""Pins over replicas. The front keeps ids and budgets, and moves a pin whose replica has gone."""

import asyncio
import contextlib
import json
import logging
from collections import Counter
from collections.abc import Callable

from starlette.responses import Response

from kvgrove.cluster.serve.fleet import Fleet, Member, ReplicaLost, body_of
from kvgrove.cluster.serve.placement import Prefix
from kvgrove.cluster.serve.replica import Relayed, ReplicaRequest
from kvgrove.server.routes.cache import PinRequest, pin_within_budget
from kvgrove.server.service import BaseCall
from kvgrove.server.wire import Json, Refusal

_PATH = "/v1/cache/pins"


async def create_pin(fleet: Fleet, call: BaseCall, request: PinRequest) -> Response:
    """Pin on one replica. A tenant has one replica's budget, so that none can be pinned full.

    A disconnect must not cancel this: the replica could be left with a pin that has no owner.
    """
    scope = call.tenant.scope
    prompt = request.model_dump(exclude={"seconds"}, exclude_unset=True)
    prefix = await fleet.prefix(scope, request.prefix(call.tenant.responses))
    parts: list[Relayed] = []
    explain = ReplicaRequest(scope, "POST", "/v1/cache/explain", _encode(prompt))
    facts = (await fleet.relay(explain, prefix, 0, parts.append)).facts
    tokens = json.loads(body_of(parts))["prompt_tokens"]
    call.service.share_pins(min(member.facts.memory for member in await fleet.some()))
    pin = _MovingPin(fleet, scope, prompt, prefix)
    return await pin_within_budget(
        call, tokens, facts.page_bytes, request.seconds, lambda: pin.place(request.seconds)
    )


class _MovingPin:
    def __init__(self, fleet: Fleet, scope: str | None, prompt: Json, prefix: Prefix) -> None:
        self._fleet, self._scope, self._prompt, self._prefix = fleet, scope, prompt, prefix
        self._loop = asyncio.get_running_loop()
        self._released = asyncio.Event()

    async def place(self, seconds: float) -> Callable[[], None]:
        placed = await self._pin(seconds)
        self._keeper = self._fleet.spawn(self._keep(*placed, self._loop.time() + seconds))
        return self._release

    def _release(self) -> None:
        """Blocks, on another thread than the loop's."""

        async def finish() -> None:
            self._released.set()
            await asyncio.wait([self._keeper])

        with contextlib.suppress(Exception):  # The replica's own timer ends the pin at the latest.
            asyncio.run_coroutine_threadsafe(finish(), self._loop).result(10)

    async def _pin(self, seconds: float) -> tuple[Member, str]:
        relayed = ReplicaRequest(
            self._scope, "POST", _PATH, _encode(self._prompt | {"seconds": seconds})
        )
        parts: list[Relayed] = []
        member = await self._fleet.relay(relayed, self._prefix, 1, parts.append)
        return member, json.loads(body_of(parts))["id"]

    async def _keep(self, member: Member, remote_id: str, ends_at: float) -> None:
        while True:
            member.pinned += Counter(self._prefix)
            await _first_of(self._released, member.gone)
            member.pinned -= Counter(self._prefix)
            await self._unpin(member, remote_id)
            while True:
                if self._released.is_set() or (seconds := ends_at - self._loop.time()) <= 0:
                    return
                try:
                    member, remote_id = await self._pin(seconds)
                    break
                except Refusal as refusal:
                    logging.getLogger(__name__).warning("Could not move a pin: %s", refusal)
                    await asyncio.sleep(10)

    async def _unpin(self, member: Member, remote_id: str) -> None:
        relayed = ReplicaRequest(self._scope, "DELETE", f"{_PATH}/{remote_id}")
        with contextlib.suppress(ReplicaLost):
            async for _ in self._fleet.ask(member, relayed):
                pass


async def _first_of(*events: asyncio.Event) -> None:
    waits = [asyncio.ensure_future(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


def _encode(body: Json) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
