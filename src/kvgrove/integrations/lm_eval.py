"""The model `kvgrove` for lm-eval. Needs the `eval` extra.

Importing this module registers the model. lm-eval's own command finds no plug-ins, so run that
command through this module:

    python -m kvgrove.integrations.lm_eval --model kvgrove --model_args pretrained=NAME --tasks ...
"""

import inspect
import logging
import operator
import os
import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

from kvgrove.extras import install_hint

try:
    import lm_eval.models  # noqa: F401  # lm-eval lists its own models only while it knows none.
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import (
        get_rolling_token_windows,
        make_disjoint_window,
        simple_parse_args_string,
    )
    from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"This needs the 'eval' extra. {install_hint('eval')}") from error

import kvgrove
from kvgrove import Engine, Job, frontend
from kvgrove.chat.render import render_chat
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checks import flag, refuse, whole_number
from kvgrove.errors import ContextOverflow, InvalidRequest, ModelError
from kvgrove.tiers.valkey.address import given_or_ambient, refuse_password

_log = logging.getLogger(__name__)

_BATCH = 64  # Requests given to the engine at a time. Results do not depend on it.
_DEFAULT_MAX_TOKENS = 256
_DEFAULT_DEVICE = "cuda:0"  # What lm-eval's command passes if the user names none.

# Arguments of lm-eval's `hf` model that cannot change a result here. kvgrove forms its own
# batches, and never runs code from a model's repository.
_WITHOUT_EFFECT = ("batch_size", "max_batch_size", "trust_remote_code", "logits_cache")
# Others, and those of its generation, with the values that ask for what kvgrove does anyway.
_USUAL: dict[str, tuple[object, ...]] = {
    "dtype": ("auto",),
    "softmax_dtype": ("float32", "float"),
    "backend": ("default", "causal"),
    "revision": ("main",),
    "subfolder": ("",),
    **dict.fromkeys(("use_fast_tokenizer", "truncation"), (True, False)),
    **dict.fromkeys(("parallelize", "autogptq", "gptqmodel", "early_stopping"), (False,)),
    **dict.fromkeys(("num_beams", "num_return_sequences", "length_penalty"), (1,)),
}

