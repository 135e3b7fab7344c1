"""One call of `fill` or `ask`: its checks, its calibration, its rows and its warnings."""

from collections.abc import Iterator
from contextlib import closing
from itertools import count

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
    size = check_calibration_size(records.length) if flag("calibrate", calibrate) else 0

    def run() -> Iterator[Row]:
        calibration = measure(form, records.items, size, shows_bar) if size else {}
        results = rows(form, records, calibration, raises=raises)
        yield from with_bar(results, records.length, "row") if shows_bar else results

    return run()


def rows(
    form: Form, records: Records, calibration: Calibration, *, raises: bool = False
) -> Iterator[Row]:
    """Yield a row for each record. With `raises`, the first bad row raises its error."""

    def say(name: str, message: str) -> None:
        warn_once(form.instance, message, LowMassWarning, topic=name)

    schema, labels = form.schema, records.pandas_index
    if labels is not None:
        schema = schema._replace(index_names=tuple(labels.names))
    low = LowMassCount(form.schema.slots, records.length, say)
    with closing(Window(form, calibration).drafts(records.items)) as drafts:
        for draft, index in zip(drafts, count() if labels is None else labels, strict=False):
            if draft.error and raises:
                low.warn(is_all=False)
                raise type(draft.error)(f"Record {index!r}: {draft.error}")
            low.count(draft.warnings, index)
            yield draft.row(schema, index)
    low.warn(is_all=True)
