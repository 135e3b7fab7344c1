"""Programs that kill writers, or share a folder among them. They fork, so each runs by itself."""

import itertools
import os
import random
import signal
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

import kvgrove
from kvgrove.errors import StateError
from kvgrove.state_file.file import open_state
from kvgrove.tiers.disk import upkeep
from tests.support.checks import assert_same_bits
from tests.support.stored import Shelf, bytes_in, files_in, made_up_kv, read_made_up, save_made_up
from tests.support.tiny import random_ids

TOKENS = 2000


def kill_while_saving(folder, rounds):
    path = Path(folder) / "state"
    states = [made_up_kv(TOKENS, seed) for seed in range(3)]

    def save(number):
        save_made_up(path, TOKENS, number, kv=states[number % 3])

    def number_in(path):
        with open_state(path) as file:
            tokens, kv = read_made_up(file)
        assert np.array_equal(kv, states[tokens[0] % 3])
        return tokens[0]

    for finished in _kills(save, rounds):
        assert number_in(path) in (finished[-1], finished[-1] + 1)
        for leftover in set(files_in(folder)) - {path}:
            try:
                assert number_in(leftover) == finished[-1] + 1
            except StateError:
                pass
            finally:
                leftover.unlink()


def kill_while_spilling(folder, rounds, limit):
    """With a small `limit`, kills also fall into eviction, and only the newest must survive."""

    def spill(number):
        with Shelf(Path(folder), limit) as shelf:
            shelf.put(_sequence(number)[:50])
            shelf.put(_sequence(number))

    everything = []
    for finished in _kills(spill, rounds):
        everything += finished
        with Shelf(Path(folder), limit) as shelf, warnings.catch_warnings(record=True) as caught:
            assert shelf.get(_sequence(finished[-1])) == 150
            shelf.get(_sequence(finished[-1] + 1))
        assert not caught
        assert bytes_in(folder) <= limit + 40_000  # A killed writer leaves the index's journal.
    assert all(sound for _, sound in upkeep.check_blocks(Path(folder)))
    if limit > 10**8:
        with Shelf(Path(folder)) as shelf:
            assert all(shelf.get(_sequence(number)) == 150 for number in everything)
    upkeep.prune(Path(folder), 0)
    assert [path.name for path in files_in(folder)] == ["index.sqlite"]


def kill_engines(folder, rounds, model):
    """The same through the public interface: engines that spill, save and close."""
    cache, path = Path(folder) / "cache", Path(folder) / "state"

    def work(number):
        with kvgrove.load(model, threads=1, cache_dir=cache) as engine:
            engine.context(random_ids(150, number)).save(path)

    for *_, last in _kills(work, rounds):
        prompts = [random_ids(150, number) for number in (last, last + 1)]
        with kvgrove.load(model, threads=1) as engine:
            cold = engine.logits(prompts)
        with kvgrove.load(model, threads=1) as engine:
            context = engine.restore(path)
            assert_same_bits(engine.logits(context), cold[prompts.index(list(context))])
            assert engine.stats().computed_tokens == 1
        with kvgrove.load(model, threads=1, cache_dir=cache) as engine:
            assert_same_bits(engine.logits(prompts[0]), cold[0])
            assert engine.stats().computed_tokens == 1
            assert_same_bits(engine.logits(prompts[1]), cold[1])


def share_a_folder(folder, rounds, limit):
    """Four processes write and read the same sequences, from the folder's creation on."""

    def work():
        with Shelf(Path(folder), limit) as shelf, warnings.catch_warnings(record=True) as caught:
            for number in range(rounds):
                shelf.put(_sequence(number)[:50])
                shelf.put(_sequence(number))
                assert shelf.get(_sequence(number)) == 150 or limit < 10**8
        assert not caught, caught[0]

    children = [_fork(work) for _ in range(4)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    assert bytes_in(folder) <= limit
    verdicts = dict(upkeep.check_blocks(Path(folder)))
    assert all(verdicts.values())
    assert len(verdicts) == upkeep.usage(Path(folder)).blocks == len(files_in(folder)) - 1 > 0


def _sequence(number):
    return [*range(40), *[1000 + number] * 110]


def _kills(write, rounds):
    """Kill a child that calls `write(0), write(1), ...`. Yields the calls that had returned."""
    rng, first = random.Random(0), 0
    for _ in range(rounds):
        reading, writing = os.pipe()

        def loop(first=first, writing=writing):
            for number in itertools.count(first):
                write(number)
                os.write(writing, b"%d\n" % number)

        started = time.monotonic()
        child = _fork(loop)
        os.close(writing)
        with os.fdopen(reading) as reports:
            lines = [reports.readline()]
            time.sleep(rng.random() * min(0.05, time.monotonic() - started))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            finished = [int(line) for line in lines + reports.readlines()]
        yield finished
        first = finished[-1] + 1


def _fork(work):
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
