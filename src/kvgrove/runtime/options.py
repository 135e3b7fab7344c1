"""The keywords of `generate`, and their checked form."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from kvgrove.checks import choice, flag, refuse, token_ids, unwrap, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.grammar.constraint import Constraint
from kvgrove.grammar.threads import GrammarThread
from kvgrove.runtime.instance import Instance
from kvgrove.sampling import Sampling, read_sampling
from kvgrove.text.thinking import ThinkingTags

DEFAULT_MAX_TOKENS = 256  # For text that has no end of its own.


class Keywords(TypedDict, total=False):
    """The keywords of `generate`, `sample` and `stream`. For each, None means the default."""

    max_tokens: int | None
    max_thinking_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_tokens: Iterable[int] | None
    ignore_eos: bool | None
    regex: str | None
    json_schema: Mapping[str, Any] | str | type | None
    seed: int | Sequence[int] | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    use_cache: bool | None
    overflow: Literal["error", "slide"] | None
    keep: int | None


@dataclass(frozen=True)
class Options:
    """The keywords of `generate` after checking, with the engine's own settings."""

    sampling: Sampling
    max_tokens: int
    max_thinking_tokens: int | None
    stop: tuple[str, ...]
    stop_tokens: frozenset[int]  # With the model's own, unless they are ignored.
    ignored_eos: frozenset[int]
    constraint: Constraint | None
    top_logprobs: int | None
    prompt_logprobs: bool
    use_cache: bool
    speculate: bool
    context_size: int
    keep: int | None  # The tokens that a sliding window keeps. None does not slide.
    thinking: ThinkingTags | None = None  # For a chat's reply, if its stops or limit need them.
    # The replies of one call share it, so a call keeps at most one core busy with masks.
    grammar_thread: GrammarThread = field(default_factory=GrammarThread)

    def slide(self, window: list[int]) -> int:
        """Cut an over-full window down to size, and return how many tokens went.

        The cut moves in steps of half the room, so longer prompts with the same start get the
        same cut for a long while, and hit.
        """
        excess = len(window) - self.context_size
        if self.keep is None or excess <= 0:
            return 0
        step = (self.context_size + 1 - self.keep) // 2
        dropped = math.ceil(excess / step) * step
        del window[self.keep : self.keep + dropped]
        return dropped


def read_options(instance: Instance, keywords: Mapping[str, Any]) -> Options:
    """Check the keywords of `generate`. A grammar among them is compiled outside any scope."""
    if unknown := sorted(keywords.keys() - Keywords.__annotations__.keys()):
        raise InvalidRequest(
            f"There is no keyword {unknown[0]!r}. There are: {', '.join(Keywords.__annotations__)}."
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    defaults = instance.model.generation_defaults
    stop_tokens = _stop_tokens(given.get("stop_tokens", ()), instance.vocab_size)
    ignored = (
        instance.eos_ids - stop_tokens if flag("ignore_eos", given.get("ignore_eos", False)) else ()
    )
    slides = choice("overflow", given.get("overflow", "error"), ("error", "slide")) == "slide"
    keep = whole_number("keep", given.get("keep", 0), 0, instance.context_size - 1)
    grammar = {name: given[name] for name in ("regex", "json_schema") if name in given}
    top, thinking = given.get("top_logprobs"), given.get("max_thinking_tokens")
    return Options(
        sampling=read_sampling(given, instance.vocab_size, defaults.bias_rules),
        max_tokens=whole_number("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS)),
        max_thinking_tokens=None
        if thinking is None
        else whole_number("max_thinking_tokens", thinking),
        stop=_stop_strings(given.get("stop", ())) + defaults.stop,
        stop_tokens=(instance.eos_ids | stop_tokens).difference(ignored),
        ignored_eos=frozenset(ignored),
        constraint=instance.grammars.compile(**grammar) if grammar else None,
        top_logprobs=None
        if top is None
        else min(whole_number("top_logprobs", top), instance.vocab_size),
        prompt_logprobs=flag("prompt_logprobs", given.get("prompt_logprobs", False)),
        use_cache=flag("use_cache", given.get("use_cache", True)),
        speculate=instance.speculate,
        context_size=instance.context_size,
        keep=keep if slides else None,
    )


def read_seeds(seed: Any, prompts: int) -> list[int]:
    if seed is None:
        return [secrets.randbits(128) for _ in range(prompts)]
    seed = unwrap(seed)
    if isinstance(seed, str | bytes) or not isinstance(seed, Sequence):
        return [whole_number("seed", seed, -math.inf)] * prompts
    if len(seed) != prompts:
        raise InvalidRequest(f"seed has {len(seed)} numbers, for {prompts} prompts. Give one each.")
    return [whole_number("seed", each, -math.inf) for each in seed]


def _stop_tokens(ids: Any, vocab_size: int) -> frozenset[int]:
    ids = list(ids) if isinstance(ids, set | frozenset) else ids
    return frozenset(token_ids(ids, vocab_size, "stop_tokens"))


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise refuse("stop", stop, "a string or a list of strings, none of them empty")
    return strings
