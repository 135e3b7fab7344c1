"""Listen, serve, and stop in good order."""

import signal
import socket
import warnings
from collections.abc import Callable

from fastapi import FastAPI

from kvgrove import Engine, system
from kvgrove.errors import InvalidRequest
from kvgrove.server.app import create_app
from kvgrove.server.auth import check_settings, with_token
from kvgrove.server.connections import Server
from kvgrove.server.service import BaseService, Service
from kvgrove.server.settings import Settings


def serve(
    load: Callable[[], Engine], settings: Settings, port: int, announce: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT. Then finish the running requests and flush the disk tier."""
    check_settings(settings)
    keep_prompts_out_of_the_log()
    # The port is taken first, so that a busy one is reported before a model is downloaded.
    with listen(settings.host, port) as listener, load() as engine:
        service = Service(engine, with_token(settings))
        serve_until_stopped(build_server(service), listener, service.name, announce)


def keep_prompts_out_of_the_log() -> None:
    """Silence the warnings of calls that the server makes, since some quote the prompt."""
    warnings.filterwarnings("ignore", module=r"kvgrove\.server\.")


def serve_until_stopped(
    server: Server, listener: socket.socket, name: str, announce: Callable[[str], None]
) -> None:
    # uvicorn handles these only while it runs. One that came later would cut the flush short.
    for number in system.STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    url, settings = url_of(listener), server.service.settings
    page = (
        "" if settings.api_keys else f": its page is at {url}/?token={settings.token} and its API"
    )
    announce(f"Serving {name}{page} at {url}")
    server.run([listener])


def build_server(service: BaseService, app: FastAPI | None = None) -> Server:
    return Server(app or create_app(service), service)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        # asyncio turns off Nagle's delay only on sockets that name their protocol.
        with socket.create_server(address, family=family, backlog=2048) as bound:
            return socket.socket(family, kind, protocol, bound.detach())
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
