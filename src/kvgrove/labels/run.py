"""One call of `fill` or `ask`: its checks, its calibration, its rows and its warnings."""

from collections.abc import Iterator
from contextlib import closing

from kvgrove.calls.notices import warn_once
from kvgrove.calls.progress import with_bar
from kvgrove.calls.scores import LowMassWarning
from kvgrove.checks import choice, flag
from kvgrove.labels.calibration import check_calibration_size, measure
from kvgrove.labels.form import Calibration, Form
from kvgrove.labels.low_mass import LowMassCount
from kvgrove.labels.records import Records
from kvgrove.labels.row import Row
from kvgrove.labels.window import Window


def run_form(
    form: Form, records: Records, *, calibrate: bool, on_error: str, progress: bool
) -> Iterator[Row]:
    """Check the arguments now. Records are read, and rows computed, as the rows are taken."""
    raises = choice("on_error", on_error, ("raise", "record")) == "raise"
    shows_bar = flag("progress", progress)
    if records.columns is not None:
        form.check_columns(records.columns)
    count = check_calibration_size(records.length) if flag("calibrate", calibrate) else 0

    def run() -> Iterator[Row]:
        calibration = measure(form, records.items, count, shows_bar) if count else {}
        results = rows(form, records, calibration, raises=raises)
        yield from with_bar(results, records.length, "row") if shows_bar else results

    return run()


def rows(
    form: Form, records: Records, calibration: Calibration, *, raises: bool = False
) -> Iterator[Row]:
    """A row for each record. If it `raises`, the first bad row ends it."""

    def say(name: str, message: str) -> None:
        warn_once(form.instance, message, LowMassWarning, topic=name)

    low = LowMassCount(form.schema.slots, records.length, say)
    with closing(Window(form, calibration).drafts(records.items)) as drafts:
        for index, draft in enumerate(drafts):
            if draft.error and raises:
                low.warn(is_all=False)
                raise type(draft.error)(f"Record {index}: {draft.error}")
            low.count(draft.warnings)
            yield draft.row(form.schema)
    low.warn(is_all=True)
