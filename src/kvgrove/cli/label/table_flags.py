"""The arguments and flags that `kvgrove fill` and `ask` share."""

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
class TableFlags:
    output: Path | None = None
    resume: bool = False
    overwrite: bool = False
    keep_going: bool = False
    limit: int | None = None
    calibrate: bool = False
    gold: Sequence[str] = ()
    all_probs: bool = False
    encoding: str | None = None
    header_line: int | None = None
    as_json: bool = False


def _collect(given: dict[str, Any]) -> TableFlags:
    flags = TableFlags(**given)
    if flags.output is None and flags.resume:
        raise InvalidRequest("--resume needs the file to continue. Name it with -o.")
    for name, number in (("--limit", flags.limit), ("--header-line", flags.header_line)):
        if number is not None and number < 1:
            raise InvalidRequest(f"{name} must be at least 1, not {number}.")
    return flags


table_flags = flag_group(
    "table",
    [
        flag("output", Path, "OUT", "A .csv, .tsv, .jsonl, .xlsx or .parquet.", "--output", "-o"),
        flag("resume", bool, None, "Continue an unfinished OUT.", "--resume"),
        flag("overwrite", bool, None, "Replace OUT.", "--overwrite"),
        flag("keep_going", bool, None, "Leave a bad row's new cells empty.", "--keep-going"),
        flag("limit", int, "N", "Only the first N rows."),
        flag("calibrate", bool, None, "Take out the model's bias among options.", "--calibrate"),
        flag("gold", list[str], "SLOT=COLUMN", "Report accuracy on known answers. Repeatable."),
        flag("all_probs", bool, None, "Add the probability of every option.", "--all-probs"),
        flag("encoding", str, "NAME", "Of ROWS, if not UTF-8, UTF-16 or Windows-1252."),
        flag("header_line", int, "N", "The line of ROWS that names its columns."),
        flag("as_json", bool, None, "Print JSON Lines.", "--json"),
    ],
    _collect,
)
