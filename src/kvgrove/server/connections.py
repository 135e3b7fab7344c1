"""uvicorn's server, with an end for connections that stall and for requests that outlast it."""

import asyncio
import logging
import signal
import socket
from types import FrameType
from typing import Any

import uvicorn

from kvgrove.server.service import BaseService

_TICK_SECONDS = 0.1  # Between uvicorn's calls of `on_tick`.
_LAST_WORDS_SECONDS = 2  # For a client to take the error that ends its request.


class Server(uvicorn.Server):
    def __init__(self, app: Any, service: BaseService) -> None:
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=service.limits.keep_alive_seconds,
        )
        super().__init__(config)
        self.service = service
        self._hurried = False
        # For each connection that waits on its client: how far it has come, and for how long.
        self._stalled: dict[object, tuple[object, float]] = {}

    async def on_tick(self, counter: int) -> bool:
        self._close_stalled()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stop. After a second Ctrl-C, do not wait for the running requests."""
        self._hurried |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the running requests, and end those that take too long with an error."""
        draining = asyncio.ensure_future(super().shutdown(sockets))
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.service.limits.drain_seconds
        while not (draining.done() or self._hurried) and loop.time() < deadline:
            await asyncio.wait([draining], timeout=_TICK_SECONDS)
        if ended := self.service.end_calls():
            logging.getLogger(__name__).warning("Requests ended before they were done: %d.", ended)
        await asyncio.wait([draining], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining

    def _close_stalled(self) -> None:
        """Close each connection whose client is late with its headers, or has stopped reading.

        uvicorn's own timer starts only after an answer and stops at the next byte, and its `close`
        waits for the client to read. Time is counted in ticks, so a server that was busy or
        suspended does not blame its clients.
        """
        limits, before, self._stalled = self.service.limits, self._stalled, {}
        for connection in list(self.server_state.connections):
            exchange = getattr(connection, "cycle", None)
            if unsent := connection.transport.get_write_buffer_size():
                limit = limits.stall_seconds
            elif exchange is None:
                limit = limits.header_seconds
            elif exchange.response_complete:
                limit = limits.keep_alive_seconds + limits.header_seconds
            else:
                continue  # It waits for us, or for a body, which has its own limit.
            progress, seconds = before.get(connection, (None, 0))
            seconds = seconds + _TICK_SECONDS if progress == (exchange, unsent) else 0
            self._stalled[connection] = (exchange, unsent), seconds
            if seconds > limit:
                connection.transport.abort()
