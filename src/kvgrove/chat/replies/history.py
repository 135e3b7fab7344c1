"""Earlier replies, made ready for a template so that it writes them as the model did.

The result depends on the messages alone, never on what is cached.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from blake3 import blake3

from kvgrove.chat.replies.calls import Call, LaidOut, format_of, write_calls
from kvgrove.chat.replies.cursor import Malformed
from kvgrove.chat.replies.detect import Template
from kvgrove.chat.replies.formats import BARE
from kvgrove.chat.replies.tools import Tool
from kvgrove.chat.replies.values import parse_value
from kvgrove.errors import InvalidRequest

Message = dict[str, Any]

_SHORT_ID = 9


def with_parsed_calls(
    messages: list[Message], template: Template, tools: Mapping[str, Tool]
) -> list[Message]:
    """The messages, with nothing left of how a client happened to write the calls out again."""
    if not any("tool_calls" in message for message in messages):
        return messages
    if template.writes_calls and not template.forms:
        return messages  # We do not know what this template expects.
    shortens_ids = template.writes_calls and not template.takes_any_id
    parsed = []
    for message in map(dict, messages):
        if isinstance(message.get("tool_calls"), list | tuple):
            message["tool_calls"] = [_parsed(call, tools) for call in message["tool_calls"]]
            for call in message["tool_calls"] if shortens_ids else ():
                _shorten_id(call, "id")
        if shortens_ids and message["role"] == "tool":
            _shorten_id(message, "tool_call_id")
        parsed.append(message)
    return parsed


def as_the_model_wrote(messages: list[Message], template: Template) -> list[Message]:
    """The messages, with their thinking and calls where this template will write them.

    Their strings are disguised by now, so only the tags that are added here become tokens.
    """
    if any("tool_calls" in message for message in messages):
        if template.forms and template.forms[0].separator is None:
            several = not template.writes_calls or template.writes_several_calls
            messages = messages if several else list(_one_call_each(messages))
        for message in messages:
            if "tool_calls" in message and message["role"] == "assistant":
                _place_calls(message, template)
            elif message["role"] == "tool" and not template.writes_calls:
                message["role"] = "tool" if template.writes_results else "user"
    for message in messages:
        if message.get("reasoning_content") and isinstance(message["reasoning_content"], str):
            _place_thinking(message, template)
    return messages


def _parsed(call: Any, tools: Mapping[str, Tool]) -> Any:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        return call
    name, arguments = call["function"].get("name"), call["function"].get("arguments", {})
    if isinstance(arguments, str):
        with contextlib.suppress(Malformed):  # A model wrote them, so they may be anything.
            arguments = parse_value(arguments or "{}")
    if isinstance(name, str) and name in tools and tools[name].strict:
        arguments = tools[name].in_order(arguments)
    # Some templates write the function whole, so its keys have the order that models write.
    return {**call, "function": {"name": name, **call["function"], "arguments": arguments}}


def _shorten_id(holder: Any, key: str) -> None:
    if isinstance(holder, dict) and key in holder and len(str(holder[key])) != _SHORT_ID:
        holder[key] = blake3(ascii(holder[key]).encode()).hexdigest()[:_SHORT_ID]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Split each message of several calls, and put each call's result right after it."""
    moved: set[int] = set()
    for index, message in enumerate(messages):
        calls = message.get("tool_calls")
        if not isinstance(calls, list) or len(calls) < 2:
            if index not in moved:
                yield message
            continue
        results: list[dict[str, Any]] = []
        while (at := index + len(results) + 1) < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            moved.add(at)
        for call in calls:
            yield {**message, "tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            call_id = call.get("id") if isinstance(call, Mapping) else None
            own = [result for result in results if result.get("tool_call_id") == call_id]
            for result in (own or results)[:1]:
                results.remove(result)
                yield result
        yield from results


def _place_calls(message: Message, template: Template) -> None:
    calls = message["tool_calls"]
    if template.writes_calls and not (template.forms and isinstance(calls, list)):
        return
    forms = template.forms or (BARE,)
    first = calls[0] if isinstance(calls, list) else None
    form = format_of(first.get("id") if isinstance(first, dict) else None, forms)
    # Bare JSON is content to a template, so there we can write what it cannot.
    is_own = form is forms[0] or bool(forms[0].tag)
    if template.writes_calls and is_own and (len(calls) == 1 or template.writes_several_calls):
        for call in calls:
            function = call.get("function") if isinstance(call, dict) else None
            if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
                function["arguments"] = LaidOut(function["arguments"], call.get("id"))
        return
    try:
        functions = [(call.get("function", call), str(call.get("id", ""))) for call in calls]
        given = [Call(f["name"], f.get("arguments", {}), call_id) for f, call_id in functions]
        message["content"] += write_calls(given, form)
    except (AttributeError, LookupError, TypeError, ValueError):
        example = '[{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]'
        raise InvalidRequest(f"tool_calls must be a list of calls, as in {example}.") from None
    del message["tool_calls"]


def _place_thinking(message: Message, template: Template) -> None:
    thought, key, tags = message["reasoning_content"], template.thinking_key, template.thinking
    if key is None:
        if tags is not None:  # The template may still cut it out of the content.
            message["content"] = tags.opening + thought + tags.closing + message["content"]
        return
    if message["content"] and "tool_calls" in message and not template.takes_all_parts:
        thought, message["content"] = f"{thought}\n\n{message['content']}", ""
    message.setdefault(key, thought)
