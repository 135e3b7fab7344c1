"""`kvgrove fill`, `ask` and `fit`. Their work is imported late, to spare the other commands."""

import sys
from pathlib import Path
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

_QUESTIONS_HELP = 'A JSON file, such as {"spam": "Is it spam?"}'
_ColumnsFlag = Annotated[
    str | None, typer.Option(metavar="A,B", help="What the model sees. Default: all columns.")
]
_InstructionsFlag = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Put this before each row.")
]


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
        str, typer.Argument(metavar="QUESTIONS", help=f"{_QUESTIONS_HELP}, or a classifier.")
    ],
    rows: RowsArgument,
    columns: _ColumnsFlag = None,
    instructions: _InstructionsFlag = None,
    overflow: Annotated[
        str, typer.Option(metavar="NAME", help="error, or truncate to keep a long row's start.")
    ] = "error",
) -> None:
    """Answer questions about each row of a file."""
    from kvgrove.cli.label.run import LabelRun
    from kvgrove.cli.label.task_files import read_questions

    task_file = read_questions(questions, rows, columns, instructions, overflow)
    named = _is_model_named(context)
    LabelRun(task_file, rows, flags, named, reading, table, replicas, sys.stdout).run()


@engine_flags(disk_by_default=True)
@input_flags
def fit(
    flags: EngineFlags,
    reading: InputFlags,
    questions: Annotated[str, typer.Argument(metavar="QUESTIONS", help=f"{_QUESTIONS_HELP}.")],
    known: Annotated[str, typer.Argument(metavar="KNOWN", help="A table with known answers.")],
    gold: Annotated[
        list[str],
        typer.Option(metavar="NAME=COLUMN", help="A question's column of answers. Repeatable."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The classifier to write.")
    ],
    columns: _ColumnsFlag = None,
    instructions: _InstructionsFlag = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
) -> None:
    """Learn from known answers, and write a classifier for ask."""
    from kvgrove.cli.label.fit import fit_classifier
    from kvgrove.cli.label.task_files import read_questions

    task_file = read_questions(questions, known, columns, instructions)
    fit_classifier(task_file, known, gold, reading, flags, output, overwrite=overwrite)


def _is_model_named(context: typer.Context) -> bool:
    source = context.get_parameter_source("model")
    return source is not None and source.name == "COMMANDLINE"
