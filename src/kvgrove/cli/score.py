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
from kvgrove.cli.status import note, prefill_progress, print_table, reused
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
    from rich.progress_bar import ProgressBar

    bar_width = min(shutil.get_terminal_size().columns // 2, _WIDEST_BAR)
    rows = [
        (
            _label(option),
            f"{prob:.1%}",
            ProgressBar(1, prob, bar_width, complete_style="green", finished_style="green"),
            "best" if option == scores.best else "",
        )
        for option, prob in scores.probs.items()
    ]
    print_table(rows, right={1} if isinstance(scores.best, str) else {0, 1})
    if scores.expected is not None:
        typer.echo(f"expected value: {scores.expected:.2f}")


def _label(option: object) -> str:
    text = str(option)
    return text if text == text.strip() and text.isprintable() else repr(text)
