"""What the commands, the server and the integrations may use besides the public interface.

It is private to the package, and the only way for them to reach what is inside an engine.
"""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from datetime import date
from typing import Any, NamedTuple

from kvgrove.backends.cpu.targets import choose_kernels
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.views import Branch
from kvgrove.calls import explain, scores
from kvgrove.calls.chat import FIXED_DATE, open_chat
from kvgrove.calls.context import Context, Prompts
from kvgrove.calls.explain import Explanation, Match
from kvgrove.calls.generate import launch, prepare
from kvgrove.calls.job import Event, Job
from kvgrove.chat.replies.turn import Turn
from kvgrove.engine import Engine
from kvgrove.labels.ask import AskTask, ask_one
from kvgrove.labels.calibration import measure
from kvgrove.labels.form import Calibration
from kvgrove.labels.low_mass import RowWarnings
from kvgrove.labels.records import Records
from kvgrove.labels.row import Row
from kvgrove.labels.run import rows
from kvgrove.labels.templates.fill import FillTask
from kvgrove.labels.window import Window
from kvgrove.runtime.saving import save
from kvgrove.runtime.work import ChosenLogprobs
from kvgrove.text.tokenizer import Tokenizer

__all__ = ["PAGE_SIZE", "Branch"]

Task = FillTask | AskTask


class Counters(NamedTuple):
    waiting: int
    running: int
    memory_hits: int  # In tokens.
    disk_hits: int
    shared_hits: int
    tier_failures: dict[tuple[str, str], int]  # By tier and cause.


def tokenizer_of(engine: Engine) -> Tokenizer:
    return engine._instance.tokenizer


def model_sampling(engine: Engine) -> dict[str, float]:
    """The keywords of `generate` that the model's generation_config.json recommends."""
    return dict(engine._instance.model.generation_defaults.sampling)


def fixed_date(engine: Engine) -> date:
    """The date for chats whose results should not depend on the day."""
    return engine._instance.today or FIXED_DATE


def check_open(engine: Engine) -> None:
    engine._instance.check_open()


def check_lengths(contexts: list[Context]) -> list[Context]:
    """`contexts`, if none is too long. Of one that is, little more than would fit is tokenized."""
    for index, context in enumerate(contexts):
        subject = f"Prompt {index} of the batch" if len(contexts) > 1 else "The prompt"
        context._prompt.transcript.check_fits(context._instance.context_size, subject)
        context._instance.check_length(len(context), subject)
    return contexts


def default_kernels() -> str:
    """The CPU kernels that a bfloat16 model gets on this machine."""
    return choose_kernels(allow_pairs=True).target.name


def page_bytes(engine: Engine) -> int:
    """The most that `PAGE_SIZE` tokens take of `memory`."""
    return engine._instance.tree.whole_page_bytes


def branches(engine: Engine, scope: str | None, limit: int) -> list[Branch]:
    """At most `limit` branches of the scope's tree."""
    return engine._instance.branches(scope, limit)


def explain_with(context: Context, advice: Mapping[str, str]) -> tuple[Explanation, Match]:
    """`Engine.explain` with other advice for some reasons, and the match that it tells of."""
    match = explain.find_match(context._instance, context)
    return explain.explain_match(context._instance, match, {**explain.ADVICE, **advice}), match


def tier_hits(engine: Engine) -> dict[str, int]:
    """The tokens read from each tier that the engine has: "disk" and "shared"."""
    return {tier: counts.hit_tokens for tier, counts in engine._instance.tier_counts().items()}


def counters(engine: Engine) -> Counters:
    instance, scheduler = engine._instance, engine._instance.loop.scheduler
    instance.check_open()
    with instance.loop.lock:
        tiers = instance.tier_counts()
        disk, shared = (tiers[t].hit_tokens if t in tiers else 0 for t in ("disk", "shared"))
        queues = len(scheduler.waiting), len(scheduler.running)
        memory = max(instance.runner.cached_tokens - disk - shared, 0)
    failures = {
        (tier, cause): count
        for tier, counts in tiers.items()
        for cause, count in counts.failures.items()
    }
    return Counters(*queues, memory, disk, shared, failures)


