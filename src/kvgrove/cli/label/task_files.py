"""Read what `kvgrove fill` and `ask` put to each row: a template, or a file of questions."""

import csv
import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from kvgrove import Question
from kvgrove.errors import InvalidRequest
from kvgrove.frontend import AskTask, FillTask, Task
from kvgrove.labels.templates.parse import parse_options
from kvgrove.tables.text_files import STDIN, parse_json, read_json, read_text

_EXAMPLE = '{"refund": "Is it a refund?", "team": {"text": "Who?", "options": ["sales", "legal"]}}'


@dataclass(frozen=True)
class TaskFile:
    """A template or questions, and the file that they came from."""

    path: str
    task: Task
    made_from: dict[str, str]  # Hashes, for `--resume`.


def read_template(path: str, rows_path: str) -> TaskFile:
    _check_stdin(path, rows_path, "TEMPLATE")
    source: Any
    if _is_inline(path):
        source = path
    elif path.lower().endswith(".json"):
        source = read_json(path)
        if not isinstance(source, list):
            raise InvalidRequest(f'{path} must hold a list of messages, as in [{{"role": ...}}].')
    else:
        source = read_text(path)
    task = FillTask(source)
    if not task.slots:
        raise InvalidRequest(
            f"The template {path} has no slot to fill, such as {{mood:good|bad}}. "
            "TEMPLATE comes first, then ROWS."
        )
    return TaskFile(path, task, {"template": digest(source)})


def read_questions(
    path: str, rows_path: str, columns: str | None, instructions: str | None
) -> TaskFile:
    _check_stdin(path, rows_path, "QUESTIONS")
    try:
        source = parse_json(path, "QUESTIONS") if _is_inline(path) else read_json(path)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error} QUESTIONS comes first, as in {_EXAMPLE}.") from None
    if not isinstance(source, dict) or not source:
        raise InvalidRequest(f"{path} must hold questions by name, as in {_EXAMPLE}.")
    questions = {}
    for name, given in source.items():
        try:
            questions[name] = _question(given)
        except InvalidRequest as error:
            raise InvalidRequest(f"The question {name!r}: {str(error).rstrip('.')}.") from None
    made_from = {"questions": digest(source)}
    if instructions:
        made_from["--instructions"] = digest(instructions)
    names = None if columns is None else _column_names(columns)
    return TaskFile(path, AskTask(questions, instructions, names), made_from)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _question(given: object) -> Question:
    if isinstance(given, str):
        return Question(given)
    if not isinstance(given, dict):
        raise InvalidRequest('write it as a text, or as {"text": "...", "options": [...]}')
    if unknown := [key for key in given if key not in ("text", "options", "ordered")]:
        raise InvalidRequest(f'{unknown[0]!r} is none of "text", "options" and "ordered"')
    if "text" not in given:
        raise InvalidRequest('it needs a "text"')
    options = given.get("options")
    if isinstance(options, str):
        options = parse_options(options)
    if isinstance(options, list) and not all(isinstance(o, str | int | float) for o in options):
        raise InvalidRequest("each option must be a text, a number, true or false")
    if isinstance(options, tuple | list | dict | range) and len(options) < 2:
        raise InvalidRequest('it needs two options or more, as in ["a", "b"] or "1..5"')
    return Question(given["text"], options, ordered=given.get("ordered", False))


def _column_names(text: str) -> list[str]:
    cells = next(csv.reader([text.replace("\r", " ").replace("\n", " ")], skipinitialspace=True))
    if names := list(dict.fromkeys(filter(None, map(str.strip, cells)))):
        return names
    raise InvalidRequest("--columns names no column. Write it as in --columns subject,body.")


def _is_inline(path: str) -> bool:
    """Whether an argument is the content itself, and not the name of a file."""
    return "{" in path and not os.path.exists(path)


def _check_stdin(path: str, rows_path: str, name: str) -> None:
    if path == rows_path == STDIN:
        raise InvalidRequest(f"Only one of {name} and ROWS can come from stdin.")
