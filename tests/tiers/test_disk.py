"""The disk tier under an engine."""

import os
import random
import threading
import warnings
from functools import partial

import numpy as np
import pytest

import kvgrove
from kvgrove.frontend import counters
from kvgrove.tiers import link as tiers
from kvgrove.tiers import lookup, stack
from kvgrove.tiers.disk.folder import BlockFolder
from kvgrove.tiers.disk.tier import DiskTier
from tests.support.checks import wait_until, work
from tests.support.stored import (
    block_files,
    bytes_in,
    compute_and_close,
    damage,
    files_in,
    files_limited_to,
    flip,
    run_python,
)
from tests.support.tiny import random_ids

pytestmark = [pytest.mark.all_backends, pytest.mark.filterwarnings("error")]

IDS = random_ids(100)
BLOCK_BYTES = 8192


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def tiered(new_engine, cache, monkeypatch):
    monkeypatch.setattr(stack, "_DISK_TIMEOUT", 20)  # A busy test machine is no slow disk.
    return lambda **keywords: new_engine(cache_dir=cache, **keywords)


@pytest.fixture
def fill(tiered):
    return partial(compute_and_close, tiered)


@pytest.fixture
def written(monkeypatch):
    """The keys of the records that were handed to any disk tier."""
    keys, write = [], DiskTier.write

    def note(self, writes):
        keys.extend(key for write in writes for key in write.records)
        write(self, writes)

    monkeypatch.setattr(DiskTier, "write", note)
    return keys


@pytest.fixture
def slow_reads(monkeypatch):
    """Reading a block sets `.begun`, and waits for `.go_on`."""
    read = DiskTier.read

    def wait_and_read(self, block, size):
        wait_and_read.begun.set()
        assert wait_and_read.go_on.wait(60)
        return read(self, block, size)

    wait_and_read.begun, wait_and_read.go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(DiskTier, "read", wait_and_read)
    yield wait_and_read
    wait_and_read.go_on.set()


@pytest.mark.parametrize(
    ("kept", "more", "hit"),
    [(100, 0, 99), (100, 9, 100), (97, 2, 97), (70, 0, 69), (64, 3, 64), (45, 60, 45), (1, 5, 1)],
)
def test_a_hit_is_exact_to_the_token(new_engine, tiered, fill, kept, more, hit, assert_same):
    fill(IDS)
    prompt, engine = [*IDS[:kept], *random_ids(more, 1)], tiered()

    with work(engine) as done:
        reply = engine.generate(prompt, max_tokens=1, ignore_eos=True)

    assert (reply.cached_tokens, done.cached, done.computed) == (hit, hit, len(prompt) - hit)
    assert counters(engine).disk_hits == hit
    assert_same(reply, new_engine().generate(prompt, max_tokens=1, ignore_eos=True))
    assert_same(engine.logits(prompt), new_engine().logits(prompt))


def test_a_long_hit_arrives_in_pieces_after_what_memory_has(
    new_engine, tiered, fill, monkeypatch, assert_same
):
    monkeypatch.setattr(lookup, "_PIECE_BYTES", 2 * BLOCK_BYTES)
    monkeypatch.setattr(tiers, "_PIECES_AHEAD", 2)
    prompt, engine = random_ids(500), tiered()
    engine.logits([*prompt[:45], 3])
    fill(prompt)  # While the first engine is open.

    with work(engine) as done:
        assert_same(engine.logits(prompt), new_engine().logits(prompt))
    assert done.computed == 1


@pytest.mark.native_only  # Its child process loads natively.
def test_a_process_that_never_closes_leaves_prompt_and_reply(
    new_engine, tiered, tiny_folder, cache, assert_same
):
    program = f"""
import kvgrove, sys
engine = kvgrove.load(sys.argv[1], cache_dir=sys.argv[2], threads=1)
engine.generate({IDS}, max_tokens=40, ignore_eos=True)
"""
    run_python(program, tiny_folder, cache, env=os.environ | {"PYTHONHASHSEED": "7"})
    cold, engine = new_engine(), tiered()
    tokens = cold.generate(IDS, max_tokens=40, ignore_eos=True).context.tokens

    assert_same(engine.logits(tokens), cold.logits(tokens))
    assert engine.stats().computed_tokens == 1


