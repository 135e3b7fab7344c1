"""The keywords of `generate`, `sample` and `stream`, and their checks."""

import math
import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from kvgrove.api.core import Core
from kvgrove.api.prompts import check_ids
from kvgrove.config import choice, flag, real_number, refuse, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.generation import Options
from kvgrove.sampling.constraint import Constraint
from kvgrove.sampling.sampler import Sampling


class Keywords(TypedDict, total=False):
    """For each, None means the default."""

    max_tokens: int | None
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
    json_schema: Mapping[str, Any] | str | None
    seed: int | Sequence[int] | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    use_cache: bool | None
    overflow: Literal["error", "slide"] | None
    keep: int | None


def read_options(core: Core, keywords: Mapping[str, Any]) -> Options:
    if unknown := sorted(keywords.keys() - Keywords.__annotations__.keys()):
        raise InvalidRequest(
            f"There is no keyword {unknown[0]!r}. There are: {', '.join(Keywords.__annotations__)}."
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    stop_tokens = _ids(core, "stop_tokens", given.get("stop_tokens", ()))
    ignored = (
        core.eos_ids - stop_tokens if flag("ignore_eos", given.get("ignore_eos", False)) else ()
    )
    slides = choice("overflow", given.get("overflow", "error"), ("error", "slide")) == "slide"
    keep = whole_number("keep", given.get("keep", 0), 0, core.context_size - 1)
    top = given.get("top_logprobs")
    return Options(
        sampling=_sampling(core, given),
        max_tokens=whole_number("max_tokens", given.get("max_tokens", 256)),
        stop=_stop_strings(given.get("stop", ())),
        stop_tokens=(core.eos_ids | stop_tokens).difference(ignored),
        ignored_eos=frozenset(ignored),
        constraint=_constraint(core, given.get("regex"), given.get("json_schema")),
        top_logprobs=None
        if top is None
        else min(whole_number("top_logprobs", top), core.vocab_size),
        prompt_logprobs=flag("prompt_logprobs", given.get("prompt_logprobs", False)),
        use_cache=flag("use_cache", given.get("use_cache", True)),
        speculate=core.setup.speculate,
        context_size=core.context_size,
        keep=keep if slides else None,
    )


def read_seeds(seed: Any, prompts: int) -> list[int]:
    if seed is None:
        return [secrets.randbits(128) for _ in range(prompts)]
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if isinstance(seed, str | bytes) or not isinstance(seed, Sequence):
        return [whole_number("seed", seed, -math.inf)] * prompts
    if len(seed) != prompts:
        raise InvalidRequest(f"seed has {len(seed)} numbers, for {prompts} prompts. Give one each.")
    return [whole_number("seed", each, -math.inf) for each in seed]


def _sampling(core: Core, given: Mapping[str, Any]) -> Sampling:
    repetition = real_number("repetition_penalty", given.get("repetition_penalty", 1))
    if repetition <= 0:
        raise refuse("repetition_penalty", repetition, "above 0")
    return Sampling(
        logit_bias=_logit_bias(core, given.get("logit_bias", {})),
        repetition_penalty=repetition,
        presence_penalty=real_number("presence_penalty", given.get("presence_penalty", 0)),
        frequency_penalty=real_number("frequency_penalty", given.get("frequency_penalty", 0)),
        temperature=real_number("temperature", given.get("temperature", 0), 0, 1e30),
        top_k=min(whole_number("top_k", given.get("top_k", 0)), core.vocab_size),
        top_p=real_number("top_p", given.get("top_p", 1), 0, 1),
        min_p=real_number("min_p", given.get("min_p", 0), 0, 1),
    )


def _logit_bias(core: Core, biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise refuse("logit_bias", biases, "a dict from token ids to numbers")
    _ids(core, "logit_bias", list(biases))
    return {
        int(token): -math.inf if _bans(bias) else real_number(f"logit_bias[{token}]", bias)
        for token, bias in biases.items()
    }


def _bans(bias: object) -> bool:
    return isinstance(bias, numbers.Real) and bias == -math.inf


def _ids(core: Core, name: str, ids: Any) -> frozenset[int]:
    try:
        return frozenset(check_ids(core, list(ids) if isinstance(ids, set | frozenset) else ids))
    except InvalidRequest as error:
        raise InvalidRequest(f"{name} takes token ids. {error}") from None


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise refuse("stop", stop, "a string or a list of strings, none of them empty")
    return strings


def _constraint(core: Core, regex: Any, json_schema: Any) -> Constraint | None:
    if regex is None and json_schema is None:
        return None
    return core.grammars.compile(regex=regex, json_schema=json_schema)
