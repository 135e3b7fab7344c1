"""What a run of `kvgrove fill` or `ask` has done: its progress, its speed and its report."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvgrove import Row
from kvgrove.cli.label.engines import Filler
from kvgrove.cli.status import Pace, duration, reused
from kvgrove.labels.cells import as_text, counted
from kvgrove.labels.report import Report
from kvgrove.labels.templates.parse import Slot
from kvgrove.tables.records import Record


class RunCounts:
    """Counts the rows of a run. `report` and `failed` also cover the runs that it resumes."""

    def __init__(self, slots: Sequence[Slot], gold: Mapping[str, str], total: int) -> None:
        self.report = Report(slots, gold, flags=True, first=1)
        self._names, self._gold, self._total = [slot.name for slot in slots], gold, total
        self._pace = Pace()
        self._cached_tokens = self._all_tokens = 0
        self._speed = ""  # Rows come in bursts, so it is measured when one comes.
        self.earlier = self.filled = self.failed = 0

    def count_earlier(self, record: Record, cells: Mapping[str, Any], failed: bool) -> None:
        """Count a row that was read back from the output."""
        self.earlier += 1
        is_blank = not any(map(as_text, cells.values()))
        has_no_subject = bool(record.values) and not any(map(str.strip, record.values.values()))
        probs = {name: cells[f"{name}_prob"] for name in self._names if f"{name}_prob" in cells}
        # Formats 1 and 2 of `OUT.resume` note no failures, but a missing probability shows one.
        failed = is_blank and (failed or (bool(probs) and not has_no_subject))
        self.failed += failed
        is_empty = is_blank and has_no_subject and not failed
        values = {} if failed or is_empty else {name: cells[name] for name in self._names}
        known = {name: float(prob) for name, prob in probs.items() if _is_probability(prob)}
        self.report.add_written(values, known, self._for_report(record), is_empty)

    def start(self) -> None:
        self._pace = Pace()

    def count(self, record: Record, row: Row, filler: Filler) -> None:
        if not self.filled:
            self._pace.leave_out(filler.start_seconds())
        self.filled += 1
        self.failed += row.error is not None
        self._cached_tokens, computed = filler.tokens()
        self._all_tokens = self._cached_tokens + computed
        share = self._cached_tokens / max(self._all_tokens, 1)
        self._speed = f"{self._pace.rate(self.filled)} rows/s, {share:.0%} reused"
        self.report.add(row, self._for_report(record))

    def progress(self, filler: Filler) -> tuple[str, int, int]:
        done, detail = self.earlier + self.filled, self._speed or filler.before_first_row()
        return f"{done:,}/{self._total:,} rows, {detail}", done, self._total

    def summary(self) -> str:
        earlier = f" after {self.earlier:,} done earlier" if self.earlier else ""
        if not self.filled:
            return f"0 rows{earlier}"
        return (
            f"{counted(self.filled, 'row')} in {duration(self._pace.seconds())}{earlier}, "
            f"{self._pace.rate(self.filled)} rows/s; "
            f"{reused(self._cached_tokens, self._all_tokens)}"
        )

    def _for_report(self, record: Record) -> dict[str, str]:
        gold = {column: as_text(record.cells.get(column)) for column in self._gold.values()}
        return record.values | gold


def _is_probability(cell: Any) -> bool:
    try:
        return 0 <= float(cell) <= 1
    except (TypeError, ValueError):
        return False
