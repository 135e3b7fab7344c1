"""A request's `tools` and `tool_choice`, for both routes that take them."""

import json
from collections.abc import Sequence
from typing import Literal

from kvgrove.chat.replies.calls import Call
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.server.messages import Function
from kvgrove.server.wire import unsupported

Mode = Literal["none", "auto", "required"]


def tool_choice(
    functions: Sequence[Function],
    mode: Mode = "auto",
    names: Sequence[str] | None = None,
    *,
    parallel: bool | None = None,
) -> ToolChoice:
    """Which of `functions` may be called, and how. `names` narrows them down.

    Unless `parallel` says, a model that chooses may make several calls, and a forced one makes one:
    a small model would repeat it up to its limit.
    """
    listed = [function.name for function in functions]
    if len(set(listed)) < len(listed):
        twice = next(name for name in listed if listed.count(name) > 1)
        raise unsupported("tools", f"two of them are named '{twice}'.")
    if not set(names or ()) <= set(listed) or (mode == "required" and not (listed and names != [])):
        raise unsupported("tool_choice", "it asks for a function that is not in 'tools'.")
    allowed = [] if mode == "none" else listed if names is None else names
    strict = {function.name for function in functions if function.strict}
    is_parallel = mode != "required" if parallel is None else parallel
    return ToolChoice(set(allowed), strict, mode == "required", is_parallel)


def arguments_text(call: Call) -> str:
    """A call's arguments as OpenAI sends them."""
    return json.dumps(call.arguments, ensure_ascii=False)
