"""Drives the tree and the scheduler step by step under a tiny budget, against a toy model."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, seed, settings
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
from kvgrove.backends.base import Variant
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.tree import Budget, Snapshot, WindowPage, pages_for, shared_length
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import Loop
from kvgrove.runtime.options import read_options
from kvgrove.runtime.work import LastLogits, Pinning, PromptScorer, Work
from kvgrove.text.load import read_tokenizer_folder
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
instances = st.sampled_from([0, 0, 0, 0, 1])
counts = st.sampled_from([40, 0, 1, 2, 9, 70])


def walk(node, before=()):
    """Each node below `node`, with all tokens up to its end."""
    for child in node.children.values():
        yield child, before + child.tokens
        yield from walk(child, before + child.tokens)


def longest_cached(instance, scope, prompt):
    below = walk(instance.tree.roots[scope]) if scope in instance.tree.roots else ()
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
    """With a backend that overlaps, each rule comes between a step's launch and its result."""

    def __init__(self, tokenizer, seen, **model_options):
        super().__init__()
        self.tokenizer, self.seen, self.model_options = tokenizer, seen, model_options
        self.sequences = [[0, 1, 2, 3] * 24]
        self.open = {}  # Work that has not been checked yet, and its prompt.
        self.instances = []

    @initialize(
        pages=st.sampled_from([6, 2, 3, 4, 5, 9, 40]),
        chunk_size=st.sampled_from([3, 16, 33, 200]),
        max_rows=st.sampled_from([2, 5, 64]),
    )
    def start(self, pages, chunk_size, max_rows):
        pages *= 1 + bool(self.model_options.get("window"))
        self.budget = Budget(
            2 * pages
            + 2 * ("window" in self.model_options)
            + 4 * self.model_options.get("recurrent", False)
        )
        # The second instance is a variant, whose pages are larger.
        self.loop = Loop(self.budget, chunk_size)  # Its thread is never started.
        model = toy.ToyModel(self.tokenizer, CONTEXT, max_rows, **self.model_options)
        variants = [Variant((0,) * layers, None) for layers in (2, 3)]
        self.instances = [Instance("toy", model, each, self.loop, True) for each in variants]
        self.loop.runners = {instance.tree: instance.runner for instance in self.instances}
        self.chunk_size, self.max_rows = chunk_size, max_rows

    def prompt(self, recipe):
        back, cut, tail = recipe
        prompt = (self.sequences[-1 - back % len(self.sequences)][:cut] + tail)[:CONTEXT] or [0]
        self.sequences.append(prompt)
        return prompt

    def add(self, kind, instance, prompt, scope, count):
        if kind == "slide":
            prompt = (prompt * CONTEXT)[: CONTEXT - 1]
            count += 3  # So that it does slide.
        if kind == "logits":
            work = LastLogits(
                instance.tree, prompt, scope, min(count + 1, len(prompt)), len(toy.TOKENS)
            )
        elif kind == "score":
            work = Work(
                instance.tree,
                prompt,
                scope,
                scorer=PromptScorer(len(prompt), min(count, len(prompt) - 1)),
            )
        elif kind in ("pin", "prefill"):
            work = (Pinning if kind == "pin" else Work)(instance.tree, prompt, scope)
        else:
            keywords = {
                "max_tokens": min(count, 3) if kind == "uncached" else count,
                "ignore_eos": True,
                "use_cache": kind != "uncached",
                "overflow": "slide" if kind == "slide" else "error",
                "prompt_logprobs": len(prompt) % 5 == 0,
            }
            options = replace(read_options(instance, keywords), speculate=kind != "generate")
            work = Generation(instance, prompt, scope, options, 0, 0)
        self.open[work] = prompt
        self.loop.scheduler.add(work)
        return work

    @rule(
        batch=st.lists(st.tuples(st.sampled_from(KINDS), recipes, counts), min_size=1, max_size=4),
        instance=instances,
        scope=scopes,
    )
    def submit(self, batch, instance, scope):
        for kind, recipe, count in batch:
            self.add(kind, self.instances[instance], self.prompt(recipe), scope, count)

    @rule(instance=instances, steps=st.sampled_from([70, 35]))
    def crowd(self, instance, steps):
        """Short prompts are all admitted, and then their replies compete for pages."""
        for token in toy.TOKENS:
            self.add("generate", self.instances[instance], [token] * 20, None, 70)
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
        for instance in self.instances:
            instance.backend.failing = True
        self.one_step()
        for instance in self.instances:
            instance.backend.failing = False

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 5))
    def cancel(self, index):
        work = list(self.open)[index % len(self.open)]
        self.seen["cancelled in flight"] += bool(work.lease and work.lease.in_flight)
        self.loop.end(work, cancelled=True)
        self.check_finished()

    @precondition(lambda self: self.loop.scheduler.running)
    @rule(index=st.integers(0, 5), tail=tails, restored=st.booleans())
    def fork_a_running_sequence(self, index, tail, restored):
        """By a new request, or by a restore that holds the very tokens that come next."""
        work = self.loop.scheduler.running[index % len(self.loop.scheduler.running)]
        instance = next(each for each in self.instances if each.tree is work.tree)
        tokens = work.tokens[:CONTEXT]
        self.seen["forked in flight"] += work.lease.in_flight > 0
        if restored:
            self.write(instance, tokens, work.scope if work.scope == "other" else None)
        else:
            self.add("generate", instance, (tokens + tail)[:CONTEXT], None, 9)

    @rule(instance=instances, everything=st.booleans())
    def unpin_or_clear(self, instance, everything):
        instance = self.instances[instance]
        if everything:
            instance.runner.clear()
            assert all(node.tree is not instance.tree for node in self.budget.idle)
        elif instance.tree.pins:
            instance.tree.unpin(next(iter(instance.tree.pins)))

    @rule(recipe=recipes, instance=instances, scope=scopes)
    def restore(self, recipe, instance, scope):
        self.write(self.instances[instance], self.prompt(recipe), scope)

    def write(self, instance, prompt, scope):
        state = np.uint16(toy.states(prompt) * (4 if instance.layout.window else 2)).data.cast("B")
        try:
            assert instance.runner.write_state(prompt, scope, 0, [state]) == len(prompt)
        except CacheFull:
            assert pages_for(len(prompt)) * instance.tree.page_bytes > self.budget.available
        else:
            assert longest_cached(instance, scope, prompt) == len(prompt)
            if instance.layout.snapshot_bytes:
                snapshot = np.float32(toy.states(prompt)[-1:]).data.cast("B")
                if instance.runner.write_snapshot(prompt, scope, snapshot):
                    assert instance.runner.read_snapshot(prompt, scope) == snapshot

    @rule(recipe=recipes, instance=instances, scope=scopes)
    def alone_a_prompt_reuses_all_that_is_cached(self, recipe, instance, scope):
        self.drain()
        prompt, instance = self.prompt(recipe), self.instances[instance]
        cached, before = longest_cached(instance, scope, prompt), instance.runner.computed_tokens
        replayed = min(cached, len(prompt) - 1) - instance.probe(prompt, scope).resumable
        work = self.add("logits", instance, prompt, scope, 0)
        self.drain()
        if work.error is None:
            assert work.cached_tokens == min(cached, len(prompt) - 1) - replayed
            self.seen["replayed"] += replayed > 0
            assert instance.runner.computed_tokens - before == len(prompt) - work.cached_tokens
            self.seen["hit inside a page"] += cached % PAGE_SIZE > 0

    def teardown(self):
        if not self.instances:
            return
        self.drain()
        for instance in self.instances:
            self.seen["evicted"] += instance.tree.evicted_tokens > 0
            for owner in list(instance.tree.pins):
                instance.tree.unpin(owner)
            instance.runner.clear()
            assert not instance.tree.roots
        assert (self.budget.used, self.budget.held, self.budget.pinned) == (0, 0, 0)

    def drain(self):
        waited = 0
        while before := len(self.open):
            self.one_step()
            waited = 0 if len(self.open) < before else waited + 1
            assert waited < 1000, "No request ends."

    def one_step(self):
        running = {work: work.lease.in_flight for work in self.loop.scheduler.running}
        evicted = sum(instance.tree.evicted_tokens for instance in self.instances)
        snapshots = [node for node in self.budget.idle if isinstance(node, Snapshot)]
        assert self.loop.step()
        self.seen["snapshot evicted"] += any(
            not each.is_one_off and each.tokens not in each.parent.snapshots for each in snapshots
        )
        preempted = [
            flying for work, flying in running.items() if work in self.loop.scheduler.waiting
        ]
        self.seen["preempted"] += bool(preempted)
        self.seen["preempted in flight"] += any(preempted)
        evicted -= sum(instance.tree.evicted_tokens for instance in self.instances)
        self.seen["evicted in flight"] += evicted < 0 and any(running.values())
        for instance in self.instances:
            for spans in instance.backend.steps:
                assert sum(len(span.tokens) for span in spans) <= self.chunk_size
                assert sum(span.wanted for span in spans) <= self.max_rows
                self.seen["planned ahead"] += any(span.tokens[0] < 0 for span in spans)
            instance.backend.steps.clear()
            instance.runner.trim(slack=0)
        self.check_finished()
        self.every_page_is_accounted_for()

    def check_finished(self):
        for work in [work for work in self.open if work.done.is_set()]:
            prompt = self.open.pop(work)
            self.sequences.append(list(work.tokens))
            whole = work.error is None and not work.cancelled
            if isinstance(work.error, CacheFull):
                needed = work.tree.bytes_for(len(work.tokens))
                assert needed + self.budget.pinned > self.budget.limit
                self.seen["too large"] += 1
            elif work.error is not None:
                assert "told to fail" in str(work.error), work.error.__cause__
            if isinstance(work, Generation):
                count = work.options.max_tokens if whole else len(work.reply)
                expected = greedy(prompt, count, work.options)
                assert list(zip(work.reply, work.logprobs, strict=True)) == expected
                self.seen["slid"] += work.dropped_tokens > 0
            if work.scorer is not None and whole:
                places = range(work.scorer.first, len(prompt))
                expected = [toy.next_logits(prompt[:place])[prompt[place]] for place in places]
                assert [each.logprob for each in work.scorer.scored] == expected
            if isinstance(work, LastLogits) and whole:
                ends = range(len(prompt) - len(work.values) + 1, len(prompt) + 1)
                assert work.values.tolist() == [toy.next_logits(prompt[:end]) for end in ends]

    @invariant()
    def every_page_is_accounted_for(self):
        """Each is free, reserved or in one node with its state, and is held by whom it counts."""
        assert set(self.loop.works) == set(self.open)
        leases = [work.lease for work in self.loop.scheduler.running]
        ends = Counter(lease.end for lease in leases)
        flying = [lease for lease in leases if lease.in_flight]
        reserved = [(each.tree, page) for each in flying for page in each.pages[len(each.path) :]]
        reserved_bytes = sum(tree.page_bytes for tree, _ in reserved)
        pins = Counter(node for instance in self.instances for node in instance.tree.pins.values())
        states = [lease.recurrence for lease in leases if lease.recurrence]
        ends.update(state.source for state in states if state.source)
        pins.update(s for each in self.instances for s in each.tree.pinned_snapshots.values())
        live = [(state._tree, state.slot) for state in states if state.slot >= 0]
        reserved_bytes += sum(tree.slots.size for tree, _ in live)
        everything = []
        for instance in self.instances:
            nodes = [pair for root in instance.tree.roots.values() for pair in walk(root)]
            pages = [node.page for node, _ in nodes] + instance.tree.pages.free
            pages += [page for tree, page in reserved if tree is instance.tree]
            assert sorted(pages) == list(range(instance.tree.pages.count))
            slots = [slot for tree, slot in live if tree is instance.tree]
            for node, tokens in [*((root, ()) for root in instance.tree.roots.values()), *nodes]:
                for tail, snapshot in node.snapshots.items():
                    assert instance.backend.slots[snapshot.page] == toy.states(tokens + tail)[-1]
                    assert snapshot.holds == ends[snapshot] + pins[snapshot]
                    slots.append(snapshot.page)
                    everything.append(snapshot)
            assert sorted(slots + instance.tree.slots.free) == [*range(instance.tree.slots.count)]
            for node, tokens in nodes:
                own, children = len(node.tokens), node.children.values()
                assert instance.backend.pages[node.page, :own].tolist() == toy.states(tokens)[-own:]
                assert own == PAGE_SIZE or not children
                assert node.order == sorted(child.tokens for child in children)
                children = [*children, *node.snapshots.values()]
                assert node.holds == ends[node] + pins[node] + sum(c.holds > 0 for c in children)
                assert node.pins == pins[node] + sum(child.pins > 0 for child in children)
                assert not node.growing or any(lease.end is node for lease in flying)
                everything.append(node)

        windows = [*self.window_pages_are_accounted_for(leases)]
        everything += windows
        budget, idle = self.budget, {node: rank for rank, node in enumerate(self.budget.idle)}
        assert budget.used <= budget.limit
        assert budget.used - reserved_bytes == sum(node.size for node in everything)
        assert budget.held - reserved_bytes == sum(node.size for node in everything if node.holds)
        assert budget.pinned == sum(node.size for node in everything if node.pins)
        assert set(idle) == {node for node in everything if not node.holds}
        assert all(
            rank < idle.get(node.parent, len(idle))
            for node, rank in idle.items()
            if not isinstance(node, WindowPage)
        )

    def window_pages_are_accounted_for(self, leases):
        """Each is free, or beside a page whose state it has. Gives those that are not free."""
        holds = Counter(w for each in leases if each.window for w in each.window.held.values())
        for instance in self.instances:
            tree = instance.tree
            pins = Counter(window for each in tree.pinned_windows.values() for window in each)
            nodes = {
                node.page: (node, tokens)
                for root in tree.roots.values()
                for node, tokens in walk(root)
            }
            numbers = [window.page for window in tree.windows.values()] + tree.window_pages.free
            assert sorted(numbers) == [*range(tree.window_pages.count)]
            for owner, window in tree.windows.items():
                assert (window.holds, window.pins) == (holds[window] + pins[window], pins[window])
                if owner in nodes:
                    node, tokens = nodes[owner]
                    states = toy.states(tokens)[-len(node.tokens) :][: window.length]
                    stored = instance.backend.windows.pages[window.page, : window.length]
                    assert stored.tolist() == states
                    assert node.holds or not window.holds
                else:
                    assert window.holds  # Beside a page that is reserved.
                yield window
            self.seen["window freed"] += bool(tree.window) and nodes.keys() > tree.windows.keys()
        for lease in leases:
            assert not lease.window or len(lease.window.held) <= lease.tree.most_window_pages


