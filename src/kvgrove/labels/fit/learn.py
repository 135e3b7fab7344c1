"""Learns each question in two ways, and keeps the one that cross-validates better."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from kvgrove.calls.notices import warn_once
from kvgrove.calls.progress import with_bar
from kvgrove.calls.scores import are_numbers
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.labels.ask import AskTask
from kvgrove.labels.fit.examples import Examples, Features, describe, opening, solved
from kvgrove.labels.fit.head import FitResult, Head, QuestionFit, plain_logits
from kvgrove.labels.fit.known import FEWEST_ROWS, Known, OptionSlot, fitted_slots
from kvgrove.labels.fit.regression import Floats, Ridge, log_loss, select
from kvgrove.labels.form import Form
from kvgrove.labels.subjects import subject_text
from kvgrove.labels.templates.parse import MultipleChoice
from kvgrove.labels.window import Window
from kvgrove.runtime.instance import Instance

T = TypeVar("T")

# Raise it when the features or the plain question's wording change. Saved classifiers then refit.
_RECIPE = 1
_MOST_EXAMPLES, _MOST_EXAMPLE_TOKENS = 32, 4096
_MOST_ASKED = 200  # Rows on which the plain question is tried. It costs several times as much.
# Ridge regression has intercepts already, while the plain question may need a large correction.
_STRONG_BIAS_PENALTY, _WEAK_BIAS_PENALTY = 10.0, 1.0


class _Case(NamedTuple):
    """A known row, as one question sees it."""

    text: str
    answer: tuple[int, ...]


def stamp_of(form: Form) -> str:
    """Identify the model, its arithmetic and its chat template, from a form of all questions."""
    return digest(str(_RECIPE), form.instance.fingerprint.digest, repr(form.head.tokens))


def train(
    instance: Instance, task: AskTask, known: Known, scope: str | None, progress: bool
) -> FitResult:
    """Learn each question that has known answers."""
    stamp = stamp_of(task.form(instance, scope))  # It also refuses what cannot be asked.
    texts = [subject_text(instance, known.record(row), None) for row in known.rows]
    fits = {}
    for name, slot in fitted_slots(task, known.gold).items():
        cases = [
            _Case(text, tuple(row.answers[name])) if name in row.answers else None
            for text, row in zip(texts, known.rows, strict=True)
        ]
        fits[name] = _Learner(instance, task, slot, scope, progress).learn(cases)
    return FitResult(task, known, fits, stamp)


class _Learner:
    """Learns one question."""

    def __init__(
        self,
        instance: Instance,
        task: AskTask,
        slot: OptionSlot,
        scope: str | None,
        progress: bool,
    ) -> None:
        self._instance, self._slot, self._scope, self._progress = instance, slot, scope, progress
        self._question, self._instructions = task.questions[slot.name], task.instructions
        self._multiple = isinstance(slot, MultipleChoice)

    def learn(self, by_row: Sequence[_Case | None]) -> QuestionFit:
        """`by_row` has None for each known row that lacks an answer to this question."""
        cases = _shuffled(filter(None, by_row))
        targets = self._targets(cases)
        head, held_out = self._from_examples(cases, targets)
        logits, right = self._ask(cases[:_MOST_ASKED])
        tried = slice(len(logits))
        plain_head, plain_held_out = self._from_plain(logits, targets[tried])
        loss = partial(log_loss, targets=targets[tried], multiple=self._multiple)
        if loss(plain_held_out) <= loss(held_out[tried]):
            head, held_out = plain_head, plain_held_out
            if rest := cases[_MOST_ASKED:]:
                more_logits, more_right = self._ask(rest)
                head, held_out = self._from_plain(logits + more_logits, targets)
                right += more_right
        logits_of: dict[_Case | None, Floats] = dict(zip(cases, held_out, strict=True))
        right_of: dict[_Case | None, bool] = dict(zip(cases, right, strict=False))
        logits_of[None] = np.full(targets.shape[1], np.nan)
        in_order = np.array([logits_of[case] for case in by_row], np.float32)
        return QuestionFit(head, in_order, [right_of.get(case) for case in by_row])

    def _from_examples(self, cases: Sequence[_Case], targets: Floats) -> tuple[Head, Floats]:
        """A head on the hidden states after solved examples, and its cross-validated logits."""
        examples, features = self._features(cases)
        # Each option's name is a row too, so that an option with few rows can still be chosen.
        all_targets = np.r_[targets, np.eye(targets.shape[1])] - 0.5 * self._multiple
        variants = [all_targets, *(all_targets @ matrix for matrix in self._neighbour_smoothing())]
        ridges = {False: Ridge(features[:, : features.shape[1] // 2]), True: Ridge(features)}
        candidates = [
            (scores[: len(cases)], dual, pooled)
            for pooled, ridge in ridges.items()
            for variant in variants
            for scores, dual in ridge.solutions(variant)
        ]
        bias_penalty = _WEAK_BIAS_PENALTY if self._multiple else _STRONG_BIAS_PENALTY
        best = select([each[0] for each in candidates], targets, self._multiple, bias_penalty)
        _, dual, pooled = candidates[best.candidate]
        weights, intercepts = ridges[pooled].coefficients(dual, best.link.scale)
        return Head(examples.text, pooled, weights, intercepts + best.link.bias), best.held_out

    def _from_plain(self, logits: Sequence[Floats], targets: Floats) -> tuple[Head, Floats]:
        """A head that corrects the plain question, and its cross-validated logits."""
        mean = np.mean(logits, axis=0)
        best = select([np.array(logits) - mean], targets, self._multiple, _WEAK_BIAS_PENALTY)
        scale = np.array([best.link.scale], np.float32)
        return Head(None, False, scale, best.link.bias - scale * mean), best.held_out

    def _features(self, cases: Sequence[_Case]) -> tuple[Examples, Floats]:
        """Build the prompt, and compute the features of each case and then of each option.

        An example's own features come from its place in the prompt, before its answer is given.
        """
        instance, question = self._instance, self._question
        words, features = list(question._words.values()), {}
        examples = Examples(instance, opening(question, self._instructions), self._scope)
        start = len(examples.context)
        most = start + min((instance.context_size - start) // 3, _MOST_EXAMPLE_TOKENS)
        for position in self._counted(_example_positions(cases), "examples"):
            text, answer = cases[position]
            if instance.tokenizer.exceeds(text, most):
                continue
            added = solved(text, (words[number] for number in answer))
            if (
                len((longer := Examples(instance, examples.text + added, self._scope)).context)
                > most
            ):
                continue
            work = examples.read(text, pooled=True)
            work.wants_snapshot = True
            instance.run([work])
            examples, features[position] = longer, work.values
        instance.run([examples.prefill()])
        texts = [case.text for case in cases] + [describe(question, o) for o in question._words]
        rest = [position for position in range(len(texts)) if position not in features]
        done = instance.each(self._read(examples, texts[position]) for position in rest)
        for position, work in zip(self._counted(rest, "known rows"), done, strict=True):
            features[position] = work.values
        return examples, np.array([features.pop(position) for position in range(len(texts))])

    def _read(self, examples: Examples, text: str) -> Features:
        if (kept := examples.shorten(text)) != text:
            message = "Some known rows are too long for the context, so fit reads only their start."
            warn_once(self._instance, message)
        return examples.read(kept, pooled=True)

    def _ask(self, cases: Sequence[_Case]) -> tuple[list[Floats], list[bool]]:
        """The plain question's logits for each case, and whether its answer is right."""
        name, options = self._slot.name, self._slot.options
        task = AskTask({name: self._question}, self._instructions, None, "truncate")
        window = Window(task.form(self._instance, self._scope), {}, start_small=False)
        drafts = window.drafts(case.text for case in cases)
        logits, right = [], []
        for case, draft in zip(self._counted(cases, "unfitted"), drafts, strict=True):
            if draft.error:
                raise draft.error
            logits.append(plain_logits(self._slot, draft.scores[name]))
            given = draft.values[name] if self._multiple else [draft.values[name]]
            right.append(given == [options[number] for number in case.answer])
        return logits, right

    def _targets(self, cases: Sequence[_Case]) -> Floats:
        targets = np.zeros((len(cases), len(self._slot.options)))
        for row, case in zip(targets, cases, strict=True):
            row[list(case.answer)] = 1
        return targets

    def _neighbour_smoothing(self) -> Iterator[Floats]:
        """On a scale, a matrix that lets a known answer count for its neighbours too."""
        options = self._slot.options
        is_numeric = are_numbers(options)
        if (is_numeric or self._question.ordered) and len(options) > 2 and not self._multiple:
            ranks = np.argsort(np.argsort(options)) if is_numeric else np.arange(len(options))
            yield np.exp(-0.5 * (np.subtract.outer(ranks, ranks) * 6 / len(options)) ** 2)

    def _counted(self, items: Sequence[T], stage: str) -> Iterable[T]:
        if not self._progress or not items:
            return items
        return with_bar(items, len(items), "row", f"{self._slot.name}: {stage}")


