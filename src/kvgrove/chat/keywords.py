"""The keywords that a command's flags or a request's fields give to a chat template."""

from collections.abc import Mapping
from typing import Any, Literal

from kvgrove.errors import InvalidRequest

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def template_keywords(effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords `given`, and those by which templates learn of a reasoning effort."""
    if taken := [name for name in _RESERVED if name in given]:
        raise InvalidRequest(f"'{taken[0]}' cannot be given as a keyword of the chat template.")
    thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return {**(thinking if effort else {}), **given}
