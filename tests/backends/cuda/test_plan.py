"""The planner gives every line each of its segments once, in order, on its own pages."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from kvgrove.backends.cuda.plan import ITEM_SIZE, Cut, pack, plan_step
from kvgrove.batch import Scan

CUT = Cut(group=3, kv_heads=8, narrow=16, wide=64, most_parts=10**6, processors=128, segment=64)


def plan(spans, cut=CUT, share=True):
    """A span is its end, its size and its pages."""
    table = np.array([[end - size, size, 1, 0, len(pages), *Scan()] for end, size, pages in spans])
    pages, tokens = np.concatenate([pages for *_, pages in spans]), np.zeros(table[:, 1].sum(), int)
    return plan_step(tokens, table, pages, None, [cut], share)[0]


def items_of(step, cut):
    return np.r_[step[cut, "narrow"], step[cut, "wide"]].reshape(-1, ITEM_SIZE).tolist()


def random_tree(random):
    spans, fresh = [], itertools.count(1)
    for _ in range(random.integers(1, 14)):
        old = spans[-1][2] if spans else []
        kept = old[: random.choice([len(old), random.integers(len(old) + 1)])]
        pages = kept + list(itertools.islice(fresh, random.integers(not kept, 9)))
        end = len(pages) * 32 - random.integers(32)
        spans.append((end, min(end, random.choice([1, 1, 3, 30])), pages))
    return spans


@pytest.mark.parametrize(
    "change", [{}, {"processors": 4}, {"most_parts": 9}, {"most_parts": 60}], ids=str
)
def test_the_items_cover_every_line_of_a_random_tree(change):
    cut = CUT._replace(**change)
    for seed in range(40):
        spans = random_tree(np.random.default_rng(seed))
        step, met = plan(spans, cut), defaultdict(list)
        owners = [pages for _, size, pages in spans for _ in range(size)]
        positions, counts = step["positions"].tolist(), step[cut, "counts"].tolist()
        for first, end, table, start, stop, part in items_of(step, cut):
            assert start == 0 or stop - start == 64
            for line in range(first, end):
                seen = slice(start // 32, min(stop - 1, positions[line // 3]) // 32 + 1)
                assert step["tables"][table:][seen].tolist() == owners[line // 3][seen]
                met[line].append((part, start, stop))
        assert sum(counts) <= cut.most_parts
        for line in range(3 * len(owners)):
            parts, starts, stops = zip(*sorted(met[line]), strict=True)
            assert parts == (tuple(range(counts[line // 3] if counts else 0)) or (-1,))
            assert starts == (0, *stops[:-1])
            assert stops[-1] > positions[line // 3]


def test_forks_read_their_prefix_once():
    forks = [(641, 1, [*range(20), 100 + fork]) for fork in range(20)]

    def keys_read(share):
        items = items_of(plan(forks, share=share), CUT)
        return sum(min(stop, 641) - start for *_, start, stop, _ in items)

    assert (keys_read(True), keys_read(False)) == (640 + 20, 641 * 20)


# Llama-3-8B on an H100. A key and its value take 128 KB over all layers.
LLAMA = Cut(4, 8, 16, 128, most_parts=5957, processors=132, segment=256)


def questions(system, documents, length, each):
    """One step of `each` branches on every document. The lengths are in pages."""
    fresh, spans = itertools.count(system), []
    for _ in range(documents):
        shared = [*range(system), *itertools.islice(fresh, length)]
        spans += [(32 * len(shared) + 20, 1, [*shared, next(fresh)]) for _ in range(each)]
    return spans


@pytest.mark.parametrize("each", [32, 44, 64, 256])
def test_documents_behind_a_system_prompt_are_shared_when_parts_lack_room(each):
    spans = questions(system=16, documents=4, length=256, each=each)
    step, end = plan(spans, LLAMA), spans[0][0]

    read = sum(min(stop, end) - start for *_, start, stop, _ in items_of(step, LLAMA))

    assert step[LLAMA, "counts"].sum() <= LLAMA.most_parts
    assert read <= end * len(spans) / 20


def test_a_long_prefix_that_just_lacks_room_still_has_work_for_the_whole_card():
    step = plan(questions(system=0, documents=1, length=752, each=64), LLAMA)
    lengths = step[LLAMA, "wide"].reshape(-1, ITEM_SIZE) @ [0, 0, 0, -1, 1, 0]

    assert step[LLAMA, "counts"].sum() <= LLAMA.most_parts
    assert lengths[0] == lengths.max() <= 3 * 256


def test_steps_of_about_one_size_are_packed_alike_with_rows_that_write_nothing():
    steps = [plan([(5, 1, [page]) for page in range(count)]) for count in (5, 7)]
    (packed, places), (_, others) = (pack(step, padded=True) for step in steps)

    assert {**places, "tables": None} == {**others, "tables": None}
    assert packed[places["pages"]].tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert not packed[places[CUT, "narrow"]][5 * ITEM_SIZE :].any()
    assert all(place.start % 4 == 0 for place in places.values())
