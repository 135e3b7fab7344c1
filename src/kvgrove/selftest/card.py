"""The check of the CUDA kernels, on a few of a model's real layers and through the engine's loop.

A fault may crash it or hang it, so it runs in a process of its own.
"""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from torch import Tensor

from kvgrove.backends.base import Backend, Variant
from kvgrove.backends.cpu.backend import CpuBackend, CpuModel
from kvgrove.backends.cuda.arena import Arena
from kvgrove.backends.cuda.backend import CudaBackend, CudaModel
from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.program import Observer
from kvgrove.backends.cuda.tiles import SIZES, Tiling
from kvgrove.backends.cuda.weights import Weights
from kvgrove.backends.cuda.workspace import Workspace
from kvgrove.backends.generation_config import GenerationDefaults
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.tree import Budget
from kvgrove.calls.reply import Reply
from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.engine import Engine
from kvgrove.errors import ModelError
from kvgrove.models import ops
from kvgrove.models.lowering import lower
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import Loop
from kvgrove.selftest import reference, ways
from kvgrove.selftest.ways import Floats, Forks, Sizes
from kvgrove.text.load import read_given_tokenizer

# Three segments of attention, and chunks that end inside pages.
CARD_SIZES = Sizes(length=600, chunk=67, forks=40, new_tokens=8, repeats=20)
# Counted in floats, an offset past this no longer fits in an int32. In bf16, half of it is enough.
_FAR = 8 << 30
_MARGIN = 1 << 30
_LENS_ROWS = 32


class Way(NamedTuple):
    """One way to compute a prompt. `name` goes on from "The kernels give other bits"."""

    name: str
    tiling: Tiling
    chunk: int


