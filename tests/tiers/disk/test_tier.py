"""The disk tier without an engine: matching, its size limit, and damage to its files."""

import errno
import itertools
import os
import random
import shutil
import stat
import threading
import time
import warnings
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.tiers import client as store
from kvgrove.tiers.blocks import chain_of, seal
from kvgrove.tiers.disk import upkeep
from kvgrove.tiers.disk.folder import BlockFolder
from kvgrove.tiers.disk.tier import DiskTier
from kvgrove.tiers.tier import Write
from tests.support.checks import wait_until
from tests.support.stored import (
    FINGERPRINT,
    Shelf,
    block_files,
    bytes_in,
    damage,
    files_in,
    files_limited_to,
    flip,
    index_locked,
    state_of,
)

pytestmark = pytest.mark.filterwarnings("error")

BLOCK, INDEX = 12_288, 32_768  # What the tier charges for a full block, and for a small index.


def run(first, count):
    return list(range(first, first + count))


def shared(one, other):
    return max(n for n in range(len(one) + 1) if one[:n] == other[:n])


def filled(folder, *sequences, limit=10**9):
    with Shelf(folder, limit) as shelf:
        for tokens in sequences:
            shelf.put(tokens)
    return folder


def stored(folder, *sequences):
    with Shelf(folder) as shelf:
        return [shelf.get(tokens) for tokens in sequences]


# Ids whose bytes sort otherwise than their values, in runs long enough to cross blocks.
_runs = st.tuples(st.sampled_from([1, 256, 257, 65536]), st.sampled_from([1, 2, 15, 31, 32]))
_sequences = st.lists(_runs, min_size=1, max_size=5).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@settings(max_examples=40)
@given(st.lists(_sequences, min_size=1, max_size=6), st.lists(_sequences, max_size=6))
def test_a_match_is_the_longest_common_prefix_to_the_token(tmp_path_factory, kept, asked):
    folder = filled(tmp_path_factory.mktemp("tier"), *kept)
    asked = [*asked, *kept]
    expected = [max(shared(a, k) for k in kept) for a in asked]
    assert stored(folder, *asked) == expected


def test_a_shared_prefix_is_stored_once_and_a_longer_block_replaces_a_shorter(tmp_path):
    filled(tmp_path, run(0, 70), run(0, 80), run(0, 75), run(0, 100), [*run(0, 64), 7])
    assert len(block_files(tmp_path)) == 4 + 1


def test_keys_differ_with_the_scope_and_every_part_of_the_fingerprint():
    def key(scope, arithmetic="a", **model):
        return chain_of(Fingerprint(model, arithmetic).digest, scope, [1, 2])[0].key

    keys = [key("ab", adapter="c"), key("a", adapter="bc"), key(None), key(""), key(None, "b")]
    assert len(set(keys)) == len(keys)


def test_a_miss_creates_nothing(tmp_path):
    assert stored(tmp_path / "cache", run(0, 50)) == [0]
    assert list(tmp_path.iterdir()) == []


def test_the_least_recently_used_goes_first_and_from_its_end(tmp_path):
    first, second, third = run(0, 128), run(1000, 128), run(2000, 96)
    limit = INDEX + 8 * BLOCK
    with Shelf(tmp_path, limit) as shelf:
        shelf.put(first)
        shelf.put(second)
        shelf.use(first)
        shelf.put(third)

    assert stored(tmp_path, first, second, third) == [128, 32, 96]
    assert bytes_in(tmp_path) <= limit


def test_the_order_of_use_holds_when_the_clock_goes_back(tmp_path, monkeypatch):
    filled(tmp_path, run(0, 32))
    monkeypatch.setattr(time, "time_ns", lambda: 5)
    filled(tmp_path, run(100, 32), limit=INDEX + BLOCK)
    assert stored(tmp_path, run(0, 32), run(100, 32)) == [0, 32]


def test_a_sequence_larger_than_the_limit_keeps_its_start(tmp_path):
    filled(tmp_path, run(0, 321), limit=INDEX + 3 * BLOCK + 5000)
    assert stored(tmp_path, run(0, 321)) == [96]
    assert len(block_files(tmp_path)) == 3


def test_a_smaller_limit_shrinks_the_folder_and_its_index(tmp_path):
    filled(tmp_path, *(run(first, 320) for first in range(20)))
    filled(tmp_path, run(99, 10), limit=100_000)
    assert bytes_in(tmp_path) <= 100_000
    assert stored(tmp_path, run(99, 10)) == [10]


