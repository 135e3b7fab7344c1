"""Recurrent state in files and in both tiers. The toy model's answers show any wrong state."""

import contextlib
import random
import threading
from functools import partial

import pytest

from kvgrove.backends.base import Variant
from kvgrove.batch import StateLayout
from kvgrove.cache.tree import Budget
from kvgrove.engine import Engine
from kvgrove.frontend import counters
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import Loop
from kvgrove.text.load import read_tokenizer_folder
from kvgrove.tiers import client as store
from kvgrove.tiers import stack
from kvgrove.tiers.blocks import block_in
from kvgrove.tiers.disk import upkeep
from kvgrove.tiers.disk.tier import DiskTier
from kvgrove.tiers.valkey.address import read_address
from tests.support import toy
from tests.support.stored import block_files, flip
from tests.support.valkey_server import needs_valkey

pytestmark = pytest.mark.filterwarnings("error")


def ids(count, seed):
    return random.Random(seed).choices(toy.TOKENS, k=count)


PREFIX = ids(397, "prefix")


def item(number):
    """Items differ from their first token on."""
    return [*PREFIX, number, *ids(39, number)]


class Model(toy.ToyModel):
    def check_weights(self):
        pass


class UnpagedModel(Model):
    """Its pages hold nothing, as in a model whose layers are all recurrent."""

    def open(self, variant, memory):
        backend, *rest = super().open(variant, memory)
        backend.layout = StateLayout((None, backend.layout.layers[1]), "f16")
        backend.read_state = lambda *_: memoryview(b"")
        return backend, *rest


@pytest.fixture
def hybrid(tiny_folder, monkeypatch):
    """`hybrid(cache_dir, address)` is a fresh engine with those tiers."""
    monkeypatch.setattr(stack, "_DISK_TIMEOUT", 20)
    tokenizer = read_tokenizer_folder(tiny_folder)

    def load(cache_dir=None, address=None, disk=10**9, kind=Model, memory=10_000):
        loop, model = Loop(Budget(memory), 288), kind(tokenizer, 4096, recurrent=True)
        loop.start()
        tiers = partial(stack.open_tiers, stack.Places("toy", cache_dir, disk, address))
        instance = Instance("toy", model, Variant((0,), None), loop, True, tiers)
        return engines.enter_context(Engine(instance.start()))

    with contextlib.ExitStack() as engines:
        yield load


@pytest.fixture(params=["disk", pytest.param("shared", marks=[pytest.mark.store, needs_valkey])])
def tiered(request, hybrid, tmp_path):
    if request.param == "disk":
        return partial(hybrid, tmp_path)
    return partial(hybrid, None, read_address(request.getfixturevalue("server").url))


def computed(engine, prompt):
    before = engine.stats().computed_tokens
    assert engine.logits(prompt).tolist() == toy.next_logits(prompt)
    return engine.stats().computed_tokens - before


def snapshot_files(folder):
    blocks = {path: block_in(path.read_bytes()) for path in block_files(folder)}
    return {block.stop: path for path, block in blocks.items() if block.is_snapshot}


@pytest.mark.parametrize("length", [5, 32, 40, 64, 397])
def test_a_restored_context_replays_at_most_32_tokens(hybrid, tmp_path, length):
    hybrid().context(PREFIX[:length], prefill=False).save(tmp_path / "s")
    engine = hybrid()

    assert engine.restore(tmp_path / "s").tokens == tuple(PREFIX[:length])

    assert engine.stats().computed_tokens == 0
    assert computed(engine, PREFIX[:length]) <= 32
    assert computed(engine, [*PREFIX[: length - 2], 3, 3, 3]) <= 33


def test_a_pinned_prefix_is_a_hit_in_the_next_engine(tiered):
    with tiered() as engine:
        engine.context(PREFIX, prefill=False).pin()
    engine = tiered()
    promised = engine.explain(item(0)).cached_tokens

    assert computed(engine, item(0)) == len(item(0)) - promised <= 40 + 32
    assert counters(engine).disk_hits + counters(engine).shared_hits == promised
    assert computed(tiered(), PREFIX) <= 32


@pytest.mark.parametrize("warm", [[], PREFIX[:200], PREFIX[:380], [*PREFIX, *ids(100, "on")]])
@pytest.mark.parametrize("prompt", [PREFIX, PREFIX[:390], item(0), item(3)])
def test_explain_says_what_a_call_then_reuses(tiered, warm, prompt):
    with tiered() as engine:
        engine.logits([item(number)[: 437 - number] for number in range(3)])
    engine = tiered()
    if warm:
        engine.logits(warm, last=len(warm))  # This computes all, and reads no snapshot.
    told = engine.explain(prompt)

    assert told.cached_tokens == len(prompt) - computed(engine, prompt)
    assert (told.reason == "hit") == (prompt != item(3))


