"""Reads and checks the rows with known answers that `fit` is given. It needs no engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from kvgrove.checks import blaming, refuse
from kvgrove.errors import InvalidRequest
from kvgrove.labels.ask import AskTask
from kvgrove.labels.cells import as_text
from kvgrove.labels.columns import added_columns
from kvgrove.labels.gold import Matcher, check_gold, label
from kvgrove.labels.records import no_column, read_records
from kvgrove.labels.report_layout import short
from kvgrove.labels.subjects import cell_text, check_subject_columns
from kvgrove.labels.templates.parse import Choice, MultipleChoice

FEWEST_ROWS, MOST_OPTIONS = 16, 1000

OptionSlot = Choice | MultipleChoice
Answer = Sequence[int]  # The positions of the right options. Most questions have just one.


@dataclass(frozen=True)
class KnownRow:
    index: Any  # Its label in a pandas index, or else its position.
    cells: Sequence[str]  # What the model sees, in the order of `Known.columns`.
    answers: Mapping[str, Answer]  # By question. One whose gold cell was empty is left out.


@dataclass(frozen=True)
class Known:
    """The rows that have both a text and an answer."""

    columns: tuple[Any, ...]
    gold: Mapping[str, Any]
    index_names: tuple[Any, ...] | None
    rows: Sequence[KnownRow]
    unanswered: Sequence[Any] = ()  # The index of each row that was skipped though it has a text.

    def record(self, row: KnownRow) -> dict[Any, str]:
        return dict(zip(self.columns, row.cells, strict=True))


def read_known(given: Any, task: AskTask, gold: Any) -> Known:
    """Check `given` against the task's questions, and keep only what `fit` needs of it."""
    choices = {name: _Options(slot) for name, slot in fitted_slots(task, gold).items()}
    if (records := read_records(given)) is None:
        raise refuse("known", given, "a frame, or a list of mappings such as dicts")
    labels, columns, rows, unanswered = records.pandas_index, None, [], []
    for record, index in zip(records.items, count() if labels is None else labels, strict=False):
        with blaming(f"Known row {index!r}"):
            if not isinstance(record, Mapping):
                raise refuse("A row", record, "a mapping with a text and its known answer")
            columns = columns or _shown_columns(record, task, gold)
            for column in (*columns, *gold.values()):
                if column not in record:
                    raise no_column(column, record)
            answers = {
                name: options.answer(record[gold[name]], gold[name])
                for name, options in choices.items()
                if as_text(record[gold[name]]).strip()
            }
            cells = [cell_text(record[column], f"The column {column!r}") for column in columns]
        if not any(map(str.strip, cells)):
            continue
        if answers:
            rows.append(KnownRow(index, cells, answers))
        else:
            unanswered.append(index)
    for name in gold:
        check_enough(name, [row.answers[name] for row in rows if name in row.answers])
    index_names = None if labels is None else tuple(labels.names)
    return Known(columns or (), dict(gold), index_names, rows, unanswered)


def fitted_slots(task: AskTask, gold: Any) -> dict[str, OptionSlot]:
    """The slots of the questions that `gold` names. Refuses one that cannot be learnt."""
    check_gold(gold, [slot.name for slot in task.slots])
    if not gold:
        raise InvalidRequest('gold names no question. Write it as in {"team": "true_team"}.')
    slots = {}
    for slot in (slot for slot in task.slots if slot.name in gold):
        if not isinstance(slot, OptionSlot) or len(slot.options) > MOST_OPTIONS:
            raise InvalidRequest(
                f"fit learns to choose among up to {MOST_OPTIONS:,} options, so it cannot learn "
                f"the {slot.place}. Leave that one out of gold, and it is asked as it is."
            )
        slots[slot.name] = slot
    return slots


def check_enough(name: str, answers: Sequence[Answer]) -> None:
    """Refuse a question's known answers if they are too few, or all the same."""
    if len(answers) < FEWEST_ROWS:
        raise InvalidRequest(
            f"fit needs at least {FEWEST_ROWS} known rows with a text and an answer, and the "
            f"question {name!r} has {len(answers)}. About 100 is a good start."
        )
    if all(answer == answers[0] for answer in answers):
        raise InvalidRequest(
            f"All known rows give the question {name!r} the same answer. Add rows with others."
        )


def unseen_options(known: Known, slot: OptionSlot) -> str:
    """A sentence that names the options without a known row, or "" if there are none."""
    seen = {number for row in known.rows for number in row.answers.get(slot.name, ())}
    names = [f"'{short(label(o))}'" for n, o in enumerate(slot.options) if n not in seen]
    if not names:
        return ""
    return (
        f"No known row answers {slot.name!r} with {', '.join(names)}. Such an option is learnt "
        "only from its name and description, and may be given too seldom."
    )


class _Options:
    """Finds the positions of the options that a gold cell names."""

    def __init__(self, slot: OptionSlot) -> None:
        self._slot, self._matcher = slot, Matcher(slot.options)
        self._positions = {label(option): n for n, option in enumerate(slot.options)}

    def answer(self, cell: Any, column: Any) -> Answer:
        found = self._matcher.find_answer(cell, isinstance(self._slot, MultipleChoice))
        if found is None:
            raise InvalidRequest(
                f"{column!r} is '{short(label(cell), 60)}', which matches no option of the "
                f"{self._slot.place}. Its options are: {short(', '.join(self._positions), 200)}."
            )
        return sorted(self._positions[text] for text in found)


def _shown_columns(
    present: Collection[Any], task: AskTask, gold: Mapping[str, Any]
) -> tuple[Any, ...]:
    """The columns that the model sees: never a known answer, nor an earlier run's labels."""
    hidden = set(gold.values())
    if task.columns is None:
        hidden |= {column.name for column in added_columns(task.slots, (), all_probs=True)}
    if not (shown := tuple(name for name in task.columns or present if name not in hidden)):
        raise InvalidRequest("Besides the known answers, there is no column for the model to read.")
    check_subject_columns(shown, None, task.slots)
    return shown
