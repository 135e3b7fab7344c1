"""transformers, with a cache that is carried along a sequence and copied for a branch."""

import inspect
import math
import time
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.common.workloads import Job, Tokens
from benchmarks.peers.engines.base import Driver, Setup, shared_length


class EngineDriver(Driver):
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self.model = setup.model  # benchmarks.card gives a loaded one, and sets no cap.
        if isinstance(setup.model, str):
            dtype = getattr(torch, setup.settings["dtype"])
            self.model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=dtype).eval()
            for layer in self.model.model.layers:
                layer.register_forward_hook(self._after_layer)
        self.device = self.model.device
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        self.cache_keyword = "cache" if renamed else "past_key_values"
        self.layers = self.model.model.layers
        self.copies = setup.settings["copies"]
        self.known: Tokens = []  # `cache` begins with these.
        self.cache = DynamicCache()
        self.passes_planned = self.layers_done = 0
        self.started = 0.0

    def prepare(self, prefix: Tokens) -> None:
        if shared_length(self.known, prefix) < len(prefix):
            self.cache = DynamicCache()
            self._forward([prefix], self.cache)
        self.known, self.cache = prefix, self._copy(len(prefix), 1)

    def run(self, job: Job) -> list[Tokens]:
        together = 1 if job.kind == "fill" else self.copies
        self.passes_planned = math.ceil(len(job.parts) / together) * job.new_tokens
        self.layers_done, self.started = 0, time.perf_counter()
        try:
            return super().run(job)
        finally:
            self.passes_planned = 0

    def generate(self, prefix: Tokens, parts: list[Tokens], count: int) -> list[Tokens]:
        answers = []
        for first in range(0, len(parts), self.copies):
            group = parts[first : first + self.copies]
            cache = self._copy(len(prefix), len(group))
            steps = [self._forward(group, cache)]
            while len(steps) < count:
                steps.append(self._forward([[token] for token in steps[-1]], cache))
            answers += map(list, zip(*steps, strict=True))
        if len(parts) == 1:
            self.known, self.cache = prefix + parts[0], cache
        return answers

    def fill(self, rows: list[Tokens], slots: Sequence[Tokens]) -> list[Tokens]:
        answers = []
        for row in rows:
            cache, pending, written = DynamicCache(), row, []
            for slot in slots:
                pending = self._forward([pending + slot], cache)
                written += pending
            answers.append(written)
        return answers

    @torch.inference_mode()
    def _forward(self, rows: list[Tokens], cache: DynamicCache) -> Tokens:
        tokens = torch.tensor(rows, device=self.device)
        output = self.model(tokens, logits_to_keep=1, **{self.cache_keyword: cache})
        return output.logits[:, -1].argmax(-1).tolist()

    @torch.inference_mode()
    def _copy(self, length: int, rows: int) -> DynamicCache:
        copy = DynamicCache()
        for index, layer in enumerate(self.cache.layers if length else ()):
            keys, values = (
                state[:, :, :length].expand(rows, -1, -1, -1)
                for state in (layer.keys, layer.values)
            )
            copy.update(keys, values, index)
        return copy

    def _after_layer(self, *_: object) -> None:
        if self.cap is None or not self.passes_planned:
            return
        self.layers_done += 1
        share = self.layers_done / (self.passes_planned * len(self.layers))
        self.cap.check(time.perf_counter() - self.started, share)
