"""Entries of several sizes share one block to its last byte, and keep their contents."""

import itertools
import random

import pytest


def new_pools(units, *sizes):
    import torch

    from kvgrove.backends.cuda.arena import Arena, Pool

    arena = Arena(128 * units, torch.device("cpu"))
    pools = [Pool(arena, 128 * size) for size in sizes]
    for pool in pools:
        pool.free = set()
    return pools


@pytest.mark.parametrize("seed", range(3))
def test_whatever_fits_the_budget_gets_a_place(seed):
    pools, chance, live, marks = new_pools(60, 2, 3, 11), random.Random(seed), {}, itertools.count()
    for _ in range(300):
        pool = chance.choice(pools)
        while sum(each.units for each, _ in live) + pool.units > 60:
            owner, number = chance.choice(list(live))
            del live[owner, number]
            owner.free.add(number)
        number = next(n for n in itertools.count() if (pool, n) not in live)
        pool.free.discard(number)
        pool.place([number])
        live[pool, number] = next(marks) % 256
        pool.entry(number).fill_(live[pool, number])

        for (owner, number), mark in live.items():
            assert set(owner.entry(number).tolist()) == {mark}


def test_a_source_that_has_just_become_free_is_still_copied():
    from kvgrove.backends.cuda.arena import copy_entries

    [pool] = new_pools(4, 2)
    pool.place([0, 1])
    pool.entry(0).fill_(7)
    pool.entry(1).fill_(8)
    pool.free |= {0, 1}

    copy_entries([(pool, [(1, 2), (0, 3)])])

    assert [set(pool.entry(number).tolist()) for number in (2, 3)] == [{8}, {7}]
