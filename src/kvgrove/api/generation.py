"""Starts replies, and waits for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvgrove.api.job import Job
from kvgrove.api.keywords import read_options, read_seeds
from kvgrove.api.prompts import check_lengths, resolve_prompts
from kvgrove.api.reply import Reply
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.generation import Generation

if TYPE_CHECKING:
    from kvgrove.api.engine import Engine


def prepare(
    engine: Engine, prompt: Any, samples: int, keywords: Mapping[str, Any]
) -> tuple[list[Job], bool]:
    """Checked jobs that have not begun, `samples` for each prompt, and whether it was a batch."""
    core = engine._core
    prompts, is_batch = resolve_prompts(core, prompt)
    options = read_options(core, keywords)
    seeds = read_seeds(keywords.get("seed"), len(prompts))
    if options.keep is None:
        check_lengths(core, prompts, is_batch)
    elif options.prompt_logprobs and any(len(p.tokens) > core.context_size for p in prompts):
        raise InvalidRequest(
            "prompt_logprobs needs the whole prompt, but overflow='slide' would cut it. Shorten it."
        )
    jobs = [
        Job(
            engine,
            each,
            Generation(core.lane, core.tokenizer, each.tokens, each.scope, options, seed, n),
        )
        for each, seed in zip(prompts, seeds, strict=True)
        for n in range(samples)
    ]
    return jobs, is_batch


def launch(engine: Engine, jobs: list[Job]) -> list[Job]:
    engine._core.run([job._work for job in jobs], wait=lambda _: None)
    return jobs


def complete(engine: Engine, jobs: list[Job]) -> list[Reply]:
    engine._core.run([job._work for job in jobs], wait=lambda index: jobs[index].result())
    return [job.result() for job in jobs]


def start(engine: Engine, prompt: Any, *, samples: int = 1, **keywords: Any) -> list[Job]:
    """`sample` as streams."""
    return launch(engine, prepare(engine, prompt, samples, keywords)[0])
