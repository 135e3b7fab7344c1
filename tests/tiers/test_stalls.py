"""A disk tier that is locked, slow or flooded holds nothing up, and loses no more than it must."""

import threading
import warnings
from types import SimpleNamespace

import pytest

from kvgrove.frontend import counters
from kvgrove.tiers import client as store
from kvgrove.tiers import lookup, rate_limit, stack
from kvgrove.tiers.disk.tier import DiskTier
from tests.support.checks import wait_until
from tests.support.stored import block_files, compute_and_close, index_locked, run_python
from tests.support.tiny import random_ids

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.timeout(120)]

IDS, OTHER, THIRD = (random_ids(100, seed) for seed in range(3))
NEVER = 3600  # As a timeout: a test that waited for it would be ended as a hang.


@pytest.fixture
def tiered(new_engine, tmp_path, monkeypatch):
    def open_engine(timeout=NEVER, **keywords):
        monkeypatch.setattr(stack, "_DISK_TIMEOUT", timeout)
        return new_engine(cache_dir=tmp_path, **keywords)

    return open_engine


@pytest.fixture
def stall(monkeypatch):
    """After `stall(name)`, that method of every disk tier waits until `stall.end()`."""
    ended = threading.Event()

    def stall_method(name):
        method = getattr(DiskTier, name)
        monkeypatch.setattr(DiskTier, name, lambda *given: ended.wait(100) and method(*given))

    stall_method.end = ended.set
    yield stall_method
    ended.set()


@pytest.mark.parametrize("kind", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_locked_index_is_a_miss_and_gets_its_writes_afterwards(tiered, reused, tmp_path, kind):
    compute_and_close(tiered, THIRD)
    engine = tiered()
    engine.context(IDS)
    engine.explain(IDS)
    with index_locked(tmp_path, kind):
        assert [reused(engine, IDS), reused(engine, OTHER), reused(engine, OTHER)] == [99, 0, 99]
        assert reused(engine, [*IDS, 5, 6]) == 100
        assert engine.explain(THIRD).cached_tokens == 0
        assert len(engine.generate(IDS, max_tokens=40, ignore_eos=True).tokens) == 40
        assert engine.stats().memory_used > 0

    wait_until(lambda: engine.explain(THIRD).cached_tokens == 99)
    engine.close()
    assert [reused(tiered(), prompt) for prompt in (OTHER, [*IDS, 5, 6])] == [99, 101]


def test_closing_a_variant_waits_for_its_writes_and_holds_up_no_other(tiered, reused, stall):
    stall("write")
    engine = tiered()
    engine.context(OTHER[:5])
    variant = engine.variant(layers=[0])
    variant.logits([5])
    closing = threading.Thread(target=variant.close)
    closing.start()

    assert [reused(engine, OTHER[:5]) for _ in range(5)] == [4] * 5
    assert closing.is_alive()

    stall.end()
    closing.join()
    assert tiered().variant(layers=[0]).explain([5, 6]).cached_tokens == 1


def test_closing_gives_up_on_a_locked_index_and_says_why(tiered, reused, tmp_path):
    compute_and_close(tiered, IDS)
    with index_locked(tmp_path), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with tiered(timeout=0.2) as engine:
            assert reused(engine, IDS) == 0
        wait_until(lambda: engine._instance.tier_counts()["disk"].failures["read"])
    assert ["Resume or end that process" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("method", ["match", "read"])
def test_a_slow_disk_delays_one_request_and_then_hits_again(tiered, reused, stall, method):
    compute_and_close(tiered, IDS, OTHER, THIRD)
    stall(method)
    engine = tiered(timeout=0.2)

    assert [reused(engine, IDS), reused(engine, OTHER)] == [0, 0]
    assert counters(engine).tier_failures["disk", "late"] == 1

    stall.end()
    wait_until(lambda: engine.clear() or reused(engine, THIRD) == 99)


def test_steps_go_on_while_the_disk_is_far_behind_and_the_rest_follows(
    tiered, reused, stall, monkeypatch
):
    monkeypatch.setattr(store, "_BACKLOG_BYTES", 20_000)
    monkeypatch.setattr(lookup, "_PIECE_BYTES", 1)
    stall("write")
    prompt, engine = random_ids(1000), tiered()

    assert [reused(engine, prompt), reused(engine, prompt)] == [0, 999]
    assert engine._instance.runner.tier._links["disk"]._client.backlog_bytes < 50_000

    stall.end()
    engine.close()
    assert reused(tiered(), prompt) == 999


def test_what_a_failed_write_lost_is_written_once_the_disk_works(tiered, reused, monkeypatch):
    def fail(*_):
        raise OSError("The cable is loose")

    engine = tiered()
    with monkeypatch.context() as broken, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        broken.setattr(DiskTier, "write", fail)
        engine.context(IDS[:20])
        wait_until(lambda: engine._instance.runner.tier._links["disk"]._writer._deferred)
    engine.close()
    assert reused(tiered(), IDS[:20]) == 19


def test_a_flood_of_short_rows_stores_its_prefix_its_ends_and_what_matters(
    tiered, reused, tmp_path, monkeypatch
):
    monkeypatch.setattr(rate_limit, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(rate_limit, "_BURST", 40)
    rows = [[*IDS[:40], 3 + n // 100, 3 + n % 100, 7] for n in range(400)]
    long, prefilled = random_ids(300, 7), OTHER[:9]
    with tiered() as engine:
        engine.logits(rows[:200])
        engine.logits(long)
        engine.context(prefilled)
        reply = engine.generate(THIRD[:5], max_tokens=300, ignore_eos=True)
        engine.logits(rows[200:])

    assert len(block_files(tmp_path)) < 110
    kept = [rows[0], rows[-1], long, prefilled, reply.context.tokens[:-1]]
    assert [reused(tiered(), prompt) for prompt in kept] == [len(prompt) - 1 for prompt in kept]
    assert reused(tiered(), rows[250]) == 40


def test_the_rate_limit_refills_and_hits_in_the_tier_are_free(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(rate_limit, "time", clock)
    limit = rate_limit.RateLimit()

    def passing(new_tokens):
        return sum(limit.take(new_tokens) > 0 for _ in range(2000))

    for _ in range(2000):
        limit.refund(limit.take(40))
    assert [passing(1), passing(20)] == [512, 256]
    clock.monotonic = lambda: 1
    assert [passing(1), passing(20)] == [0, 75]


def test_a_child_forked_in_the_middle_of_a_spill_can_use_the_tier(
    tiered, reused, tiny_folder, tmp_path
):
    program = f"""
import kvgrove, os, sys, threading, time
from kvgrove.tiers.disk.index import Index
add, inside = Index.add, threading.Event()

def add_slowly(*given, **keywords):
    Index.add = add
    inside.set()
    time.sleep(0.2)
    add(*given, **keywords)

Index.add = add_slowly
with kvgrove.load(sys.argv[1], cache_dir=sys.argv[2], threads=1) as engine:
    engine.context({IDS})
    inside.wait()
    if not (child := os.fork()):
        with kvgrove.load(sys.argv[1], cache_dir=sys.argv[2], threads=1) as own:
            own.context({OTHER})
        os._exit(0)
    os.waitpid(child, 0)
"""
    run_python(program, tiny_folder, tmp_path)
    assert [reused(tiered(), prompt) for prompt in (IDS, OTHER)] == [99, 99]
