"""Runs steps on a card: plans each on the host, and launches it without waiting."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.backends.cuda.answers import Answers
from kvgrove.backends.cuda.arena import Arena, Pool, copy_entries
from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.pages import CudaPages
from kvgrove.backends.cuda.plan import Ints, Step, pack, plan_step
from kvgrove.backends.cuda.program import Observer, Program, upload_adapter
from kvgrove.backends.cuda.tiles import Tiling
from kvgrove.backends.cuda.weights import Weights
from kvgrove.backends.cuda.workspace import Workspace
from kvgrove.batch import SPAN_COLUMNS, Batch, Results
from kvgrove.errors import Error
from kvgrove.models.adapter import Adapter
from kvgrove.models.lowering import lower
from kvgrove.models.ops import Model
from kvgrove.models.steering import Steering

_SLOTS = [SPAN_COLUMNS.index(name) for name in ("state_in", "state_out", "save_slot")]
_MOST_GRAPH_ROWS = 1024  # A larger step hides the time of its launches anyway.
_MOST_GRAPHS = 128


@dataclass
class CudaModel:
    """What an engine shares with its variants."""

    card: Card
    weights: Weights
    work: Workspace
    tiling: Tiling
    observer: Observer | None = None  # Only for the check of the kernels.


class CudaBackend(CudaPages):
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
            self._program = Program(
                lowered, weights, loras, shared.work, arena, shared.tiling, shared.observer
            )
        if shared.observer is not None:
            self.uses_graphs = False
        full, windowed = (self.layout.part(windowed=each) for each in (False, True))
        super().__init__(shared.card, arena, full)
        self.windows = CudaPages(shared.card, arena, windowed) if windowed.window else None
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

    def watch_free(self, pages: set[int], slots: set[int], windows: set[int]) -> None:
        self.pool.free, self._snapshots.free = pages, slots
        if self.windows is not None:
            self.windows.pool.free = windows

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
        self.pool.close()
        self._snapshots.close()
        if self.windows is not None:
            self.windows.pool.close()
        del self.pool, self.windows, self._snapshots, self._program, self._graphs, self._work
        self._card.return_memory()

    def _plan(self, batch: Batch) -> tuple[Step[Ints], Ints]:
        """Copy pages, give every page and snapshot of the batch its place, and plan by those."""
        window_pages = batch.pages if batch.window_pages is None else batch.window_pages
        used = [(self.pool, batch.copies, batch.pages)]
        used += [(self.windows.pool, batch.window_copies, window_pages)] if self.windows else []
        copy_entries([(pool, copies) for pool, copies, _ in used if copies])
        for pool, _, numbers in used:
            pool.place(numbers)
        slots = None
        if self.layout.snapshot_bytes:
            slots = batch.spans[:, _SLOTS].astype(np.int64)
            self._snapshots.place(taken := slots[slots >= 0])
            slots[slots >= 0] = self._snapshots.places[taken]
        pages, cuts = self.pool.places[batch.pages], dict.fromkeys(self._program.cuts.values())
        windows = None if self.windows is None else self.windows.pool.places[window_pages]
        return plan_step(batch.tokens, batch.spans, pages, slots, cuts, self.shares_reads, windows)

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
            replay = graphs[key] = self._capture(run)
        graphs.move_to_end(key)
        replay()

    def _capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """`run` as a graph, or `run` itself if the capture fails.

        Another thread that waits for the whole card breaks any capture that is under way.
        """
        try:
            return self._card.capture(run)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            message = f"A CUDA graph could not be captured ({reason}), so some steps are slower."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return run
