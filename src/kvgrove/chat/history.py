"""Earlier replies, made ready for a template so that it writes them as the model did.

The result depends on the messages alone, never on what is cached. The strings are disguised by
now, so only the tags that are added here become control tokens.
"""

from collections.abc import Iterator
from typing import Any

from blake3 import blake3

from kvgrove.chat.markers import Markers
from kvgrove.chat.messages import Message, calls_of
from kvgrove.chat.replies.calls import LaidOut, ToolCall, format_of, write_calls
from kvgrove.chat.replies.formats import BARE, THINK
from kvgrove.chat.template import ChatTemplate
from kvgrove.errors import InvalidRequest

_SHORT_ID = 9


def as_the_model_wrote(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """The messages, with their thinking and calls where this template will write them.

    Results must follow their calls in order. It changes the messages in place.
    """
    if any(map(calls_of, messages)) and template.takes_one_call_each:
        messages = list(_one_call_each(messages))
    follows_calls = False
    for message in messages:
        if calls_of(message):
            _place_calls(message, template)
        if message["role"] != "tool":
            follows_calls = "tool_calls" in message
        elif not follows_calls and not template.writes_lone_results:
            message["role"] = "user"
        elif "tool_call_id" in message:
            message["tool_call_id"] = _fitting_id(message["tool_call_id"], template)
        if message.get("reasoning_content") and isinstance(message["reasoning_content"], str):
            _place_thinking(message, template)
    return messages


class Remarks:
    """The content of messages with calls, for a template that drops it or moves it behind them.

    The template gets the calls alone, and each remark is then put before its call's tag.
    """

    def __init__(self, messages: list[Message], template: ChatTemplate) -> None:
        """Take the remarks out of `messages`, and mark the name of the call after each."""
        self._template = template
        self._markers: Markers[str] = Markers()
        for message in messages:
            calls = calls_of(message)
            if calls and message["content"] and template.forms and not template.writes_remarks:
                name = self._markers.new(message["content"]) + calls[0]["function"]["name"]
                first = calls[0] | {"function": calls[0]["function"] | {"name": name}}
                message |= {"content": "", "tool_calls": [first, *calls[1:]]}

    def put_back(self, text: str) -> str:
        """The text that the template wrote, with the remarks and without the markers."""
        if not (remarks := dict(enumerate(self._markers.values))):
            return text
        form, (opening, closing) = (
            self._template.forms[0],
            (self._template.thinking or THINK).remark,
        )
        lead, pieces = "".join(form.opening.partition(form.tag)[:2]), []
        for piece, number in self._markers.split(text):
            if number in remarks and (start := piece.rfind(lead)) >= 0:  # A result has it too.
                piece = piece[:start] + opening + remarks.pop(number) + closing + piece[start:]
            pieces.append(piece)
        if remarks:
            raise InvalidRequest(
                "The model's chat template has no place for content beside tool_calls."
            )
        return "".join(pieces)


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Split each message of several calls, and put each call's result right after it."""
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := calls_of(message)) < 2:
            yield message
            continue
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if waiting and waiting[-1]["role"] == "tool":
                yield waiting.pop()


def _place_calls(message: Message, template: ChatTemplate) -> None:
    """Lay the calls out for the template, or write them into the content if it cannot."""
    if template.writes_calls and not template.forms:
        return  # We do not know what this template expects.
    calls, forms = calls_of(message), template.forms or (BARE,)
    form = format_of(calls[0]["id"], forms)
    # Bare JSON is content to a template, so there we can write what it cannot.
    is_usual = form is forms[0] and (not message["content"] or template.writes_remarks)
    has_room = len(calls) == 1 or template.writes_several_calls
    if template.writes_calls and has_room and (is_usual or forms[0].tag):
        message["tool_calls"] = [_laid_out(call, template) for call in calls]
        return
    functions = ((call["function"], str(call["id"])) for call in calls)
    given = [ToolCall(each["name"], each["arguments"], call_id) for each, call_id in functions]
    try:
        message["content"] += write_calls(given, form)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The arguments in tool_calls must be JSON: {error}.") from None
    del message["tool_calls"]


def _laid_out(call: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    function = call["function"] | {"arguments": LaidOut(call["function"]["arguments"], call["id"])}
    return call | {"id": _fitting_id(call["id"], template), "function": function}


def _fitting_id(call_id: Any, template: ChatTemplate) -> Any:
    if not template.forms or template.takes_any_id or len(str(call_id)) == _SHORT_ID:
        return call_id
    return blake3(ascii(call_id).encode()).hexdigest()[:_SHORT_ID]


def _place_thinking(message: Message, template: ChatTemplate) -> None:
    thought, key, tags = message["reasoning_content"], template.thinking_key, template.thinking
    if key is not None:
        message.setdefault(key, thought)
    elif tags is not None:  # The template may still cut it out of the content.
        message["content"] = tags.opening + thought + tags.closing + message["content"]
