"""`Context.save` and `Engine.restore`."""

import os
import random
import re
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvgrove
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.state_file.file import State, write_state
from tests.support.checks import wait_until, work
from tests.support.stored import ROOT, damage, files_limited_to, run_python
from tests.support.tiny import random_ids, write_tiny

pytestmark = [pytest.mark.all_backends, pytest.mark.filterwarnings("error")]

IDS = random_ids(100)


@pytest.fixture
def saved(new_engine, tmp_path):
    path = tmp_path / "state.safetensors"
    new_engine().context(IDS).save(path)
    return path


def forge(path, engine, tokens, arithmetic=None, **parts):
    """A sound file whose state is all zeros."""
    own, layout = engine._instance.fingerprint, engine._instance.layout
    fingerprint = Fingerprint({**own.model, **parts}, arithmetic or own.arithmetic)
    state = State(memoryview(bytes(len(tokens) * layout.bytes_per_token)))
    write_state(
        path, fingerprint=fingerprint, scope=None, tokens=tokens, state=state, layout=layout
    )
    return path


@pytest.mark.parametrize("length", [1, 32, 33, 100])
@pytest.mark.parametrize("model", [{}, {"family": "gpt2"}, {"head_dim": 10}], ids=str)
def test_a_restore_gives_equal_bits_and_computes_one_token(
    new_engine, tiny_model, tmp_path, model, length, assert_same
):
    first, second = new_engine(tiny_model(**model)), new_engine(tiny_model(**model))
    first.context(IDS[:length], prefill=False).save(tmp_path / "s")

    with work(second) as done:
        context = second.restore(tmp_path / "s")
        logits = second.logits(context)

    assert context.tokens == tuple(IDS[:length])
    assert done.computed == 1
    assert_same(logits, first.logits(IDS[:length]))


def test_sampling_works_at_once_and_the_file_holds_no_random_state(new_engine, saved, assert_same):
    options = {"n": 2, "temperature": 1, "max_tokens": 12, "ignore_eos": True}
    engine, other = new_engine(), new_engine()

    replies = engine.sample(engine.restore(saved), seed=3, **options)

    for reply, cold in zip(replies, new_engine().sample(IDS, seed=3, **options), strict=True):
        assert_same(reply, cold)
        assert reply.cached_tokens == 99
    unseeded = [e.sample(e.restore(saved), **options)[0].tokens for e in (engine, other)]
    assert unseeded[0] != unseeded[1]


def test_a_file_is_the_size_of_its_tokens_whatever_the_pool_holds(new_engine, tmp_path):
    engine = new_engine(memory="1GB")
    engine.logits([random_ids(500, seed) for seed in range(4)])
    engine.context(IDS).save(tmp_path / "s")
    assert (
        0 < (tmp_path / "s").stat().st_size - 100 * engine._instance.layout.bytes_per_token < 2000
    )


@pytest.mark.native_only  # Its child process loads natively.
def test_files_restore_in_any_order_in_another_process(
    new_engine, tiny_folder, tmp_path, assert_same
):
    prompts = {"a": IDS, "b": [*IDS[:45], *random_ids(40, 1)], "c": IDS[:50]}
    engine = new_engine()
    for name, ids in prompts.items():
        engine.context(ids).save(tmp_path / name)
    program = """
import kvgrove, sys
for order in ("abca", "cbab"):
    with kvgrove.load(sys.argv[1], threads=1) as engine:
        for name in order:
            print(engine.logits(engine.restore(f"{sys.argv[2]}/{name}") + [5]).tobytes().hex())
        assert engine.stats().computed_tokens == 4
"""
    lines = run_python(program, tiny_folder, tmp_path).split()

    for name, line in zip("abcacbab", lines, strict=True):
        logits = np.frombuffer(bytes.fromhex(line), np.float32)
        assert_same(logits, new_engine().logits([*prompts[name], 5]))


