"""kvgrove through its public interface, without speculation."""

from typing import Any

import numpy as np

import kvgrove
from benchmarks.common.workloads import Job, Tokens
from benchmarks.peers.engines.base import PromptDriver, Setup


class EngineDriver(PromptDriver):
    def __init__(self, setup: Setup) -> None:
        keywords = {"threads": setup.threads, "speculate": False, **setup.settings}
        self.engine = kvgrove.load(setup.model, **keywords)
        self.tie = setup.tie

    def prepare(self, prefix: Tokens) -> None:
        if prefix:
            with self.engine.context(prefix).pin():
                self.engine.clear()
        else:
            self.engine.clear()
        self.computed_before = self.engine.stats().computed_tokens

    def generate(self, prefix: Tokens, parts: list[Tokens], count: int) -> list[Tokens]:
        prompts = [prefix + part for part in parts]
        replies = self.engine.generate(prompts, max_tokens=count, ignore_eos=True)
        return [list(reply.tokens) for reply in replies]

    def logits(self, prefix: Tokens, parts: list[Tokens]) -> list[Tokens]:
        rows = self.engine.logits([prefix + part for part in parts])
        return [[int(row.argmax())] for row in rows]

    def notes(self, job: Job) -> dict[str, Any]:
        stats = self.engine.stats()
        rows = self.engine.logits(job.prompts())
        return {
            "computed_tokens": stats.computed_tokens - self.computed_before,
            "kv_bytes": stats.memory_used,
            "near_ties": [np.flatnonzero(row >= row.max() - self.tie).tolist() for row in rows],
        }