@pytest.mark.posix
def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        filled(tmp_path / "cache", run(0, 40))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_files_of_others_outlive_eviction_a_new_index_and_pruning(tmp_path):
    inner = BlockFolder(filled(tmp_path, run(0, 64))).path
    names = ["notes.txt", "a.kvblock", "0" * 64, "0" * 64 + ".kvblock.bak"]
    foreign = [folder / name for folder in (tmp_path, inner) for name in names]
    foreign += [tmp_path / "index.sqlite", tmp_path / ("0" * 64 + ".kvblock")]
    for path in foreign:
        path.write_text("mine")

    (inner / "index.sqlite").write_bytes(b"rubbish" * 100)
    filled(tmp_path, run(500, 200), limit=INDEX + BLOCK)
    assert upkeep.prune(tmp_path, 0).blocks == 0

    assert set(files_in(tmp_path)) == {*foreign, inner / "index.sqlite"}
    assert {path.read_text() for path in foreign} == {"mine"}


@pytest.mark.posix
def test_the_folder_of_another_user_is_not_trusted(tmp_path, monkeypatch):
    filled(tmp_path, run(0, 40))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert stored(tmp_path, run(0, 40)) == [0]


def test_a_block_under_the_name_of_another_is_a_miss(tmp_path):
    one, other = block_files(filled(tmp_path, run(0, 32), run(100, 32)))
    shutil.copy(one, other)
    assert sorted(stored(tmp_path, run(0, 32), run(100, 32))) == [0, 32]


def test_damaged_blocks_are_all_replaced_after_one_miss(tmp_path):
    for path in block_files(filled(tmp_path, run(0, 200))):
        flip(path, 300)
    assert stored(tmp_path, run(0, 200)) == [0]
    assert stored(filled(tmp_path, run(0, 200)), run(0, 200)) == [200]


@pytest.mark.parametrize("content", [None, b"", b"rubbish" * 1000])
def test_a_lost_index_is_made_again_from_the_files(tmp_path, content):
    index = BlockFolder(filled(tmp_path, run(0, 70))).path / "index.sqlite"
    index.unlink() if content is None else index.write_bytes(content)
    assert stored(tmp_path, run(0, 69)) == [69]


@pytest.mark.posix
def test_the_folder_may_be_deleted_while_in_use(tmp_path):
    with Shelf(tmp_path / "cache") as shelf:
        shelf.put(run(0, 70))
        assert shelf.get(run(0, 70)) == 70
        shutil.rmtree(tmp_path / "cache")
        assert shelf.get(run(0, 70)) == 0
        shelf.put(run(0, 70))
    assert stored(tmp_path / "cache", run(0, 70)) == [70]