def test_a_fork_is_a_hit_to_the_token_in_the_next_engine(tiered):
    with tiered() as engine:
        engine.logits([item(number)[: 437 - number] for number in range(3)])
        assert engine.stats().computed_tokens <= 397 + 3 * 40
    assert computed(tiered(), item(3)) == 40


def test_a_fork_that_only_the_tier_shows_gets_its_snapshot(tiered):
    counts = []
    for number in range(3):
        with tiered() as engine:
            counts.append(computed(engine, item(number)))
    assert counts == [437, 437, 40]


def test_snapshots_in_one_block_are_all_kept_and_other_tokens_get_none(tiered):
    for length in (108, 118, 113):
        with tiered() as engine:
            engine.context(PREFIX[:length])
            engine.logits([[*PREFIX[:length], first, *ids(30 + first, 0)] for first in toy.TOKENS])
    assert [computed(tiered(), PREFIX[: length + 1]) for length in (108, 113, 118)] == [1, 1, 1]
    other = [*PREFIX[:97], (PREFIX[97] + 1) % 4, *PREFIX[98:120]]
    assert computed(tiered(), other) == 120


def test_a_damaged_snapshot_falls_back_to_the_one_before_and_is_written_again(hybrid, tmp_path):
    with hybrid(tmp_path) as engine:
        engine.context(PREFIX[:200])
        engine.context(PREFIX)
    (early, _), (late, path) = sorted(snapshot_files(tmp_path).items())
    flip(path, -34)

    with hybrid(tmp_path) as engine:
        engine.context(PREFIX)
        assert engine.stats().computed_tokens == 397 - early
    assert computed(hybrid(tmp_path), PREFIX) == 397 - late


def test_snapshots_outlive_the_index_and_count_as_no_tokens(hybrid, tmp_path):
    with hybrid(tmp_path) as engine:
        engine.context(PREFIX)
    (tmp_path / "kvgrove-v1" / "index.sqlite").unlink()

    assert [held.tokens for held in upkeep.list_models(tmp_path)] == [397]
    assert [held.tokens for held in upkeep.list_prefixes(tmp_path, 9)] == [397]
    assert all(sound for _, sound in upkeep.check_blocks(tmp_path))
    assert computed(hybrid(tmp_path), PREFIX) <= 32


def test_a_snapshot_that_would_crowd_the_folder_stays_out(hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr(StateLayout, "snapshot_bytes", 100_000)
    with hybrid(tmp_path, disk=150_000, memory=10**6) as engine:
        engine.context(PREFIX)
        assert engine._instance.runner.snapshot_positions(PREFIX, None)
    assert (len(block_files(tmp_path)), snapshot_files(tmp_path)) == (13, {})


def test_snapshots_are_copied_out_only_as_the_disk_takes_them(hybrid, tmp_path, monkeypatch):
    with hybrid(tmp_path) as engine:
        engine.logits(PREFIX)
    write, may_write, copied = DiskTier.write, threading.Event(), []
    engine = hybrid(tmp_path)
    read = engine._instance.runner.read_snapshot
    monkeypatch.setattr(store, "_BACKLOG_BYTES", 0)
    monkeypatch.setattr(DiskTier, "write", lambda *given: may_write.wait(60) and write(*given))
    monkeypatch.setattr(
        engine._instance.runner, "read_snapshot", lambda *at: copied.append(1) or read(*at)
    )
    monkeypatch.setattr(store.TierClient, "patience", lambda *_: 0.05)
    for length in (100, 200, 300, 397):
        engine.context(PREFIX[:length])
    assert len(copied) <= 1

    may_write.set()
    engine.close()
    assert len(snapshot_files(tmp_path)) >= 4


def test_a_model_without_paged_layers_keeps_its_snapshots(tiered, hybrid, tmp_path):
    with tiered(kind=UnpagedModel) as engine:
        engine.context(PREFIX).save(tmp_path / "s")
        [position] = engine._instance.runner.snapshot_positions(PREFIX, None)
        snapshot = bytes(engine._instance.runner.read_snapshot(PREFIX[:position], None))
    restored, fetched = hybrid(kind=UnpagedModel), tiered(kind=UnpagedModel)

    restored.restore(tmp_path / "s")
    fetched.context(PREFIX)

    for engine in (restored, fetched):
        assert engine.stats().computed_tokens == 0
        assert bytes(engine._instance.runner.read_snapshot(PREFIX[:position], None)) == snapshot
