"""A real server on loopback, in a thread of the test's process, and clients for it."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass

import httpx
import openai

from kvgrove.frontend import counters
from kvgrove.server.run import build_server, listen, url_of
from kvgrove.server.service import Service
from kvgrove.server.settings import Limits, Settings
from tests.support.checks import wait_until

MODEL = "tiny"
TOKEN = "token-of-the-operator"
STORY = "the story of the little tree that could not see the water but did know the way. "
ENDLESS = {"prompt": "the", "max_tokens": 8000, "ignore_eos": True, "n": 8}


@dataclass
class Served:
    service: Service
    url: str
    http: httpx.Client
    server: object = None  # uvicorn's, if it runs in this process.

    @property
    def engine(self):
        return self.service.engine

    @property
    def page_url(self):
        return f"{self.url}/?token={TOKEN}"

    def openai(self, key="none"):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=self.http,
        )

    def send(self, path, key=None, **body):
        return self.http.post(path, json=body, headers=bearer(key))

    def post(self, path, key=None, **body):
        """The JSON of a request that must succeed."""
        response = self.send(path, key, **body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=_not_json)

    def connect(self):
        """A bare connection with a small window, for a client that misbehaves."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        return connection

    def begin(self, path, key=None, **body):
        """Send a request and read nothing. Returns the connection."""
        payload, connection = json.dumps(body).encode(), self.connect()
        connection.sendall(request_head(path, len(payload), key) + payload)
        return connection

    def is_idle(self):
        counted = counters(self.engine)
        return (self.service.queued, counted.running, counted.waiting) == (0, 0, 0)


def settings_of(keys=(), allow_remote=False, aliases=(MODEL,), template_keywords=(), **limits):
    given = "127.0.0.1", tuple(keys), allow_remote, tuple(aliases), Limits(**limits)
    return Settings(*given, TOKEN, dict(template_keywords))


@contextlib.contextmanager
def serving(engine, **settings):
    service = Service(engine, settings_of(**settings))
    with listening(service, build_server(service)) as served:
        yield served


@contextlib.contextmanager
def listening(service, server):
    with listen(service.settings.host, 0) as listener:
        # Connections inherit this, so a reader that stalls fills its buffers soon.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False) as http:
                http.headers.update({} if service.settings.api_keys else bearer(TOKEN))
                yield Served(service, url, http, server)
        finally:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


@contextlib.contextmanager
def server_process(*flags):
    """Run `kvgrove serve` on a free port of loopback. Yields the process and its URL."""
    command = [sys.executable, "-m", "kvgrove", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving "), line
            yield process, line.split()[-1]
        finally:
            process.terminate()


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def request_head(path, length, key=None):
    headers = {"Host": "localhost", "Content-Length": length, **bearer(key)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def user(text):
    return [{"role": "user", "content": text}]


def refusal(response, status):
    """The error of a response that must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON.")
