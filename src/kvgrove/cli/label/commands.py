"""`kvgrove fill` and `kvgrove ask`. Their work is imported late, to spare the other commands."""

import sys
from typing import Annotated

import typer

from kvgrove.cli.label.table_flags import (
    InputFlags,
    RowsArgument,
    TableFlags,
    input_flags,
    table_flags,
)
from kvgrove.cli.options import EngineFlags, engine_flags
from kvgrove.cli.replica_flags import replica_flags
from kvgrove.cluster.shares import Replicas


@engine_flags(disk_by_default=True)
@input_flags
@table_flags
@replica_flags
def fill(
    context: typer.Context,
    flags: EngineFlags,
    reading: InputFlags,
    table: TableFlags,
    replicas: Replicas | None,
    template: Annotated[
        str, typer.Argument(metavar="TEMPLATE", help="A text file, or a .json file of messages.")
    ],
    rows: RowsArgument,
) -> None:
    """Fill a template's slots for each row of a file."""
    from kvgrove.cli.label.run import LabelRun
    from kvgrove.cli.label.task_files import read_template

    task_file, named = read_template(template, rows), _is_model_named(context)
    LabelRun(task_file, rows, flags, named, reading, table, replicas, sys.stdout).run()


@engine_flags(disk_by_default=True)
@input_flags
@table_flags
@replica_flags
def ask(
    context: typer.Context,
    flags: EngineFlags,
    reading: InputFlags,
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
    from kvgrove.cli.label.run import LabelRun
    from kvgrove.cli.label.task_files import read_questions

    task_file = read_questions(questions, rows, columns, instructions)
    named = _is_model_named(context)
    LabelRun(task_file, rows, flags, named, reading, table, replicas, sys.stdout).run()


def _is_model_named(context: typer.Context) -> bool:
    source = context.get_parameter_source("model")
    return source is not None and source.name == "COMMANDLINE"
