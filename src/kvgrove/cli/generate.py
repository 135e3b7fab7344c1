"""`kvgrove generate`: one prompt, one streamed reply."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from kvgrove import Context, frontend
from kvgrove.calls.chat import FIXED_DATE
from kvgrove.cli.options import (
    EngineFlags,
    JsonFlag,
    PrefixFlag,
    PromptArgument,
    engine_flags,
    whole_prompt,
)
from kvgrove.cli.replies import (
    has_chat_template,
    print_reply,
    refuse_without_template,
    sampling_flags,
    template_flags,
)


@engine_flags(disk_by_default=True)
@sampling_flags
@template_flags
def generate(
    flags: EngineFlags,
    sampling: dict[str, Any],
    template: dict[str, Any],
    prompt: PromptArgument = "",
    prefix_file: PrefixFlag = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Stream the model's reply to a prompt."""
    text = whole_prompt(prompt, prefix_file)
    if prefix_file is not None:  # Tomorrow's date would come before the file, and miss the cache.
        flags = replace(flags, keywords={"today": FIXED_DATE, **flags.keywords})
    with flags.load() as engine:
        request: str | Context = text
        if not raw and has_chat_template(engine):
            opening = [] if system is None else [{"role": "system", "content": system}]
            request = frontend.chat(engine, [*opening, {"role": "user", "content": text}], template)
        else:
            cause = "--raw turns it off" if raw else "this model has none"
            refuse_without_template(template, system, cause)
        if print_reply(engine, request, sampling, as_json=as_json).finish_reason == "cancelled":
            raise KeyboardInterrupt
