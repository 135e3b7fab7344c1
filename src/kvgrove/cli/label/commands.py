"""`kvgrove fill` and `kvgrove ask`. Their work is imported late, to spare the other commands."""

import sys
from typing import Annotated

import typer

from kvgrove.cli.label.table_flags import RowsArgument, TableFlags, table_flags
from kvgrove.cli.options import EngineFlags, engine_flags
from kvgrove.cli.replica_flags import replica_flags
from kvgrove.cluster.shares import Replicas


@engine_flags(disk_by_default=True)
@table_flags
@replica_flags
def fill(
    flags: EngineFlags,
    table: TableFlags,
    replicas: Replicas | None,
    template: Annotated[
        str, typer.Argument(metavar="TEMPLATE", help="A text file, or a .json file of messages.")
    ],
    rows: RowsArgument,
) -> None:
    """Fill a template's slots for each row of a file."""
    from kvgrove.cli.label.run import FillRun
    from kvgrove.cli.label.task_files import read_template

    FillRun(read_template(template, rows), rows, flags, table, replicas, sys.stdout).run()


@engine_flags(disk_by_default=True)
@table_flags
@replica_flags
def ask(
    flags: EngineFlags,
    table: TableFlags,
    replicas: Replicas | None,
    questions: Annotated[
        str,
        typer.Argument(metavar="QUESTIONS", help='A JSON file, such as {"spam": "Is it spam?"}.'),
    ],
    rows: RowsArgument,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B", help="What the model sees. Default: all columns.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Put this before each row.")
    ] = None,
) -> None:
    """Answer questions about each row of a file."""
    from kvgrove.cli.label.run import FillRun
    from kvgrove.cli.label.task_files import read_questions

    task_file = read_questions(questions, rows, columns, instructions)
    FillRun(task_file, rows, flags, table, replicas, sys.stdout).run()
