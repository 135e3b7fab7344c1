"""`report`: what a run's rows say about whether to trust them, and which of them to check."""

from __future__ import annotations

import heapq
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvgrove.calls.context import Context
from kvgrove.calls.scores import LOW_MASS
from kvgrove.checks import choice, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text, counted
from kvgrove.labels.columns import value_prob
from kvgrove.labels.frames import to_frame
from kvgrove.labels.gold import check_gold
from kvgrove.labels.records import as_frame, no_column
from kvgrove.labels.report_counts import SlotCounts
from kvgrove.labels.report_layout import WIDTH, Block, Grid, Title, as_html, as_lines, short
from kvgrove.labels.row import Row, Schema, checked_rows
from kvgrove.labels.templates.parse import Slot

_MOST_SHOWN, _MOST_KEPT = 3, 10_000  # Of a slot's least sure rows: as text, and for a frame.


class _Doubt(NamedTuple):
    """A row among a slot's least sure. The smallest is the surest, and of equals the latest."""

    minus_prob: float
    minus_position: int
    value: str
    row: Row


class Report:
    """A summary of rows, as text or in a notebook. It keeps counts, and the least sure rows."""

    def __init__(
        self,
        slots: Sequence[Slot],
        gold: Mapping[str, Any] | None = None,
        *,
        flags: bool = False,
        first: int = 0,
    ) -> None:
        """With `flags`, it is a command's: it names flags, and numbers the rows from `first`."""
        self._gold, self._flags, self._first = dict(gold or {}), flags, first
        self._slot_named = {slot.name: slot for slot in slots}
        check_gold(self._gold, self._slot_named)
        self._counts = {slot.name: SlotCounts(slot) for slot in slots}
        self._doubts: dict[str, list[_Doubt]] = {slot.name: [] for slot in slots}  # Heaps.
        self._rows = self._failed = self._empty = self._truncated = 0

    @property
    def accuracy(self) -> dict[str, float]:
        """For each slot in `gold`, the share that is right of the rows that have a gold value."""
        return {name: self._counts[name].accuracy for name in self._gold}

    def least_sure(self, count: int = 50, name: str | None = None, *, like: Any = None) -> Any:
        """A frame of the `count` rows to check first, with the input's index.

        Rows are ranked by their probability for the slot `name`, or else by their lowest one.
        The frame is that of `to_frame`, in pandas unless `like` is a frame of another kind.
        """
        count = whole_number("count", count)
        names = self._doubts if name is None else [choice("name", name, list(self._doubts))]
        if count > _MOST_KEPT and self._rows > _MOST_KEPT:
            raise InvalidRequest(
                f"A report keeps the {_MOST_KEPT:,} least sure rows. For more, sort to_frame(rows)."
            )
        doubts = sorted((d for n in names for d in self._doubts[n]), key=_rank, reverse=True)
        rows = list({doubt.minus_position: doubt.row for doubt in doubts}.values())[:count]
        frame = as_frame(like)  # To `to_frame`, an empty frame only names the kind.
        return to_frame(rows, frame.head(0).to_native() if hasattr(frame, "head") else like)

    def add(self, row: Row, record: Any = None) -> None:
        """Count a row. Its gold values are in `record`, or else in its own."""
        for name in row._schema.fitted:
            self._counts[name].is_fitted = True
        probs = {}
        if row.error is None:
            for name, scores in row.scores.items():
                probs[name] = value_prob(self._slot_named[name], scores)
                self._counts[name].low_mass += scores.mass < LOW_MASS
            for name in row.cut:
                if name in self._counts and name not in probs:
                    self._counts[name].cut += 1
                else:
                    self._truncated += 1
        self._count(row, row.record if record is None else record, probs)

    def add_written(
        self,
        values: Mapping[str, Any],
        probs: Mapping[str, float],
        record: Any,
        is_empty: bool = False,
    ) -> None:
        """Count a row that was read back from a file. One that failed has no values, or None."""
        has_values = any(value is not None for value in values.values())
        no_context: Any = None
        row = Row(dict(values) if has_values else {}, {}, "", no_context, 0, 0, is_empty=is_empty)
        self._count(replace(row, _schema=Schema(shown=None)), record, probs)

    def __str__(self) -> str:
        return as_lines(self._blocks())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def _count(self, row: Row, record: Any, probs: Mapping[str, float]) -> None:
        position = self._rows
        self._rows += 1
        if row.is_empty or row.error is not None or (self._counts and not row.values):
            self._empty += row.is_empty
            self._failed += not row.is_empty
            return
        index = self._first + position if self._flags or row.index is None else row.index
        kept = None
        for name, value in row.values.items():
            if value is None and self._counts[name].options:
                continue  # A known row that has answers for other questions only.
            text = self._counts[name].count(
                value, probs.get(name), self._gold_cell(name, record, index)
            )
            heap, most = self._doubts[name], _MOST_SHOWN if self._flags else _MOST_KEPT
            if name in probs and (len(heap) < most or -probs[name] > heap[0].minus_prob):
                kept = kept or _to_keep(row, record, index)
                push = heapq.heappush if len(heap) < most else heapq.heapreplace
                push(heap, _Doubt(-probs[name], -position, text, kept))

    def _gold_cell(self, name: str, record: Any, index: Any) -> Any:
        if name not in self._gold:
            return None
        columns = record if isinstance(record, Mapping) else {}
        if (column := self._gold[name]) not in columns:
            raise no_column(column, columns, f" for the gold of {name!r}, in row {index}")
        return columns[column]

    def _blocks(self) -> Iterator[Block]:
        yield self._heading()
        for name, counts in self._counts.items():
            if not counts.rows:
                continue
            yield Title(short(name, WIDTH))
            yield counts.spread()
            gold, fit = ("--gold", "kvgrove fit") if self._flags else ("gold=", "engine.fit")
            remedy = f", and let {fit} learn from them" if counts.options else ""
            yield from counts.doubts(f"Check some known answers with {gold}{remedy}.")
            if name in self._gold:
                yield from counts.verdict(short(str(self._gold[name])))
                yield from self._advice(name)
                yield from counts.mistakes()
            yield from counts.acceptance()
            if doubts := heapq.nlargest(_MOST_SHOWN, self._doubts[name]):
                yield Grid(("least sure", "prob", "value", "text"), [*map(self._line, doubts)])

    def _heading(self) -> str:
        failed = f", of which {self._failed:,} failed and are left out" if self._failed else ""
        parts = [counted(self._rows, "row") + failed]
        if self._empty:
            parts.append(f"{self._empty:,} had an empty subject and got no label")
        if self._truncated:
            parts.append(f"{self._truncated:,} had a long subject that was cut")
        return "; ".join(parts)

    def _advice(self, name: str) -> Iterator[str]:
        """What to do about a slot that has known answers."""
        counts, fit = self._counts[name], "kvgrove fit" if self._flags else "engine.fit"
        if counts.options and counts.accuracy < 1 and not counts.is_fitted:
            yield f"To do better, let {fit} learn from about 100 known answers."

    def _line(self, doubt: _Doubt) -> tuple[str, ...]:
        """A least sure row, with the start of what the model saw of it."""
        record, shown = doubt.row.record, doubt.row._schema.shown
        cells = [record]
        if isinstance(record, Mapping):
            names = [name for name in shown or () if name in record]
            cells = [record[n] for n in names or record if names or n not in self._gold.values()]
        excerpt = " | ".join(text[:WIDTH] for cell in cells if (text := as_text(cell)))
        place, prob = short(f"row {doubt.row.index}"), f"{-doubt.minus_prob:.2f}"
        return place, prob, short(doubt.value), short(excerpt, WIDTH)


def report(rows: Iterable[Row], gold: Mapping[str, Any] | None = None) -> Report:
    """Sum up the rows of `ask` or `fill`: each slot's values, and its least sure rows.

    `gold` maps a slot to the column of its known answers. That adds the accuracy, each option's
    precision and recall, and how many rows could be accepted unseen.
    """
    if gold is not None:
        check_gold(gold)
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


def _rank(doubt: _Doubt) -> tuple[float, int]:
    return doubt.minus_prob, doubt.minus_position


def _to_keep(row: Row, record: Any, index: Any) -> Row:
    """A copy of the row without its prompt, whose `index` will label it in a frame."""
    schema = row._schema._replace(index_names=row._schema.index_names or (None,))
    no_context: Any = None
    record = record.text if isinstance(record, Context) else record
    return replace(row, text="", context=no_context, record=record, index=index, _schema=schema)
