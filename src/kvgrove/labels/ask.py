"""`Engine.ask`: a subject is computed once, and each order of each question is a short branch."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.tree import shared_length
from kvgrove.calls.chat import chat_context
from kvgrove.calls.context import Context, Prompt, check_scope
from kvgrove.calls.notices import warn_once
from kvgrove.calls.option_tree import OptionTree
from kvgrove.calls.scores import LOW_MASS, LowMassWarning, Scores, Scoring, normalise
from kvgrove.checks import blaming, choice, flag, is_ordered, refuse, unwrap
from kvgrove.errors import InvalidRequest
from kvgrove.labels.form import Calibration, Draft, Form, Single, Steps, calibrated
from kvgrove.labels.questions import options_of, read_questions, reply_start, spellings, wordings
from kvgrove.labels.records import is_missing, read_records
from kvgrove.labels.row import Row, Schema
from kvgrove.labels.run import run_form
from kvgrove.labels.subjects import check_subject_columns, subject_text
from kvgrove.labels.templates.parse import Choice
from kvgrove.labels.window import Window
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Prefill
from kvgrove.text.joins import Transcript
from kvgrove.text.marked import plain
from kvgrove.text.tokenizer import check_text

_CONTENT, _REPLY = "kvgrove-content", "kvgrove-reply"  # They stand in while a chat template runs.


class AskTask:
    """Questions, checked. It needs no engine, and can be pickled."""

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
        self.overflow = choice("overflow", overflow, ("error", "truncate"))
        check_text(self.instructions)
        self.columns = None if columns is None else _read_columns(columns)
        self.slots = [
            Choice(name, f"question {name!r}", options_of(question))
            for name, question in self.questions.items()
        ]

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
    """The row of one subject, or the rows of many."""
    form = task.form(instance, scope)
    if (records := read_records(subject)) is not None:
        return run_form(form, records, calibrate=calibrate, on_error=on_error, progress=progress)
    if not isinstance(subject, str | Mapping | Context) and not is_missing(subject):
        raise refuse("subject", subject, "a text, a mapping, or an iterable or a frame of those")
    if flag("calibrate", calibrate):
        raise InvalidRequest("calibrate needs at least 20 records, and this is one. Give a list.")
    flag("progress", progress)
    raises = choice("on_error", on_error, ("raise", "record")) == "raise"
    draft = ask_one(form, subject, raises=raises)
    for name, warning in draft.warnings.items():
        warn_once(instance, f"question {name!r}: {warning}", LowMassWarning, topic=name)
    return draft.row(form.schema)


def ask_one(form: Form, subject: Any, *, raises: bool = True) -> Draft:
    """The finished draft of one subject. It does not warn."""
    (draft,) = Window(form, {}).drafts([subject])
    if draft.error and raises:
        raise draft.error
    return draft


@dataclass(frozen=True)
class _Branches:
    """One question on an engine."""

    slot: Choice
    endings: list[str]  # For each order, the text from the subject to the answer.
    tree: OptionTree  # Keyed by option and spelling. All endings end alike, so it serves all.


class _QuestionsForm(Form):
    """Questions on an engine. The chat template is run once, and each subject is put into that."""

    def __init__(self, instance: Instance, task: AskTask, scope: str | None) -> None:
        instance.check_open()
        check_scope(scope)
        self.instance, self._task = instance, task
        self.schema = Schema(tuple(task.slots), task.columns)
        before, after = _chat_frame(instance)
        opening = plain(f"{task.instructions}\n\nText:" if task.instructions else "Text:")
        is_chat = bool(instance.tokenizer.chat_templates)  # It writes BOS itself.
        head = Transcript.of_text(instance.tokenizer, before + opening, framed=not is_chat)
        head.check_fits(instance.context_size, "instructions")
        self.head = self.start = Context(instance, Prompt(head, scope))
        self.growth = 0
        self._branches = []
        for slot in task.slots:
            with blaming(f"The {slot.place}"):
                self._branches.append(self._plan(slot, after))

    def check_columns(self, columns: Collection[Any]) -> None:
        check_subject_columns(columns, self._task.columns, self._task.slots)

    def open(self, draft: Draft) -> None:
        if isinstance(draft.record, Mapping):
            self.check_columns(draft.record)
        text = subject_text(self.instance, draft.record, self._task.columns)
        draft.is_empty = not text
        context = self.head + plain(" " + text)
        context._prompt.transcript.check_fits(self.instance.context_size, "The subject")
        draft.context, draft.prompt_tokens = context, len(context)

    def steps(self, draft: Draft, calibration: Calibration, until: str | None) -> Steps:
        asked = [self._scorings(branches, draft.context) for branches in self._branches]
        # What follows the subject may change its last token.
        tokens, scope = draft.context.tokens, draft.context._prompt.scope
        if shared := min(shared_length(tokens, each[0].prompt.tokens) for each in asked):
            yield [Single(prefill := Prefill(self.instance.tree, tokens[:shared], scope))]
            draft.cached_tokens = prefill.cached_tokens
        yield [scoring for scorings in asked for scoring in scorings]
        for branches, scorings in zip(self._branches, asked, strict=True):
            name, scores = branches.slot.name, _mean_of_orders(branches.slot, scorings)
            if scores.mass < LOW_MASS:
                draft.warnings[name] = scorings[0].warning(scores.mass, "Ask more clearly.")
            draft.scores[name] = scores = calibrated(scores, calibration.get(name))
            draft.values[name] = scores.best

    def calibration_passes(self) -> list[list[str]]:
        return [list(self._task.questions)]

    def _plan(self, slot: Choice, after: str) -> _Branches:
        """Word a question, and try it on an empty subject, so that no row is blamed for it."""
        question, instance = self._task.questions[slot.name], self.instance
        after += plain(reply_start(question))
        endings = [plain(f"\n\nQuestion: {wording}") + after for wording in wordings(question)]
        trial = (self.head + endings[0])._prompt
        trial.transcript.check_fits(instance.context_size)
        texts = {key: plain(text) for key, text in spellings(question).items()}
        tree = OptionTree(instance, trial, texts)
        tree.check_length(trial)
        forks = len(tree.runs) * PAGE_SIZE  # A fork in a page copies it.
        self.growth += len(endings) * (len(trial.tokens) - len(self.head) + forks)
        return _Branches(slot, endings, tree)

    def _scorings(self, branches: _Branches, subject: Context) -> list[Scoring]:
        prompts = [(subject + ending)._prompt for ending in branches.endings]
        with blaming(f"With the {branches.slot.place}"):
            for prompt in prompts:
                branches.tree.check_length(prompt)
        return [Scoring(branches.tree, prompt) for prompt in prompts]


def _chat_frame(instance: Instance) -> tuple[str, str]:
    """The text before the user's message, and that from its end to the reply's first word.

    A reply that is continued has no open thinking, even where the template's switch is missing.
    """
    if not instance.tokenizer.chat_templates:
        return "", "\n"
    messages = [
        {"role": "user", "content": _CONTENT},
        {"role": "assistant", "content": _REPLY},
    ]
    no_thinking = {"enable_thinking": False, "thinking": False}
    chat = chat_context(instance, messages, no_thinking, continue_final_message=True)
    text = chat._prompt.transcript.text or ""
    if (start := text.find(_CONTENT)) < 0:
        raise InvalidRequest("The model's chat template leaves out the user's message.")
    return text[:start], text[start + len(_CONTENT) : -len(_REPLY)]


def _mean_of_orders(slot: Choice, scorings: Sequence[Scoring]) -> Scores:
    """In each order an option's spellings add up. Their logprobs are then averaged."""
    orders = [scoring.read().scores for scoring in scorings]
    by_option: dict[Any, list[float]] = {option: [] for option in slot.options}
    for scores in orders:
        summed = dict.fromkeys(slot.options, -math.inf)
        for (option, _), logprob in scores.logprobs.items():
            summed[option] = float(np.logaddexp(summed[option], logprob))
        for option, logprob in summed.items():
            by_option[option].append(logprob)
    logprobs = {option: math.fsum(values) / len(orders) for option, values in by_option.items()}
    mass = math.fsum(scores.mass for scores in orders) / len(orders)
    return normalise(logprobs, orders[0].prompt_tokens, orders[0].cached_tokens, mass)


def _read_columns(given: Any) -> tuple[Any, ...]:
    columns = [given] if isinstance(given, str) else unwrap(given)
    if not is_ordered(columns) or not (names := tuple(columns)):
        raise refuse("columns", given, 'a list of one or more names, such as ["ticket"]')
    if not all(isinstance(name, Hashable) for name in names):
        raise refuse("columns", given, 'a list of names, such as ["ticket"]')
    return names
