"""Who may call: the address to listen on, keys, the token, and a request's Host and Origin."""

import ipaddress
import re
import secrets
import socket
from dataclasses import replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from kvgrove.errors import InvalidRequest
from kvgrove.server.service import BaseService
from kvgrove.server.settings import Settings
from kvgrove.server.stored import ResponseStore
from kvgrove.server.tenant import Access, Pins, Tenant, scope_of
from kvgrove.server.wire import Refusal

_PAGE_DATA = ("/page/state", "/page/match")


def check_settings(settings: Settings) -> None:
    """Raise `InvalidRequest` if the server would be more open than its operator can have meant."""
    if not all(
        key.isascii() and key.isprintable() and key.split() == [key] for key in settings.api_keys
    ):
        raise InvalidRequest("An --api-key must be printable ASCII without spaces, and not empty.")
    if not re.fullmatch(r"[\w.~-]*", settings.token, re.ASCII):
        raise InvalidRequest("--token goes into a URL, so use only letters, digits and -_.~ in it.")
    if not (settings.api_keys or settings.allow_remote or _is_loopback(settings.host)):
        raise InvalidRequest(
            f"With --host '{settings.host}' other machines could use the model and probe the "
            "cache. Give an --api-key, or --allow-remote if you mean that."
        )


def with_token(settings: Settings) -> Settings:
    """`settings`, with a random token if the server has neither keys nor a token."""
    if settings.api_keys or settings.token:
        return settings
    return replace(settings, token=secrets.token_hex(16))


def identify(service: BaseService, request: HTTPConnection) -> tuple[Tenant, Access]:
    """Whose request this is, and what it may see. Raises a 401 if it may not use its route."""
    headers, path, token = request.headers, request.scope["path"], service.settings.token
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Comparisons are by hash, so their time tells nothing about a key or the token.
    scopes = [scope_of(secret.strip().encode()) for secret in given]
    in_url = scope_of(request.query_params.get("token", "").encode())
    is_operator = bool(token) and scope_of(token.encode()) in (*scopes, in_url)
    if not service.settings.api_keys:
        if path in _PAGE_DATA and not is_operator:
            message = "Cached text is shown only with the token. Open the URL that serve printed."
            raise _unauthorized(message, "invalid_token")
        return service.tenants[None], Access(cached_text=is_operator, totals=True)
    for scope in scopes:
        if scope in service.tenants:
            totals = is_operator or len(service.tenants) == 1
            return service.tenants[scope], Access(cached_text=True, totals=totals)
    if is_operator and path == "/metrics":
        return Tenant(None, Pins(0), ResponseStore(0)), Access(cached_text=False, totals=True)
    message = (
        "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    )
    raise _unauthorized(message, "invalid_api_key")


def check_source(settings: Settings, headers: Headers) -> None:
    """Without keys, keep out the pages of other sites that the user's browser has open.

    Such a page shows in Origin, or in Host if it has pointed its own name at this machine.
    """
    if settings.api_keys:
        return
    remedy = "Start the server with an --api-key to accept it."
    host = headers.get("host", "")
    if not _is_own_host(settings, host):
        raise Refusal(403, f"The Host '{host}' is foreign. {remedy}", code="foreign_host")
    origin = headers.get("origin")
    if origin is not None and origin.lower() != f"http://{host.lower()}":
        raise Refusal(403, f"The Origin '{origin}' is foreign. {remedy}", code="foreign_origin")


def _unauthorized(message: str, code: str) -> Refusal:
    return Refusal(401, message, code=code, headers={"WWW-Authenticate": "Bearer"})


def _is_own_host(settings: Settings, host: str) -> bool:
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return False
    name = parts.hostname
    if not name or parts.netloc != host or "@" in host:
        return False
    if not settings.allow_remote:
        return _is_loopback(name)
    own_names = ("localhost", settings.host.lower(), socket.gethostname().lower())
    return name in own_names or _address(name) is not None  # Only a name can be repointed.


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return name.lower() == "localhost" if address is None else address.is_loopback


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
