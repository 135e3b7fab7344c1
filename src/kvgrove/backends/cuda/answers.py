"""Answers what the rows of a step ask for, on the card. Only the answers come to the host."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.kernels import sampling
from kvgrove.backends.cuda.workspace import Workspace
from kvgrove.batch import DRAW_COLUMNS, DRAWN, Answer, Asks, Extra, Results

Array = NDArray[Any]

_FLOAT32 = np.finfo(np.float32)


class Answers:
    """One step's answers, from their launch until they are collected."""

    def __init__(self, asks: Asks, wanted: Array, card: Card, work: Workspace) -> None:
        self._asks, self._card, self._work = asks, card, work
        self._wanted = card.upload(wanted.astype(np.int64))
        self._layers = {layer for extra in asks.extras.values() for layer in extra.layers}
        # Arrays on the host that the card is still to fill.
        self._hidden: dict[int, Array] = {}  # By layer. The others are by row.
        self._logits: dict[int, Array] = {}
        self._chosen: dict[int, Array] = {}
        self._top: dict[int, tuple[Array, Array]] = {}

    @property
    def wants_hidden(self) -> bool:
        return bool(self._layers)

    def tap(self, layer: int, states: Tensor) -> None:
        if layer in self._layers:
            self._hidden[layer] = self._card.download(states.index_select(0, self._wanted).float())

    def launch(self, compute_logits: Callable[[Tensor], object]) -> Callable[[], Results]:
        """Launch the head and all after it. Returns a function that waits for the results."""
        work, count, slab = self._work, len(self._wanted), len(self._work.logits)
        settings = self._card.upload(_settings(self._asks))
        for first in range(0, count, slab):
            rows = slice(first, min(first + slab, count))
            compute_logits(self._wanted[rows])
            extras = {
                row - first: extra
                for row, extra in self._asks.extras.items()
                if rows.start <= row < rows.stop
            }
            if extras:
                self._read_logits(first, extras)
                self._adjust(extras)
            sampling.answer(work.logits, work.adjusted, settings[rows], work.results[rows])
        table, wait = self._card.download(work.results[:count]), self._card.mark()

        def results() -> Results:
            with self._card.running("a step"):
                wait()
            return self._collect(table)

        return results

    def _read_logits(self, first: int, extras: Mapping[int, Extra]) -> None:
        """Fetch what the rows of a slab want of their logits, before any is changed."""
        card, logits = self._card, self._work.logits
        stride, vocab = logits.stride(0), logits.shape[1]
        flat = logits.as_strided((len(logits) * stride,), (1,))
        if whole := [row for row, extra in extras.items() if extra.logits]:
            values = card.download(logits.index_select(0, card.upload(np.array(whole, np.int64))))
            self._logits |= {first + row: own for row, own in zip(whole, values, strict=True)}
        ids = {r: np.array(e.ids, np.int64) for r, e in extras.items() if e.ids is not None}
        if ids:
            indices = card.upload(np.concatenate([row * stride + own for row, own in ids.items()]))
            values = card.download(flat.index_select(0, indices))
            parts = np.split(values, np.cumsum([len(own) for own in ids.values()])[:-1])
            self._chosen |= {first + row: own for row, own in zip(ids, parts, strict=True)}
        if tops := {row: min(extra.top, vocab) for row, extra in extras.items() if extra.top}:
            counts = np.array([*tops.values()], np.int64)
            jobs = np.stack([np.array([*tops], np.int64), counts, counts.cumsum() - counts], 1)
            indices = torch.zeros(int(counts.sum()), dtype=torch.int64, device=card.device)
            sampling.find_top(logits, card.upload(jobs), indices)
            found, values = card.download(indices), card.download(flat.index_select(0, indices))
            for row, count, at in jobs.tolist():
                self._top[first + row] = found[at : at + count], values[at : at + count]

    def _adjust(self, extras: Mapping[int, Extra]) -> None:
        """Make the logits that the draws of a slab see."""
        card, work = self._card, self._work
        jobs, masks, at = [], [np.zeros(0, np.uint8)], 0
        stages: tuple[list[Array], ...] = [], [], []
        for row, extra in extras.items():
            if not _is_adjusted(extra):
                continue
            jobs.append((row, -1 if extra.mask is None else at))
            if extra.mask is not None:
                masks.append(extra.mask)
                at += len(extra.mask)
            if (by := extra.penalties) is not None:
                changes: tuple[tuple[Array, float, Array | float], ...] = (
                    (by.biased, 1.0, by.biases),
                    (by.seen, by.repetition, 0.0),
                    (by.counted, 1.0, _counted(by.counts, by.frequency, by.presence)),
                )
                for stage, (ids, divisor, addend) in zip(stages, changes, strict=True):
                    if len(ids):
                        stage.append(change := np.empty((3, len(ids))))
                        change[0] = ids + row * work.logits.stride(0)
                        change[1], change[2] = divisor, addend
        if jobs:
            bits = card.upload(np.concatenate([*masks, np.zeros(1, np.uint8)]))
            sampling.copy_allowed(
                work.logits, work.adjusted, card.upload(np.array(jobs, np.int64)), bits
            )
        for stage in filter(None, stages):
            sampling.penalize(work.adjusted, card.upload(np.hstack(stage)))

    def _collect(self, table: Array) -> Results:
        floats, stride = table.view(np.float32), self._work.logits.stride(0)
        answers = {}
        with np.errstate(invalid="ignore"):  # Logits that are not finite get an error of their own.
            for row, extra in self._asks.extras.items():
                top, log_total = floats[row, 4:6]
                chosen, likeliest, hidden = self._chosen.get(row), None, None
                if row in self._top:
                    indices, values = self._top[row]
                    order = np.argsort(-values, kind="stable")
                    logprobs = (values[order] - top - log_total).tolist()
                    likeliest = dict(zip((indices[order] % stride).tolist(), logprobs, strict=True))
                if extra.layers:
                    hidden = np.stack([self._hidden[layer][row] for layer in extra.layers])
                chosen = None if chosen is None else chosen - top - log_total
                answers[row] = Answer(chosen, likeliest, self._logits.get(row), hidden)
        (tokens, best), (logprobs, best_logprobs) = table.T[:2].tolist(), floats.T[2:4].tolist()
        return Results(tokens, logprobs, best, best_logprobs, answers)


def _settings(asks: Asks) -> Array:
    """[rows, `sampling.ASK_COLUMNS`]"""
    settings = np.zeros((len(asks.targets), len(sampling.ASK_COLUMNS)))
    settings[:, 0] = asks.targets
    settings[:, 1:6] = np.array(asks.draws, np.float64).reshape(-1, len(DRAW_COLUMNS))
    warm = settings[:, 1] > 0
    settings[warm, 1] = 1 / settings[warm, 1].clip(1 / float(_FLOAT32.max) * 2, 1 / _FLOAT32.tiny)
    for row, extra in asks.extras.items():
        settings[row, 6] = asks.targets[row] == DRAWN and _is_adjusted(extra)
    return settings


def _counted(counts: Array, frequency: float, presence: float) -> Array:
    """What the counts add to their logits. It stays finite, as minus infinity would ban a token."""
    with np.errstate(over="ignore"):
        addend: Array = (-counts * frequency - presence).clip(-1e300, 1e300)
    return addend


def _is_adjusted(extra: Extra) -> bool:
    return extra.penalties is not None or extra.mask is not None
