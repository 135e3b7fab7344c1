"""`Engine.ask`: a subject is computed once, and each question is a short branch from it.

A table takes this way through the package:

1. `records.read_records` turns a frame or an iterable into records.
2. `run.run_form` calibrates if asked to, and hands the records to a `window.Window`.
3. The window keeps some rows in flight. For each row it calls `open` and `steps` of the form in
   this file, and submits the work that the steps yield.
4. The form gets a record's text from `subjects`, and each question's work from `answers`.
5. A finished `form.Draft` becomes a `Row`. `columns` makes its cells, for `frames` or for a file.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from kvgrove.cache.tree import shared_length
from kvgrove.calls.context import Context, Prompt, check_scope, new_context
from kvgrove.calls.notices import warn_once
from kvgrove.calls.scores import LowMassWarning
from kvgrove.checks import blaming, choice, flag, is_ordered, refuse, unwrap
from kvgrove.errors import ContextOverflow, InvalidRequest
from kvgrove.labels.answers import Asker, new_asker, preface_of
from kvgrove.labels.cells import is_missing
from kvgrove.labels.chat_frame import ChatFrame
from kvgrove.labels.form import Calibration, Draft, Form, Single, Stage, Steps
from kvgrove.labels.questions import read_questions, slot_of
from kvgrove.labels.records import read_records
from kvgrove.labels.row import Row, Schema
from kvgrove.labels.run import run_form
from kvgrove.labels.subjects import check_subject_columns, subject_text, truncated
from kvgrove.labels.templates.parse import Choice
from kvgrove.labels.window import Window
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Prefill
from kvgrove.text.joins import Transcript
from kvgrove.text.marked import Marked
from kvgrove.text.tokenizer import check_text

_SLACK = 4  # Tokens that joining a subject to the text around it may add.
_TRUNCATE = 'To keep its start, give overflow="truncate" (--overflow truncate).'


class AskTask:
    """The checked arguments of `ask` that need no engine. A task can be pickled."""

    def __init__(
        self,
        questions: Any,
        instructions: str | None = None,
        columns: Any = None,
        overflow: str = "error",
    ) -> None:
        self.questions = read_questions(questions)
        if instructions is not None and not isinstance(instructions, str):
            raise refuse("instructions", instructions, "a str or None")
        self.instructions = instructions or ""
        check_text(self.instructions)
        self.columns = None if columns is None else _read_columns(columns)
        self.overflow = choice("overflow", overflow, ("error", "truncate"))
        self.slots = [slot_of(name, question) for name, question in self.questions.items()]

    def form(self, instance: Instance, scope: str | None = None) -> Form:
        return _QuestionsForm(instance, self, scope)


def ask(
    instance: Instance,
    subject: Any,
    task: AskTask,
    *,
    scope: str | None,
    calibrate: bool,
    on_error: str,
    progress: bool,
) -> Row | Iterator[Row]:
    """Return the row of one subject, or an iterator over the rows of many."""
    form = task.form(instance, scope)
    if (records := read_records(subject)) is not None:
        return run_form(form, records, calibrate=calibrate, on_error=on_error, progress=progress)
    if not isinstance(subject, str | Mapping | Context) and not is_missing(subject):
        raise refuse(
            "subject", subject, "a text, a Context, a mapping, or an iterable or a frame of those"
        )
    if flag("calibrate", calibrate):
        raise InvalidRequest("calibrate needs at least 20 records, and this is one. Give a list.")
    flag("progress", progress)
    raises = choice("on_error", on_error, ("raise", "record")) == "raise"
    draft = ask_one(form, subject, raises=raises)
    for name, warning in draft.warnings.items():
        warn_once(instance, f"question {name!r}: {warning}", LowMassWarning, topic=name)
    return draft.row(form.schema)


def ask_one(form: Form, subject: Any, *, raises: bool = True) -> Draft:
    """Compute the draft of one subject, and leave its warnings to the caller."""
    (draft,) = Window(form, {}).drafts([subject])
    if draft.error and raises:
        raise draft.error
    return draft


class _QuestionsForm(Form):
    """Questions, prepared for one engine.

    A prompt is a head, the subject and a question's ending. Most questions share one head, and so
    one copy of the subject. A question with a preface, such as a list of many options, has
    another head.
    """

    def __init__(self, instance: Instance, task: AskTask, scope: str | None) -> None:
        instance.check_open()
        check_scope(scope)
        self.instance, self._task, self._scope = instance, task, scope
        self.schema = Schema(tuple(task.slots), task.columns)
        self._frame = ChatFrame(instance)
        heads = {"": self._head("", "instructions")}
        self._askers: list[Asker] = []
        for name, question in task.questions.items():
            with blaming(f"The question {name!r}"):
                if (preface := preface_of(question)) not in heads:
                    heads[preface] = self._head(preface, "The text before the subject")
                self._askers.append(new_asker(name, question, heads[preface], self._frame.after))
        self.head = self.start = min((asker.head for asker in self._askers), key=len)
        self.growth = sum(asker.growth for asker in self._askers)
        others = max(len(asker.head) + asker.room for asker in self._askers) + _SLACK
        self._subject_room = instance.context_size - others

    def check_columns(self, columns: Collection[Any]) -> None:
        check_subject_columns(columns, self._task.columns, self._task.slots)

    def open(self, draft: Draft) -> None:
        if isinstance(draft.record, Mapping):
            self.check_columns(draft.record)
        text = subject_text(self.instance, draft.record, self._task.columns)
        if not text:
            draft.is_empty = True
            return
        if isinstance(draft.record, Context):
            self._open_context(draft, draft.record)
        else:
            self._open_text(draft, text)
        draft.prompt_tokens = len(draft.context)

    def steps(self, draft: Draft, calibration: Calibration, until: str | None) -> Steps:
        # Calibration stops at `until`, and has a use only for the questions that it calibrates.
        wanted = self._task.questions if until is None else self.calibration_passes()[0]
        askers = [asker for asker in self._askers if asker.name in wanted]
        asked: list[Sequence[Stage]] = []
        tokens, shared = draft.context.tokens, []
        joint = self._frame.joint(draft.context) if isinstance(draft.record, Context) else None
        for asker in askers:
            lead = self._lead(asker, draft, joint)
            prompts = [(lead + ending)._prompt for ending in asker.endings]
            if joint is not None or asker.head is self.head:
                shared.append(shared_length(tokens, prompts[0].tokens))  # Its end may change.
            try:
                asked.append(asker.stages(prompts))
            except ContextOverflow as error:
                raise ContextOverflow(
                    f"With the question {asker.name!r}: {error} {_TRUNCATE}"
                ) from None
        if length := min(shared, default=0):
            prefill = Prefill(self.instance.tree, tokens[:length], draft.context._prompt.scope)
            yield [Single(prefill)]
            draft.cached_tokens = prefill.cached_tokens
        yield [stage for stages in asked for stage in stages]
        for asker, stages in zip(askers, asked, strict=True):
            with blaming(f"The question {asker.name!r}"):
                asker.read(stages, draft, calibration.get(asker.name))

    def calibration_passes(self) -> list[list[str]]:
        names = [slot.name for slot in self._task.slots if isinstance(slot, Choice)]
        return [names] if names else []

    def _notes(self, preface: str) -> str:
        """Join the instructions and a question's preface, each as a paragraph."""
        paragraphs = (f"{text}\n\n" for text in (self._task.instructions, preface) if text)
        return Marked.whole("".join(paragraphs))

    def _head(self, preface: str, subject: str) -> Context:
        text = self._frame.before + self._notes(preface) + Marked.whole("Text:")
        framed = not self._frame.is_chat  # A chat template writes BOS itself.
        transcript = Transcript.of_text(self.instance.tokenizer, text, framed=framed)
        transcript.check_fits(self.instance.context_size, subject)
        return Context(self.instance, Prompt(transcript, self._scope))

    def _open_text(self, draft: Draft, text: str) -> None:
        text = f" {text}"
        if self._task.overflow == "truncate":
            kept = truncated(self.head, text, len(self.head) + self._subject_room)
            if kept.strip() and kept != text:
                text = kept
                draft.cut.append("subject")
        draft.subject, draft.context = text, self.head + Marked.whole(text)
        transcript = draft.context._prompt.transcript
        transcript.check_fits(self.instance.context_size, "The subject", _TRUNCATE)

    def _open_context(self, draft: Draft, given: Context) -> None:
        """Open a row whose questions go on from the context itself, and so use its cached state."""
        context = new_context(self.instance, given, prefill=False, scope=self._scope)
        if self._task.overflow == "truncate":
            joint = self.instance.tokenizer.encode(self._frame.joint(context))
            if 0 < (room := self._subject_room - len(joint)) < len(context):
                context = context[:room]
                draft.cut.append("subject")
        draft.subject, draft.context = context.text, context

    def _lead(self, asker: Asker, draft: Draft, joint: str | None) -> Context:
        """Build an asker's prompt up to its endings. Only a `Context` as subject has a `joint`."""
        if joint is not None:
            # After the subject, an example would be taken for the text that the question is about.
            preface = preface_of(asker.question, with_examples=False)
            return draft.context + (joint + self._notes(preface))
        if asker.head is self.head:
            return draft.context + "\n\n"
        return asker.head + Marked.whole(f"{draft.subject}\n\n")


def _read_columns(given: Any) -> tuple[Any, ...]:
    columns = [given] if isinstance(given, str) else unwrap(given)
    if not is_ordered(columns) or not (names := tuple(columns)):
        raise refuse("columns", given, 'a list of one or more names, such as ["ticket"]')
    if not all(isinstance(name, Hashable) for name in names):
        raise refuse("columns", given, 'a list of names, such as ["ticket"]')
    return names