def cancellable(
    engine: Engine, callback: Callable[[Callable[[], None]], object]
) -> AbstractContextManager[None]:
    """A block that gives `callback` a way to cancel each batch that this thread starts in it."""
    return engine._instance.on_submit(callback)


def chat(engine: Engine, messages: Any, template_keywords: Any, **keywords: Any) -> Context:
    """`Engine.chat` with the template's keywords kept apart, and with a client's `choice`."""
    return open_chat(engine._instance, messages, template_keywords, **keywords)


def turn_of(context: Context) -> Turn:
    """What is known of the reply to a context that `chat` made."""
    assert context._prompt.chat is not None
    return context._prompt.chat.turn


def start_samples(engine: Engine, prompt: Any, *, samples: int = 1, **keywords: Any) -> list[Job]:
    """`Engine.sample` as streams, for one prompt or several."""
    instance = engine._instance
    return launch(instance, prepare(instance, Prompts(instance, prompt), samples, keywords))


def events(job: Job) -> Iterator[Event]:
    return job._events()


def async_events(job: Job) -> AsyncIterator[Event]:
    return job._aevents()


def progress(job: Job) -> tuple[int, int]:
    """Prompt tokens that are done, and how many there are."""
    return job._work.prompt_done, job._work.prompt_length


def score_quietly(
    engine: Engine, prompts: Sequence[Any], options: Iterable[Any], *, end: str | None = None
) -> list[scores.Scored]:
    """`Engine.score` on a list, with each warning beside its scores."""
    batch = Prompts(engine._instance, list(prompts))
    return list(scores.score_quietly(engine._instance, batch, options, end, named=False))


def score_endings(
    engine: Engine, pairs: Iterable[tuple[Sequence[int], Sequence[int]]]
) -> list[tuple[float, bool]]:
    """For tokens and the ending that they predict: its logprob, and whether it is the likeliest.

    The tokens include all of the ending but its last id.
    """
    instance, given = engine._instance, list(pairs)
    works = [ChosenLogprobs(instance.tree, ids, None, [[t] for t in end]) for ids, end in given]
    instance.run(works)
    return [
        (sum(float(row[0]) for row in work.logprobs), work.best == list(ending))
        for work, (_, ending) in zip(works, given, strict=True)
    ]


def run_task(
    engine: Engine, task: Task, records: Iterable[Any], calibration: Calibration | None = None
) -> Iterator[Row]:
    """`Engine.fill` or `ask` with each bad row recorded."""
    given = Records(records, len(records) if isinstance(records, Sized) else None)
    return rows(task.form(engine._instance), given, calibration or {})


def run_part(
    engine: Engine, task: Task, records: Sequence[Any], calibration: Calibration | None
) -> list[tuple[Row, RowWarnings]]:
    """`run_task` on a part of a run, at once. Its warnings are left to the run's `LowMassCount`."""
    form = task.form(engine._instance)
    drafts = Window(form, calibration or {}, start_small=False).drafts(records)
    return [(draft.row(form.schema), draft.warnings) for draft in drafts]


def calibrate(
    engine: Engine, task: Task, records: Iterable[Any], count: int
) -> dict[str, list[float]]:
    """What `calibrate=True` measures on the `count` records, as plain JSON for `run_task`."""
    return measure(task.form(engine._instance), records, count)


def ask_quietly(engine: Engine, text: str, questions: Any, scope: str | None = None) -> Row:
    """`Engine.ask` about one text, without warnings."""
    form = AskTask(questions).form(engine._instance, scope)
    return ask_one(form, text).row(form.schema)


def save_with_notes(context: Context, path: str | os.PathLike[str], **notes: str) -> None:
    """`Context.save`, with strings that `read_notes` gives back."""
    save(context._instance, context.tokens, context._prompt.scope, path, notes)
