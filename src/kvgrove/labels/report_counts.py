"""What a report counts for one slot, and the blocks in which it shows those counts."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvgrove.calls.scores import LOW_MASS
from kvgrove.labels.cells import as_text, counted
from kvgrove.labels.gold import Matcher, label, loose_value
from kvgrove.labels.report_layout import WIDTH, Block, Curve, Grid, short
from kvgrove.labels.templates.parse import Choice, MultipleChoice, Slot

_MOST_VALUES, _MOST_TEXTS = 8, 3  # Shown for a slot with options, and for one without.
_MOST_COUNTED = 20_000  # Distinct values in one count. Free text has no end of them.
_KEPT_CHARACTERS = 200
_NEARLY_ALL, _FEWEST_ROWS = 0.9, 10
_STEPS = 1000  # Probabilities are counted in this many steps.
# Each wanted accuracy in percent, with the fewest known answers that can vouch for it.
_GOALS = {90: 10, 95: 20}


class _Threshold(NamedTuple):
    """The rows whose probability is at least `prob`."""

    prob: float
    rows: int
    judged: float
    right: float


class SlotCounts:
    """The counts of one slot. Values are counted by their labels."""

    def __init__(self, slot: Slot) -> None:
        self.options = slot.options if isinstance(slot, Choice | MultipleChoice) else ()
        self._is_numeric = isinstance(slot, Choice) and slot.is_numeric
        self._multiple = isinstance(slot, MultipleChoice)
        self._matcher = Matcher(self.options)
        self.is_fitted = False
        self.rows = self.low_mass = self.cut = 0
        self._values = Counter(dict.fromkeys(map(label, self.options), 0))
        self.judged = self._right = self._unmatched = 0
        self._golds: Counter[str] = Counter()
        self._strangers: Counter[str] = Counter()  # Gold values that match no option.
        self._confusions: Counter[tuple[str, str]] = Counter()
        # By option, of the rows with a gold value: known to have it, given it, and both.
        self._known, self._given, self._hits = Counter[str](), Counter[str](), Counter[str]()
        # By the step of their probability: all rows, those with a gold value, and the right ones.
        self._rows_at, self._judged_at, self._right_at = (Counter[int]() for _ in range(3))

    @property
    def accuracy(self) -> float:
        return self._right / self.judged if self.judged else math.nan

    def count(self, value: Any, prob: float | None, gold: Any) -> str:
        """Count a row, whose `gold` may be empty. Returns the label of its value."""
        given = self._labels(value) or (set() if self._multiple else {label(value)})
        self.rows += 1
        for text in given:
            _add(self._values, text if self.options else text[:_KEPT_CHARACTERS])
        is_right = self._judge(given, gold) if as_text(gold).strip() else None
        if prob is not None:
            step = math.floor(round(prob * _STEPS, 6))
            self._rows_at[step] += 1
            self._judged_at[step] += is_right is not None
            self._right_at[step] += bool(is_right)
        return _joined(given)

    def spread(self) -> Grid:
        shown = self._values.most_common(_MOST_VALUES if self.options else _MOST_TEXTS)
        if self._is_numeric and len(self._values) <= _MOST_VALUES + _MOST_TEXTS:
            shown = list(self._values.items())  # A scale reads best whole, and in its order.
        lines = [(f"{n:,}", f"{n / self.rows:.0%}", short(text, WIDTH)) for text, n in shown]
        total = self._values.total() if self._multiple else self.rows
        if rest := total - sum(n for _, n in shown):
            lines.append((f"{rest:,}", f"{rest / self.rows:.0%}", "(other values)"))
        return Grid(("rows", "share", "value"), lines)

    def doubts(self, advice: str) -> Iterator[str]:
        value, most = self._values.most_common(1)[0]
        is_stuck = self.rows >= _FEWEST_ROWS and most >= _NEARLY_ALL * self.rows
        # Known answers show whether one value is just that common.
        if is_stuck and len(self.options) != 1 and not self.is_fitted and not self.judged:
            share = (
                f"All {most:,}" if most == self.rows else f"Nearly all, {most:,} of {self.rows:,}"
            )
            yield (
                f"{share} rows got the same value, '{short(value)}'. That may be right, or the "
                f"model may not be telling rows apart. {advice}"
            )
        if self.low_mass and not self.is_fitted:
            yield (
                f"In {counted(self.low_mass, 'row')} the options had under {LOW_MASS:.0%} of the "
                "probability: the model wanted to write something else."
            )
        if self.cut:
            yield f"In {counted(self.cut, 'row')} the text was cut at its token limit."

    def verdict(self, column: str) -> Iterator[str]:
        if without := self.rows - self.judged:
            yield f"Left out for an empty '{column}': {counted(without, 'row')}."
        if not self.judged:
            return
        # Wilson's interval, which stays honest for few rows and near 0 or 1.
        n, z = self.judged, 1.96
        middle = (self._right + z * z / 2) / (n + z * z)
        half = z * math.sqrt(self._right * (n - self._right) / n + z * z / 4) / (n + z * z)
        text = (
            f"Accuracy {self.accuracy:.1%}, {self._right:,} of {n:,} "
            f"(95% interval {max(middle - half, 0):.0%} to {middle + half:.0%})."
        )
        for value, most in self._golds.most_common(1):
            text += f" Always answering '{short(value)}' gives {most / n:.1%}."
        yield text
        if self._unmatched:
            named = [f"'{short(t)}' ({n:,})" for t, n in self._strangers.most_common(_MOST_VALUES)]
            more = ", ..." if len(self._strangers) > _MOST_VALUES else ""
            yield (
                f"In {counted(self._unmatched, 'row')} '{column}' matches no option, which "
                f"counts as wrong: {', '.join(named)}{more}."
            )

    def mistakes(self) -> Iterator[Grid]:
        """Each option's precision and recall, and the commonest confusions."""
        lines = [
            (f"{known:,}", _ratio(hits, given), _ratio(hits, known), short(text, WIDTH))
            for text in map(label, self.options)
            for known, given, hits in [(self._known[text], self._given[text], self._hits[text])]
            if known or given
        ]
        if lines:
            yield Grid(("known", "precision", "recall", "option"), lines)
        if pairs := self._confusions.most_common(_MOST_VALUES):
            confused = [(f"{n:,}", short(truth), short(answer)) for (truth, answer), n in pairs]
            yield Grid(("confused", "gold", "answered"), confused)

    def acceptance(self) -> Iterator[Block]:
        """How many rows could be accepted unseen, going down from the surest."""
        if not (thresholds := list(self._thresholds())):
            return
        total, x_label = self._rows_at.total(), "share of the rows, surest first"
        if not (rated := [each for each in thresholds if each.judged]):
            yield Curve(x_label, "probability", [(t.rows / total, t.prob) for t in thresholds])
            return
        if not self.judged:
            yield "Without known answers, the next figures rest on the fitted probabilities."
        for goal, fewest in _GOALS.items():
            enough = [t for t in rated if t.judged >= fewest and 100 * t.right >= goal * t.judged]
            if not enough:
                yield f"At {goal}% accuracy, no rows are shown to be safe to accept unseen."
                continue
            last = enough[-1]
            yield (
                f"At {goal}% accuracy, {last.rows:,} of {total:,} rows ({last.rows / total:.0%}) "
                f"could be accepted unseen: probability {last.prob:.3f} or more."
            )
        yield Curve(x_label, "accuracy", [(t.rows / total, t.right / t.judged) for t in rated])

    def _thresholds(self) -> Iterator[_Threshold]:
        rows, judged, right = 0, 0.0, 0.0
        for step, count in sorted(self._rows_at.items(), reverse=True):
            rows += count
            if self.is_fitted and not self.judged:
                judged, right = rows, right + count * step / _STEPS
            elif self.judged and not self._judged_at[step]:
                continue  # Only a known answer can set a threshold.
            else:
                judged, right = judged + self._judged_at[step], right + self._right_at[step]
            yield _Threshold(step / _STEPS, rows, judged, right)

    def _labels(self, value: Any) -> set[str] | None:
        """The labels of the options in `value`, or None if it has something else."""
        return (
            self._matcher.find_answer(value, self._multiple) if self.options else {as_text(value)}
        )

    def _judge(self, given: set[str], gold: Any) -> bool:
        self.judged += 1
        if self.options:
            self._given.update(given)
        if (truth := self._labels(gold)) is None:
            self._unmatched += 1
            _add(self._strangers, label(gold).strip()[:_KEPT_CHARACTERS])
            return False
        if self.options:
            self._known.update(truth)
            self._hits.update(truth & given)
        wanted, answer = _joined(truth), _joined(given)
        _add(self._golds, wanted[:_KEPT_CHARACTERS])
        is_right = truth == given or (not self.options and _means(wanted) == _means(answer))
        self._right += is_right
        if not is_right:
            _add(self._confusions, (wanted[:_KEPT_CHARACTERS], answer[:_KEPT_CHARACTERS]))
        return is_right


def _means(text: str) -> Any:
    """Equal for spellings of one text, one number or one JSON object."""
    try:
        fields = json.loads(text) if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        fields = None
    return loose_value(text) if fields is None else {k: _means(as_text(fields[k])) for k in fields}


def _joined(labels: set[str]) -> str:
    return ", ".join(sorted(labels))


def _ratio(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _add(counter: Counter[Any], key: Any) -> None:
    if key in counter or len(counter) < _MOST_COUNTED:
        counter[key] += 1