def test_state_that_left_memory_comes_back_and_explain_knows(tiered, assert_same):
    engine = tiered()
    first = engine.logits(IDS)
    engine.clear()

    explanation = engine.explain([*IDS[:70], 3, 4])
    assert (explanation.cached_tokens, engine.stats().memory_used) == (70, 0)
    with work(engine) as done:
        assert_same(engine.logits(IDS), first)
    assert done.computed == 1


def test_scores_of_every_token_are_the_same_after_a_hit(new_engine, tiered, fill, assert_same):
    fill(IDS)
    engine = tiered()
    with work(engine) as done:
        assert_same(engine.logprobs(IDS, last=5), new_engine().logprobs(IDS, last=5))
    assert done.computed <= 6
    assert_same(tiered().logprobs(IDS), new_engine().logprobs(IDS))


def test_scopes_stay_apart_and_the_baseline_stays_out(tiered, cache):
    with tiered() as engine:
        engine.generate(IDS, max_tokens=3, use_cache=False)
    assert not cache.exists()
    with tiered() as engine:
        engine.context(IDS, scope="alice")
    engine = tiered()

    def hit(scope, **options):
        context = engine.context(IDS, scope=scope, prefill=False)
        return engine.generate(context, max_tokens=1, **options).cached_tokens

    assert [hit("bob"), hit(None), hit("alice", use_cache=False), hit("alice")] == [0, 0, 0, 99]


def test_a_variant_has_entries_of_its_own(tiered, assert_same):
    with tiered() as engine, engine.variant(layers=[1, 0]) as turned:
        expected = turned.logits(IDS)
    engine = tiered()
    with engine.variant(layers=[1, 0]) as turned:
        assert engine.generate(IDS, max_tokens=1).cached_tokens == 0
        with work(turned) as done:
            assert_same(turned.logits(IDS), expected)
        assert done.computed == 1


def test_decoding_writes_a_file_per_block_and_a_hit_writes_none(tiered, fill, written):
    with tiered() as engine:
        tokens = engine.generate(IDS[:10], max_tokens=200, ignore_eos=True).context.tokens
    assert len(written) == 7
    fill(tokens[:-1], tokens[:50])
    assert len(written) == 7


def test_a_batch_writes_and_reads_its_shared_prefix_once(
    new_engine, tiered, cache, written, assert_same
):
    prompts = [[*IDS[:96], *random_ids(5, seed)] for seed in range(1, 41)]
    with tiered() as engine:
        engine.logits(prompts)
    assert len(written) == len(block_files(cache)) == 3 + 40

    engine = tiered()
    assert_same(engine.logits(prompts), new_engine().logits(prompts))
    assert engine.stats().computed_tokens == 40
    assert counters(engine).disk_hits <= 96 + 40 * 4


def test_hits_that_do_not_fit_in_memory_together_all_finish(new_engine, tiered, fill, assert_same):
    prompts = [random_ids(150, seed) for seed in range(20)]
    fill(*prompts)
    engine = tiered(memory=12 * new_engine()._instance.tree.page_bytes)
    options = {"max_tokens": 50, "ignore_eos": True}

    replies = engine.generate(prompts, **options)

    for reply, cold in zip(replies, new_engine().generate(prompts, **options), strict=True):
        assert_same(reply, cold)
        assert reply.cached_tokens == 149


def test_a_sliding_window_is_unchanged_by_the_tier(new_engine, tiered, assert_same):
    options = {"max_tokens": 90, "ignore_eos": True, "overflow": "slide", "keep": 4}
    cold = new_engine(context_size=64).generate(IDS[:50], **options)
    for hit in (0, 49):
        with tiered(context_size=64) as engine:
            reply = engine.generate(IDS[:50], **options)
        assert_same(reply, cold)
        assert reply.cached_tokens == hit


def test_the_folder_keeps_to_disk_and_a_hit_in_memory_counts_as_a_use(tiered, fill, cache):
    first, second, third = (random_ids(96, seed) for seed in range(3))
    fill(first, second, first, third, disk=110_000)

    assert bytes_in(cache) <= 110_000
    assert [tiered().explain([*p, 3]).cached_tokens for p in (first, second, third)] == [96, 0, 96]