def test_the_scope_is_saved_and_no_other_can_hit(new_engine, tmp_path):
    new_engine().context(IDS, scope="alice").save(tmp_path / "s")
    engine = new_engine()

    context = engine.restore(tmp_path / "s")

    assert context == engine.context(IDS, scope="alice", prefill=False)
    assert engine.generate(context, max_tokens=1).cached_tokens == 99
    assert engine.generate(IDS, max_tokens=1).cached_tokens == 0


@pytest.mark.parametrize("text", ["", "Answer: ", "The capital of Franc", "a\n\n"])
def test_text_joins_a_restored_context_as_if_typed_in_one_piece(engine, tmp_path, text):
    engine.context(text).save(tmp_path / "s")
    assert (engine.restore(tmp_path / "s") + "e is").tokens == tuple(engine.tokenize(text + "e is"))


def _change_one_row(weights):
    weights["model.layers.1.mlp.down_proj.weight"][7] *= 0.5


@pytest.mark.parametrize(
    ("part", "model", "keywords"),
    [
        ("weights", {"edit": _change_one_row}, {}),
        ("rope", {}, {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("rope", {"rope_theta": 5000.0}, {}),
        ("config", {"config": {"rms_norm_eps": 1e-3}}, {}),
        ("tokenizer", {"add_bos": True}, {}),
    ],
)
def test_another_model_in_the_same_folder_is_refused_and_misses_the_tier(
    new_engine, tmp_path, part, model, keywords
):
    folder, cache = tmp_path / "model", tmp_path / "cache"
    with new_engine(write_tiny(folder), cache_dir=cache) as first:
        first.context(IDS).save(tmp_path / "s")
    other = new_engine(write_tiny(folder, **model), cache_dir=cache, **keywords)

    with pytest.raises(kvgrove.StateError, match=rf"another model, which differs in: {part}[ .]"):
        other.restore(tmp_path / "s")

    assert other.stats().memory_used == 0
    assert other.generate(IDS, max_tokens=1).cached_tokens == 0
    moved = new_engine(write_tiny(tmp_path / "moved"), cache_dir=cache)
    assert moved.generate(IDS, max_tokens=1).cached_tokens == 99


def test_other_layers_and_a_part_of_a_later_release_are_refused(engine, saved):
    with engine.variant(layers=[1, 0]) as turned, pytest.raises(kvgrove.StateError, match="layers"):
        turned.restore(saved)
    with pytest.raises(kvgrove.StateError, match=r"adapter \(c in the file, none here\)"):
        engine.restore(forge(saved, engine, IDS, adapter="c"))


def test_other_arithmetic_is_computed_again_with_a_warning(
    new_engine, engine, tmp_path, assert_same
):
    path = forge(tmp_path / "s", engine, IDS, arithmetic="older")

    with pytest.warns(RuntimeWarning, match=r"other arithmetic \(older") as caught:
        context = engine.restore(path)

    assert caught[0].filename == __file__
    assert engine.stats().computed_tokens == 100
    assert_same(engine.logits(context), new_engine().logits(IDS))


@pytest.mark.parametrize("token", [-1, 448])
def test_ids_outside_the_vocabulary_are_refused(engine, tmp_path, token):
    with pytest.raises(kvgrove.StateError, match="ids that this model lacks"):
        engine.restore(forge(tmp_path / "s", engine, [5, token]))


def test_a_file_too_large_for_the_engine_is_refused(new_engine, saved):
    with pytest.raises(kvgrove.ContextOverflow, match=r"100 tokens.* 64"):
        new_engine(context_size=64).restore(saved)
    small = new_engine(memory=20_000)
    with pytest.raises(kvgrove.CacheFull):
        small.restore(saved)
    assert small.stats().memory_used == 0


@pytest.mark.parametrize("path", [None, 1, "", "a\0b", b"name"])
def test_what_is_no_path_is_refused(engine, path):
    for action in (engine.restore, engine.context(IDS).save):
        with pytest.raises(kvgrove.InvalidRequest, match="path"):
            action(path)


def test_a_missing_file_is_an_os_error(engine, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        engine.restore(tmp_path / "absent")


def test_a_failed_save_is_loud_keeps_the_good_file_and_pins_nothing(engine, saved):
    with files_limited_to(10_000), pytest.raises(OSError, match=r"state\.safetensors"):
        engine.context(random_ids(200, 1)).save(saved)

    engine.clear()
    assert engine.stats().memory_used == 0
    assert engine.restore(saved).tokens == tuple(IDS)


@pytest.mark.native_only
def test_calls_wait_for_the_memory_of_a_thread_that_saves_in_a_loop(new_engine, tmp_path):
    engine = new_engine(memory=6 * new_engine()._instance.tree.page_bytes)
    context, done = engine.context(IDS, prefill=False), threading.Event()

    def keep_saving():
        while not done.is_set():
            context.save(tmp_path / "s")

    with ThreadPoolExecutor() as pool:
        saving = pool.submit(keep_saving)
        try:
            wait_until((tmp_path / "s").exists)
            for seed in range(1, 41):
                reply = engine.generate(random_ids(100, seed), max_tokens=4, ignore_eos=True)
                assert len(reply.tokens) == 4
        finally:
            done.set()
        saving.result()
    assert new_engine().restore(tmp_path / "s").tokens == tuple(IDS)


@pytest.mark.native_only
def test_a_save_holds_no_pin_that_a_ctrl_c_could_leave_behind(engine, tmp_path, monkeypatch):
    runner, pinned = engine._instance.runner, []
    read = runner.read_pages
    monkeypatch.setattr(
        runner, "read_pages", lambda *what: pinned.append(len(runner.tree.pins)) or read(*what)
    )
    engine.context(IDS).save(tmp_path / "s")
    assert pinned == [0]


@pytest.mark.parametrize("rounds", [1200, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.slow_on_transformers
def test_fuzzed_files_give_a_state_error_or_the_right_logits(
    new_engine, saved, rounds, assert_same
):
    good, engine, expected = saved.read_bytes(), new_engine(), new_engine().logits(IDS)
    engine.restore(saved)  # The imports that this needs are no part of the peak.
    engine.clear()
    refused = 0
    tracemalloc.start()
    try:
        with saved.open("r+b", buffering=0) as file:
            for seed in range(rounds):
                damaged = damage(good, random.Random(seed))
                file.truncate(os.pwrite(file.fileno(), damaged, 0))
                try:
                    assert_same(engine.logits(engine.restore(saved)), expected)
                    assert damaged == good, seed
                    engine.clear()
                except kvgrove.StateError:
                    refused += 1
                assert engine.stats().memory_used == 0
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert refused >= 1000


def test_the_reader_in_the_specification_works(new_engine, tmp_path):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/state-format.md").read_text(), re.S)
    new_engine(precision="portable").context(IDS).save(tmp_path / "s")
    exec(source, names := {})

    metadata, tensors = names["read_state"](tmp_path / "s")

    assert metadata["scope"] == "null"
    assert tensors["tokens"].tolist() == IDS
    assert tensors["layers.1.keys"].shape == (1, 2, 100, 16)


def test_recompute_moves_a_file_to_any_model_with_the_same_tokenizer(
    new_engine, tiny_model, tmp_path
):
    new_engine().context(IDS, scope="alice").save(tmp_path / "s")
    other = new_engine(tiny_model(seed=1))
    with pytest.raises(kvgrove.StateError, match="recompute=True"):
        other.restore(tmp_path / "s")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        context = other.restore(tmp_path / "s", recompute=True)

    assert context == other.context(IDS, scope="alice", prefill=False)
    assert other.stats().computed_tokens == len(IDS)
    assert other.explain(context).reason == "hit"


def test_recompute_still_refuses_another_tokenizer(engine, gpt2, tmp_path):
    engine.context(IDS).save(tmp_path / "s")
    with pytest.raises(kvgrove.StateError, match="differs in: tokenizer"):
        gpt2.restore(tmp_path / "s", recompute=True)