def _shuffled(given: Iterable[_Case]) -> list[_Case]:
    """The cases in an order that looks random, and does not depend on the order they came in.

    A repeat is dropped, or it would be judged by a fit that saw its twin. If that leaves very few
    texts, new rows will repeat them too, and so the repeats stay.
    """
    cases = sorted(given, key=lambda case: (digest(case.text), case.answer))
    distinct = list(dict.fromkeys(cases))
    return distinct if len(distinct) >= FEWEST_ROWS else cases


def _example_positions(cases: Sequence[_Case]) -> list[int]:
    """Choose up to a third of the cases, and of each answer's cases, as examples.

    A rare answer keeps most of its rows for after the prompt, where new rows will stand.
    """
    totals, taken = Counter(case.answer for case in cases), Counter[tuple[int, ...]]()
    shares = []
    for case in cases:
        shares.append((taken[case.answer] + 0.5) / min(totals[case.answer], 3 * _MOST_EXAMPLES))
        taken[case.answer] += 1
    chosen = sorted(range(len(cases)), key=shares.__getitem__)
    # Shuffled afresh: a model would pick up answers that take turns, or the rare ones coming last.
    return sorted(
        chosen[: min(len(cases) // 3, _MOST_EXAMPLES)], key=lambda n: digest(cases[n].text, str(n))
    )
