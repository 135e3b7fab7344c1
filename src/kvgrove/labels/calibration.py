"""Measures how much the model favours each option whatever the record, on a sample of the input."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvgrove.calls.progress import with_bar
from kvgrove.errors import InvalidRequest
from kvgrove.labels.form import Draft, Form
from kvgrove.labels.window import Window

LEAST_RECORDS, SAMPLE_SIZE = 20, 100


def check_calibration_size(count: int | None) -> int:
    """Return the number of records, if it is known and enough."""
    if count is None:
        raise InvalidRequest(
            "Calibration samples the whole input, which has no length. Give a list or a frame."
        )
    if count < LEAST_RECORDS:
        raise InvalidRequest(
            f"Calibration needs at least {LEAST_RECORDS} records, and there "
            f"{'is 1' if count == 1 else f'are {count}'}. Give more, or do not calibrate."
        )
    return count


def measure(
    form: Form, records: Iterable[Any], count: int, progress: bool = False
) -> dict[str, list[float]]:
    """Measure each option's mean logprob on a sample, without its failed and empty rows."""
    sample = list(_sample(records, check_calibration_size(count)))
    calibration: dict[str, list[float]] = {}
    for names in form.calibration_passes():
        window = Window(form, calibration, until=names[-1], start_small=False)
        drafts: Iterator[Draft] = window.drafts(sample)
        if progress:
            drafts = with_bar(drafts, len(sample), "row", "calibrating")
        scores = [draft.scores for draft in drafts if draft.error is None and not draft.is_empty]
        for name in names if scores else ():
            by_option = zip(*(each[name].logprobs.values() for each in scores), strict=True)
            calibration[name] = [_finite_mean(logprobs) for logprobs in by_option]
    return calibration


def _sample(records: Iterable[Any], count: int) -> Iterator[Any]:
    """Cut the input into equal stretches, and yield one record from each.

    The record's place in its stretch is pseudo-random, since a fixed step could meet only one class
    of an input whose classes take turns. `random()` gives the same numbers in all Python versions.
    """
    size, draw = min(count, SAMPLE_SIZE), random.Random(0).random
    edges = (count * part // size for part in range(size + 1))
    chosen = {start + int(draw() * (stop - start)) for start, stop in pairwise(edges)}
    for index, record in enumerate(records):
        if index in chosen:
            yield dict(record) if isinstance(record, Mapping) else record


def _finite_mean(logprobs: Sequence[float]) -> float:
    finite = [logprob for logprob in logprobs if math.isfinite(logprob)]
    return math.fsum(finite) / max(len(finite), 1)
