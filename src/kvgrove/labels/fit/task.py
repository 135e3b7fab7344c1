"""The task that `ask` runs when it is given a classifier, and that task's form on an engine."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from kvgrove.batch import PAGE_SIZE
from kvgrove.calls.context import Context
from kvgrove.calls.notices import warn_once
from kvgrove.errors import InvalidRequest
from kvgrove.labels.ask import AskTask
from kvgrove.labels.fit.examples import Examples, Features
from kvgrove.labels.fit.file import content_digest
from kvgrove.labels.fit.head import FitResult, fitted_answer, plain_logits
from kvgrove.labels.fit.learn import stamp_of, train
from kvgrove.labels.form import Calibration, Draft, Form, Single, Steps
from kvgrove.labels.row import Schema
from kvgrove.labels.subjects import check_subject_columns, subject_text
from kvgrove.runtime.instance import Instance


class ClassifierTask(AskTask):
    """A classifier's questions and heads. It needs no engine, and can be pickled."""

    def __init__(
        self,
        result: FitResult,
        refits: dict[str, FitResult],
        instructions: str | None,
        columns: Any,
        overflow: str,
    ) -> None:
        """`refits` keeps the results of fitting on other engines, by their stamps."""
        own, shown = result.task, result.known.columns
        super().__init__(
            own.questions, own.instructions, shown if columns is None else columns, overflow
        )
        self._result, self._refits = result, refits
        if instructions not in (None, own.instructions):
            raise InvalidRequest(
                "A classifier carries its instructions. To change them, fit again."
            )
        # The model never sees the name of a single column, so that may differ.
        if self.columns != shown and not len(self.columns or ()) == len(shown) == 1:
            raise InvalidRequest(
                f"The classifier was fitted on the columns {', '.join(map(repr, shown))}. "
                "Leave columns out, or fit again."
            )

    @property
    def digest(self) -> str:
        """A hash of all that the classifier's file holds."""
        return content_digest(self._result)

    def form(self, instance: Instance, scope: str | None = None) -> Form:
        result = self._result
        whole = self._plain_form(instance, scope, self.questions)
        if (stamp := stamp_of(whole)) != result.stamp:
            if stamp not in self._refits:
                warn_once(
                    instance,
                    "The classifier comes from another model, arithmetic or chat template, so it "
                    f"is fitted again from its {len(result.known.rows):,} known rows. Its report "
                    "and its file stay those of the first fit.",
                )
                self._refits[stamp] = train(instance, result.task, result.known, scope, False)
            result = self._refits[stamp]
        fits = result.fits
        asked = [n for n in self.questions if n not in fits or fits[n].head.examples is None]
        if 0 < len(asked) < len(self.questions):
            whole = self._plain_form(instance, scope, asked)
        return _ClassifierForm(self, result, whole, bool(asked), scope)

    def _plain_form(self, instance: Instance, scope: str | None, names: Collection[str]) -> Form:
        questions = {name: self.questions[name] for name in names}
        return AskTask(questions, self.instructions, None, self.overflow).form(instance, scope)


class _ClassifierForm(Form):
    """Answers some questions after their examples, and leaves the others to a plain form."""

    def __init__(
        self, task: AskTask, result: FitResult, plain: Form, asks_plain: bool, scope: str | None
    ) -> None:
        """The `plain` form opens each row, whether or not it also `asks_plain` questions."""
        self.instance, self._task, self._slots = plain.instance, task, result.slots
        self._plain, self._asks_plain, self._scope = plain, asks_plain, scope
        self._heads = {name: fit.head for name, fit in result.fits.items()}
        self._examples = {
            name: Examples(self.instance, head.examples, scope)
            for name, head in self._heads.items()
            if head.examples is not None
        }
        self.schema = Schema(tuple(task.slots), task.columns, fitted=tuple(self._heads))
        self.head = plain.head
        self.start = plain.start if asks_plain else plain.head[:0]
        self.growth = plain.growth * asks_plain + 2 * PAGE_SIZE * len(self._examples)

    def check_columns(self, columns: Collection[Any]) -> None:
        check_subject_columns(columns, self._task.columns, self._task.slots)

    def open(self, draft: Draft) -> None:
        record, columns = draft.record, self._task.columns
        if isinstance(record, Mapping):
            self.check_columns(record)
        elif isinstance(record, str | Context) and len(columns or ()) == 1:
            columns = None
        if isinstance(record, Context) and record._prompt.scope not in (None, self._scope):
            raise InvalidRequest("The Context is in a scope. Give ask the same one, as scope=.")
        # The plain form gets the text, which is how the questions were asked when they were fitted.
        draft.record = draft.known["text"] = subject_text(self.instance, record, columns)
        try:
            self._plain.open(draft)
        finally:
            draft.record = record

    def steps(self, draft: Draft, calibration: Calibration, until: str | None) -> Steps:
        works = {} if until else {name: self._read(name, draft) for name in self._examples}
        if self._asks_plain:
            asked = replace(draft, record=draft.known["text"])  # It shares values and scores.
            yield from self._plain.steps(asked, calibration, until)
            draft.cached_tokens = asked.cached_tokens
        if until:  # Calibration has no use for the fitted questions.
            return
        if works:
            prefills = [examples.prefill() for examples in self._examples.values()]
            yield [*map(Single, prefills)]
            yield [*map(Single, works.values())]
            first = next(iter(works.values()))  # A row counts the tokens of one prompt.
            computed = len(prefills[0].tokens) - prefills[0].cached_tokens
            draft.prompt_tokens, draft.most_cached = len(first.tokens), None
            draft.cached_tokens = max(first.cached_tokens - computed, 0)
        for name in self._slots:
            self._answer(name, draft, works.get(name))
        draft.values = {name: draft.values[name] for name in self._task.questions}

    def calibration_passes(self) -> list[list[str]]:
        fitted = ", ".join(map(repr, self._heads))
        warn_once(self.instance, f"Calibration leaves the fitted questions as they are: {fitted}.")
        passes = self._plain.calibration_passes() if self._asks_plain else []
        unfitted = ([name for name in names if name not in self._heads] for names in passes)
        return [names for names in unfitted if names]

    def _read(self, name: str, draft: Draft) -> Features:
        examples, text = self._examples[name], draft.known["text"]
        kept = examples.shorten(text) if self._task.overflow == "truncate" else text
        if kept != text and "subject" not in draft.cut:
            draft.cut.append("subject")
        return examples.read(kept, self._heads[name].pooled)

    def _answer(self, name: str, draft: Draft, work: Features | None) -> None:
        """Apply a head to the hidden states in `work`, or else to the plain question's scores."""
        slot, head = self._slots[name], self._heads[name]
        if work is None:
            own = draft.scores[name]
            logits = head.logits(plain_logits(slot, own))
            answer = fitted_answer(slot, logits, own.prompt_tokens, own.cached_tokens, own.mass)
            draft.warnings.pop(name, None)  # Known answers have shown what the scores mean.
        else:
            logits = head.logits(work.values)
            answer = fitted_answer(slot, logits, len(work.tokens), work.cached_tokens)
        draft.values[name], draft.scores[name] = answer
