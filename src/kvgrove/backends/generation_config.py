"""Reads a model's `generation_config.json`: the ids that end a reply, its bans and its sampling."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvgrove.checks import real_number, whole_number
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.sampling import BiasRule, read_sampling
from kvgrove.text.tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# transformers applies these even when it is greedy. Each has the keyword that comes nearest.
_NOT_APPLIED = {"no_repeat_ngram_size": "repetition_penalty", "forced_bos_token_id": "regex"}


class GenerationDefaults(NamedTuple):
    """What a model's makers ask of its replies."""

    sampling: Mapping[str, float] = {}  # Keywords of `generate`. Only the server applies them.
    bias_rules: Sequence[BiasRule] = ()
    stop: tuple[str, ...] = ()


def read_eos_ids(
    generation_config: Mapping[str, Any],
    config: Mapping[str, Any],
    tokenizer: Tokenizer,
    vocab_size: int,
) -> frozenset[int]:
    """Those of the first config that names any, and the tokenizer's.

    A chat fine-tune often names its end of turn in the tokenizer alone.
    """
    configs = generation_config, config, config.get("text_config") or {}
    named = (each.get("eos_token_id") for each in configs)
    given: Any = next((ids for ids in named if ids is not None), [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
        raise ModelError(
            "In the model's config, eos_token_id must be a token id or a list of them, "
            f"but is {given!r}."
        )
    own = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    return frozenset(int(token) for token in (*ids, *own) if 0 <= token < vocab_size)


def read_generation_defaults(
    generation_config: Mapping[str, Any], eos_ids: Collection[int], vocab_size: int
) -> GenerationDefaults:
    """Raises ModelError for a ban that cannot be read, and warns of what is not applied."""
    _warn_of_unapplied(generation_config)
    given = {name: value for name, value in generation_config.items() if value is not None}
    stop = given.get("stop_strings", ())
    try:
        rules = [rule for rule in _bias_rules(given, eos_ids) if rule.token < vocab_size]
        stop = tuple(filter(str.__len__, [stop] if isinstance(stop, str) else stop))
    except (InvalidRequest, TypeError, ValueError) as error:
        raise ModelError(
            f"The model's generation_config.json has a ban or a stop that is not valid: {error}"
        ) from None
    return GenerationDefaults(_sampling(given, vocab_size), rules, stop)


def _bias_rules(given: Mapping[str, Any], eos_ids: Collection[int]) -> Iterator[BiasRule]:
    def ids(name: str, tokens: Any) -> tuple[int, ...]:
        return tuple(whole_number(f"Each id of {name}", token) for token in tokens)

    for name, first in (("suppress_tokens", math.inf), ("begin_suppress_tokens", 1)):
        yield from (BiasRule(t, -math.inf, first=first) for t in ids(name, given.get(name, ())))
    if least := whole_number("min_new_tokens", given.get("min_new_tokens", 0)):
        yield from (BiasRule(token, -math.inf, first=least) for token in eos_ids)
    for word in given.get("bad_words_ids", ()):
        *before, last = ids("bad_words_ids", word)
        if before or last not in eos_ids:  # As in transformers, a reply can always end.
            yield BiasRule(last, -math.inf, tuple(before))
    pairs = given.get("sequence_bias", ())
    for word, bias in pairs.items() if isinstance(pairs, Mapping) else pairs:
        *before, last = ids("sequence_bias", word)
        bias = bias if bias == -math.inf else real_number("Each bias of sequence_bias", bias)
        yield BiasRule(last, bias, tuple(before))


def _sampling(given: Mapping[str, Any], vocab_size: int) -> dict[str, float]:
    """The settings that `generate` accepts. Others, such as a `top_k` of -1, mean "off"."""
    sampling = {}
    for name in filter(given.__contains__, _SAMPLING):
        with contextlib.suppress(InvalidRequest):
            read_sampling({name: given[name]}, vocab_size)
            sampling[name] = given[name]
    return sampling | {"temperature": 0} if given.get("do_sample") is False else sampling


def _warn_of_unapplied(generation_config: Mapping[str, Any]) -> None:
    for name, keyword in _NOT_APPLIED.items():
        if value := generation_config.get(name):
            warnings.warn(
                f"The model sets {name} to {str(value)[:200]}, which kvgrove does not apply. "
                f"The nearest keyword of generate is {keyword}.",
                RuntimeWarning,
                stacklevel=6,
            )
