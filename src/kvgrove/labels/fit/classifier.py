"""`Classifier`, and the call that makes one."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

from kvgrove.calls.notices import warn_once
from kvgrove.checks import flag
from kvgrove.labels.ask import AskTask
from kvgrove.labels.fit import file
from kvgrove.labels.fit.head import FitResult
from kvgrove.labels.fit.known import fitted_slots, read_known, unseen_options
from kvgrove.labels.fit.learn import train
from kvgrove.labels.fit.report import FitReport
from kvgrove.labels.fit.task import ClassifierTask
from kvgrove.labels.questions import Question
from kvgrove.runtime.instance import Instance


class Classifier:
    """Questions that have learnt from known answers. Give it to `Engine.ask` in their place.

    Make one with `Engine.fit` or `Classifier.load`. It holds the known rows, and no engine.
    """

    def __init__(self, result: FitResult) -> None:
        self._result = result
        self._refits: dict[str, FitResult] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Classifier:
        """Read the file that `save` wrote. A damaged one raises `StateError`."""
        return cls(file.read(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the classifier and its known rows to a file, which is replaced atomically."""
        file.write(path, self._result)

    @cached_property
    def report(self) -> FitReport:
        """A report on the known rows, in which no row is judged by a fit that saw it."""
        return FitReport(self._result)

    @property
    def questions(self) -> dict[str, Question]:
        """The questions by name, fitted or not."""
        return dict(self._result.task.questions)

    @property
    def columns(self) -> list[Any]:
        """The columns of a record that the model sees."""
        return list(self._result.known.columns)

    @property
    def instructions(self) -> str | None:
        """The text that goes before the questions and their examples."""
        return self._result.task.instructions or None

    def __repr__(self) -> str:
        names, rows = ", ".join(map(repr, self._result.fits)), self._result.known.rows
        return f"<Classifier for {names}, fitted on {len(rows):,} known rows>"


def fit(
    instance: Instance, given: Any, task: AskTask, gold: Any, scope: str | None, progress: bool
) -> Classifier:
    """Check the known rows, and then learn from them."""
    progress, known = flag("progress", progress), read_known(given, task, gold)
    if skipped := known.unanswered:
        warn_once(
            instance,
            f"fit skips {len(skipped):,} of the rows, such as row {skipped[0]!r}, "
            f"which have no answer in {' or '.join(map(repr, gold.values()))}.",
        )
    for slot in fitted_slots(task, gold).values():
        if message := unseen_options(known, slot):
            warn_once(instance, message)
    return Classifier(train(instance, task, known, scope, progress))


def ask_task(
    questions: Any, instructions: str | None = None, columns: Any = None, overflow: str = "error"
) -> AskTask:
    """The task of `Engine.ask`, for questions or for a classifier."""
    if isinstance(questions, Classifier):
        result, refits = questions._result, questions._refits
        return ClassifierTask(result, refits, instructions, columns, overflow)
    return AskTask(questions, instructions, columns, overflow)
