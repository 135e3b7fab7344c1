"""What a driver is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.common.workloads import Job, Tokens


@dataclass(frozen=True)
class Setup:
    """`model` is a folder, or a GGUF file for the engines that read one."""

    model: str
    threads: int
    positions: int
    sequences: int
    settings: dict[str, Any]
    tie: float = 0  # Logits this close may swap places in another engine's arithmetic.


class Stopped(Exception):
    """A capped run was stopped with `share` of its work done."""

    def __init__(self, share: float) -> None:
        self.share = share


@dataclass(frozen=True)
class Cap:
    """Stop after `seconds`, unless the run is on course to end within `finish_within`."""

    seconds: float
    finish_within: float

    def check(self, elapsed: float, share: float) -> None:
        if share < 1 and elapsed > self.seconds and elapsed / share > self.finish_within:
            raise Stopped(share)


class Driver(ABC):
    """Runs jobs on one loaded engine. All but `prepare` is timed, and returns new tokens."""

    cap: Cap | None = None  # Only the transformers driver heeds it.

    @abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @abstractmethod
    def prepare(self, prefix: Tokens) -> None:
        """Have `prefix` cached, and nothing that would help with what follows it."""

    @abstractmethod
    def generate(self, prefix: Tokens, parts: list[Tokens], count: int) -> list[Tokens]: ...

    @abstractmethod
    def fill(self, rows: list[Tokens], slots: Sequence[Tokens]) -> list[Tokens]: ...

    def logits(self, prefix: Tokens, parts: list[Tokens]) -> list[Tokens]:
        return self.generate(prefix, parts, 1)

    def run(self, job: Job) -> list[Tokens]:
        if job.kind == "fill":
            return self.fill(job.parts, job.slots)
        if job.kind == "logits":
            return self.logits(job.prefix, job.parts)
        return self.generate(job.prefix, job.parts, job.new_tokens)

    def notes(self, job: Job) -> dict[str, Any]:
        """More facts about the job just run, gathered after the clock has stopped."""
        return {}


class PromptDriver(Driver):
    """For engines that take whole prompts and find the cached part themselves."""

    def fill(self, rows: list[Tokens], slots: Sequence[Tokens]) -> list[Tokens]:
        answers = []
        for row in rows:
            prompt, written = row, []
            for slot in slots:
                ((token,),) = self.generate(prompt, [slot], 1)
                prompt = [*prompt, *slot, token]
                written.append(token)
            answers.append(written)
        return answers


def shared_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
