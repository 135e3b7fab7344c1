"""Computes the same tokens in several ways through an engine, and compares the results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.calls.reply import Reply
from kvgrove.engine import Engine

Floats = NDArray[np.float32]


class WrongNumbers(Exception):
    """The kernels' results are wrong. The message goes on from "The kernels"."""


class UnequalBits(WrongNumbers):
    """Two ways to compute the same tokens gave different bits."""


class Sizes(NamedTuple):
    """How much a check computes."""

    length: int
    chunk: int
    forks: int
    new_tokens: int
    repeats: int


class Forks(NamedTuple):
    """Prompts that part from one text at two depths, and the keywords to sample replies with."""

    prompts: list[list[int]]
    keywords: dict[str, Any]

    def generate(self, engine: Engine) -> list[Reply]:
        return engine.generate(self.prompts, **self.keywords)


def random_text(engine: Engine, sizes: Sizes) -> list[int]:
    """As many tokens as `sizes` asks for and the engine has room for, the same ones each time."""
    length = max(min(sizes.length, engine.context_size - sizes.new_tokens), 2)
    text: list[int] = (
        np.random.default_rng(0).integers(engine._instance.vocab_size, size=length).tolist()
    )
    return text


def forks_of(text: Sequence[int], sizes: Sizes, logits: Floats) -> Forks:
    """`logits` are typical of the model. They set a temperature at which draws differ."""
    depths = len(text) - 1, len(text) // 2
    prompts = [[*text[: depths[fork % 2]], fork % len(logits)] for fork in range(sizes.forks)]
    spread = max(float(logits.max() - np.median(logits)), 1e-3)
    keywords = {
        **{"max_tokens": sizes.new_tokens, "ignore_eos": True, "seed": 0, "top_logprobs": 2},
        **{"temperature": spread / 4, "top_k": 40, "top_p": 0.9},
        **{"min_p": 0.01, "logit_bias": {int(logits.argmax()): -np.inf}},
    }
    return Forks(prompts, keywords)


def check_against_scoring(engine: Engine, prompt: list[int], reply: Reply) -> None:
    """A reply's logprobs must be those of the same tokens as one prompt, in an empty cache."""
    engine.clear()
    scored = engine.logprobs([*prompt, *reply.tokens], last=len(reply.tokens))
    require_same_bits([scored], [np.array(reply.logprobs, np.float32)], "when forks decode")


def require_same_bits(ours: Sequence[Floats], theirs: Sequence[Floats], way: str) -> None:
    if [each.tobytes() for each in ours] != [each.tobytes() for each in theirs]:
        raise UnequalBits(f"give other bits {way}")


def require_same_replies(ours: Sequence[Reply], theirs: Sequence[Reply], way: str) -> None:
    if [(r.tokens, r.logprobs) for r in ours] != [(r.tokens, r.logprobs) for r in theirs]:
        raise UnequalBits(f"give other replies {way}")


def check_exact(engine: Engine, length: int = 100, forks: int = 4) -> None:
    """A short check of a whole model: a hit, forks and decoding must change no bit."""
    sizes = Sizes(length, chunk=0, forks=forks, new_tokens=4, repeats=1)
    text = random_text(engine, sizes)
    engine.clear()
    cold = engine.logits(text)
    require_same_bits([engine.logits(text)], [cold], "after a cache hit")
    forked = forks_of(text, sizes, cold)
    for prompt, reply in zip(forked.prompts[:2], forked.generate(engine), strict=False):
        check_against_scoring(engine, prompt, reply)
        require_same_replies([engine.generate(prompt, **forked.keywords)], [reply], "alone")
