"""Copies that wait for the next step, and a device that has no more memory."""

import pytest
import torch

import kvgrove
from kvgrove.backends.transformers import pool as pools
from kvgrove.batch import PAGE_SIZE, KvShape
from tests.support.backends import DEVICE, assert_nearly_same
from tests.support.checks import work
from tests.support.tiny import random_ids


def test_copies_act_as_if_made_in_order():
    pool = pools.Pool(KvShape(2, 1, 8, "f16"), 2**20, torch.device(DEVICE))
    pool.prepare(range(4))
    expected = [0, 1, 2, 3, None]
    for layer in pool.layers:
        layer.unflatten(0, (4, -1)).transpose(0, 4)[...] = torch.arange(4, device=DEVICE)

    for source, target in [(0, 4), (1, 0), (4, 1), (2, 3), (0, 3)]:
        pool.copy(source, target)
        expected[target] = expected[source]
    pool.prepare(())

    for layer in pool.layers:
        assert [page.unique().item() for page in layer.split(PAGE_SIZE)[:5]] == expected


@pytest.fixture
def cramped(torch_engine, monkeypatch):
    """An engine whose device holds 11 pages in each of its two layers."""
    engine, resized = torch_engine(), pools._resized
    pool = engine._core.lane.backend.pool

    def resize_or_fail(old, slots, kept):
        if sum(map(len, pool.layers)) - len(old) + slots > 22 * PAGE_SIZE:
            raise torch.OutOfMemoryError
        return resized(old, slots, kept)

    monkeypatch.setattr(pools, "_resized", resize_or_fail)
    return engine


def test_the_pool_grows_by_less_where_more_does_not_fit(cramped):
    prompt = random_ids(11 * PAGE_SIZE)
    cramped.logits(prompt[: 10 * PAGE_SIZE])
    grown = cramped.logits(prompt)
    cramped.clear()
    assert_nearly_same(grown, cramped.logits(prompt))


def test_a_full_device_is_named_and_loses_nothing(cramped):
    prompt = random_ids(100)
    expected = cramped.logits(prompt)

    with pytest.raises(kvgrove.CacheFull, match=f"{DEVICE}.* is out of memory.*chunk_size"):
        cramped.logits(random_ids(400, 1))

    assert [len(layer) for layer in cramped._core.lane.backend.pool.layers] == [128, 128]
    with work(cramped) as counts:
        assert_nearly_same(cramped.logits(prompt), expected)
    assert counts.computed == 1
