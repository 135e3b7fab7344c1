"""Turns a record into the text that the model reads, and shortens a text that is too long."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kvgrove.calls.context import Context
from kvgrove.checks import refuse
from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text, is_missing
from kvgrove.labels.records import no_column
from kvgrove.labels.templates.parse import Slot
from kvgrove.runtime.instance import Instance
from kvgrove.text.marked import Marked
from kvgrove.text.tokenizer import check_text


def subject_text(instance: Instance, record: Any, columns: Sequence[Any] | None) -> str:
    """Return what the model reads of a subject, or "" if the subject is blank.

    A text or a single column stands alone. Several columns become lines of `name: value`.
    """
    if isinstance(record, Mapping):
        check_subject_columns(record, columns, ())
        cells = {
            name: cell_text(record[name], f"The column {name!r}") for name in columns or record
        }
    elif not isinstance(record, str | Context) and not is_missing(record):
        raise refuse("A subject", record, "a text, a Context or a mapping such as a dict")
    elif columns and not is_missing(record):
        raise InvalidRequest("columns names parts of a record, but the subject is a text.")
    else:
        cells = {"": cell_text(record, "The subject")}
    if not any(map(str.strip, cells.values())):
        return ""
    return "\n".join(text if len(cells) == 1 else f"{name}: {text}" for name, text in cells.items())


def check_subject_columns(
    columns: Collection[Any], wanted: Sequence[Any] | None, slots: Iterable[Slot]
) -> None:
    """Refuse `columns` that lack a `wanted` one, or that have the name of a question."""
    for slot in slots:
        if slot.name in columns:
            raise InvalidRequest(f"The {slot.place} is named like a column. Rename one of them.")
    for name in wanted or ():
        if name not in columns:
            raise no_column(name, columns)
    if not columns:
        raise InvalidRequest("The record has no columns, so there is nothing to ask about.")


def cell_text(value: Any, place: str) -> str:
    """Spell a value for the model. The message of an error begins with `place`."""
    if isinstance(value, bytes | bytearray):
        raise InvalidRequest(f"{place} holds bytes. Decode them first.")
    text = value.text if isinstance(value, Context) else as_text(value)
    check_text(text)
    return text


def truncated(head: Context, text: str, most_tokens: int) -> str:
    """Return the longest start of `text` that fits after `head` in `most_tokens` tokens."""

    def is_too_long(length: int) -> bool:
        start = text[:length]
        if head._instance.tokenizer.exceeds(start, most_tokens):  # It is quick on a huge text.
            return True
        return len(head + Marked.whole(start)) > most_tokens

    if not is_too_long(len(text)):
        return text
    return text[: bisect_left(range(1, len(text)), True, key=is_too_long)]