ALWAYS = {"evicted", "preempted", "too large", "hit inside a page", "slid"}
WINDOWS = {"replayed", "window freed"}
IN_FLIGHT = {f"{event} in flight" for event in ("cancelled", "preempted", "evicted", "forked")}


@pytest.mark.parametrize("runs", [35, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("options", "events"),
    [
        ({}, ALWAYS),
        ({"overlaps": True}, ALWAYS | IN_FLIGHT | {"planned ahead"}),
        ({"recurrent": True}, ALWAYS | {"replayed", "snapshot evicted"}),
        ({"window": 9}, ALWAYS | WINDOWS),
        ({"window": 40, "overlaps": True}, ALWAYS | WINDOWS | IN_FLIGHT | {"planned ahead"}),
    ],
    ids=["plain", "overlapping", "recurrent", "windowed", "windowed and overlapping"],
)
def test_any_interleaving_keeps_answers_right_and_pages_accounted_for(
    tiny_folder, runs, options, events
):
    tokenizer, seen = read_tokenizer_folder(tiny_folder), Counter()

    # If the examples missed a rare event, more are run.
    for number in range(5):
        run_state_machine_as_test(
            seed(number)(lambda: Machine(tokenizer, seen, **options)),
            settings=settings(max_examples=runs, stateful_step_count=30, phases=[Phase.generate]),
        )
        if events <= set(+seen):
            break

    assert set(+seen) == events
