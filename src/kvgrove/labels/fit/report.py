"""A classifier's report: the usual one on cross-validated rows, with what fitting has gained."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kvgrove.labels.fit.head import FitResult, fitted_answer
from kvgrove.labels.fit.known import unseen_options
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
        self._right: dict[str, list[bool]] = {name: [] for name in self._slots}
        for number, row in enumerate(known.rows):
            record: dict[Any, Any] = known.record(row)
            values, scores = {}, {}
            for name, slot in self._slots.items():
                logits = result.fits[name].held_out[number].tolist()
                values[name], scores[name] = fitted_answer(slot, logits)
                truth: Any = None
                if name in row.answers:
                    truth = [slot.options[position] for position in row.answers[name]]
                    truth = truth if isinstance(slot, MultipleChoice) else truth[0]
                else:
                    values[name] = None
                record[gold[name]] = truth
                self._right[name].append(values[name] == truth)
            no_context: Any = None
            self.add(Row(values, scores, "", no_context, 0, 0, None, record, (), schema, row.index))

    @property
    def unfitted_accuracy(self) -> dict[str, float]:
        """For each fitted question, the accuracy of asking it plainly."""
        fits = self._result.fits.items()
        return {name: _share(fit.plain_was_right) for name, fit in fits}

    def _heading(self) -> str:
        return f"{len(self._result.known.rows):,} known rows, each judged by a fit without it"

    def _advice(self, name: str) -> Iterator[str]:
        known, fit = self._result.known, self._result.fits[name]
        answers = [(*row.answers[name],) if name in row.answers else None for row in known.rows]
        commonest = Counter(a for a in answers if a is not None).most_common(1)[0][0]
        constant = [None if answer is None else answer == commonest for answer in answers]
        asked = len(answers) - fit.plain_was_right.count(None)
        sample = f" on {asked:,} of the rows" if asked < len(answers) - answers.count(None) else ""
        method = (
            "the plain question with a fitted bias"
            if fit.head.examples is None
            else "examples and hidden states"
        )
        yield (
            f"Unfitted accuracy {_share(fit.plain_was_right):.1%}{sample}, "
            f"fitted {self.accuracy[name]:.1%}, by {method}."
        )
        if not _beats(self._right[name], constant):
            yield (
                "These rows show no gain beyond chance over always giving the commonest answer. "
                "Check the known answers, or add more of them."
            )
        elif not _beats(self._right[name], fit.plain_was_right):
            yield "These rows show no gain beyond chance over the unfitted question."
        if unseen := unseen_options(known, self._slots[name]):
            yield unseen


def _share(right: Sequence[bool | None]) -> float:
    return right.count(True) / (len(right) - right.count(None))


def _beats(ours: Sequence[bool], theirs: Sequence[bool | None]) -> bool:
    """McNemar's test, one-sided, on the rows that both have answered."""
    pairs = Counter(zip(ours, theirs, strict=True))
    wins, losses = pairs[True, False], pairs[False, True]
    return wins - losses > _Z * math.sqrt(wins + losses)
