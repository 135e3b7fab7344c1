"""`kvgrove score`: the probability of each option, with a bar for each."""

import shutil
from typing import Annotated

import typer

from kvgrove import Scores
from kvgrove.checks import blaming
from kvgrove.cli.options import (
    EngineFlags,
    JsonFlag,
    PrefixFlag,
    PromptArgument,
    engine_flags,
    escaped_flag,
    whole_prompt,
)
from kvgrove.cli.replies import print_json
from kvgrove.cli.status import bar, note, prefill_progress, reused
from kvgrove.errors import InvalidRequest
from kvgrove.labels.templates.parse import parse_options

_FIELDS = ("probs", "best", "expected", "logprobs", "mass", "prompt_tokens", "cached_tokens")
_WIDEST_BAR = 40


@engine_flags(disk_by_default=True)
def score(
    flags: EngineFlags,
    options: Annotated[
        str, typer.Option("--options", metavar="OPTIONS", help='Such as 0..10 or "yes|no".')
    ],
    prompt: PromptArgument = "",
    prefix_file: PrefixFlag = None,
    end: Annotated[
        str | None, typer.Option(metavar="TEXT", help=r"Score each option with this ending: '\n'.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how likely each option is to come next."""
    choices = _parse(options)
    text = whole_prompt(prompt, prefix_file)
    with flags.load() as engine:
        context = engine.context(text, prefill=False)

        def position() -> tuple[int, int]:
            stats = engine.stats()
            return stats.cached_tokens + stats.computed_tokens, len(context)

        with prefill_progress(position):
            scores = engine.score(context, choices, end=end and escaped_flag(end))
        if as_json:
            print_json({field: getattr(scores, field) for field in _FIELDS})
        else:
            _print_bars(scores)
        hits = reused(scores.cached_tokens, scores.prompt_tokens)
        note(f"{hits}; the options hold {scores.mass:.1%} of the probability")


def _parse(text: str) -> tuple[str, ...] | range:
    with blaming(f"--options {text!r}", "."):
        options = parse_options(text)
    if len(options) < 2:
        raise InvalidRequest(
            f'--options {text!r} is one option only. Write a range such as 0..10, or "yes|no".'
        )
    return options


def _print_bars(scores: Scores) -> None:
    labels = {option: _label(option) for option in scores.probs}
    width = max(map(len, labels.values()))
    room = shutil.get_terminal_size().columns - width - len("  100.0%    best ")
    for option, prob in scores.probs.items():
        label = labels[option].ljust(width) if isinstance(option, str) else f"{option:>{width}}"
        drawn = bar(prob, max(10, min(room, _WIDEST_BAR))).rstrip()
        line = f"{label}  {prob:6.1%}  {drawn}"
        if option == scores.best:
            typer.secho(f"{line}  best", fg="green", bold=True)
        else:
            typer.echo(line.rstrip())
    if scores.expected is not None:
        typer.echo(f"expected value: {scores.expected:.2f}")


def _label(option: object) -> str:
    text = str(option)
    return text if text == text.strip() and text.isprintable() else repr(text)
