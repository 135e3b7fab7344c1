"""A classifier's file: safetensors with a checksum. docs/fit.md specifies it."""

import json
import os
from typing import Any

import numpy as np

from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.header import LENGTH_BYTES, MAX_HEADER_BYTES
from kvgrove.checks import blaming
from kvgrove.errors import StateError
from kvgrove.files import open_regular
from kvgrove.labels.ask import AskTask
from kvgrove.labels.cells import as_json
from kvgrove.labels.fit.head import FitResult, Head, QuestionFit
from kvgrove.labels.fit.known import Known, KnownRow, check_enough, fitted_slots
from kvgrove.labels.questions import question_from_json, question_to_json
from kvgrove.state_file.container import Container, Spec, write_container

_FORMAT, _VERSION = "kvgrove-classifier", "1"
_TYPES = {"U8": "u1", "F32": "<f4", "F64": "<f8"}

_Tensors = dict[str, Any]


def is_classifier_file(path: str | os.PathLike[str]) -> bool:
    """Whether a file begins like safetensors, as no text does. A pipe is left unread."""
    if not os.path.isfile(path):
        return False
    with open_regular(path) as file:
        start = file.read(LENGTH_BYTES)
    return len(start) == LENGTH_BYTES and int.from_bytes(start, "little") <= MAX_HEADER_BYTES


def write(path: str | os.PathLike[str], result: FitResult) -> None:
    for name, question in result.task.questions.items():
        with blaming(f"The question {name!r} cannot be saved"):
            question_from_json(question_to_json(question))
    names = {np.dtype(code): name for name, code in _TYPES.items()}
    tensors = {
        name: (Spec(names[array.dtype], array.shape), array.data)
        for name, array in _encode(result).items()
    }
    write_container(path, {"format": _FORMAT, "version": _VERSION}, tensors)


def read(path: str | os.PathLike[str]) -> FitResult:
    """Raises `OSError` if the file cannot be read, and `StateError` if it is no classifier."""
    with open_regular(path) as file:
        container = _ClassifierContainer(file, os.fspath(path))
        if container.metadata.get("format") != _FORMAT:
            raise container.refusal("is not a classifier")
        try:
            specs = container.specs.items()
            tensors = {name: np.empty(spec.shape, _TYPES[spec.dtype]) for name, spec in specs}
            container.read({name: array.data for name, array in tensors.items()})
            if (version := container.metadata.get("version")) != _VERSION:
                raise StateError(
                    f"{container.name} is a classifier of version {version}, and this kvgrove "
                    f"reads version {_VERSION}. Upgrade kvgrove."
                )
            return _decode(tensors)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise container.refusal(f"is damaged: its content is not valid ({error})") from None


def content_digest(result: FitResult) -> str:
    return digest(*(array.tobytes() for array in _encode(result).values()))


class _ClassifierContainer(Container):
    def refusal(self, problem: str) -> StateError:
        return StateError(f"{self.name} {problem}. Fit it again, or use a good copy.")


def _encode(result: FitResult) -> _Tensors:
    task, known, tensors = result.task, result.known, {}
    fits = []
    for number, (name, fit) in enumerate(result.fits.items()):
        head = fit.head
        fits.append(
            {
                "question": name,
                "gold": as_json(known.gold[name]),
                "examples": head.examples,
                "pooled": head.pooled,
                "unfitted": fit.plain_was_right,
            }
        )
        tensors[f"{number}.weights"] = np.ascontiguousarray(head.weights, _TYPES["F32"])
        tensors[f"{number}.bias"] = np.ascontiguousarray(head.bias, _TYPES["F64"])
        tensors[f"{number}.held_out"] = np.ascontiguousarray(fit.held_out, _TYPES["F32"])
    description = {
        "stamp": result.stamp,
        "questions": {name: question_to_json(each) for name, each in task.questions.items()},
        "instructions": task.instructions,
        "columns": as_json(known.columns),
        "index_names": as_json(known.index_names),
        "rows": [[as_json(row.index), row.cells, row.answers] for row in known.rows],
        "lessons": fits,
    }
    return tensors | {"description": np.frombuffer(json.dumps(description).encode(), np.uint8)}


def _decode(tensors: _Tensors) -> FitResult:
    fields = json.loads(tensors["description"].tobytes())
    questions = {name: question_from_json(each) for name, each in fields["questions"].items()}
    task = AskTask(questions, fields["instructions"])
    known = Known(
        _hashable(fields["columns"]),
        {each["question"]: _hashable(each["gold"]) for each in fields["lessons"]},
        _hashable(fields["index_names"]),
        [KnownRow(_hashable(index), cells, answers) for index, cells, answers in fields["rows"]],
    )
    slots, fits = fitted_slots(task, known.gold), {}
    for number, each in enumerate(fields["lessons"]):
        weights, bias, held_out = (
            tensors[f"{number}.{n}"] for n in ("weights", "bias", "held_out")
        )
        head = Head(each["examples"], each["pooled"], weights, bias)
        fits[each["question"]] = fit = QuestionFit(head, held_out, each["unfitted"])
        _check_fit(fit, known, each["question"], len(slots[each["question"]].options))
    return FitResult(task, known, fits, fields["stamp"])


def _check_fit(fit: QuestionFit, known: Known, name: str, options: int) -> None:
    head, rows = fit.head, known.rows
    answers = [row.answers[name] for row in rows if name in row.answers]
    check_enough(name, answers)
    if not (
        head.bias.shape == (options,)
        and head.weights.shape[:-1] == (() if head.examples is None else (options,))
        and fit.held_out.shape == (len(rows), options)
        and len(fit.plain_was_right) == len(rows)
        and all(len(row.cells) == len(known.columns) for row in rows)
        and all(number in range(options) for answer in answers for number in answer)
        and np.isfinite(head.weights).all()
        and np.isfinite(head.bias).all()
    ):
        raise ValueError(f"the parts of {name!r} do not fit together")


def _hashable(value: Any) -> Any:
    """Undo JSON's making of a list from a tuple, such as a label of a MultiIndex."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