@pytest.mark.parametrize("rounds", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_fuzzed_folders_give_right_state_or_a_miss_and_can_be_repaired(tmp_path, rounds):
    sequences = [run(0, 70), [*run(0, 40), 5]]
    good, folder = filled(tmp_path / "good", *sequences), tmp_path / "work"
    misses = 0
    for seed in range(rounds):
        rng = random.Random(seed)
        shutil.copytree(good, folder)
        path = rng.choice(files_in(folder, rng.choice(["*.kvblock", "*.sqlite"])))
        path.write_bytes(damage(path.read_bytes(), rng))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            misses += stored(folder, *sequences) != [70, 41]
            filled(folder, run(500, 40), limit=INDEX + 4 * BLOCK)
        upkeep.repair(folder, [key for key, sound in upkeep.check_blocks(folder) if not sound])
        assert stored(filled(folder, *sequences), *sequences) == [70, 41], seed
        shutil.rmtree(folder)
    assert misses > rounds / 4


@pytest.mark.posix
def test_a_failing_write_warns_once_leaves_nothing_and_is_tried_again_later(tmp_path, monkeypatch):
    filled(tmp_path, run(0, 40))
    before = files_in(tmp_path)
    chain = chain_of(FINGERPRINT.digest, None, run(100, 32))
    monkeypatch.setattr(store, "_FIRST_PAUSE_SECONDS", 0)
    with Shelf(tmp_path) as shelf:
        with pytest.warns(RuntimeWarning, match="cannot write") as caught, files_limited_to(50_000):  # noqa: PT031
            for _ in range(3):
                shelf.store.put(chain, [(chain[0], memoryview(bytes(60_000)))])
            assert [shelf.get(run(100, 32)), shelf.get(run(0, 40))] == [0, 40]
        assert len(caught) == 1
        assert files_in(tmp_path) == before

        shelf.put(run(100, 32))
        assert shelf.get(run(100, 32)) == 32


@pytest.mark.parametrize("kind", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_write_outlasts_a_lock_and_the_warning_names_it(tmp_path, kind):
    filled(tmp_path, run(0, 40))
    with Shelf(tmp_path, timeout=0.15) as shelf:
        with index_locked(tmp_path, kind), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            shelf.put(run(100, 40))
            wait_until(lambda: caught)
            assert not shelf.store.is_available
            assert not shelf.store.drain()

        assert "locked its index" in str(caught[0].message)
        assert "Resume or end that process" in str(caught[0].message)
        assert [shelf.get(run(0, 40)), shelf.get(run(100, 40))] == [40, 40]
        assert shelf.store.is_available


def test_a_folder_far_over_its_limit_shrinks_in_steps_that_each_last(tmp_path, monkeypatch):
    monkeypatch.setattr("kvgrove.tiers.disk.tier._SHRINK_SECONDS", 0)
    filled(tmp_path, *(run(first, 320) for first in range(10)))
    chain = chain_of(FINGERPRINT.digest, None, run(500, 32))

    with closing(DiskTier(tmp_path, 100_000)) as tier:
        tier.write([Write(chain, {chain[0].key: seal(chain[0], state_of(chain[0]))})])
        counts = [upkeep.usage(tmp_path).blocks]  # As another process, or the next one, sees it.
        while tier.shrink():
            counts.append(upkeep.usage(tmp_path).blocks)

    assert counts[0] >= 99
    assert max(before - after for before, after in itertools.pairwise(counts)) == 16
    assert bytes_in(tmp_path) <= 100_000
    assert stored(tmp_path, run(500, 32)) == [32]


def test_an_open_folder_shrinks_by_itself_and_answers_meanwhile(tmp_path, monkeypatch):
    filled(tmp_path, *(run(first, 320) for first in range(10)))
    shrink, allowed = DiskTier.shrink, threading.Event()
    monkeypatch.setattr(DiskTier, "shrink", lambda tier: not allowed.is_set() or shrink(tier))
    with Shelf(tmp_path, 100_000) as shelf:
        try:
            shelf.put(run(500, 32))
            assert (shelf.get(run(500, 32)), len(block_files(tmp_path))) == (32, 100)
        finally:
            allowed.set()
        wait_until(lambda: upkeep.usage(tmp_path).bytes <= 100_000)


def test_a_prune_that_is_interrupted_keeps_what_it_has_done(tmp_path, monkeypatch):
    filled(tmp_path, *(run(first, 320) for first in range(10)))
    remove, calls = BlockFolder.remove, itertools.count()

    def remove_until_interrupted(folder, key):
        if next(calls) == 48:
            raise KeyboardInterrupt
        remove(folder, key)

    monkeypatch.setattr(upkeep, "_BATCH_SECONDS", 0)
    monkeypatch.setattr(BlockFolder, "remove", remove_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        upkeep.prune(tmp_path, 0)
    assert upkeep.usage(tmp_path).blocks == len(block_files(tmp_path)) == 52


def test_files_that_are_open_elsewhere_on_windows_are_a_miss_and_no_failure(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError(errno.EACCES, "The file is being used by another process")

    filled(tmp_path, run(0, 64))
    with monkeypatch.context() as windows, Shelf(tmp_path, INDEX + 2 * BLOCK) as shelf:
        windows.setattr(os, "replace", refuse)
        windows.setattr(os, "unlink", refuse)
        shelf.put(run(100, 32))
        assert [shelf.get(run(100, 32)), shelf.get(run(0, 64))] == [0, 32]
        assert not any(shelf.store.failures.values())

    assert upkeep.prune(tmp_path, None).blocks == len(files_in(tmp_path)) - 1 == 1
    assert stored(filled(tmp_path, run(100, 32)), run(100, 32)) == [32]


def test_a_full_disk_is_named_with_a_remedy(tmp_path, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(BlockFolder, "write", write)
    with pytest.warns(RuntimeWarning, match="No space left.*kvgrove cache prune"):
        filled(tmp_path, run(0, 40))
    assert upkeep.usage(tmp_path).blocks == 0


def test_a_slow_disk_takes_no_more_writes_once_the_backlog_is_full(tmp_path, monkeypatch):
    class SlowTier(DiskTier):
        def write(self, writes):
            assert may_write.wait(60)
            super().write(writes)

    may_write = threading.Event()
    monkeypatch.setattr(store, "_BACKLOG_BYTES", 10_000)
    with Shelf(tmp_path, tier=SlowTier(tmp_path, 10**9)) as shelf:
        shelf.put(run(0, 32))
        assert shelf.store.accepts_writes
        shelf.put(run(100, 32))
        assert not shelf.store.accepts_writes
        may_write.set()
    assert len(block_files(tmp_path)) == 2
