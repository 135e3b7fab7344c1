"""Reads `cache_url`. No message repeats a part of a bad URL, which may be part of a password."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from kvgrove.errors import InvalidRequest
from kvgrove.extras import install_hint

URL_VARIABLE = "KVGROVE_CACHE_URL"

_FORM = (
    "Write it as valkey://[USER:PASSWORD@]HOST[:PORT][/DB], with valkeys:// for TLS, or as "
    "unix://[USER:PASSWORD@]/PATH. In a password, write / ? # % [ ] as %2F %3F %23 %25 %5B %5D."
)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_check_hostname")
_OPTIONS = ("db", "socket_timeout", *_TLS_OPTIONS)
_DEFAULT_PORT = 6379
_MOST_SECONDS = 3600


class SecretUrl(str):
    """A URL that stays out of the repr of whatever holds it, and of tracebacks that show locals."""

    def __repr__(self) -> str:
        return "'<hidden URL>'"


@dataclass(frozen=True)
class Address:
    """Where a shared store is, and how to be let in."""

    place: str  # For people: it has no user and no password.
    timeout: float
    connection_class: Any  # The client library's, for TCP, TLS or a local socket.
    settings: Mapping[str, object] = field(repr=False)  # That class's keywords.


class _Flaw(Exception):
    pass


def read_address(url: object) -> Address:
    """Parse a URL. Raises InvalidRequest, with no cause and no frame that holds its parts."""
    if not isinstance(url, str):
        raise InvalidRequest(f"cache_url must be a string. {_FORM}")
    if not find_spec("valkey"):
        hint = install_hint("cluster", "valkey")
        raise InvalidRequest(f"cache_url needs the valkey package. {hint}")
    try:
        return _parse(url.strip())
    except _Flaw as error:
        flaw = str(error)
    except (ValueError, TypeError):
        flaw = f"has no valid scheme, host, port or path, or an option of the wrong type. {_FORM}"
    raise InvalidRequest(f"cache_url {flaw}")


def given_or_ambient(url: str | None) -> str | None:
    """`url`, or else the variable's: for callers whose arguments are logged."""
    if url is None and (ambient := os.environ.get(URL_VARIABLE)):
        return SecretUrl(ambient)
    return url


def refuse_password(url: object, reason: str) -> None:
    if "@" in str(url):
        raise InvalidRequest(
            f"{reason}, so cache_url may hold no password. Put the URL in the environment "
            f"variable {URL_VARIABLE}, and change the password."
        )


def _parse(url: str) -> Address:
    """Let the client parse it, and refuse what the client would pass over."""
    import valkey

    pool, parts = valkey.ConnectionPool.from_url(url), urlsplit(url)
    settings = dict(pool.connection_kwargs)
    # Not quoted, since they can be the rest of a password that was not percent-encoded.
    options = {pair.partition("=")[0] for pair in parts.query.split("&") if pair}
    if parts.fragment or not options <= set(_OPTIONS):
        raise _Flaw(f"has an unknown option. There are: {', '.join(_OPTIONS)}. {_FORM}")
    if parts.password is None and "username" in settings:
        settings["password"] = settings.pop("username")  # One word, as valkey-cli takes it.
    if not (place := settings.get("path") if not parts.hostname else None):
        if parts.scheme == "unix" or not parts.hostname or parts.port == 0:
            raise ValueError
        host, port = settings["host"], parts.port or _DEFAULT_PORT
        host.encode("idna")
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not (parts.path.strip("/") or "0").isdecimal():
            raise _Flaw(f"names a database that is not a number. {_FORM}")
    if pool.connection_class is valkey.SSLConnection:
        settings.setdefault("ssl_check_hostname", True)
    elif not options.isdisjoint(_TLS_OPTIONS):
        raise _Flaw("has options for TLS but does not use it. Begin it with valkeys://.")
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise _Flaw("needs ssl_certfile beside ssl_keyfile.")
    for name in options.intersection(_TLS_FILES):
        settings[name] = os.path.abspath(os.path.expanduser(settings.get(name, "")))
        if not os.path.isfile(settings[name]):
            raise _Flaw(f"names a file for {name} that does not exist.")
    if not 0 < (timeout := settings.pop("socket_timeout", 1.0)) <= _MOST_SECONDS:
        raise _Flaw(f"takes seconds for socket_timeout, above 0 and up to {_MOST_SECONDS}.")
    return Address(place, timeout, pool.connection_class, settings)
