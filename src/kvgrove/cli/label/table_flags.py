"""The arguments and flags that the commands for tables share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from kvgrove.cli.options import flag, flag_group
from kvgrove.errors import InvalidRequest

RowsArgument = Annotated[
    str,
    typer.Argument(
        metavar="ROWS", help="CSV, TSV, JSON, JSON Lines, .xlsx or .parquet; - is stdin."
    ),
]


@dataclass(frozen=True)
class InputFlags:
    """How to read the table. These are keywords of `open_records`."""

    encoding: str | None = None
    header_line: int | None = None
    quotes: bool | None = None


@dataclass(frozen=True)
class TableFlags:
    """Which rows `fill` and `ask` label, and what they write."""

    output: Path | None = None
    resume: bool = False
    overwrite: bool = False
    keep_going: bool = False
    limit: int | None = None
    calibrate: bool = False
    gold: Sequence[str] = ()
    all_probs: bool = False
    as_json: bool = False


def _collect(given: dict[str, Any]) -> TableFlags:
    flags = TableFlags(**given)
    if flags.output is None and flags.resume:
        raise InvalidRequest("--resume needs the file to continue. Name it with -o.")
    return flags


input_flags = flag_group(
    "reading",
    [
        flag("encoding", str, "NAME", "Of the table, if not UTF-8, UTF-16 or Windows-1252."),
        flag("header_line", int, "N", "The line of the table that names its columns.", min=1),
        flag("quotes", bool, None, "Whether quotes enclose cells, or are ordinary text."),
    ],
    lambda given: InputFlags(**given),
)

table_flags = flag_group(
    "table",
    [
        flag("output", Path, "OUT", "A .csv, .tsv, .jsonl, .xlsx or .parquet.", "--output", "-o"),
        flag("resume", bool, None, "Continue an unfinished OUT.", "--resume"),
        flag("overwrite", bool, None, "Replace OUT.", "--overwrite"),
        flag("keep_going", bool, None, "Leave a bad row's new cells empty.", "--keep-going"),
        flag("limit", int, "N", "Only the first N rows.", min=1),
        flag("calibrate", bool, None, "Take out the model's bias among options.", "--calibrate"),
        flag("gold", list[str], "SLOT=COLUMN", "Report accuracy on known answers. Repeatable."),
        flag("all_probs", bool, None, "Add the probability of every option.", "--all-probs"),
        flag("as_json", bool, None, "Print JSON Lines.", "--json"),
    ],
    _collect,
)
