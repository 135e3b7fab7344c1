"""Packed weights in a cache folder give the same bits, and are packed again when in doubt."""

import errno
import json
import os
import random
import shutil
from types import SimpleNamespace

import pytest

from kvgrove import system
from kvgrove.backends.cpu.weights import _PACKING_VERSION
from kvgrove.checkpoint import weight_cache
from kvgrove.checkpoint.fingerprint import digest
from tests.support.checks import assert_same_bits
from tests.support.commands import run_here
from tests.support.gguf_files import write_quantized
from tests.support.tiny import random_ids, write_tiny

IDS = random_ids(40)


@pytest.fixture(autouse=True)
def tiny_models_are_kept(monkeypatch):
    monkeypatch.setattr(weight_cache, "SMALLEST", 0)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(new_engine, cache):
    """Loads with the cache folder and closes again, so that the file is written."""

    def run(model=None, **keywords):
        with new_engine(model, cache_dir=cache, **keywords) as engine:
            mapped = engine._instance.backend.shared.weights.mapped_bytes
            logits = engine.logits(IDS, last=len(IDS))  # All of them, so that none is a hit.
            return SimpleNamespace(mapped=mapped, logits=logits, fingerprint=engine.fingerprint)

    return run


def files(cache):
    return sorted((cache / weight_cache.SUBFOLDER).iterdir())


def assert_like(found, fresh, *, mapped):
    assert bool(found.mapped) == mapped
    assert found.fingerprint == fresh.fingerprint
    assert_same_bits(found.logits, fresh.logits)


@pytest.mark.parametrize("kind", ["bf16", "int4", "portable", "Q4_K", "experts"])
def test_mapped_weights_give_the_bits_of_freshly_packed_ones(start, family_folder, tmp_path, kind):
    keywords = {"int4": {"quantize": "int4"}, "portable": {"precision": "portable"}}.get(kind, {})
    model = family_folder("qwen3_5_moe_text") if kind == "experts" else None
    model = write_quantized(tmp_path, kind) if kind == "Q4_K" else model
    start(), start(quantize="int8")  # Other forms of a model have files of their own.

    fresh = start(model, **keywords)

    assert bool(fresh.mapped) == (kind == "bf16")
    assert_like(start(model, **keywords), fresh, mapped=True)


def test_a_damaged_file_is_packed_again(start, cache):
    fresh, [path] = start(), files(cache)
    whole, chance = path.read_bytes(), random.Random(0)
    places = [0, *chance.sample(range(len(whole)), 6), *(-at for at in (1, 33, 36, 37, 100))]
    flipped = [bytearray(whole) for _ in places]
    for data, place in zip(flipped, places, strict=True):
        data[place] ^= 1

    for data in [*flipped, b"", whole[:10], whole[:-1], whole[: len(whole) // 2], whole + b"\0"]:
        path.unlink()
        path.write_bytes(data)
        assert_like(start(), fresh, mapped=False)
        assert path.read_bytes() == whole


def test_a_source_that_changed_is_noticed_even_with_its_old_time(start, cache, tmp_path):
    model, other = write_tiny(tmp_path / "model"), write_tiny(tmp_path / "other", seed=1)
    expected, weights = start(other), model / "model.safetensors"
    start(model)
    before = weights.stat()

    with weights.open("r+b") as file:
        file.write((other / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert_like(start(model), expected, mapped=False)
    assert_like(start(model), expected, mapped=True)
    assert len(files(cache)) == 2  # The stale file was replaced.


def test_what_a_killed_writer_left_goes_and_a_live_writer_is_left_alone(start, cache):
    fresh, [path] = start(), files(cache)
    unfinished = path.rename(path.with_suffix(f".{'0' * 16}.kvpart"))

    with unfinished.open("rb") as held:
        assert system.try_lock(held)
        assert_like(start(), fresh, mapped=False)
        assert files(cache) == [unfinished]
    assert_like(start(), fresh, mapped=False)
    assert files(cache) == [path]


@pytest.mark.parametrize("trouble", ["full", "failing", "a file in its place"])
def test_a_disk_that_cannot_take_them_costs_only_time(start, cache, monkeypatch, trouble):
    fresh = start()
    shutil.rmtree(folder := cache / weight_cache.SUBFOLDER)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    if trouble == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    elif trouble == "failing":
        monkeypatch.setattr(system, "try_lock", fail)
    else:
        folder.touch()

    for _ in range(2):
        assert_like(start(), fresh, mapped=False)
    assert folder.is_file() or not files(cache)


def test_they_have_a_limit_of_their_own(start, new_engine, tiny_model, cache):
    models = [tiny_model(seed=seed, layers=8) for seed in range(3)]
    start(models[0])
    limit = int(2.5 * files(cache)[0].stat().st_size)
    for number in (1, 0, 2):
        start(models[number], disk=limit)

    assert [each.model for each in weight_cache.list_models(cache)] == [*map(str, models[::-2])]
    assert new_engine(models[1], cache_dir=cache).explain(IDS).cached_tokens >= 32


def test_mapped_weights_do_not_count_as_free_memory(start, new_engine, cache, monkeypatch):
    start()
    monkeypatch.setattr(system, "free_memory", lambda: 4 << 30)

    mapped = new_engine(cache_dir=cache).stats().memory_limit

    assert new_engine().stats().memory_limit - mapped == start().mapped // 4 > 0


def test_nor_do_a_drafters(start, new_engine, cache, tiny_folder, monkeypatch):
    start(draft=tiny_folder)
    monkeypatch.setattr(system, "free_memory", lambda: 4 << 30)

    both = new_engine(cache_dir=cache, draft=tiny_folder).stats().memory_limit

    alone = new_engine(cache_dir=cache).stats().memory_limit
    assert alone - both == start(quantize="int8").mapped // 4 > 0


def test_the_cache_commands_list_check_and_remove_them(start, cache, tiny_folder):
    start()
    [path], stranger = files(cache), cache / weight_cache.SUBFOLDER / "notes.txt"
    stranger.touch()

    [listed] = json.loads(run_here(["cache", "ls", cache, "--json"]).out)["weights"]
    assert (listed["model"], listed["bytes"]) == (str(tiny_folder), path.stat().st_size)
    assert "PACKED WEIGHTS" in run_here(["cache", "ls", cache]).out
    assert run_here(["cache", "verify", cache]).status == 0
    path.write_bytes(path.read_bytes()[1:])
    assert run_here(["cache", "verify", cache]).status == 1
    assert run_here(["cache", "verify", cache, "--repair"]).status == 0
    assert files(cache) == [stranger]
    start()
    run_here(["cache", "prune", cache, "--older-than", "1"])
    assert path.exists()
    run_here(["cache", "prune", cache, "--all"])
    assert files(cache) == [stranger]


@pytest.mark.parametrize(
    ("quantize", "expected"), [(None, "06079745a3c2b24b"), ("int4", "9b18c417eec9177c")]
)
def test_packed_bytes_change_only_with_their_version(start, cache, quantize, expected):
    start(quantize=quantize, precision="portable")
    size = start(quantize=quantize, precision="portable").mapped

    assert (_PACKING_VERSION, digest(files(cache)[0].read_bytes()[:size])[:16]) == (1, expected)
