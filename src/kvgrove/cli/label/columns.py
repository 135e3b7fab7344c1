"""Which columns of a table hold known answers, and which ones the model is asked about."""

from collections.abc import Mapping, Sequence

from kvgrove.cli.status import note
from kvgrove.errors import InvalidRequest
from kvgrove.frontend import Task
from kvgrove.tables.columns import find_column, require_columns
from kvgrove.tables.records import InputTable


def gold_columns(flags: Sequence[str], task: Task, table: InputTable, name: str) -> dict[str, str]:
    """Read `--gold`. Returns the column of known answers for each slot, as the file spells it."""
    gold, slots = {}, [slot.name for slot in task.slots]
    for given in flags:
        slot, _, column = map(str.strip, given.partition("="))
        if slot not in slots or slot in gold or not column:
            raise InvalidRequest(
                f"--gold {given!r} must be SLOT=COLUMN, at most once for each of "
                f"{', '.join(map(repr, slots))}."
            )
        require_columns([column], table.columns, f"--gold {given}: {name}")
        gold[slot] = find_column(column, table.columns, name) or column
    return gold


def subject_columns(
    wanted: Sequence[str] | None, gold: Mapping[str, str], table: InputTable, name: str
) -> list[str]:
    """Return the columns that questions are about: the `wanted` ones or all, but no gold one."""
    given = table.data_columns if wanted is None else wanted
    shown = [column for column in given if not is_gold(column, gold, table)]
    if not shown and table.count:
        raise InvalidRequest(f"{name} has no column to ask about but the gold.")
    if len(shown) > 1 if wanted is None else len(shown) < len(wanted):
        note(f"The model sees {', '.join(map(repr, shown))}. Choose with --columns.")
    return shown


def is_gold(column: str, gold: Mapping[str, str], table: InputTable) -> bool:
    return find_column(column, table.columns, "") in gold.values()
