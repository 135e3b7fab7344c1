"""What `generate` and `chat` share: the sampling flags, and printing a reply as it grows."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any, get_args

import typer

from kvgrove import Context, Engine, Reply, frontend
from kvgrove.chat.keywords import Effort, template_keywords
from kvgrove.chat.replies.parts import Part
from kvgrove.checks import choice
from kvgrove.cli.options import escaped_flag, flag, flag_group, json_flag
from kvgrove.cli.status import Pace, note, prefill_progress, reused
from kvgrove.errors import ContextOverflow, InvalidRequest

_FIELDS = (
    "text",
    "tokens",
    "logprobs",
    "finish_reason",
    "stopped_by",
    "prompt_tokens",
    "cached_tokens",
)


def _keywords(given: dict[str, Any]) -> dict[str, Any]:
    if "json_schema" in given:
        given["json_schema"] = json_flag("--json-schema", given["json_schema"])
    if "stop" in given:
        given["stop"] = list(map(escaped_flag, given["stop"]))
    return given


sampling_flags = flag_group(
    "sampling",
    [
        flag("max_tokens", int, "N", "Longest reply; 0 only prefills."),
        flag("max_thinking_tokens", int, "N", "Close the thinking after so many tokens."),
        flag("temperature", float, "T", "Default: 0, which takes the likeliest token."),
        flag("top_k", int, "K", "Draw from the K likeliest tokens."),
        flag("top_p", float, "P", "Draw from the likeliest tokens that add up to P."),
        flag("min_p", float, "P", "Skip tokens under P times the likeliest one."),
        flag("repetition_penalty", float, "R", "Above 1 discourages tokens that have occurred."),
        flag("seed", int, "N", "Makes the draws repeatable."),
        flag("stop", list[str], "TEXT", "End the reply before this text. May be repeated."),
        flag("regex", str, "REGEX", "The reply must match this."),
        flag("json_schema", str, "JSON", "The reply must be JSON of this schema."),
    ],
    _keywords,
)


def _template_keywords(given: dict[str, Any]) -> dict[str, Any]:
    if (effort := given.get("reasoning_effort")) is not None:
        choice("--reasoning-effort", effort, get_args(Effort))
    keywords = json_flag("--template-kwargs", given.get("template_kwargs", "{}"))
    return template_keywords(effort, keywords)


# Gives a command's parameter `template` the keywords for the chat template.
template_flags = flag_group(
    "template",
    [
        flag("reasoning_effort", str, "LEVEL", "low, medium or high; none turns thinking off."),
        flag("template_kwargs", str, "JSON", "Keywords for the chat template."),
    ],
    _template_keywords,
)


def has_chat_template(engine: Engine) -> bool:
    return "default" in frontend.tokenizer_of(engine).chat_templates


def refuse_without_template(template: Mapping[str, Any], system: str | None, cause: str) -> None:
    """Refuse the flags that only a chat template can follow. `cause` says why there is none."""
    if system is not None:
        raise InvalidRequest(
            f"--system needs a chat template, and {cause}. Put the text at the start of the prompt."
        )
    if template:
        raise InvalidRequest(
            f"--reasoning-effort and --template-kwargs need a chat template, and {cause}."
        )


def print_reply(
    engine: Engine,
    prompt: str | Context,
    sampling: Mapping[str, Any],
    *,
    as_json: bool,
) -> Reply:
    """Generate a reply: its content onto stdout, and its thinking onto stderr.

    Ctrl-C ends it, and it is returned as "cancelled".
    """
    with overflow_advice("Shorten it."):
        job = engine.stream(prompt, **sampling)
    timer, printer = _Timer(), _Printer()
    with job, warnings.catch_warnings():
        # The job's own warnings name keywords of Python's. The notes below name flags.
        warnings.simplefilter("ignore", UserWarning)
        try:
            events = frontend.events(job)
            with prefill_progress(lambda: frontend.progress(job)):
                first = list(islice(events, 1))
            for event in chain(first, events):
                timer.count(len(event.tokens))
                for part in () if as_json else event.parts:
                    printer.show(part)
        except KeyboardInterrupt:
            job.cancel()
        finally:
            printer.end_line()
        reply = job.result()
    if as_json:
        apart = {"message": reply.message} if "reasoning_content" in reply.message else {}
        print_json({field: getattr(reply, field) for field in _FIELDS} | apart)
    if reply.finish_reason == "cancelled":
        note("Interrupted.")
    elif reply.finish_reason == "length" and sampling.get("max_tokens") != 0:
        full = reply.prompt_tokens + len(reply.tokens) >= engine.context_size
        note("Cut short: the context is full." if full else "Cut short at --max-tokens.")
    note(f"{reused(reply.cached_tokens, reply.prompt_tokens)}; {timer.summary(len(reply.tokens))}")
    return reply


@contextlib.contextmanager
def overflow_advice(advice: str) -> Iterator[None]:
    """A block whose `ContextOverflow` ends with `advice`, in place of a keyword of Python's."""
    try:
        yield
    except ContextOverflow as error:
        raise ContextOverflow(f"{str(error).partition(' Shorten it')[0]} {advice}") from None


def print_json(fields: Mapping[str, Any]) -> None:
    """Print one line of strict JSON, in which a logprob of minus infinity is null."""
    print(json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None)), flush=True)


class _Printer:
    """Prints a reply as it grows: its content on stdout, and its thinking on stderr."""

    def __init__(self) -> None:
        self._is_thinking = self._line_is_open = False

    def show(self, part: Part) -> None:
        text, is_thinking = part.text, part.kind == "thinking"
        if is_thinking != self._is_thinking:
            self.end_line()
        self._is_thinking, self._line_is_open = is_thinking, not text.endswith("\n")
        if is_thinking:
            typer.secho(text, sys.stderr, nl=False, dim=True)
        else:
            print(text, end="", flush=True)

    def end_line(self) -> None:
        if self._line_is_open:
            print(file=sys.stderr if self._is_thinking else sys.stdout, flush=True)
        self._line_is_open = False


class _Timer:
    """Times a reply from its first token, so that the prompt does not count against its speed."""

    def __init__(self) -> None:
        self._whole = self._pace = Pace()
        self._started = False
        self._timed_tokens = 0

    def count(self, tokens: int) -> None:
        if self._started:
            self._timed_tokens += tokens
        elif tokens:
            self._pace, self._started = Pace(), True

    def summary(self, generated: int) -> str:
        if generated < 2:
            return f"{generated:,} generated"
        # A reply that came in one piece can only be timed with its prompt.
        pace = self._pace if self._timed_tokens else self._whole
        return f"{generated:,} generated at {pace.rate(self._timed_tokens or generated)} tokens/s"
