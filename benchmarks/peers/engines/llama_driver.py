"""llama.cpp through its C interface: one unified KV cache, branches shared by `seq_cp`."""

import logging
from collections.abc import Sequence

import llama_cpp as llama
import numpy as np

from benchmarks.common.workloads import Tokens
from benchmarks.peers.engines.base import Driver, Setup, shared_length

MOST_TOKENS = 8192  # In one call. llama.cpp cuts them into passes of `ubatch` itself.


class EngineDriver(Driver):
    def __init__(self, setup: Setup) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(
            setup.model.encode(), llama.llama_model_default_params()
        )
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {setup.model}")
        options = llama.llama_context_default_params()
        options.n_ctx = setup.positions + 256
        options.n_batch = MOST_TOKENS
        options.n_ubatch = setup.settings["ubatch"]
        options.n_seq_max = setup.sequences
        options.n_threads = options.n_threads_batch = setup.threads
        options.flash_attn_type = int(setup.settings["flash_attention"])
        options.kv_unified = True
        self.context = llama.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError("llama.cpp cannot make a context")
        self.memory = llama.llama_get_memory(self.context)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.batch = llama.llama_batch_init(MOST_TOKENS, 0, 1)
        self.items_together = setup.settings["items_together"]
        self.known: Tokens = []  # Sequence 0 begins with these.

    def prepare(self, prefix: Tokens) -> None:
        kept = shared_length(self.known, prefix)
        llama.llama_memory_seq_rm(self.memory, -1, kept, -1)
        if kept < len(prefix):
            self._decode([prefix[kept:]], [kept])
        self.known = prefix

    def generate(self, prefix: Tokens, parts: list[Tokens], count: int) -> list[Tokens]:
        for sequence in range(1, len(parts)):
            llama.llama_memory_seq_cp(self.memory, 0, sequence, 0, len(prefix))
        steps = [self._decode(parts, [len(prefix)] * len(parts))]
        for step in range(count - 1):
            positions = [len(prefix) + len(part) + step for part in parts]
            steps.append(self._decode([[token] for token in steps[-1]], positions))
        self.known = prefix + parts[0]
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    def logits(self, prefix: Tokens, parts: list[Tokens]) -> list[Tokens]:
        # Attention visits every used cell of a unified cache, so finished items are removed.
        answers = []
        for first in range(0, len(parts), self.items_together):
            answers += self.generate(prefix, parts[first : first + self.items_together], 1)
            self.prepare(prefix)
        return answers

    def fill(self, rows: list[Tokens], slots: Sequence[Tokens]) -> list[Tokens]:
        answers = []
        for row in rows:
            self.prepare([])
            pending, position, written = row, 0, []
            for slot in slots:
                run = pending + slot
                pending = self._decode([run], [position])
                position += len(run)
                written += pending
            answers.append(written)
        return answers

    def _decode(self, runs: list[Tokens], positions: list[int]) -> Tokens:
        """Append run i to sequence i at `positions[i]`; return the greedy token after each."""
        batch, size, ends = self.batch, 0, []
        for sequence, (run, start) in enumerate(zip(runs, positions, strict=True)):
            assert size + len(run) <= MOST_TOKENS
            for offset, token in enumerate(run):
                batch.token[size], batch.pos[size] = token, start + offset
                batch.n_seq_id[size], batch.seq_id[size][0] = 1, sequence
                batch.logits[size] = offset == len(run) - 1
                size += 1
            ends.append(size - 1)
        batch.n_tokens = size
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (llama.llama_get_logits_ith(self.context, end) for end in ends)
        return [int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax()) for row in rows]
