"""Drives the tree and the scheduler step by step under a tiny budget, against a toy model."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvgrove import CacheFull
from kvgrove.api.keywords import read_options
from kvgrove.batch import PAGE_SIZE, pages_for, shared_length
from kvgrove.cache.budget import Budget
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.lane import Lane
from kvgrove.runtime.stepper import Stepper
from kvgrove.runtime.work import LogitRows, Pinning, Scoring, Work
from tests.support import toy

CONTEXT = 3 * PAGE_SIZE + 9
KINDS = ["generate", "draft", "slide"] * 2 + ["uncached", "logits", "score", "pin", "prefill"]

# A prompt is the start of an earlier sequence and a new tail, so most have something to share.
cuts = st.sampled_from([CONTEXT, 0, 1, 31, 32, 33, 63, 64, 65]) | st.integers(0, 100)
tails = st.builds(
    lambda pattern, repeats: pattern * repeats,
    st.lists(st.sampled_from(toy.TOKENS), max_size=4),
    st.sampled_from([1, 1, 2, 8, 16]),
)
recipes = st.tuples(st.integers(0, 5), cuts, tails)
scopes = st.sampled_from([None, None, None, "other"])
lanes = st.sampled_from([0, 0, 0, 0, 1])
counts = st.sampled_from([40, 0, 1, 2, 9, 70])


def walk(node, before=()):
    """Each node below `node`, with all tokens up to its end."""
    for child in node.children.values():
        yield child, before + child.tokens
        yield from walk(child, before + child.tokens)


def longest_cached(lane, scope, prompt):
    below = walk(lane.tree.roots[scope]) if scope in lane.tree.roots else ()
    return max((shared_length(tokens, tuple(prompt)) for _, tokens in below), default=0)


def greedy(prompt, count, options):
    window, pairs = list(prompt), []
    while len(pairs) < count and (options.keep is not None or len(window) < CONTEXT):
        options.slide(window)
        row = toy.next_logits(window)
        pairs.append((row.index(max(row)), max(row)))
        window.append(pairs[-1][0])
    return pairs


class Machine(RuleBasedStateMachine):
    def __init__(self, core, seen):
        super().__init__()
        self.core, self.seen = core, seen
        self.sequences = [[0, 1, 2, 3] * 24]
        self.open = {}  # Work that has not been checked yet, and its prompt.
        self.lanes = []

    @initialize(
        pages=st.sampled_from([6, 2, 3, 4, 5, 9, 40]),
        chunk_size=st.sampled_from([3, 16, 33, 200]),
        max_rows=st.sampled_from([2, 5, 64]),
    )
    def start(self, pages, chunk_size, max_rows):
        self.budget = Budget(2 * pages)
        # The second lane is a variant, whose pages are larger.
        self.lanes = [Lane(toy.ToyBackend(size, 2 * pages), self.budget) for size in (2, 3)]
        self.stepper = Stepper(self.budget, chunk_size, max_rows)
        self.chunk_size, self.max_rows = chunk_size, max_rows

    def prompt(self, recipe):
        back, cut, tail = recipe
        prompt = (self.sequences[-1 - back % len(self.sequences)][:cut] + tail)[:CONTEXT] or [0]
        self.sequences.append(prompt)
        return prompt

    def add(self, kind, lane, prompt, scope, count):
        if kind == "slide":
            prompt = (prompt * CONTEXT)[: CONTEXT - 1]
        if kind == "logits":
            work = LogitRows(lane, prompt, scope, min(count + 1, len(prompt)), len(toy.TOKENS))
        elif kind == "score":
            work = Scoring(lane, prompt, scope, min(count, len(prompt) - 1))
        elif kind in ("pin", "prefill"):
            work = (Pinning if kind == "pin" else Work)(lane, prompt, scope)
        else:
            keywords = {
                "max_tokens": min(count, 3) if kind == "uncached" else count,
                "ignore_eos": True,
                "use_cache": kind != "uncached",
                "overflow": "slide" if kind == "slide" else "error",
                "prompt_logprobs": len(prompt) % 5 == 0,
            }
            options = replace(read_options(self.core, keywords), speculate=kind != "generate")
            work = Generation(lane, self.core.tokenizer, prompt, scope, options, 0, 0)
        self.open[work] = prompt
        self.stepper.scheduler.add(work)
        return work

    @rule(
        batch=st.lists(st.tuples(st.sampled_from(KINDS), recipes, counts), min_size=1, max_size=4),
        lane=lanes,
        scope=scopes,
    )
    def submit(self, batch, lane, scope):
        for kind, recipe, count in batch:
            self.add(kind, self.lanes[lane], self.prompt(recipe), scope, count)

    @rule(lane=lanes, steps=st.sampled_from([50, 35]))
    def crowd(self, lane, steps):
        """Short prompts are all admitted, and then their replies compete for pages."""
        for token in toy.TOKENS:
            self.add("generate", self.lanes[lane], [token] * 20, None, 70)
        self.step(steps)

    @precondition(lambda self: self.open)
    @rule(count=st.sampled_from([1, 2, 5, 30]))
    def step(self, count):
        for _ in range(count):
            if self.open:
                self.one_step()

    @precondition(lambda self: self.open)
    @rule()
    def fail_a_step(self):
        for lane in self.lanes:
            lane.backend.failing = True
        self.one_step()
        for lane in self.lanes:
            lane.backend.failing = False

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 5))
    def cancel(self, index):
        self.stepper.end(list(self.open)[index % len(self.open)], cancelled=True)
        self.check_finished()

    @rule(lane=lanes, everything=st.booleans())
    def unpin_or_clear(self, lane, everything):
        lane = self.lanes[lane]
        if everything:
            lane.clear()
            assert all(node.tree is not lane.tree for node in self.budget.idle)
        elif lane.pins:
            lane.unpin(next(iter(lane.pins)))

    @rule(recipe=recipes, lane=lanes, scope=scopes)
    def restore(self, recipe, lane, scope):
        prompt, lane = self.prompt(recipe), self.lanes[lane]
        state = np.broadcast_to(np.uint16(toy.states(prompt))[:, None], (1, 2, 1, len(prompt), 1))
        try:
            assert lane.write_kv(prompt, scope, 0, state)
        except CacheFull:
            assert pages_for(len(prompt)) * lane.tree.page_bytes > self.budget.available
        else:
            assert longest_cached(lane, scope, prompt) == len(prompt)

    @rule(recipe=recipes, lane=lanes, scope=scopes)
    def alone_a_prompt_reuses_all_that_is_cached(self, recipe, lane, scope):
        self.drain()
        prompt, lane = self.prompt(recipe), self.lanes[lane]
        cached, before = longest_cached(lane, scope, prompt), lane.computed_tokens
        work = self.add("logits", lane, prompt, scope, 0)
        self.drain()
        if work.error is None:
            assert work.cached_tokens == min(cached, len(prompt) - 1)
            assert lane.computed_tokens - before == len(prompt) - work.cached_tokens
            self.seen["hit inside a page"] += cached % PAGE_SIZE > 0

    def teardown(self):
        if not self.lanes:
            return
        self.drain()
        for lane in self.lanes:
            self.seen["evicted"] += lane.tree.evicted_tokens > 0
            for owner in list(lane.pins):
                lane.unpin(owner)
            lane.clear()
            assert not lane.tree.roots
        assert (self.budget.used, self.budget.held, self.budget.pinned) == (0, 0, 0)

    def drain(self):
        for _ in range(5000):
            if not self.open:
                return
            self.one_step()
        pytest.fail("The scheduler makes no progress.")

    def one_step(self):
        running = list(self.stepper.scheduler.running)
        assert self.stepper.step()
        self.seen["preempted"] += any(work in self.stepper.scheduler.waiting for work in running)
        for lane in self.lanes:
            for spans in lane.backend.steps:
                assert sum(len(span.tokens) for span in spans) <= self.chunk_size
                assert sum(span.wanted for span in spans) <= self.max_rows
            lane.backend.steps.clear()
            lane.trim(slack=0)
        self.check_finished()
        self.every_page_is_accounted_for()

    def check_finished(self):
        for work in [work for work in self.open if work.done.is_set()]:
            prompt = self.open.pop(work)
            self.sequences.append(list(work.tokens))
            whole = work.error is None and not work.cancelled
            if isinstance(work.error, CacheFull):
                needed = pages_for(len(work.tokens)) * work.tree.page_bytes
                assert needed + self.budget.pinned > self.budget.limit
                self.seen["too large"] += 1
            elif work.error is not None:
                assert "told to fail" in str(work.error), work.error.__cause__
            if isinstance(work, Generation):
                count = work.options.max_tokens if whole else len(work.reply)
                expected = greedy(prompt, count, work.options)
                assert list(zip(work.reply, work.logprobs, strict=True)) == expected
                self.seen["slid"] += work.dropped_tokens > 0
            if isinstance(work, Scoring) and whole:
                places = range(work._first_noted, len(prompt))
                expected = [toy.next_logits(prompt[:place])[prompt[place]] for place in places]
                assert [note.logprob for note in work.notes] == expected
            if isinstance(work, LogitRows) and whole:
                ends = range(len(prompt) - len(work.values) + 1, len(prompt) + 1)
                assert work.values.tolist() == [toy.next_logits(prompt[:end]) for end in ends]

    @invariant()
    def every_page_is_accounted_for(self):
        """Each is free or in one node, holds that node's state, and is held by whom it counts."""
        assert set(self.stepper.works) == set(self.open)
        ends = Counter(work.lease.end for work in self.stepper.scheduler.running)
        pins = Counter(node for lane in self.lanes for node in lane.pins.values())
        everything = []
        for lane in self.lanes:
            nodes = [pair for root in lane.tree.roots.values() for pair in walk(root)]
            pages = [node.page for node, _ in nodes] + lane.tree.free_pages
            assert sorted(pages) == list(range(lane.tree.page_count))
            for node, tokens in nodes:
                own, children = len(node.tokens), node.children.values()
                assert lane.backend.pages[node.page, :own].tolist() == toy.states(tokens)[-own:]
                assert own == PAGE_SIZE or not children
                assert node.order == sorted(child.tokens for child in children)
                assert node.holds == ends[node] + pins[node] + sum(c.holds > 0 for c in children)
                assert node.pins == pins[node] + sum(child.pins > 0 for child in children)
                assert not node.growing
                everything.append(node)

        budget, idle = self.budget, {node: rank for rank, node in enumerate(self.budget.idle)}
        assert budget.used == sum(node.tree.page_bytes for node in everything) <= budget.limit
        assert budget.held == sum(node.tree.page_bytes for node in everything if node.holds)
        assert budget.pinned == sum(node.tree.page_bytes for node in everything if node.pins)
        assert set(idle) == {node for node in everything if not node.holds}
        assert all(rank < idle.get(node.parent, len(idle)) for node, rank in idle.items())


@pytest.mark.parametrize("runs", [70, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_interleaving_keeps_answers_right_and_pages_accounted_for(new_engine, runs):
    core, seen = new_engine(context_size=CONTEXT)._core, Counter()

    run_state_machine_as_test(
        lambda: Machine(core, seen), settings=settings(max_examples=runs, stateful_step_count=30)
    )

    assert set(+seen) == {"evicted", "preempted", "too large", "hit inside a page", "slid"}
