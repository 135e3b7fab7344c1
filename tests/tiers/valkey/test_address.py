"""`cache_url` as text. These tests need no server."""

import pickle
import traceback

import pytest

import kvgrove
from kvgrove.cli.options import _collect
from kvgrove.tiers.valkey import address as addresses
from kvgrove.tiers.valkey.address import read_address
from tests.support.commands import assert_refused, run_here


@pytest.mark.parametrize(
    ("url", "place", "transport", "settings"),
    [
        ("valkey://cache", "cache:6379", "tcp", {"host": "cache"}),
        (" redis://:a%2Fb@c@cache:7/3\n", "cache:7", "tcp", {"password": "a/b@c", "db": 3}),
        ("redis://word@[::1]/?db=2", "[::1]:6379", "tcp", {"password": "word", "db": 2}),
        ("rediss://u:p@cache", "cache:6379", "tls", {"username": "u", "ssl_check_hostname": True}),
        ("rediss://cache?ssl_check_hostname=maybe", "cache:6379", "tls", {"ssl_check_hostname": 1}),
        ("rediss://cache?ssl_check_hostname=false", "cache:6379", "tls", {"ssl_check_hostname": 0}),
        ("unix://:p@/run/a%20b?db=1", "/run/a b", "unix", {"password": "p", "db": 1}),
    ],
)
def test_each_form_is_read(url, place, transport, settings):
    address = read_address(url)
    assert (address.place, address.timeout) == (place, 1)
    classes = {"tcp": "Connection", "tls": "SSLConnection", "unix": "UnixDomainSocketConnection"}
    assert address.connection_class.__name__ == classes[transport]
    assert settings.items() <= address.settings.items()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("", "valkey://"),
        ("sesame@localhost:6379", "valkey://"),
        ("http://:sesame@localhost", "valkey://"),
        ("valkey://:sesame@", "host"),
        ("valkey://:sesame@localhost:99999", "port"),
        ("valkey://:sesame@local..host", "host"),
        ("valkey://user:sesame/x@localhost", "%2F"),
        ("valkey://localhost:12/sesame@localhost", "%2F"),
        ("valkey://localhost:12?sesame@localhost", "%3F"),
        ("valkey://localhost:12#sesame@localhost", "%23"),
        ("valkey://:[sesame]@[localhost", "%5B"),
        ("valkey://localhost?password=sesame", "socket_timeout"),
        ("valkey://:sesame@localhost?socket_timeout=nan", "seconds"),
        ("valkey://:sesame@localhost?ssl_check_hostname=false", "valkeys://"),
        ("valkey://:sesame@localhost?db=first", "wrong type"),
        ("valkeys://:sesame@localhost?ssl_ca_certs=/no/such", "ssl_ca_certs"),
        ("valkeys://:sesame@localhost?ssl_keyfile=key", "ssl_certfile"),
        ("unix://:sesame@name", "path"),
    ],
)
def test_a_bad_url_is_refused_and_never_repeated(tiny_folder, url, words):
    with pytest.raises(kvgrove.InvalidRequest, match=words) as caught:
        kvgrove.load(tiny_folder, cache_url=url)

    below_this_test = caught.tb.tb_next
    trace = traceback.TracebackException(
        caught.type, caught.value, below_this_test, capture_locals=True
    )
    assert "sesame" not in "".join(trace.format())


@pytest.mark.parametrize("value", [6379, b"valkey://localhost"])
def test_only_a_string_is_a_url(tiny_folder, value):
    with pytest.raises(kvgrove.InvalidRequest, match="cache_url must be a string"):
        kvgrove.load(tiny_folder, cache_url=value)


def test_a_missing_package_is_named(tiny_folder, monkeypatch):
    monkeypatch.setattr(addresses, "find_spec", lambda name: None)
    with pytest.raises(kvgrove.InvalidRequest, match="pip install valkey"):
        kvgrove.load(tiny_folder, cache_url="valkey://localhost")


def test_the_command_reads_the_variable_and_hides_it(tiny_folder, monkeypatch):
    monkeypatch.setenv("KVGROVE_CACHE_URL", "valkey://:sesame@localhost/first")
    result, usage = run_here(["generate", "Hi", "-m", tiny_folder]), run_here(["generate", "-h"])
    assert_refused(result, "cache_url", "database")
    assert "--cache-url" in usage.out
    assert "sesame" not in result.err + usage.out


def test_no_repr_shows_the_password():
    url = "valkey://:sesame@localhost"
    flags = pickle.loads(pickle.dumps(_collect({"model": "m", "cache_url": url}, False)))
    assert flags.keywords["cache_url"] == url
    assert "sesame" not in repr([flags, read_address(url)])
