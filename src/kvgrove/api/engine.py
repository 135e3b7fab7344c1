"""`Engine`: a loaded model and its cache. Each method hands over to the module of its job."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from kvgrove.api import generation, rows
from kvgrove.api.context import Context, chat_context, new_context
from kvgrove.api.explain import Explanation, draw_tree, explain
from kvgrove.api.fill import Row, fill
from kvgrove.api.job import Job
from kvgrove.api.keywords import Keywords
from kvgrove.api.lanes import Blueprint, vary
from kvgrove.api.prompts import check_ids
from kvgrove.api.reply import Reply
from kvgrove.api.scores import Scores, score
from kvgrove.api.source import Recipe
from kvgrove.config import flag, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.thread import Closed

if TYPE_CHECKING:
    from typing_extensions import Unpack

One = str | Context | Sequence[int]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Stats:
    """Tokens are this engine's running totals. Memory, in bytes, is shared with its variants."""

    computed_tokens: int
    cached_tokens: int
    evicted_tokens: int
    memory_used: int
    memory_limit: int
    tier_failures: int = 0  # Calls to a tier that failed or were late, and damaged blocks.


class Engine:
    """Make one with `kvgrove.load`. It is thread-safe, and a context manager.

    A prompt is a str, a sequence of token ids or a `Context`. Where a list of prompts or a 2-D
    array is given, they run as one batch and the results are a list in the same order.
    """

    def __init__(self, blueprint: Blueprint, recipe: Recipe, base: Engine | None) -> None:
        self._core = blueprint.open(recipe)
        self._recipe = recipe
        self._base = base  # The loaded engine, which a variant keeps from being collected.
        self._blueprint = blueprint if base is None else None
        runtime = self._core.runtime
        self._close_lane = partial(runtime.close_lane, self._core.lane)
        forget = runtime.close_soon if base is None else partial(runtime.post, self._close_lane)
        weakref.finalize(self, forget).atexit = False  # type: ignore[misc, unused-ignore]

    @property
    def exact(self) -> bool:
        """Whether logits depend on `fingerprint` and the tokens alone, to the last bit."""
        return self._core.setup.exact

    @property
    def fingerprint(self) -> str:
        """A hash of the model and of the arithmetic. State is valid for one fingerprint."""
        return self._core.fingerprint.digest

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._core.check_open()
        return self._core.tokenizer.encode(text, flag("add_special_tokens", add_special_tokens))

    def detokenize(self, ids: Iterable[int]) -> str:
        self._core.check_open()
        return self._core.tokenizer.decode(check_ids(self._core, ids))

    @overload
    def generate(self, prompt: One, **keywords: Unpack[Keywords]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Iterable[One], **keywords: Unpack[Keywords]) -> list[Reply]: ...
    def generate(self, prompt: Any, **keywords: Any) -> Reply | list[Reply]:
        """Write a reply of up to `max_tokens` (256). It is greedy unless `temperature` is above 0.

        Sampling: `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `logit_bias`, `seed`.
        Ending: `max_tokens`, `stop`, `stop_tokens`, `ignore_eos`, `overflow`, `keep`.
        Form: `regex`, `json_schema`. Also `top_logprobs`, `prompt_logprobs`, `use_cache`.
        """
        jobs, is_batch = generation.prepare(self, prompt, 1, keywords)
        replies = generation.complete(self, jobs)
        return replies if is_batch else replies[0]

    def sample(self, prompt: One, n: int = 1, **keywords: Unpack[Keywords]) -> list[Reply]:
        """`n` independent draws over one copy of the prompt, with the keywords of `generate`."""
        jobs, is_batch = generation.prepare(self, prompt, whole_number("n", n, 0, 2**20), keywords)
        if is_batch:
            raise InvalidRequest(
                "sample takes one prompt that is not empty. For a batch, generate."
            )
        return generation.complete(self, jobs)

    @overload
    def stream(self, prompt: One, **keywords: Unpack[Keywords]) -> Job: ...  # type: ignore[overload-overlap]
    @overload
    def stream(self, prompt: Iterable[One], **keywords: Unpack[Keywords]) -> list[Job]: ...
    def stream(self, prompt: Any, **keywords: Any) -> Job | list[Job]:
        """Start a reply in the running batch and return at once. Takes `generate`'s keywords."""
        jobs, is_batch = generation.prepare(self, prompt, 1, keywords)
        generation.launch(self, jobs)
        return jobs if is_batch else jobs[0]

    @overload
    def logits(self, prompt: One, *, last: int | None = None) -> Floats: ...  # type: ignore[overload-overlap]
    @overload
    def logits(self, prompt: Iterable[One], *, last: int | None = None) -> list[Floats]: ...
    def logits(self, prompt: Any, *, last: int | None = None) -> Floats | list[Floats]:
        """[vocab] for the next token, or [last, vocab] after each of the `last` tokens."""
        return rows.logits(self._core, prompt, last)

    @overload
    def logprobs(self, prompt: One, *, last: int | None = None) -> Floats: ...  # type: ignore[overload-overlap]
    @overload
    def logprobs(self, prompt: Iterable[One], *, last: int | None = None) -> list[Floats]: ...
    def logprobs(self, prompt: Any, *, last: int | None = None) -> Floats | list[Floats]:
        """Of each token from the second on, or of the `last` ones, given those before it."""
        return rows.logprobs(self._core, prompt, last)

    @overload
    def score(self, prompt: One, options: Iterable[Any], *, end: str | None = None) -> Scores: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, prompt: Iterable[One], options: Iterable[Any], *, end: str | None = None
    ) -> list[Scores]: ...
    def score(
        self, prompt: Any, options: Iterable[Any], *, end: str | None = None
    ) -> Scores | list[Scores]:
        """How likely each option is to come next, as `str(option)` and then `end`."""
        return score(self, prompt, options, end=end)

    def context(self, prompt: One, *, prefill: bool = True, scope: str | None = None) -> Context:
        """A prompt to build on. What is in a `scope` can be hit from that scope only."""
        return new_context(self, prompt, prefill=flag("prefill", prefill), scope=scope)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        scope: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **template_keywords: Any,
    ) -> Context:
        """The messages in the model's own template, ready for the reply. Computes nothing."""
        return chat_context(
            self,
            messages,
            scope=scope,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **template_keywords,
        )

    def fill(
        self,
        template: str | Sequence[Mapping[str, Any]],
        records: Iterable[Mapping[str, Any]],
        *,
        scope: str | None = None,
        on_error: Literal["raise", "record"] = "raise",
    ) -> Iterator[Row]:
        """Fill the template's slots for each record: lazily, in batches and in order."""
        return fill(self, template, records, scope=scope, on_error=on_error)

    def restore(self, path: str | os.PathLike[str]) -> Context:
        """The context that `Context.save` wrote, with its state back in the cache."""
        from kvgrove.api.state import restore

        return restore(self, path)

    def from_transformers(self, ids: Any, past: Any) -> Context:
        """A context on transformers' state, which is not exact and answers no other prompt."""
        from kvgrove.api.exchange import from_transformers

        return from_transformers(self, ids, past)

    def variant(
        self,
        *,
        layers: Sequence[int] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
    ) -> Engine:
        """An engine with these layers of this one, a PEFT folder's LoRA, or other RoPE scaling.

        It shares the weights and the memory budget, and never the cached state. An adapter or a
        scaling replaces this engine's own.
        """
        self._core.check_open()
        base = self._base or self
        if (blueprint := base._blueprint) is None:
            raise Closed
        return Engine(blueprint, vary(self._recipe, layers, adapter, rope_scaling), base)

    def stats(self) -> Stats:
        self._core.check_open()
        lane, runtime = self._core.lane, self._core.runtime
        with runtime.lock:
            tokens = lane.computed_tokens, lane.cached_tokens, lane.tree.evicted_tokens
            failures = sum(sum(t.failures.values()) for t in self._core.tier_counts().values())
            return Stats(*tokens, runtime.budget.used, runtime.budget.limit, failures)

    def explain(self, prompt: One) -> Explanation:
        """How much of `prompt` the cache has, and why the match ends there. Computes nothing."""
        return explain(self, prompt)

    def tree(self, scope: str | None = None) -> str:
        """The prefix tree, drawn for people. Its layout may change."""
        return draw_tree(self, scope)

    def clear(self) -> None:
        """Drop all of this engine's state in memory that is not pinned or in use."""
        self._core.runtime.call(self._core.lane, self._core.lane.clear)

    def close(self) -> None:
        """Cancel what runs, finish writing the disk tier, and free the memory.

        Closing the loaded engine closes its variants too.
        """
        runtime = self._core.runtime
        if self._base is None:
            runtime.close()
            self._blueprint = None
        elif not runtime.forked:
            with contextlib.suppress(Closed):
                runtime.call(None, self._close_lane)

    def __enter__(self) -> Engine:
        self._core.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self._core.name!r}{', closed' * self._core.lane.closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("An Engine cannot be copied or pickled. Load one in each process.")