def test_steps_go_on_during_a_read_and_its_job_can_be_cancelled(tiered, fill, slow_reads):
    fill(IDS)
    engine = tiered()
    decoding = engine.stream([5], max_tokens=8000, ignore_eos=True)
    next(decoding.tokens())
    cancelled, waiting = engine.stream(IDS), engine.stream([*IDS, 5], max_tokens=1)
    assert slow_reads.begun.wait(60)
    before = engine.stats().computed_tokens

    wait_until(lambda: engine.stats().computed_tokens > before + 50)
    cancelled.cancel()
    assert cancelled.result(timeout=60).finish_reason == "cancelled"
    decoding.cancel()
    slow_reads.go_on.set()

    assert waiting.result(timeout=60).cached_tokens == 100


def test_a_damaged_block_is_a_miss_from_there_on_and_is_written_again(
    new_engine, tiered, fill, cache, assert_same
):
    fill(IDS)
    hits = []
    for path in block_files(cache):
        flip(path, -100)
        with tiered() as engine:
            assert_same(engine.logits(IDS), new_engine().logits(IDS))
            hits.append(engine.stats().cached_tokens)
    assert sorted(hits) == [0, 32, 64, 96]
    assert tiered().generate(IDS, max_tokens=1).cached_tokens == 99


@pytest.mark.parametrize("rounds", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_fuzzed_blocks_never_change_the_logits(new_engine, tiered, cache, rounds, assert_same):
    engine, expected = tiered(), new_engine().logits(IDS)
    engine.logits(IDS)
    for seed in range(rounds):
        rng = random.Random(seed)
        engine.clear()
        assert engine.explain(IDS).cached_tokens >= 99  # The folder has healed.
        path = rng.choice(block_files(cache))
        path.write_bytes(damage(path.read_bytes(), rng))
        assert_same(engine.logits(IDS), expected)
    assert rounds * 20 < engine.stats().computed_tokens < rounds * 80


@pytest.mark.parametrize("trouble", ["a file in its place", "full"])
@pytest.mark.posix
def test_an_unusable_folder_is_a_miss_with_one_warning(
    new_engine, tiered, cache, trouble, assert_same
):
    if trouble != "full":
        cache.write_text("mine")
    prompts = [random_ids(70, seed) for seed in range(3)]

    with warnings.catch_warnings(record=True) as caught, files_limited_to(2000), tiered() as engine:
        warnings.simplefilter("always")
        logits = [engine.logits(prompt) for prompt in prompts]

    assert [str(cache) in str(warning.message) for warning in caught] == [True]
    assert_same(np.stack(logits), new_engine().logits(prompts))
    assert block_files(cache) == []


@pytest.mark.posix
def test_a_folder_without_write_permission_fails_a_save_and_warns_once(tiny_folder, tmp_path):
    program = """
import errno, kvgrove, os, sys, warnings
import kvgrove.runtime.saving
os.chdir(sys.argv[2])
with kvgrove.load(sys.argv[1], threads=1) as engine:
    engine.context([5, 6]).save("good")
engine = kvgrove.load(sys.argv[1], cache_dir="cache", threads=1)
os.chmod(".", 0o555)
if os.geteuid() == 0:  # Root may write anywhere.
    os.chown("good", 65534, -1)
    os.seteuid(65534)
with warnings.catch_warnings(record=True) as caught, engine:
    warnings.simplefilter("always")
    try:
        engine.context(list(range(70))).save("good")
    except PermissionError as error:
        print(error.filename)
    engine.logits(list(range(1, 70)))
    print(len(kvgrove.state_file.file.read_notes("good")))
print(len(caught))
"""
    assert run_python(program, tiny_folder, tmp_path).split() == ["good", "0", "1"]
    tmp_path.chmod(0o700)
    assert files_in(tmp_path) == [tmp_path / "good"]


def test_loading_and_explaining_touch_nothing(tiered, cache):
    with tiered() as engine:
        assert engine.explain(IDS).cached_tokens == 0
    assert not cache.exists()


@pytest.mark.posix
def test_the_folder_is_fixed_at_load_and_may_begin_with_a_tilde(new_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    engines = [new_engine(cache_dir=name) for name in ("~/cache", "what? 100%")]
    monkeypatch.chdir(tmp_path.parent)
    for engine in engines:
        engine.logits(IDS)
        engine.close()
    for folder in ("home/cache", "what? 100%"):
        assert len(list(BlockFolder(tmp_path / folder).list_keys())) == 4


@pytest.mark.native_only
@pytest.mark.posix
def test_a_tilde_without_a_home_is_refused(new_engine, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", os.fspath)  # As it does when it finds no home.
    with pytest.raises(kvgrove.InvalidRequest, match="Set HOME"):
        new_engine(cache_dir="~/cache")
