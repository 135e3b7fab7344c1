"""What a run of `kvgrove fill` or `ask` has done: its progress, its speed and its report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvgrove import Row
from kvgrove.cli.status import Pace, duration, reused
from kvgrove.labels.cells import as_text, counted
from kvgrove.labels.report import Report
from kvgrove.labels.templates.parse import Slot
from kvgrove.tables.records import Record


class Tally:
    """Counts the rows of this run. Its `report` also covers those of the runs that it resumes."""

    def __init__(self, slots: Sequence[Slot], gold: Mapping[str, str], total: int) -> None:
        self.report = Report(slots, gold, flags=True, first=1)
        self._names, self._gold, self._total = [slot.name for slot in slots], gold, total
        self._pace = Pace()
        self._prompt_tokens = self._cached_tokens = 0
        self._speed = ""  # Rows come in bursts, so it is taken as they do and not by the clock.
        self.earlier = self.filled = self.failed = 0

    def count_earlier(self, record: Record, cells: Mapping[str, Any]) -> None:
        self.earlier += 1
        values = {name: cells[name] for name in self._names if any(map(as_text, cells.values()))}
        probs = {name: cells.get(f"{name}_prob", "") for name in values}
        known = {name: float(prob) for name, prob in probs.items() if _is_number(prob)}
        self.report.add_written(values, known, self._for_report(record))

    def start(self) -> None:
        self._pace = Pace()

    def count(self, record: Record, row: Row, start_seconds: float) -> None:
        if not self.filled:
            self._pace.leave_out(start_seconds)
        self.filled += 1
        self.failed += row.error is not None
        self._prompt_tokens += row.prompt_tokens
        self._cached_tokens += row.cached_tokens
        share = self._cached_tokens / max(self._prompt_tokens, 1)
        self._speed = f"{self._pace.rate(self.filled)} rows/s, {share:.0%} reused"
        self.report.add(row, self._for_report(record))

    def progress(self, before_first_row: Callable[[], str]) -> tuple[str, int, int]:
        done, detail = self.earlier + self.filled, self._speed or before_first_row()
        return f"{done:,}/{self._total:,} rows, {detail}", done, self._total

    def summary(self) -> str:
        earlier = f" after {self.earlier:,} done earlier" if self.earlier else ""
        if not self.filled:
            return f"0 rows{earlier}"
        return (
            f"{counted(self.filled, 'row')} in {duration(self._pace.seconds())}{earlier}, "
            f"{self._pace.rate(self.filled)} rows/s; "
            f"{reused(self._cached_tokens, self._prompt_tokens)}"
        )

    def _for_report(self, record: Record) -> dict[str, str]:
        gold = {column: as_text(record.cells.get(column)) for column in self._gold.values()}
        return record.values | gold


def _is_number(cell: Any) -> bool:
    try:
        return 0 <= float(cell) <= 1
    except (TypeError, ValueError):
        return False
