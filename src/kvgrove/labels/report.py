"""`report`: what a run's rows say about whether to trust them. It keeps counts, and no rows."""

from __future__ import annotations

import html
import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvgrove.calls.scores import LOW_MASS
from kvgrove.checks import refuse
from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import counted
from kvgrove.labels.gold import Matcher, label, loose_value
from kvgrove.labels.records import is_missing, no_column
from kvgrove.labels.row import Row, checked_rows
from kvgrove.labels.templates.parse import Choice, Slot

_WIDTH = 100
_MOST_VALUES, _MOST_EXAMPLES = 8, 3  # Shown for a slot.
_MOST_COUNTED = 20_000  # Distinct values in one count. Free text has no end of them.
_KEPT_CHARACTERS = 200
_NEARLY_ALL, _FEWEST_ROWS = 0.9, 10


class _Table(NamedTuple):
    """Cells under a header. Only the last column may hold long text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class _Title(str):
    pass


class Report:
    """A summary of rows for people, as text or in a notebook. `accuracy` is for programs."""

    def __init__(
        self,
        slots: Sequence[Slot],
        gold: Mapping[str, Any] | None = None,
        *,
        flags: bool = False,
        first: int = 0,
    ) -> None:
        """Rows are numbered from `first`. With `flags`, advice is in the commands' words."""
        self._gold, self._flags, self._first = dict(gold or {}), flags, first
        self._tallies = {slot.name: _Tally(slot) for slot in slots}
        for name in self._gold:
            if name not in self._tallies:
                raise InvalidRequest(
                    f"gold names {name!r}, which is no slot or question. "
                    f"There are: {', '.join(map(repr, self._tallies)) or 'none'}."
                )
        self._rows = self._failed = 0

    @property
    def accuracy(self) -> dict[str, float]:
        """For each slot in `gold`, the share that is right of the rows that have a gold value."""
        return {name: self._tallies[name].accuracy for name in self._gold}

    def add(self, row: Row, record: Any = None) -> None:
        """Count a row. Its gold values are in `record`, or else in its own."""
        record = row.record if record is None else record
        if row.error is not None:
            self._count({}, {}, record, None)
            return
        probs = {name: scores.probs[scores.best] for name, scores in row.scores.items()}
        self._count(row.values, probs, record, row._schema.shown)
        for name, scores in row.scores.items():
            self._tallies[name].low_mass += scores.mass < LOW_MASS
        for name in row.cut:
            self._tallies[name].cut += 1

    def add_written(
        self, values: Mapping[str, Any], probs: Mapping[str, float], record: Any
    ) -> None:
        """Count a row that was read back from a file. One that failed has no values, or None."""
        known = {name: value for name, value in values.items() if value is not None}
        self._count(known, probs, record, None)

    def __str__(self) -> str:
        lines: list[str] = []
        for block in self._blocks():
            if isinstance(block, _Table):
                lines += _aligned(block)
            elif isinstance(block, _Title):
                lines += ["", block]
            else:
                indent = "  " if lines else ""
                lines += textwrap.wrap(
                    block, _WIDTH, initial_indent=indent, subsequent_indent=indent
                )
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: Iterable[str]) -> str:
            each = (f'<{tag} style="text-align:left">{html.escape(t)}</{tag}>' for t in texts)
            return f"<tr>{''.join(each)}</tr>"

        parts = []
        for block in self._blocks():
            if isinstance(block, _Table):
                rows = "".join(cells("td", row) for row in block.rows)
                parts.append(f"<table>{cells('th', block.header)}{rows}</table>")
            else:
                tag = "h4" if isinstance(block, _Title) else "p"
                parts.append(f"<{tag}>{html.escape(block)}</{tag}>")
        # Notebooks would set the text between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _count(
        self,
        values: Mapping[str, Any],
        probs: Mapping[str, float],
        record: Any,
        shown: Sequence[Any] | None,
    ) -> None:
        number = self._first + self._rows
        self._rows += 1
        self._failed += bool(self._tallies) and not values
        for name, value in values.items():
            tally = self._tallies[name]
            text = tally.count(value)
            if name in probs and tally.is_unsure(probs[name]):
                tally.note_unsure(probs[name], number, text, self._excerpt(record, shown))
            if name in self._gold:
                columns = record if isinstance(record, Mapping) else {}
                if (column := self._gold[name]) not in columns:
                    raise no_column(column, columns, f" for the gold of {name!r}, in row {number}")
                tally.judge(text, columns[column])

    def _excerpt(self, record: Any, shown: Sequence[Any] | None) -> str:
        """The start of what the model saw of a record."""
        cells = [record]
        if isinstance(record, Mapping):
            names = [name for name in shown or () if name in record]
            cells = [record[n] for n in names or record if names or n not in self._gold.values()]
        return " | ".join(str(cell)[:_WIDTH] for cell in cells if not is_missing(cell))[:_WIDTH]

    def _blocks(self) -> Iterator[str | _Table]:
        failed = f", of which {self._failed:,} failed and are left out" if self._failed else ""
        yield counted(self._rows, "row") + failed
        for name, tally in self._tallies.items():
            if tally.rows:
                yield _Title(_short(name, _WIDTH))
                yield from tally.spread()
                yield from tally.doubts("--calibrate" if self._flags else "calibrate=True")
                if name in self._gold:
                    yield from tally.verdict(_short(str(self._gold[name])))
                yield from tally.least_sure()


