"""A classifier's report: the usual one on cross-validated rows, with what fitting has gained."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kvgrove.labels.fit.head import FitResult, fitted_answer
from kvgrove.labels.fit.known import FEWEST_ROWS, Known, unseen_options
from kvgrove.labels.report import Report
from kvgrove.labels.row import Row, Schema
from kvgrove.labels.templates.parse import MultipleChoice

_Z = 1.645  # A gain by chance passes this in one of twenty sets of known rows.


class FitReport(Report):
    """The report of a `Classifier`. It adds `unfitted_accuracy` to `accuracy`."""

    def __init__(self, result: FitResult) -> None:
        self._result, self._slots, known = result, result.slots, result.known
        # `least_sure` adds a column with each question's name, so a gold column needs another.
        gold = {n: f"known_{c}" if c in self._slots else c for n, c in known.gold.items()}
        super().__init__([*self._slots.values()], gold)
        schema = Schema((*self._slots.values(),), known.columns, known.index_names, (*self._slots,))
        # For each question, whether the fit is right, by the numbers of the rows that count.
        self._right: dict[str, dict[int, bool]] = {name: {} for name in self._slots}
        counted = {name: _counted_rows(known, name) for name in self._slots}
        for number, row in enumerate(known.rows):
            if not any(number in numbers for numbers in counted.values()):
                continue
            record: dict[Any, Any] = known.record(row)
            values, scores = {}, {}
            for name, slot in self._slots.items():
                logits = result.fits[name].held_out[number].tolist()
                values[name], scores[name] = fitted_answer(slot, logits)
                truth: Any = None
                if number in counted[name]:
                    truth = [slot.options[position] for position in row.answers[name]]
                    truth = truth if isinstance(slot, MultipleChoice) else truth[0]
                    self._right[name][number] = values[name] == truth
                else:
                    values[name] = None
                record[gold[name]] = truth
            no_context: Any = None
            self.add(Row(values, scores, "", no_context, 0, 0, None, record, (), schema, row.index))

    @property
    def unfitted_accuracy(self) -> dict[str, float]:
        """For each fitted question, the accuracy of asking it plainly."""
        return {name: _share(self._plain_was_right(name)) for name in self._slots}

    def _plain_was_right(self, name: str) -> list[bool | None]:
        return [self._result.fits[name].plain_was_right[number] for number in self._right[name]]

    def _heading(self) -> str:
        heading = f"{self._rows:,} known rows, each judged by a fit without it"
        repeats = len(self._result.known.rows) - self._rows
        return f"{heading}; repeats left out: {repeats:,}" if repeats else heading

    def _advice(self, name: str) -> Iterator[str]:
        known, fit = self._result.known, self._result.fits[name]
        right, plain = [*self._right[name].values()], self._plain_was_right(name)
        answers = [(*known.rows[number].answers[name],) for number in self._right[name]]
        commonest = Counter(answers).most_common(1)[0][0]
        constant = [answer == commonest for answer in answers]
        asked = len(plain) - plain.count(None)
        sample = f" on {asked:,} of the rows" if asked < len(plain) else ""
        method = (
            "the plain question with a fitted bias"
            if fit.head.examples is None
            else "examples and hidden states"
        )
        yield (
            f"Unfitted accuracy {_share(plain):.1%}{sample}, "
            f"fitted {self.accuracy[name]:.1%}, by {method}."
        )
        if (distinct := len(_distinct_rows(known, name))) < len(answers):
            yield (
                f"Only {distinct} of these rows differ, so the fit saw repeats of the rows that "
                "judge it. These figures hold only for new rows that repeat them too."
            )
        if not _beats(right, constant):
            yield (
                "These rows show no gain beyond chance over always giving the commonest answer. "
                "Check the known answers, or add more of them."
            )
        elif not _beats(right, plain):
            yield "These rows show no gain beyond chance over the unfitted question."
        if unseen := unseen_options(known, self._slots[name]):
            yield unseen


def _distinct_rows(known: Known, name: str) -> set[int]:
    """The numbers of the rows that answer a question, without those that repeat an earlier one."""
    first: dict[object, int] = {}
    for number, row in enumerate(known.rows):
        if name in row.answers:
            first.setdefault((tuple(row.cells), tuple(row.answers[name])), number)
    return set(first.values())


def _counted_rows(known: Known, name: str) -> set[int]:
    """The rows that a question was learnt from. Repeats count only if very few rows differ."""
    if len(distinct := _distinct_rows(known, name)) >= FEWEST_ROWS:
        return distinct
    return {number for number, row in enumerate(known.rows) if name in row.answers}


def _share(right: Sequence[bool | None]) -> float:
    return right.count(True) / (len(right) - right.count(None))


def _beats(ours: Sequence[bool], theirs: Sequence[bool | None]) -> bool:
    """McNemar's test, one-sided, on the rows that both have answered."""
    pairs = Counter(zip(ours, theirs, strict=True))
    wins, losses = pairs[True, False], pairs[False, True]
    return wins - losses > _Z * math.sqrt(wins + losses)