class CardCheck:
    """Holds the weights of `model` on the card, and the CPU's results for a random text."""

    def __init__(
        self,
        card: Card,
        model: ops.Model,
        checkpoint: Checkpoint,
        quantize: str | None,
        threads: int,
        report: Callable[[str], object],
    ) -> None:
        self._card, self._model, self._report = card, model, report
        self._sizes = sizes = CARD_SIZES
        layout = lower(model).layout("bf16")
        tokens, snapshots = 4 * (sizes.length + 2 * PAGE_SIZE * sizes.forks), 3 * sizes.forks + 16
        self._memory = tokens * layout.bytes_per_token + snapshots * layout.snapshot_bytes
        self._variant = Variant(tuple(range(len(model.layers))), None)

        report("computing a few layers on the CPU")
        on_cpu = CpuModel(model, checkpoint, threads, portable=False, quantize=quantize)
        on_cpu.weights.read(on_cpu.target, threads)
        with self._on_cpu(on_cpu) as engine:
            self._text = ways.random_text(engine, sizes)
            # An embedding is as large as what it is added to, so a fault in steering will show.
            [vector] = engine.hidden_states(self._text[:1], layers=[0])
        self._variant = self._variant.changed(steer={0: np.roll(vector, 1)})
        with self._on_cpu(on_cpu) as engine:
            self._expected = self._hidden_states(engine), self._lens(engine)
        if not all(np.isfinite(each).all() for each in self._expected):
            raise ModelError("The model's results are not finite, even on the CPU.")

        report("reading them to the card")
        with card.running("the check of its kernels"):
            self._weights = Weights(model, checkpoint, quantize)
            self._weights.read(checkpoint, card, threads)
            self._arena_bytes = self._memory + (1 << 20)  # Snapshots are rounded up.
            skipped = max(min(card.free_bytes() - self._arena_bytes - _MARGIN, _FAR), 0)
            self._arena = Arena(self._arena_bytes, card.device, skipped)

    def run(self, tile: int | None) -> None:
        """Raise WrongNumbers unless all is right. `tile` is the size for all steps, if any."""
        card, sizes = self._card, self._sizes
        tiling = Tiling(card.architecture, card.shared_bytes, card.processors, tile)
        whole = Way("after a prompt in one step", tiling, sizes.length)
        chunked = Way("in chunks", tiling, sizes.chunk)
        others = [*_with_each_tile(whole), chunked]

        self._report("compiling, and comparing with the CPU")
        unrounded, routers = self._observe(whole)
        with self._on_card(whole) as engine:
            rows, lens = self._rows(engine), self._lens(engine)
        clear = reference.clearly_routed(routers)
        reference.check_near(rows[0], self._expected[0], clear, "hidden states")
        reference.check_near(lens, self._expected[1], clear, "logits")

        self._report("comparing forks and their draws")
        forks = ways.forks_of(self._text, sizes, lens[-1, -1])
        replies = self._decode(chunked, forks)
        for prompt, reply in zip(forks.prompts, replies, strict=True):
            with self._on_card(whole) as engine:
                ways.check_against_scoring(engine, prompt, reply)
                logits = engine.logits([*prompt, *reply.tokens[:-1]], last=len(reply.tokens))
            reference.check_draws(forks, prompt, reply, logits)

        for way in others:
            self._report(f"comparing attention {way.name}")
            if self._observe(way)[0] != unrounded:
                raise ways.UnequalBits(f"give attention or scans other bits {way.name}")
        for repeat in range(1, sizes.repeats + 1):  # To give a race its chance.
            self._report(f"comparing bits, round {repeat} of {sizes.repeats}")
            try:
                for way in others:
                    with self._on_card(way) as engine:
                        ways.require_same_bits(self._rows(engine), rows, way.name)
                ways.require_same_replies(self._decode(whole, forks), replies, whole.name)
            except ways.UnequalBits:
                if repeat == 1:
                    raise
                # The tiles have agreed before, so using only one of them would be no cure.
                raise ways.WrongNumbers("give other bits from one run to the next") from None

    def _hidden_states(self, engine: Engine) -> Floats:
        return engine.hidden_states(self._text, last=len(self._text))

    def _lens(self, engine: Engine) -> Floats:
        return engine.logits(self._text, layers=[1, -1], last=min(_LENS_ROWS, len(self._text)))

    def _rows(self, engine: Engine) -> tuple[Floats, Floats]:
        """Every row's hidden states, and a logprob, which depends on all of the row's logits."""
        return self._hidden_states(engine), engine.logprobs(self._text)

    def _observe(self, way: Way) -> tuple[set[bytes], dict[ops.Experts, Floats]]:
        """Every row of attention and scans before rounding can hide a bit, and of each router."""
        unrounded, routers = set[bytes](), defaultdict[ops.Experts, list[Floats]](list)

        def observer(op: ops.Op, values: Tensor) -> None:
            rows = values.cpu().numpy().copy()
            if isinstance(op, ops.Experts):
                routers[op].append(rows)
            else:
                unrounded.update(row.tobytes() for row in rows)

        with self._on_card(way, observer) as engine:
            engine.logits(self._text)
        return unrounded, {op: np.concatenate(each) for op, each in routers.items()}

    def _decode(self, way: Way, forks: Forks) -> list[Reply]:
        """The forks' replies. The first must be the same alone, from state that left the card."""
        first = forks.prompts[0]
        with tempfile.TemporaryDirectory() as folder:
            with self._on_card(way) as engine:
                engine.context(first[:-1]).save(Path(folder) / "state")
                replies = forks.generate(engine)
            with self._on_card(way) as engine:
                engine.restore(Path(folder) / "state")
                alone = engine.generate(first, **forks.keywords)
        ways.require_same_replies([alone], replies[:1], "alone and from saved state")
        return replies

    def _on_cpu(self, shared: CpuModel) -> contextlib.AbstractContextManager[Engine]:
        layers, steering = self._variant.layers, self._variant.steering
        backend = CpuBackend(shared, layers, self._memory, steering=steering)
        return self._engine(backend, self._sizes.length)

    def _on_card(
        self, way: Way, observer: Observer | None = None
    ) -> contextlib.AbstractContextManager[Engine]:
        """A new engine whose memory is full of NaN, so that it inherits no right number."""
        with self._card.running("the check of its kernels"):
            work = Workspace(self._card, self._model.vocab_size)
            self._arena.bytes[-self._arena_bytes :].fill_(255)
            for floats in (work.parts, work.logits, work.adjusted):
                floats.fill_(float("nan"))
        shared = CudaModel(self._card, self._weights, work, way.tiling, observer)
        backend = CudaBackend(shared, self._arena, self._model, steering=self._variant.steering)
        return self._engine(backend, way.chunk)

    @contextlib.contextmanager
    def _engine(self, backend: Backend, chunk: int) -> Iterator[Engine]:
        loop = Loop(Budget(self._memory), chunk)
        loop.start()
        with contextlib.closing(loop):
            loaded: Any = _Sampled(backend, self._model)
            yield Engine(Instance("sample", loaded, self._variant, loop, speculate=False).start())


def _with_each_tile(whole: Way) -> Iterator[Way]:
    """Planned for one processor, attention merges segments at once. For many, it does so later."""
    for number, size in enumerate(SIZES if whole.tiling.size is None else [whole.tiling.size] * 2):
        tiling = whole.tiling._replace(size=size, processors=1 << 20 if number % 2 else 1)
        yield Way(f"with tiles of size {size}", tiling, whole.chunk)


@dataclass
class _Sampled:
    """As much of a `LoadedModel` as an engine needs to run token ids on an open backend."""

    backend: Backend
    model: ops.Model

    def __post_init__(self) -> None:
        empty = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
        self.tokenizer, self.eos_ids = read_given_tokenizer(empty), frozenset[int]()
        self.vocab_size, self.layer_count = self.model.vocab_size, len(self.model.layers)
        self.kernels, self.exact, self.watch = "sample", True, None
        self.generation_defaults = GenerationDefaults()

    def open(self, variant: Variant, memory: int) -> tuple[Backend, int, Fingerprint]:
        return self.backend, self.model.context_size, Fingerprint({}, "sample")

    def check_weights(self) -> None:
        """Nothing can change them."""
