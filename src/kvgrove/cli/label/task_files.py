"""Read what the commands put to each row: a template, questions or a classifier."""

import csv
import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from kvgrove import Classifier, Question
from kvgrove.errors import InvalidRequest
from kvgrove.frontend import Task
from kvgrove.labels.fit.classifier import ask_task
from kvgrove.labels.fit.file import is_classifier_file
from kvgrove.labels.fit.task import ClassifierTask
from kvgrove.labels.questions import question_from_json
from kvgrove.labels.templates.fill import FillTask
from kvgrove.tables.text_files import STDIN, parse_json, read_json, read_text

_EXAMPLE = '{"refund": "Is it a refund?", "team": {"text": "Who?", "options": ["sales", "legal"]}}'


@dataclass(frozen=True)
class TaskFile:
    """A task, and the file that it came from."""

    path: str
    task: Task
    made_from: dict[str, str]  # Hashes, for `--resume`.
    questions: dict[str, Question] | Classifier | None = None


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
    path: str,
    rows_path: str,
    columns: str | None,
    instructions: str | None,
    overflow: str = "error",
) -> TaskFile:
    """Read the first argument of `ask` or `fit`, which holds questions or a classifier."""
    _check_stdin(path, rows_path, "QUESTIONS")
    names = None if columns is None else _column_names(columns)
    if is_classifier_file(path) or path.lower().endswith(".safetensors"):
        classifier = Classifier.load(path)
        task = ask_task(classifier, instructions, names, overflow)
        assert isinstance(task, ClassifierTask)
        return TaskFile(path, task, {"classifier": task.digest}, classifier)
    try:
        source = parse_json(path, "QUESTIONS") if _is_inline(path) else read_json(path)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error} QUESTIONS comes first, as in {_EXAMPLE}.") from None
    if not isinstance(source, dict) or not source:
        raise InvalidRequest(f"{path} must hold questions by name, as in {_EXAMPLE}.")
    questions = {}
    for name, given in source.items():
        try:
            questions[name] = question_from_json(given)
        except InvalidRequest as error:
            raise InvalidRequest(f"The question {name!r}: {str(error).rstrip('.')}.") from None
    made_from = {"questions": digest(source)}
    if instructions:
        made_from["--instructions"] = digest(instructions)
    return TaskFile(path, ask_task(questions, instructions, names, overflow), made_from, questions)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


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
