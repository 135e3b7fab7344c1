"""Copies of pages, which threads make side by side."""

import numpy as np
import pytest

from kvgrove import _core


def numbered_pages(count, size):
    return np.arange(count * size).astype(np.uint16).reshape(count, size)


@pytest.mark.parametrize(("threads", "size"), [(1, 100), (2, 20_001), (7, 3)])
def test_the_result_is_that_of_their_order(threads, size):
    workers, random = _core.Workers(threads), np.random.default_rng(0)
    for _ in range(50):
        pages, expected = numbered_pages(12, size), numbered_pages(12, size)
        pairs = random.integers(12, size=(8, 2), dtype=np.int32)
        for source, target in pairs:
            expected[target] = expected[source]
        workers.copy_pages(pages, pairs)

        assert np.array_equal(pages, expected)


@pytest.mark.parametrize("pair", [(-1, 0), (0, -1), (4, 0), (0, 2**31 - 1)])
def test_a_page_outside_the_pool_stops_all_of_them(pair):
    pages = numbered_pages(4, 10)
    with pytest.raises(ValueError, match="outside the pool"):
        _core.Workers(2).copy_pages(pages, np.int32([(0, 1), pair]))

    assert np.array_equal(pages, numbered_pages(4, 10))