# The texts, if lm-eval may cache the result under them; the context's ids; the ids to score.
Scoring = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("kvgrove")
class KvgroveLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a model for `kvgrove.load`, which gets its own keywords, or an `Engine`.

    The other arguments mean what they mean for lm-eval's `hf` model.
    """

    def __init__(
        self,
        pretrained: str | Engine,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | int | None = None,
        **others: Any,
    ) -> None:
        super().__init__()
        self.engine = engine = _open_engine(pretrained, _effective(others))
        self._tokenizer = frontend.tokenizer_of(engine)
        self.max_length = engine.context_size
        if max_length is not None:
            self.max_length = whole_number("max_length", max_length, 1, engine.context_size)
        self._adds_bos = None if add_bos_token is None else flag("add_bos_token", add_bos_token)
        self._prefix = self._tokenizer.bos_id
        if prefix_token_id is not None:
            self._prefix = whole_number(
                "prefix_token_id", prefix_token_id, 0, engine.vocab_size - 1
            )
        if not isinstance(chat_template_args, Mapping | None):
            raise refuse("chat_template_args", chat_template_args, "a dict")
        self._template_keywords = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_keywords["enable_thinking"] = flag("enable_thinking", enable_thinking)
        if isinstance(think_end_token, int):
            think_end_token = engine.detokenize([think_end_token])
        self._end_of_thinking = think_end_token

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> "KvgroveLM":
        """`--model_args` wins over `--device` and `--batch_size`, which always have values."""
        return cls(**{**(additional_config or {}), **arg_dict})

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> "KvgroveLM":
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int:
        ends = [self._tokenizer.eos_id, *self.engine.eos_tokens]
        if (token := next((end for end in ends if end is not None), None)) is None:
            raise ModelError("lm-eval needs an end-of-text token, and this model names none.")
        return token

    @property
    def prefix_token_id(self) -> int:
        """What a text without a context follows."""
        return self.eot_token_id if self._prefix is None else self._prefix

    @property
    def tokenizer_name(self) -> str:
        """lm-eval caches rendered chats under this name."""
        chats = repr((self._tokenizer.chat_templates, self._template_keywords))
        return digest(self._tokenizer.digest, chats)[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template not in (True, False, None, "default"):
            raise InvalidRequest("Only the model's default chat template can be applied.")
        return self._tokenizer.chat_templates.get("default") if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The text as the template wrote it. Its tokens need not decode to the same."""
        text = render_chat(
            self._tokenizer,
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            keywords=self._template_keywords,
            today=frontend.fixed_date(self.engine),
        )
        return str.__str__(text)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is not None:
            return self.engine.tokenize(string, add_special_tokens)
        bos, bos_id = self._tokenizer.names.get("bos_token"), self._tokenizer.bos_id
        if self._adds_bos is False or (bos and string.startswith(bos)):  # As a chat template may.
            return self.engine.tokenize(string, add_special_tokens=False)
        tokens = self.engine.tokenize(string)
        if self._adds_bos and bos_id is not None and tokens[:1] != [bos_id]:
            tokens.insert(0, bos_id)
        return tokens

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Split the tokens of the whole text where they part from the context's, as `score` does.

        lm-eval splits by their count, which leaves nothing to score if a token spans the join.
        """
        whole, start = self.tok_encode(context + continuation), self.tok_encode(context.rstrip())
        shared = len(list(takewhile(bool, map(operator.eq, whole, start))))
        return whole[:shared] or [self.prefix_token_id], whole[shared:]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        totals = []
        for request in tqdm(requests, desc="Scoring texts", disable=disable_tqdm):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
            pairs = map(make_disjoint_window, windows)
            scored = self._score([(None, context, rest) for context, rest in pairs])
            totals.append(sum(logprob for logprob, _ in scored))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as progress:
            for first in range(0, len(requests), _BATCH):
                batch = requests[first : first + _BATCH]
                with ExitStack() as running:
                    jobs = [running.enter_context(self._start(*each.args)) for each in batch]
                    for request, job in zip(batch, jobs, strict=True):
                        texts.append(self._answer(job.result().text, request.args[1]))
                        self.cache_hook.add_partial("generate_until", request.args, texts[-1])
                        progress.update()
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[Scoring], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        # In this order, requests that share a prefix are neighbours, however small the memory.
        order = sorted(range(len(requests)), key=lambda index: requests[index][1:])
        results: dict[int, tuple[float, bool]] = {}
        with tqdm(total=len(requests), desc="Scoring", disable=disable_tqdm) as progress:
            for first in range(0, len(order), _BATCH):
                batch = order[first : first + _BATCH]
                results.update(zip(batch, self._score([requests[i] for i in batch]), strict=True))
                progress.update(len(batch))
        return [results[index] for index in range(len(requests))]

    def _score(self, requests: Sequence[Scoring]) -> list[tuple[float, bool]]:
        queries = [self._query(context, scored) for _, context, scored in requests]
        results = frontend.score_endings(self.engine, queries)
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _query(self, context: list[int], scored: list[int]) -> tuple[list[int], list[int]]:
        if len(scored) > self.max_length:
            raise ContextOverflow(
                f"A continuation has {len(scored)} tokens, and context_size is {self.max_length}."
            )
        return self._last(context + scored[:-1], self.max_length), scored

    def _start(self, context: str, options: dict[str, Any]) -> Job:
        keywords = _effective(normalize_gen_kwargs(options, _DEFAULT_MAX_TOKENS))
        del keywords["do_sample"]  # The temperature says the same.
        stop, max_tokens = keywords.pop("until"), keywords.pop("max_gen_toks")
        if max_tokens >= self.max_length:
            raise ContextOverflow(
                f"The task asks for {max_tokens} new tokens, and context_size is "
                f"{self.max_length}. Set max_gen_toks in --gen_kwargs."
            )
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        # lm-eval's --seed seeds this generator, so that sampled runs repeat.
        keywords.setdefault("seed", random.getrandbits(63))
        prompt = self._last(tokens, self.max_length - max_tokens)
        if "stop" in keywords:
            raise InvalidRequest("In lm-eval, stop is called until. Rename it.")
        stop = [] if self._end_of_thinking else [*filter(None, stop)]
        return self.engine.stream(prompt, max_tokens=max_tokens, stop=stop, **keywords)

    def _answer(self, text: str, options: dict[str, Any]) -> str:
        """What follows the thinking, inside which no stop counts."""
        if not self._end_of_thinking:
            return text
        return str(postprocess_generated_text(text, options.get("until"), self._end_of_thinking))

    def _last(self, tokens: list[int], room: int) -> list[int]:
        """lm-eval's rule for a prompt that is too long: its start is cut off."""
        if len(tokens) > room:
            _log.warning(
                "Cut the first %d of a prompt's %d tokens.", len(tokens) - room, len(tokens)
            )
        return tokens[-room:]


def _effective(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in arguments.items()
        if name not in _WITHOUT_EFFECT and value not in (None, *_USUAL.get(name, ()))
    }


def _open_engine(model: str | Engine, keywords: dict[str, Any]) -> Engine:
    if keywords.get("device") == _DEFAULT_DEVICE:
        _log.warning("Ignored lm-eval's default device, cuda:0. For a GPU, give --device cuda.")
        del keywords["device"]
    adapter = keywords.pop("peft", None)
    if not isinstance(model, Engine):
        model = _load(model, keywords)
    elif others := [name for name in keywords if name != "device"]:
        raise InvalidRequest(f"The engine is loaded, so it cannot take {others}.")
    return model if adapter is None else model.variant(adapter=adapter)


def _load(model: str, keywords: dict[str, Any]) -> Engine:
    url = keywords.pop("cache_url", None)
    refuse_password(url, "lm-eval logs a model's arguments and saves them with the results")
    if (dtype := keywords.pop("dtype", None)) is not None:
        if str(dtype).removeprefix("torch.") not in ("float32", "float"):
            raise refuse("dtype", dtype, "'auto' or 'float32', which is precision='portable'")
        keywords.setdefault("precision", "portable")
    if (file := keywords.pop("gguf_file", None)) is not None:
        model = os.path.join(model, file) if os.path.isdir(model) else f"{model}:{file}"
    if "revision" in keywords:
        keywords["revision"] = str(keywords["revision"])  # lm-eval reads digits as a number.
    known = [*inspect.signature(kvgrove.load).parameters][1:]
    if unknown := [name for name in keywords if name not in known]:
        raise InvalidRequest(
            f"The argument {unknown[0]} is unsupported. Leave it out. "
            f"The keywords of kvgrove.load are: {', '.join(known)}."
        )
    return kvgrove.load(model, cache_url=given_or_ambient(url), **keywords)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
