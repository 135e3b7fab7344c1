"""A server that is killed, stalled, flushed, full or damaged. `reused` checks every answer."""

import random
import socket
import threading
import warnings
from itertools import count

import pytest

from kvgrove.frontend import counters
from kvgrove.server.metrics import Metrics
from kvgrove.tiers import client as store
from kvgrove.tiers import lookup
from kvgrove.tiers.blocks import chain_of
from kvgrove.tiers.valkey.address import read_address
from tests.support.checks import assert_same_reply, wait_until
from tests.support.stored import damage, run_python
from tests.support.tiny import random_ids
from tests.support.valkey_server import ValkeyServer, needs_valkey

pytestmark = [pytest.mark.store, needs_valkey]

IDS, OTHER, THIRD = (random_ids(100, seed) for seed in range(3))
NEVER = 3600  # As a timeout: a test that waited for it would be ended as a hang.


@pytest.fixture(autouse=True)
def warned(monkeypatch):
    """The messages of all warnings so far. Pauses are short, so that tests are."""
    monkeypatch.setattr(store, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(store, "_LONGEST_PAUSE_SECONDS", 0.05)
    messages = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: messages.append(str(message))
        yield messages


def failures(engine, cause):
    return counters(engine).tier_failures["shared", cause]


def names_of(engine, tokens):
    chain = chain_of(engine.fingerprint, None, tokens)
    return [f"kvgrove:v1:block:{block.key.hex()}" for block in chain]


def wait_for_state(server, engine, tokens):
    """Until the store has it. The engine's lookups of something else show that it is back."""
    names = names_of(engine, tokens)
    wait_until(lambda: engine.context([3]) and server.call("EXISTS", *names) == len(names))


def test_a_killed_store_gets_what_was_computed_meanwhile(
    new_engine, shared, share, reused, server, warned
):
    share(IDS)
    engine, options = shared(), {"max_tokens": 600, "ignore_eos": True}
    job = engine.stream(IDS, **options)
    next(job.tokens())
    server.kill()

    assert_same_reply(job.result(), new_engine().generate(IDS, **options))
    assert [reused(engine, OTHER), reused(engine, OTHER)] == [0, 99]
    wait_until(lambda: engine.stats().tier_failures)
    assert [f"127.0.0.1:{server.port}" in message for message in warned] == [True]

    server.start()
    wait_for_state(server, engine, OTHER)
    share(THIRD)
    assert [reused(shared(), OTHER), reused(engine, THIRD)] == [99, 99]


def test_an_engine_starts_before_its_store(shared, reused, server, warned):
    server.kill()
    engine = shared()
    assert "cannot reach" in warned[0]
    assert reused(engine, IDS) == 0
    server.start()
    wait_for_state(server, engine, IDS)


def test_a_restart_between_requests_is_no_failure(shared, share, reused, server):
    engine = shared()
    engine.explain(IDS)
    server.kill()
    server.start()
    share(IDS)
    assert (reused(engine, IDS), engine.stats().tier_failures) == (99, 0)


def test_a_store_killed_during_a_fetch_gives_what_had_arrived(
    shared, share, reused, server, monkeypatch
):
    share(IDS)
    get, pieces = store.TierClient._get, count()

    def kill_and_get(self, *piece):
        if next(pieces) == 2:
            server.kill()
        return get(self, *piece)

    monkeypatch.setattr(lookup, "_PIECE_BYTES", 1)
    monkeypatch.setattr(store.TierClient, "_get", kill_and_get)
    assert reused(shared(), IDS) == 64


def test_a_stalled_store_is_a_miss_until_it_goes_on(shared, share, reused, server):
    share(IDS, THIRD)
    engine = shared(cache_url=server.url_with(socket_timeout=0.3))
    with server.stalled():
        assert [reused(engine, IDS), reused(engine, OTHER)] == [0, 0]
        assert engine.explain(THIRD).cached_tokens == 0
        wait_until(lambda: failures(engine, "read"))

    wait_for_state(server, engine, OTHER)
    wait_until(lambda: engine.explain(THIRD).cached_tokens == 99)
    wait_until(lambda: engine.clear() or reused(engine, THIRD) == 99)


def test_a_stalled_store_holds_up_no_step_and_no_hit_in_memory_or_on_disk(
    new_engine, shared, reused, server, tmp_path
):
    with new_engine(cache_dir=tmp_path) as engine:
        engine.context(IDS)
    engine = shared(cache_dir=tmp_path, cache_url=server.url_with(socket_timeout=NEVER))
    with server.stalled():
        waiting = engine.stream(OTHER, max_tokens=1)
        assert [reused(engine, IDS), reused(engine, IDS)] == [99, 99]
        assert len(engine.generate(IDS, max_tokens=70, ignore_eos=True).tokens) == 70
        assert not waiting.done()
    engine.close()
    assert reused(shared(), IDS) == 99


@pytest.mark.parametrize("ending", ["engine.close()", "pass"])
def test_a_stalled_store_does_not_hold_up_the_end(server, tiny_folder, ending):
    program = f"""
import kvgrove, sys
engine = kvgrove.load(sys.argv[1], cache_url=sys.argv[2], threads=1)
print(len(engine.logits([list(range(first, first + 70)) for first in range(40)])))
{ending}
"""
    with server.stalled():
        assert run_python(program, tiny_folder, server.url_with(socket_timeout=0.1)) == "40\n"


def test_an_answer_that_trickles_in_has_a_deadline():
    from kvgrove.tiers.valkey.connection import Connection

    done = threading.Event()

    def trickle():
        with listener.accept()[0] as client:
            client.sendall(b"$99999999\r\n")
            while not done.wait(0.01):
                client.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        url = f"valkey://127.0.0.1:{listener.getsockname()[1]}?socket_timeout=0.3"
        with pytest.raises(TimeoutError):
            Connection(read_address(url)).send([("GET", "key")])
        done.set()


def test_writes_that_wait_are_bounded_and_the_rest_follows(shared, reused, server, monkeypatch):
    monkeypatch.setattr(store, "_BACKLOG_BYTES", 20_000)
    monkeypatch.setattr(lookup, "_PIECE_BYTES", 1)
    prompt, engine = random_ids(1000), shared()
    server.call("CLIENT", "PAUSE", NEVER * 1000, "WRITE")

    assert reused(engine, prompt) == 0
    assert engine._instance.runner.tier._links["shared"]._client.backlog_bytes < 40_000

    server.call("CLIENT", "UNPAUSE")
    engine.close()
    assert reused(shared(), prompt) == 999


def test_a_store_that_is_down_is_asked_ever_more_seldom(shared, server, monkeypatch):
    monkeypatch.setattr(store, "_LONGEST_PAUSE_SECONDS", NEVER)
    server.kill()
    engine = shared()
    for first in range(3, 303):
        engine.context([first, 5])
    assert 1 <= failures(engine, "read") < 16  # The sixteenth pause would end after ten minutes.


def test_a_flushed_store_is_filled_again_by_a_hit_in_memory(shared, reused, server, warned):
    engine = shared()
    engine.context(IDS)
    wait_for_state(server, engine, IDS)
    server.call("FLUSHALL")

    assert reused(engine, IDS) == 99
    engine.close()
    assert (reused(shared(), IDS), warned) == (99, [])


def test_a_full_store_still_hits_and_is_written_once_it_has_room(
    shared, share, reused, server, warned
):
    share(IDS)
    server.call("CONFIG", "SET", "maxmemory", 1)
    engine = shared()

    assert reused(engine, OTHER) == 0
    wait_until(lambda: failures(engine, "write"))
    assert reused(engine, IDS) == 99
    assert ["it is full" in message for message in warned] == [True]

    server.call("CONFIG", "SET", "maxmemory", 0)
    assert reused(engine, OTHER) == 99
    wait_for_state(server, engine, OTHER)


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru"])
def test_a_store_that_evicts_never_changes_an_answer(new_engine, reused, policy):
    prompts = [random_ids(320, seed) for seed in range(40)]  # 3.3 MB.
    with ValkeyServer("--maxmemory", "3mb", "--maxmemory-policy", policy) as server:
        with new_engine(cache_url=server.url) as engine:
            engine.logits(prompts)
            assert engine.stats().tier_failures == 0
        assert 0 < len(server.blocks()) < 400
        with new_engine(cache_url=server.url) as engine:
            assert 0 < sum(reused(engine, prompt) for prompt in prompts[::-1]) < 40 * 319


def test_an_evicted_middle_block_ends_the_hit_and_is_all_that_is_sent_again(
    shared, share, reused, server
):
    share(IDS)
    with shared() as engine:
        server.call("DEL", names_of(engine, IDS)[1])
        server.call("CONFIG", "RESETSTAT")
        assert reused(engine, IDS) == 32
    assert b"cmdstat_set:calls=1," in server.call("INFO", "commandstats")
    assert reused(shared(), IDS) == 99


@pytest.mark.parametrize("rounds", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_damaged_value_is_counted_and_replaced(shared, share, reused, server, rounds):
    share(IDS)
    engine, changed = shared(), 0
    for seed in range(rounds):
        rng = random.Random(seed)
        index, name = rng.choice(list(enumerate(names_of(engine, IDS))))
        good = server.call("GET", name)
        if (bad := damage(good, rng)) in (good, b""):
            continue
        changed += 1
        server.call("SET", name, bad)
        engine.clear()
        assert reused(engine, IDS) == 32 * index
        wait_until(lambda name=name, good=good: server.call("GET", name) == good)
    assert failures(engine, "damaged") == changed > rounds / 2
    metrics = Metrics(engine, lambda: 0).render().decode()
    assert f'kvgrove_tier_failures_total{{cause="damaged",tier="shared"}} {changed}' in metrics
    hits = engine.stats().cached_tokens
    assert f'kvgrove_cached_tokens_total{{tier="shared"}} {hits}' in metrics


@pytest.mark.parametrize("planted", ["another block", "a list", "nothing"])
def test_a_key_that_holds_something_else_is_replaced(shared, share, reused, server, planted):
    share(IDS)
    with shared() as engine:
        first, second, *_ = names_of(engine, IDS)
        server.call("DEL", second)
        commands = {
            "another block": ("COPY", first, second),
            "a list": ("LPUSH", second, "x"),
            "nothing": ("SET", second, ""),
        }
        server.call(*commands[planted])
        assert reused(engine, IDS) == 32
    assert reused(shared(), IDS) == 99


@pytest.mark.parametrize("command", [("SET", "text"), ("ZADD", 0, "odd", 0, "", 0, "x" * 400)])
def test_a_damaged_set_is_replaced_or_ignored(shared, share, reused, server, warned, command):
    share(IDS)
    for name in server.call("KEYS", "*children*"):
        server.call("DEL", name)
        server.call(command[0], name, *command[1:])
    with shared() as engine:
        assert reused(engine, IDS[:70]) == 64
    assert (reused(shared(), IDS[:68]), warned) == (67, [])
