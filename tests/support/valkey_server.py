"""A real Valkey or Redis server on loopback, and ways to make it fail."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.checks import wait_until

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")

needs_valkey = pytest.mark.skipif(
    not (PROGRAM and find_spec("valkey")),
    reason="needs the valkey package, and valkey-server or redis-server on PATH",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class ValkeyServer(contextlib.AbstractContextManager):
    """`with ValkeyServer() as server: load(..., cache_url=server.url)`. It saves nothing to disk.

    `options` are the server's own, such as "--maxmemory", "5mb".
    """

    def __init__(self, *options, password=None):
        self.port, self._password = free_port(), password
        self._options = [*map(str, options), *(["--requirepass", password] if password else [])]
        self._folder = tempfile.TemporaryDirectory()
        self.start()

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    @property
    def url(self):
        """With a timeout that a busy test machine does not reach."""
        return self.url_with(socket_timeout=20)

    def url_with(self, **options):
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        query = "&".join(f"{name}={value}" for name, value in options.items())
        return f"valkey://{login}127.0.0.1:{self.port}?{query}"

    def start(self):
        """Also after `kill`: on the same port, and empty."""
        log = Path(self._folder.name, "log")
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, *self._options], cwd=self._folder.name, stdout=output, stderr=output
            )
        wait_until(lambda: self._process.poll() is not None or "to accept" in log.read_text())
        assert self._process.poll() is None, log.read_text()

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def stalled(self):
        """It takes connections and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def call(self, *command):
        """The server's plain reply."""
        import valkey

        connection = valkey.Connection("127.0.0.1", self.port, password=self._password)
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()

    def blocks(self):
        """The names of the values that hold state."""
        return sorted(self.call("KEYS", "kvgrove:v1:block:*"))