def report(rows: Iterable[Row], gold: Mapping[str, Any] | None = None) -> Report:
    """Sum up the rows of `ask` or `fill`: each slot's values, and its least sure rows.

    `gold` maps a slot to the column of its known answers, and adds accuracy and confusions.
    """
    if gold is not None and not isinstance(gold, Mapping):
        raise refuse("gold", gold, 'a dict from slot to column, such as {"team": "true_team"}')
    summary = None
    for row in checked_rows(rows):
        if summary is None:
            summary, shown = Report(row._schema.slots, gold), row._schema.shown
        summary.add(row)
    if summary is None:
        return Report(())
    if seen := [column for column in (gold or {}).values() if shown is None or column in shown]:
        warnings.warn(
            f"The model was shown the gold column {seen[0]!r}, so its accuracy means little. "
            "Leave it out of the template, or name the others in columns=.",
            stacklevel=2,
        )
    return summary


class _Tally:
    """The counts of one slot. Values are counted by their labels."""

    def __init__(self, slot: Slot) -> None:
        self._options = slot.options if isinstance(slot, Choice) else ()
        self._is_numeric = isinstance(slot, Choice) and slot.is_numeric
        self._matcher = Matcher(self._options)
        self.rows = self.low_mass = self.cut = 0
        self._values = Counter(dict.fromkeys(map(label, self._options), 0))
        self._unsure: list[tuple[float, int, str, str]] = []
        self._judged = self._right = self._unmatched = 0
        self._golds: Counter[str] = Counter()
        self._strangers: Counter[str] = Counter()  # Gold values that match no option.
        self._confusions: Counter[tuple[str, str]] = Counter()

    @property
    def accuracy(self) -> float:
        return self._right / self._judged if self._judged else math.nan

    def count(self, value: Any) -> str:
        """Count a value, and return its label."""
        text = self._matcher.find(value) or label(value)
        self.rows += 1
        _add(self._values, text if self._options else text[:_KEPT_CHARACTERS])
        return text

    def is_unsure(self, prob: float) -> bool:
        return len(self._unsure) < _MOST_EXAMPLES or prob < self._unsure[-1][0]

    def note_unsure(self, prob: float, number: int, value: str, excerpt: str) -> None:
        self._unsure = sorted([*self._unsure, (prob, number, value, excerpt)])[:_MOST_EXAMPLES]

    def judge(self, answer: str, gold: Any) -> None:
        if is_missing(gold) or not (text := label(gold).strip()):
            return
        self._judged += 1
        truth = self._matcher.find(gold) if self._options else text
        if truth is None:
            self._unmatched += 1
            _add(self._strangers, text[:_KEPT_CHARACTERS])
            return
        _add(self._golds, truth[:_KEPT_CHARACTERS])
        if truth == answer or (not self._options and loose_value(truth) == loose_value(answer)):
            self._right += 1
        else:
            _add(self._confusions, (truth[:_KEPT_CHARACTERS], answer[:_KEPT_CHARACTERS]))

    def spread(self) -> Iterator[str | _Table]:
        shown = self._values.most_common(_MOST_VALUES if self._options else _MOST_EXAMPLES)
        if self._is_numeric and len(self._values) <= _MOST_VALUES + _MOST_EXAMPLES:
            shown = list(self._values.items())  # A scale reads best whole, and in its order.
        lines = [(f"{n:,}", f"{n / self.rows:.0%}", _short(text, _WIDTH)) for text, n in shown]
        if rest := self.rows - sum(n for _, n in shown):
            lines.append((f"{rest:,}", f"{rest / self.rows:.0%}", "(other values)"))
        yield _Table(("rows", "share", "value"), lines)

    def doubts(self, calibrate: str) -> Iterator[str]:
        value, most = self._values.most_common(1)[0]
        is_stuck = self.rows >= _FEWEST_ROWS and most >= _NEARLY_ALL * self.rows
        if is_stuck and len(self._options) != 1:
            share = (
                f"All {most:,}" if most == self.rows else f"Nearly all, {most:,} of {self.rows:,}"
            )
            remedy = f"{calibrate}, " if self._options else ""
            yield (
                f"{share} rows got the same value, '{_short(value)}'. Unless that is right, the "
                f"model is not telling rows apart: try {remedy}clearer wording or a larger model."
            )
        if self.low_mass:
            yield (
                f"In {counted(self.low_mass, 'row')} the options had under {LOW_MASS:.0%} of the "
                "probability: the model wanted to write something else."
            )
        if self.cut:
            yield f"In {counted(self.cut, 'row')} the text was cut at its token limit."

    def verdict(self, column: str) -> Iterator[str | _Table]:
        if without := self.rows - self._judged:
            yield f"Left out for an empty '{column}': {counted(without, 'row')}."
        if not self._judged:
            return
        # Wilson's interval, which stays honest for few rows and near 0 or 1.
        n, z = self._judged, 1.96
        middle = (self._right + z * z / 2) / (n + z * z)
        half = z * math.sqrt(self._right * (n - self._right) / n + z * z / 4) / (n + z * z)
        text = (
            f"Accuracy {self.accuracy:.1%}, {self._right:,} of {n:,} "
            f"(95% interval {max(middle - half, 0):.0%} to {middle + half:.0%})."
        )
        for value, most in self._golds.most_common(1):
            text += f" Always answering '{_short(value)}' gives {most / n:.1%}."
        yield text
        if self._unmatched:
            named = [f"'{_short(t)}' ({n:,})" for t, n in self._strangers.most_common(_MOST_VALUES)]
            more = ", ..." if len(self._strangers) > _MOST_VALUES else ""
            yield (
                f"In {counted(self._unmatched, 'row')} '{column}' matches no option, which "
                f"counts as wrong: {', '.join(named)}{more}."
            )
        if self._confusions:
            pairs = self._confusions.most_common(_MOST_VALUES)
            lines = [(f"{n:,}", _short(truth), _short(answer)) for (truth, answer), n in pairs]
            yield _Table(("confused", "gold", "answered"), lines)

    def least_sure(self) -> Iterator[_Table]:
        if self._unsure:
            lines = [
                (f"row {number}", f"{prob:.2f}", _short(value), _short(excerpt, _WIDTH))
                for prob, number, value, excerpt in self._unsure
            ]
            yield _Table(("least sure", "prob", "value", "text"), lines)


def _add(counter: Counter[Any], key: Any) -> None:
    if key in counter or len(counter) < _MOST_COUNTED:
        counter[key] += 1


def _aligned(table: _Table) -> list[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [_cut(f"  {line}", _WIDTH) for line in lines]


def _short(text: str, width: int = 30) -> str:
    """The start of a text on one line, without characters that a terminal would obey."""
    line = " ".join(text[: 2 * _WIDTH].split())
    return _cut("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), width) or "(empty)"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
