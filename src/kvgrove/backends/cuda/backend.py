"""Runs steps on a card: plans each on the host, and launches it without waiting."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.backends.base import page_runs
from kvgrove.backends.cuda.answers import Answers
from kvgrove.backends.cuda.arena import Arena, Pool
from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.plan import Ints, Step, pack, plan_step
from kvgrove.backends.cuda.program import Program, upload_adapter
from kvgrove.backends.cuda.tiles import Tiling
from kvgrove.backends.cuda.weights import Weights
from kvgrove.backends.cuda.workspace import Workspace
from kvgrove.batch import PAGE_SIZE, SPAN_COLUMNS, Batch, Paged, Results
from kvgrove.errors import Error
from kvgrove.models.adapter import Adapter
from kvgrove.models.lowering import lower
from kvgrove.models.ops import Model
from kvgrove.models.steering import Steering

_SLOTS = [SPAN_COLUMNS.index(name) for name in ("state_in", "state_out", "save_slot")]
_MOST_GRAPH_ROWS = 1024  # A larger step hides the time of its launches anyway.
_MOST_GRAPHS = 128
_MOVED_BYTES = 32 << 20  # So much state goes between the card and the host at a time.


@dataclass
class CudaModel:
    """What an engine shares with its variants."""

    card: Card
    weights: Weights
    work: Workspace
    tiling: Tiling


class CudaBackend:
    """A list of a model's layers, with its state in `arena`. See `RecurrentBackend`."""

    overlaps = True
    # Neither changes a bit. Tests and benchmarks turn them off.
    uses_graphs = shares_reads = True

    def __init__(
        self,
        shared: CudaModel,
        arena: Arena,
        model: Model,
        layers: Sequence[int] | None = None,
        adapter: Adapter | None = None,
        steering: Steering | None = None,
    ) -> None:
        lowered = lower(model, layers, steering)
        self.layout, self.max_rows = lowered.layout("bf16"), shared.work.max_rows
        self._card, self._work, weights = shared.card, shared.work, shared.weights
        with self._card.running("a variant"):
            device = self._card.device
            loras = {} if adapter is None else upload_adapter(adapter, model, weights, device)
            self._program = Program(lowered, weights, loras, shared.work, arena, shared.tiling)
        self.page_bytes = self._program.page_bytes
        self._pages = Pool(arena, self.page_bytes)
        self._snapshots = Pool(arena, self.layout.snapshot_bytes)
        # By the sizes of a step, the least recently used first. None: it has run only once.
        self._graphs: OrderedDict[Hashable, Callable[[], object] | None] = OrderedDict()
        self._version = shared.work.version

    def launch(self, batch: Batch) -> Callable[[], Results]:
        try:
            with self._card.running("a step"):
                step, wanted = self._plan(batch)
                answers = Answers(batch.asks, wanted, self._card, self._work)
                self._run(step, answers)
                return answers.launch(self._program.logits)
        except Error:
            self._work.shrink()
            self._graphs.clear()
            raise

    def lens(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        card, logits, slabs = self._card, self._work.logits, []
        with card.running("the logit lens"):
            for first in range(0, len(states), len(logits)):
                slab = card.upload(states[first : first + len(logits)])
                self._program.lens(slab)
                slabs.append(card.download(logits[: len(slab)]))
            card.mark()()
        return np.concatenate(slabs)

    def watch_free(self, pages: set[int], slots: set[int]) -> None:
        self._pages.free, self._snapshots.free = pages, slots

    def copy_page(self, source: int, target: int) -> None:
        with self._card.running("a copy of a page"):
            self._pages.copy([(source, target)])

    def read_state(self, pages: Sequence[int], positions: range) -> memoryview:
        state = np.empty(len(positions) * self.layout.bytes_per_token // 2, np.uint16)
        with self._card.running("a copy of state"):
            for numbers, run in self._runs(pages, positions):
                stored = self._fetch(numbers)
                for flat, paged in self._matching(state, positions.start, stored, run):
                    flat[...] = paged
        return state.view(np.uint8).data

    def write_state(
        self, pages: Sequence[int], positions: range, state: memoryview, start: int
    ) -> None:
        values = np.require(np.frombuffer(state, np.uint16), requirements="A")
        with self._card.running("a copy of state"):
            for numbers, run in self._runs(pages, positions):
                self._pages.place(numbers)
                stored = np.empty((len(numbers), self.page_bytes // 2), np.uint16)
                if run.start % PAGE_SIZE:  # The slots before it stay.
                    stored[:1] = self._fetch(numbers[:1])
                if run.stop % PAGE_SIZE:
                    stored[-1:] = self._fetch(numbers[-1:])
                for flat, paged in self._matching(values, start, stored, run):
                    paged[...] = flat
                for number, page in zip(numbers, stored, strict=True):
                    self._pages.entry(number).copy_(torch.from_numpy(page.view(np.uint8)))

    def release_pages(self, pages: Iterable[int]) -> None:
        """Their room goes to the other variants and to snapshots. The arena keeps its size."""
        self._pages.release(pages)

    def read_snapshot(self, slot: int) -> memoryview:
        with self._card.running("a copy of state"):
            own = self._snapshots.entry(slot)[: self.layout.snapshot_bytes]
            copy: NDArray[np.uint8] = own.to("cpu", copy=True).numpy()
        return copy.data

    def write_snapshot(self, slot: int, state: memoryview) -> None:
        with self._card.running("a copy of state"):
            self._snapshots.place([slot])
            values = torch.from_numpy(np.frombuffer(state, np.uint8).copy())
            self._snapshots.entry(slot)[: len(values)].copy_(values)

    def release_snapshots(self, slots: Iterable[int]) -> None:
        self._snapshots.release(slots)

    def close(self) -> None:
        """Free the memory now: a closed engine may stay referenced for long."""
        self._pages.close()
        self._snapshots.close()
        del self._pages, self._snapshots, self._program, self._graphs, self._work
        self._card.return_memory()

    def _plan(self, batch: Batch) -> tuple[Step[Ints], Ints]:
        """Copy pages, give every page and snapshot of the batch its place, and plan by those."""
        if batch.copies:
            self._pages.copy(batch.copies)
        self._pages.place(batch.pages)
        slots = None
        if self.layout.snapshot_bytes:
            slots = batch.spans[:, _SLOTS].astype(np.int64)
            self._snapshots.place(used := slots[slots >= 0])
            slots[slots >= 0] = self._snapshots.places[used]
        pages, cuts = self._pages.places[batch.pages], dict.fromkeys(self._program.cuts.values())
        return plan_step(batch.tokens, batch.spans, pages, slots, cuts, self.shares_reads)

    def _run(self, step: Step[Ints], answers: Answers) -> None:
        """Launch all but the head: as a graph, if a step of these sizes has run before."""
        work, graphs = self._work, self._graphs
        graphed = self.uses_graphs and not answers.wants_hidden
        graphed &= len(step["tokens"]) <= _MOST_GRAPH_ROWS
        packed, places = pack(step, padded=graphed)
        work.fit(places["tokens"].stop, len(packed))
        self._card.upload(packed, work.inputs[: len(packed)])
        if self._version != work.version:
            self._version = work.version
            graphs.clear()
        key = tuple(place.stop for place in places.values())[:-1]
        if not graphed or (replay := graphs.get(key)) is None:
            run = partial(self._program.run, {name: work.inputs[at] for name, at in places.items()})
            if not graphed or key not in graphs:
                run(answers.tap if answers.wants_hidden else None)
                if graphed:
                    graphs[key] = None
                    if len(graphs) > _MOST_GRAPHS:
                        graphs.popitem(last=False)
                return
            replay = graphs[key] = self._card.capture(run)
        graphs.move_to_end(key)
        replay()

    def _runs(self, pages: Sequence[int], positions: range) -> Iterator[tuple[list[int], range]]:
        """Cut `positions` into runs of a few pages. Gives each run's pages, and its positions."""
        tokens = max(1, _MOVED_BYTES // self.page_bytes) * PAGE_SIZE
        start = positions.start
        while start < positions.stop:
            stop = min(start - start % PAGE_SIZE + tokens, positions.stop)
            yield list(pages[start // PAGE_SIZE : -(-stop // PAGE_SIZE)]), range(start, stop)
            start = stop

    def _fetch(self, pages: Sequence[int]) -> NDArray[np.uint16]:
        stacked = torch.stack([self._pages.entry(page) for page in pages])
        stored: NDArray[np.uint16] = stacked.cpu().numpy().view(np.uint16)
        return stored

    def _matching(
        self, state: NDArray[Any], start: int, stored: NDArray[Any], run: range
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Views of the same numbers: in `state`, which begins at `start`, and in a run's pages."""
        tokens, at = 2 * len(state) // self.layout.bytes_per_token, 0
        for layer in (each for each in self.layout.layers if isinstance(each, Paged)):
            heads, stop = 2 * layer.heads, at + 2 * layer.heads * layer.head_dim
            flat = state[at * tokens : stop * tokens].reshape(heads, tokens, -1)
            for page, (first, end) in zip(stored, page_runs(run), strict=True):
                paged = page[at * PAGE_SIZE : stop * PAGE_SIZE].reshape(heads, PAGE_SIZE, -1)
                slots = slice(first % PAGE_SIZE, first % PAGE_SIZE + end - first)
                yield flat[:, first - start : end - start], paged[:, slots]
            at = stop
