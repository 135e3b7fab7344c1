"""Pipelines of commands to a Valkey or Redis server, each with a deadline."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from valkey import exceptions

from kvgrove.tiers.valkey.address import Address

Command = Sequence[str | bytes | int]

_BYTES_PER_TIMEOUT = 8 << 20  # A pipeline gets one more timeout for so much data.
_READ_BYTES = 1 << 20  # Each read gives up the GIL, and may wait 5 ms to get it back.
_REFUSALS = {
    "without any password": "it takes no password",
    "unknown command": "it does not know the command to log in or to choose a database",
    "DB index": "it has no such database",
    "cluster mode": "it is in cluster mode",
    "protected mode": "it is in protected mode, and needs a password set to serve other machines",
}


class Misconfigured(ConnectionError):
    """The server was reached, and waiting will not make it accept these settings."""


class Connection:
    """A connection, made when first used and again after a failure. For one thread at a time."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._line: _Line | None = None

    def send(self, commands: Sequence[Command], size: int = 0) -> list[Any]:
        """The reply to each command, which is an `OSError` where the server refused that one.

        `size` is about how many bytes will travel. Commands must be safe to run twice. Raises
        ConnectionError or TimeoutError.
        """
        if not commands:
            return []
        if self._line is not None:
            # The server may have closed an idle connection, or restarted.
            with contextlib.suppress(ConnectionError):
                return self._send(self._line, commands, size)
        self._line = _Line(self._address)
        return self._send(self._line, commands, size)

    def close(self) -> None:
        if self._line is not None:
            self._line.end()
            self._line = None

    def _send(self, line: "_Line", commands: Sequence[Command], size: int) -> list[Any]:
        seconds = self._address.timeout * (1 + size / _BYTES_PER_TIMEOUT)
        try:
            replies = line.submit(commands)
            if not wait([replies], seconds).done:
                raise TimeoutError(f"no answer within {seconds:.2g} s")
            return replies.result()
        except BaseException:
            self.close()
            raise


class _Line:
    """A socket with a thread of its own, which can be left behind.

    A socket's timeout bounds neither the lookup of a name nor an answer that trickles in.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._calls: SimpleQueue[tuple[Sequence[Command], Future[list[Any]]] | None] = SimpleQueue()
        self._ended = False
        self._socket: Any = address.connection_class(
            **address.settings,
            socket_timeout=address.timeout,
            socket_connect_timeout=address.timeout,
            socket_read_size=_READ_BYTES,
            lib_name=None,  # Announcing these would take two round trips.
            lib_version=None,
        )
        threading.Thread(target=self._serve, name="kvgrove-socket", daemon=True).start()

    def submit(self, commands: Sequence[Command]) -> Future[list[Any]]:
        replies: Future[list[Any]] = Future()
        self._calls.put((commands, replies))
        return replies

    def end(self) -> None:
        self._ended = True
        self._calls.put(None)

    def _serve(self) -> None:
        while self._answer_next():
            pass
        self._socket.disconnect()

    def _answer_next(self) -> bool:
        if (call := self._calls.get()) is None:
            return False
        commands, replies = call
        try:
            self._socket.send_packed_command(self._socket.pack_commands(commands))
            replies.set_result([self._reply() for _ in commands if not self._ended])
        except Exception as error:
            replies.set_exception(self._translate(error))
        return True

    def _reply(self) -> Any:
        try:
            return self._socket.read_response()
        except exceptions.OutOfMemoryError:
            return OSError("it is full, and its maxmemory-policy evicts nothing")
        except exceptions.ResponseError as error:
            return OSError(str(error).rstrip(". "))

    def _translate(self, error: Exception) -> OSError:
        """A new error, since the frames in the library's traceback hold the password.

        No answer to a login is quoted: some servers repeat the command in it.
        """
        text = str(error).rstrip(". ")
        if isinstance(error, exceptions.TimeoutError):
            return TimeoutError(f"no answer within {self._address.timeout:.2g} s")
        if isinstance(error, exceptions.AuthenticationError | exceptions.ResponseError):
            reasons = (reason for words, reason in _REFUSALS.items() if words in text)
            return Misconfigured(next(reasons, "the user or the password is wrong or missing"))
        if isinstance(error, exceptions.InvalidResponse):
            return Misconfigured("it does not answer as Valkey or Redis does")
        return Misconfigured(text) if "CERTIFICATE_VERIFY_FAILED" in text else ConnectionError(text)
