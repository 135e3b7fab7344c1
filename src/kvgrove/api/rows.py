"""`logits` and `logprobs`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.api.core import Core
from kvgrove.api.prompts import Prompt, check_lengths, resolve_prompts
from kvgrove.config import whole_number
from kvgrove.runtime.work import LogitRows, Scoring

Floats = NDArray[np.float32]


def logits(core: Core, prompt: Any, last: int | None) -> Floats | list[Floats]:
    prompts, is_batch = _resolve(core, prompt, last, unscored=0)
    count = 1 if last is None else int(last)
    works = [LogitRows(core.lane, p.tokens, p.scope, count, core.vocab_size) for p in prompts]
    core.run(works)
    results = [work.values[0] if last is None else work.values for work in works]
    return results if is_batch else results[0]


def logprobs(core: Core, prompt: Any, last: int | None) -> Floats | list[Floats]:
    prompts, is_batch = _resolve(core, prompt, last, unscored=1)
    works = [
        Scoring(core.lane, p.tokens, p.scope, len(p.tokens) - 1 if last is None else int(last))
        for p in prompts
    ]
    core.run(works)
    results = [np.array([note.logprob for note in work.notes], np.float32) for work in works]
    return results if is_batch else results[0]


def _resolve(core: Core, prompt: Any, last: int | None, unscored: int) -> tuple[list[Prompt], bool]:
    prompts, is_batch = resolve_prompts(core, prompt)
    check_lengths(core, prompts, is_batch)
    for index, each in enumerate(prompts if last is not None else ()):
        name = f"For prompt {index} of the batch, last" if is_batch else "last"
        whole_number(name, last, 0, len(each.tokens) - unscored)
    return prompts, is_batch
