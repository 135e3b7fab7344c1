"""A model simple enough to check by hand: a token's state is a hash of all tokens up to it."""

from functools import lru_cache, reduce
from itertools import accumulate

import numpy as np

from kvgrove import Engine
from kvgrove.backends.base import Variant, spans_of
from kvgrove.backends.generation_config import GenerationDefaults
from kvgrove.batch import PAGE_SIZE, Paged, Recurrent, StateLayout
from kvgrove.cache.tree import Budget
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import Loop
from kvgrove.sampling import Logits, answer

TOKENS = (0, 1, 2, 3)
GARBAGE = 65535


def mix(state, token):
    return (state * 31337 + token + 1) % 65521


def states(tokens):
    return list(_states(tuple(tokens)))


@lru_cache(4096)  # The stateful test asks for those of every page after every step.
def _states(tokens):
    return tuple(accumulate(tokens, mix, initial=1))[1:]


def logits_after(state, token):
    """Mostly the tokens go round, so drafts are often right. Each row gives its state away."""
    row = [-1.0 - state] * len(TOKENS)
    row[(token + 1 + (state % 7 == 0)) % len(TOKENS)] = state / 65536
    return row


def next_logits(tokens):
    return logits_after(reduce(mix, tokens, 1), tokens[-1])


class ToyModel:
    """Stands in for loaded weights. A variant's pages take a byte for each of its layers."""

    vocab_size, eos_ids, exact, kernels = len(TOKENS), frozenset(), True, "toy"
    watch, layer_count, generation_defaults = None, 1, GenerationDefaults()

    def __init__(
        self, tokenizer, context_size, max_rows=64, overlaps=False, recurrent=False, window=0
    ):
        self.tokenizer, self._context_size = tokenizer, context_size
        self._options = max_rows, overlaps, recurrent, window

    def open(self, variant, memory):
        backend = ToyBackend(len(variant.layers), memory, *self._options)
        return backend, self._context_size, Fingerprint({}, "toy")


class ToyPages:
    def __init__(self, page_bytes, memory):
        self.page_bytes = page_bytes
        self.pages = np.full((memory // page_bytes, PAGE_SIZE), GARBAGE)

    def copy_page(self, source, target):
        self.pages[target] = self.pages[source]

    def write_state(self, pages, positions, state, start):
        keys = np.frombuffer(state, np.uint16)
        for position in positions:
            self.pages[pages[position // PAGE_SIZE], position % PAGE_SIZE] = keys[position - start]

    def read_state(self, pages, positions):
        keys = [self.pages[pages[at // PAGE_SIZE], at % PAGE_SIZE] for at in positions]
        return np.uint16(keys * 2).data.cast("B")

    def release_pages(self, pages):
        self.pages[list(pages)] = GARBAGE


class ToyBackend(ToyPages):
    """Reads every earlier slot through the page table, as attention does.

    If it is `recurrent`, the state at a span's start must also come from the right slot. If
    it has a `window`, the last tokens' state must be in the window pages too.
    """

    def __init__(self, page_bytes, memory, max_rows, overlaps, recurrent, window):
        super().__init__(page_bytes, memory)
        self.windows = ToyPages(2 * page_bytes, memory)
        hashed = [Recurrent((("hash", (1,)),))] * recurrent
        windowed = [Paged(1, 1, window)] * bool(window)
        self.layout = StateLayout((*windowed, Paged(heads=1, head_dim=1), *hashed), "f16")
        self.slots = np.full(memory // 4, GARBAGE, np.float32)
        self.max_rows, self.overlaps = max_rows, overlaps
        self._drawn = []
        self.failing = False
        self.steps = []

    def launch(self, batch):
        spans = list(spans_of(batch))
        self.steps.append(spans)
        for source, target in batch.copies:
            self.copy_page(source, target)
        for source, target in batch.window_copies:
            self.windows.copy_page(source, target)
        rows, written, window = [], set(), self.layout.window
        beside = dict(zip(batch.pages, batch.window_pages, strict=True)) if window else {}
        for span in spans:
            others = [each.scan for each in spans if each is not span]
            used = {slot for s in others for slot in (s.state_in, s.state_out, s.save_slot)}
            assert not used & {span.scan.state_out, span.scan.save_slot} - {-1}
        for span in spans:
            before = self.pages[list(span.pages)].ravel()[: span.start].tolist()
            # Each slot must follow from the one before it by some token, or all is spoilt.
            sound = all(
                (after - mix(state, 0)) % 65521 < len(TOKENS)
                for state, after in zip([1, *before], before, strict=False)
            )
            state = [1, *before][-1] if sound else 0
            scan = span.scan
            if self.layout.snapshot_bytes:
                state *= state == (int(self.slots[scan.state_in]) if scan.state_in >= 0 else 1)
            if window:
                seen = self.windows.pages[[beside[page] for page in span.pages]].ravel()
                first = max(span.start - window + 1, 0)
                state *= seen[first : span.start].tolist() == before[first:]
            for position, token in enumerate(span.tokens, span.start):
                token = self._drawn[~token] if token < 0 else token
                state = mix(state, token)
                slot = span.pages[position // PAGE_SIZE], position % PAGE_SIZE
                places = [(self.pages, slot)]
                places += [(self.windows.pages, (beside[slot[0]], slot[1]))] if window else []
                if position >= span.write_from:
                    # A replay writes what is there again, and may meet another on its way.
                    assert slot not in written or (window and self.pages[slot] in (state, GARBAGE))
                    written.add(slot)
                    for pages, at in places:
                        is_replay = window and pages[at] == state
                        pages[at] = GARBAGE if self.failing and not is_replay else state
                elif any(pages[at] != state for pages, at in places):
                    state = 0
                for target, at in (scan[1:3], scan[3:5]):
                    if target >= 0 and at == position + 1:
                        self.slots[target] = GARBAGE if self.failing else state
                if position >= span.start + len(span.tokens) - span.wanted:
                    rows.append(logits_after(state, token))
        values, zeros = np.float32(rows).reshape(-1, len(TOKENS)), np.zeros(len(rows), np.float32)
        # Only greedy decoding is asked of it.
        results = answer(batch.asks, Logits(values, values.argmax(axis=1), zeros, zeros), None)
        self._drawn, failing = results.tokens, self.failing

        def wait():
            if failing:
                raise RuntimeError("told to fail")
            return results

        return wait

    def read_snapshot(self, slot):
        return self.slots[slot : slot + 1].copy().data.cast("B")

    def write_snapshot(self, slot, state):
        self.slots[slot] = np.frombuffer(state, np.float32)[0]

    def release_snapshots(self, slots):
        self.slots[list(slots)] = GARBAGE

    def close(self):
        pass


def toy_engine(tokenizer, memory=10_000, chunk_size=288, **options):
    """An engine on the toy model. Of `memory`, a page takes 1, a window page 2, a snapshot 4."""
    loop = Loop(Budget(memory), chunk_size)
    loop.start()
    model = ToyModel(tokenizer, 4096, **options)
    return Engine(Instance("toy", model, Variant((0,), None), loop, True).start())
