"""`Engine`: a loaded model and its cache. Each method hands over to the module of its job."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy as np
from numpy.typing import NDArray

from kvgrove.backends.base import Variant
from kvgrove.calls.chat import open_chat
from kvgrove.calls.context import Context, Prompt, Prompts, new_context
from kvgrove.calls.explain import Explanation, draw_tree, explain
from kvgrove.calls.generate import complete, launch, prepare
from kvgrove.calls.job import Job
from kvgrove.calls.logits import hidden_states, logits, logprobs
from kvgrove.calls.notices import warn_once
from kvgrove.calls.reply import Reply
from kvgrove.calls.scores import Scores, score
from kvgrove.checks import flag, token_ids, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.options import Keywords
from kvgrove.text.joins import Transcript

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from kvgrove.labels.fit.classifier import Classifier
    from kvgrove.labels.questions import Question
    from kvgrove.labels.row import Row
    from kvgrove.variants.result import Sweep

One = str | Context | Sequence[int]
Many = Iterable[One] | Mapping[str, Any]  # The mapping is a tokenizer's output.
OnError = Literal["raise", "record"]
Floats = NDArray[np.float32]

# The values with which a sampling filter does nothing, or asks for greedy decoding itself.
_FILTERS_OFF = {"top_k": (None, -1, 0, 1), "top_p": (None, 1), "min_p": (None, 0)}


# The methods' keywords, for their overloads on one prompt and on many.
class _BatchKeywords(TypedDict, total=False):
    attention_mask: Any
    progress: bool


class _GenerateKeywords(_BatchKeywords, Keywords, total=False):
    pass


class _LastKeywords(_BatchKeywords, total=False):
    last: int | None


class _LensKeywords(_LastKeywords, total=False):
    layers: Iterable[int] | None


class _WindowKeywords(_LastKeywords, total=False):
    window: int | None
    stride: int | None


class _ScoreKeywords(_BatchKeywords, total=False):
    end: str | None


class _AskKeywords(TypedDict, total=False):
    instructions: str | None
    columns: Iterable[Any] | None
    overflow: Literal["error", "truncate"]
    calibrate: bool
    scope: str | None
    on_error: OnError
    progress: bool


@dataclass(frozen=True)
class Stats:
    """Running totals of tokens, and memory in bytes. The loaded engine counts its variants too."""

    computed_tokens: int
    cached_tokens: int
    evicted_tokens: int
    memory_used: int
    memory_limit: int
    tier_failures: int = 0  # Calls to a tier that failed or were late, and damaged blocks.


class Engine:
    """A loaded model and its cache, from `kvgrove.load`. It is thread-safe, and a context manager.

    A prompt is a str, a sequence of token ids or a `Context`. Where a list of prompts or a 2-D
    array is given, they run as one batch and the results are a list in the same order. Ids whose
    `attention_mask` is 0 are left out. `progress=True` shows a bar on a terminal or in a notebook.
    """

    def __init__(self, instance: Instance, base: Engine | None = None) -> None:
        self._instance = instance
        self._base = base  # The loaded engine, which a variant keeps from being collected.
        instance.owner, loop = weakref.ref(self), instance.loop
        close_variant = partial(loop.close_runner, instance.runner)
        forget = loop.close_soon if base is None else partial(loop.post, close_variant)
        weakref.finalize(self, forget).atexit = False  # type: ignore[misc, unused-ignore]

    @property
    def name(self) -> str:
        """The model, as it was given to `load`."""
        return self._instance.name

    @property
    def context_size(self) -> int:
        """The longest sequence, in tokens."""
        return self._instance.context_size

    @property
    def layer_count(self) -> int:
        """How many layers this engine runs."""
        return len(self._instance.variant.layers)

    @property
    def layers(self) -> tuple[int, ...]:
        """The checkpoint's layer at each place of this engine."""
        return self._instance.variant.layers

    @property
    def vocab_size(self) -> int:
        """How many token ids the model has, which is the length of its logits."""
        return self._instance.vocab_size

    @property
    def eos_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply."""
        return tuple(sorted(self._instance.eos_ids))

    @property
    def kernels(self) -> str:
        """Which code computes, for people and bug reports."""
        return self._instance.kernels

    @property
    def exact(self) -> bool:
        """Whether logits depend on `fingerprint` and the tokens alone, to the last bit."""
        return self._instance.exact

    @property
    def fingerprint(self) -> str:
        """A hash of the model and of the arithmetic. State is valid for one fingerprint."""
        return self._instance.fingerprint.digest

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The token ids of `text`."""
        self._instance.check_open()
        return self._instance.tokenizer.encode(text, flag("add_special_tokens", add_special_tokens))

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        self._instance.check_open()
        return self._instance.tokenizer.decode(token_ids(ids, self._instance.vocab_size))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: One, **keywords: Unpack[_GenerateKeywords]
    ) -> Reply: ...
    @overload
    def generate(self, prompt: Many, **keywords: Unpack[_GenerateKeywords]) -> list[Reply]: ...
    def generate(
        self, prompt: Any, *, attention_mask: Any = None, progress: bool = False, **keywords: Any
    ) -> Reply | list[Reply]:
        """Write a reply. It is greedy unless `temperature` is above 0.

        Without `max_tokens`, a chat's reply or one under a schema may fill the context. Any other
        gets 256 tokens.

        Sampling: `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `logit_bias`, `seed`.
        Ending: `max_tokens`, `max_thinking_tokens`, `stop`, `stop_tokens`, `ignore_eos`,
        `overflow`, `keep`.
        Form: `regex`, `json_schema`. Also `top_logprobs`, `prompt_logprobs`, `use_cache`.
        """
        prompts = Prompts(self._instance, prompt, attention_mask)
        replies = complete(self._instance, self._jobs(prompts, 1, keywords), len(prompts), progress)
        return replies if prompts.is_batch else replies[0]

    def sample(
        self, prompt: One, n: int = 1, *, progress: bool = False, **keywords: Unpack[Keywords]
    ) -> list[Reply]:
        """`n` independent draws over one copy of the prompt, with the keywords of `generate`."""
        prompts, n = Prompts(self._instance, prompt), whole_number("n", n, 0, 2**20)
        if prompts.is_batch:
            raise InvalidRequest(
                "sample takes one prompt that is not empty. For a batch, generate."
            )
        return complete(self._instance, self._jobs(prompts, n, keywords), n, progress)

    @overload
    def stream(  # type: ignore[overload-overlap]
        self, prompt: One, *, attention_mask: Any = None, **keywords: Unpack[Keywords]
    ) -> Job: ...
    @overload
    def stream(
        self, prompt: Many, *, attention_mask: Any = None, **keywords: Unpack[Keywords]
    ) -> list[Job]: ...
    def stream(
        self, prompt: Any, *, attention_mask: Any = None, **keywords: Any
    ) -> Job | list[Job]:
        """Start a reply in the running batch and return at once. Takes `generate`'s keywords."""
        prompts = Prompts(self._instance, prompt, attention_mask)
        jobs = launch(self._instance, self._jobs(prompts, 1, keywords))
        return jobs if prompts.is_batch else jobs[0]

    @overload
    def logits(  # type: ignore[overload-overlap]
        self, prompt: One, **keywords: Unpack[_LensKeywords]
    ) -> Floats: ...
    @overload
    def logits(self, prompt: Many, **keywords: Unpack[_LensKeywords]) -> list[Floats]: ...
    def logits(
        self,
        prompt: Any,
        *,
        last: int | None = None,
        layers: Iterable[int] | None = None,
        attention_mask: Any = None,
        progress: bool = False,
    ) -> Floats | list[Floats]:
        """Logits: [vocab] for the next token, or [last, vocab] after each of the `last` tokens.

        `layers` adds a first axis, the logit lens: the logits of each of those `hidden_states`.
        """
        prompts = Prompts(self._instance, prompt, attention_mask)
        return logits(self._instance, prompts, last, progress, layers)

    @overload
    def logprobs(  # type: ignore[overload-overlap]
        self, prompt: One, **keywords: Unpack[_WindowKeywords]
    ) -> Floats: ...
    @overload
    def logprobs(self, prompt: Many, **keywords: Unpack[_WindowKeywords]) -> list[Floats]: ...
    def logprobs(
        self,
        prompt: Any,
        *,
        last: int | None = None,
        window: int | None = None,
        stride: int | None = None,
        attention_mask: Any = None,
        progress: bool = False,
    ) -> Floats | list[Floats]:
        """The logprob of each token from the second on, or of the `last` ones.

        With a `window`, the prompt may be longer than the context. It is read in windows of that
        many tokens, `stride` (half a window) apart, and a token is scored in the first that has it.
        """
        prompts = Prompts(self._instance, prompt, attention_mask)
        return logprobs(self._instance, prompts, last, window, stride, progress)

    @overload
    def hidden_states(  # type: ignore[overload-overlap]
        self, prompt: One, layers: Iterable[int] | None = None, **keywords: Unpack[_LastKeywords]
    ) -> Floats: ...
    @overload
    def hidden_states(
        self, prompt: Many, layers: Iterable[int] | None = None, **keywords: Unpack[_LastKeywords]
    ) -> list[Floats]: ...
    def hidden_states(
        self,
        prompt: Any,
        layers: Iterable[int] | None = None,
        *,
        last: int | None = None,
        attention_mask: Any = None,
        progress: bool = False,
    ) -> Floats | list[Floats]:
        """Hidden states: [layers, hidden] at the last token, or [layers, last, hidden].

        As in transformers, layer 0 is the embeddings, and the last one, or -1, is after the final
        norm. The default is all of them.
        """
        prompts = Prompts(self._instance, prompt, attention_mask)
        return hidden_states(self._instance, prompts, layers, last, progress)

    @overload
    def score(  # type: ignore[overload-overlap]
        self, prompt: One, options: Iterable[Any], **keywords: Unpack[_ScoreKeywords]
    ) -> Scores: ...
    @overload
    def score(
        self, prompt: Many, options: Iterable[Any], **keywords: Unpack[_ScoreKeywords]
    ) -> list[Scores]: ...
    def score(
        self,
        prompt: Any,
        options: Iterable[Any],
        *,
        end: str | None = None,
        attention_mask: Any = None,
        progress: bool = False,
    ) -> Scores | list[Scores]:
        """How likely each option is to come next, as `str(option)` and then `end`."""
        prompts = Prompts(self._instance, prompt, attention_mask)
        return score(self._instance, prompts, options, end, progress)

    def context(
        self, prompt: One, *, prefill: bool = True, scope: str | None = None, progress: bool = False
    ) -> Context:
        """A prompt to build on. What is in a `scope` can be hit from that scope only."""
        prefill = flag("prefill", prefill)
        return new_context(self._instance, prompt, prefill=prefill, scope=scope, progress=progress)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        scope: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        overflow: Literal["error", "drop"] = "error",
        reserve: int | None = None,
        **template_keywords: Any,
    ) -> Context:
        """The messages in the model's own template, ready for the reply. Computes nothing.

        With `overflow="drop"`, the oldest turns are dropped until `reserve` tokens of the context
        are free. The default is 512, or a quarter of a smaller context.
        """
        return open_chat(
            self._instance,
            messages,
            template_keywords,
            scope=scope,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            overflow=overflow,
            reserve=reserve,
        )

    def fill(
        self,
        template: str | Sequence[Mapping[str, Any]],
        records: Any,
        *,
        calibrate: bool = False,
        scope: str | None = None,
        on_error: OnError = "raise",
        progress: bool = False,
    ) -> Iterator[Row]:
        """Fill the template's slots for each record, or each row of a frame: lazily and in order.

        `calibrate` takes out how much the model favours each option over a sample of the records.
        """
        keywords = {"calibrate": calibrate, "on_error": on_error, "progress": progress}
        from kvgrove.labels.templates.fill import fill

        return fill(self._instance, template, records, scope=scope, **keywords)

    @overload
    def ask(  # type: ignore[overload-overlap]
        self,
        subject: str | Mapping[str, Any] | Context | None,
        questions: Mapping[str, str | Question] | Classifier,
        **keywords: Unpack[_AskKeywords],
    ) -> Row: ...
    @overload
    def ask(
        self,
        subject: object,
        questions: Mapping[str, str | Question] | Classifier,
        **keywords: Unpack[_AskKeywords],
    ) -> Iterator[Row]: ...
    def ask(
        self,
        subject: Any,
        questions: Mapping[str, str | Question] | Classifier,
        *,
        instructions: str | None = None,
        columns: Iterable[Any] | None = None,
        overflow: Literal["error", "truncate"] = "error",
        calibrate: bool = False,
        scope: str | None = None,
        on_error: OnError = "raise",
        progress: bool = False,
    ) -> Row | Iterator[Row]:
        """Answer named questions about a text or a record. A str is a yes-or-no question.

        An iterable or a frame of subjects gives rows lazily and in order. Of a record, the model
        sees `columns`, or else all. No answer depends on another question. `calibrate` is `fill`'s.
        With `overflow="truncate"`, a subject that is too long keeps its start.
        A `Classifier` from `fit` can stand in for the questions.
        """
        from kvgrove.labels.ask import ask
        from kvgrove.labels.fit.classifier import ask_task

        task = ask_task(questions, instructions, columns, overflow)
        return ask(
            self._instance,
            subject,
            task,
            scope=scope,
            calibrate=calibrate,
            on_error=on_error,
            progress=progress,
        )

    def fit(
        self,
        known: Any,
        questions: Mapping[str, str | Question],
        *,
        gold: Mapping[str, Any],
        columns: Iterable[Any] | None = None,
        instructions: str | None = None,
        scope: str | None = None,
        progress: bool = False,
    ) -> Classifier:
        """Learn the questions from a frame, or a list of records, with known answers.

        `gold` maps a question's name to the column of its answers. Others are asked as they are.
        """
        from kvgrove.labels.ask import AskTask
        from kvgrove.labels.fit.classifier import fit

        task = AskTask(questions, instructions, columns)
        return fit(self._instance, known, task, gold, scope, progress)

    def restore(self, path: str | os.PathLike[str], *, recompute: bool = False) -> Context:
        """The context that `Context.save` wrote, with its state back in the cache.

        With `recompute`, it may be from any model with the same tokenizer. Its state is then
        computed again from its tokens.
        """
        from kvgrove.runtime.saving import restore

        tokens, scope = restore(self._instance, path, flag("recompute", recompute))
        return Context(self._instance, Prompt(Transcript(tokens), scope))

    def from_transformers(self, ids: Any, past: Any) -> Context:
        """A context on transformers' state, which is not exact and answers no other prompt."""
        from kvgrove.runtime.exchange import from_transformers

        prompts = Prompts(self._instance, ids)
        if len(prompts) != 1:
            raise InvalidRequest(f"ids must be one sequence, not a batch of {len(prompts)}.")
        (tokens,) = (prompt.tokens for prompt in prompts)
        scope = from_transformers(self._instance, tokens, past)
        return Context(self._instance, Prompt(Transcript(tokens), scope))

    def variant(
        self,
        *,
        layers: Sequence[int] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
        steer: Mapping[int, Any] | str | os.PathLike[str] | None = None,
    ) -> Engine:
        """An engine with these layers of this one, a PEFT folder's LoRA, or other RoPE scaling.

        `steer` maps numbers of `hidden_states` to vectors that are added there. It may also be a
        llama.cpp control vector, as "happy.gguf" or, scaled, "happy.gguf:0.8".

        A variant shares the weights and the memory budget, and never the cached state. An adapter,
        a scaling or steering replaces this engine's own.
        """
        self._instance.check_open()
        return self._open(self._instance.variant.changed(layers, adapter, rope_scaling, steer))

    def sweep(
        self,
        candidates: Mapping[Any, Mapping[str, Any]],
        measure: Callable[[Engine, list[Any]], Iterable[float]],
        items: Iterable[Any],
        *,
        resume: str | os.PathLike[str] | None = None,
        progress: bool = False,
    ) -> Sweep:
        """Search `candidates`, each the keywords of `variant`, for one that beats this engine.

        `measure(variant, some_items)` gives a number for each item, and higher is better. The
        leader is tested on items that were set aside. A sweep goes on from its `resume` file.
        """
        from kvgrove.variants.sweep import sweep

        return sweep(self._instance, self, self._open, candidates, measure, items, resume, progress)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this variant into a new folder, which kvgrove and transformers both load."""
        from kvgrove.variants.save import save_variant

        save_variant(self._instance, path)

    def stats(self) -> Stats:
        """Running totals of tokens, and the memory in use."""
        instance, budget = self._instance, self._instance.loop.budget
        instance.check_open()
        with instance.loop.lock:
            tokens = instance.loop.counts if self._base is None else instance.runner.counts
            failures = sum(sum(t.failures.values()) for t in instance.tier_counts().values())
            return Stats(*tokens, budget.used, budget.limit, failures)

    def explain(self, prompt: One) -> Explanation:
        """How much of `prompt` the cache has, and why the match ends there. Computes nothing."""
        return explain(self._instance, prompt)

    def tree(self, scope: str | None = None) -> str:
        """The prefix tree, drawn for people. Its layout may change."""
        return draw_tree(self._instance, scope)

    def clear(self) -> None:
        """Drop all of this engine's state in memory that is not pinned or in use."""
        self._instance.clear()

    def close(self) -> None:
        """Cancel what runs, finish writing the disk tier, and free the memory.

        Closing the loaded engine closes its variants too.
        """
        loop = self._instance.loop
        if self._base is None:
            loop.close()
        else:
            loop.close_variant(self._instance.runner)

    def _jobs(self, prompts: Prompts, samples: int, keywords: Mapping[str, Any]) -> Iterator[Job]:
        """The jobs of a call. It warns of settings that greedy decoding leaves without effect."""
        jobs = prepare(self._instance, prompts, samples, keywords)
        idle = [name for name, off in _FILTERS_OFF.items() if keywords.get(name) not in off]
        if not keywords.get("temperature") and (idle or samples > 1):
            effect = "all samples are equal" if samples > 1 else f"{idle[0]} has no effect"
            advice = "To sample, give a temperature, such as temperature=0.8."
            warn_once(self._instance, f"At temperature 0, {effect}. {advice}")
        return jobs

    def _open(self, variant: Variant) -> Engine:
        return Engine(self._instance.vary(variant), self._base or self)

    def __enter__(self) -> Engine:
        self._instance.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        notes = [*self._instance.differences, *["closed"] * self._instance.closed]
        return f"<Engine {', '.join([repr(self._instance.name), *notes])}>"

    def __reduce__(self) -> Any:
        raise TypeError("An Engine cannot be copied or pickled. Load one in each process.")
