"""Match the column names of a file with the fields of a template."""

from collections.abc import Iterable, Sequence

from kvgrove.errors import InvalidRequest
from kvgrove.labels.columns import loose


def find_column(field: str, columns: Iterable[str], place: str) -> str | None:
    """Find the one column that a field means. Its exact spelling wins over any other."""
    wanted = loose(field)
    similar = [column for column in columns if loose(column) == wanted]
    matches = [column for column in similar if column == field] or similar
    if len(matches) > 1:
        raise InvalidRequest(
            f"{place}: {{{field}}} could mean any of the columns {_listed(matches)}. Rename one."
        )
    return matches[0] if matches else None


def require_columns(
    fields: Iterable[str], columns: Sequence[str], place: str, hint: str = ""
) -> None:
    """Refuse a field that no column, or more than one, stands for."""
    for field in fields:
        if find_column(field, columns, place) is None:
            raise InvalidRequest(
                f"{place} has no column {field!r}. "
                f"Its columns are: {_listed(columns) or 'none'}.{hint}"
            )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name if len(name) <= 60 else name[:57] + "...") for name in names)
