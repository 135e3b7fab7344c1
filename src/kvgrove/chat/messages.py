"""Checking a chat's messages, and bringing them into one shape whatever client sent them."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from kvgrove.errors import InvalidRequest

Message = dict[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_CALLS_EXAMPLE = '[{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]'
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file"}
_NO_RESULT = "(no result)"


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies of the messages, each with its content as one string and without empty fields."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InvalidRequest(f"messages must be a list of one or more messages, as in {_EXAMPLE}.")
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The tool calls of a checked message. Each has a `function` with a name and arguments."""
    return message.get("tool_calls", []) if message["role"] == "assistant" else []


def parsed_arguments(arguments: object) -> Mapping[str, Any]:
    """A call's arguments as an object. A model wrote them, so they may be cut short or worse."""
    value = arguments
    if isinstance(arguments, str):
        try:
            value = json.loads(arguments.strip() or "{}", parse_constant=_refuse, strict=False)
        except ValueError:
            value = arguments
    if value is None or isinstance(value, Mapping):
        return value or {}
    return {"raw_arguments": arguments}


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Copies of the messages, with the results of each message's calls right after it, in order.

    Most templates write no ids, so a model pairs calls and results by their places. A result
    whose id is missing or unknown answers the first call that has none. Each result gets the id
    and the name of its call.
    """
    ordered: list[Message] = []
    start = 0
    for end, message in enumerate(messages):
        if message["role"] == "assistant" and not calls_of(message):  # It ends all calls so far.
            ordered += _paired(messages[start:end], start)
            start = end
    return ordered + _paired(messages[start:], start)


def content_text(content: object, where: str) -> str:
    """A message's content as one string. `where` names the message in an error."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        kind = type(content).__name__
        raise InvalidRequest(f"The content of {where} must be text or a list of parts, not {kind}.")
    for index, part in enumerate(content):
        if medium := medium_of(part):
            raise _not_text(f"Part {index} of {where}", medium)
        is_text = isinstance(part, Mapping) and part.get("type", "text") == "text"
        if not is_text or not isinstance(part.get("text"), str):
            raise InvalidRequest(
                f'Part {index} of {where} is not of the form {{"type": "text", "text": "..."}}. '
                "Only text is supported."
            )
    return "".join(part["text"] for part in content)


def medium_of(part: object) -> str | None:
    """What a part of a message's content is, such as "an image", if it is not text."""
    if not isinstance(part, Mapping):
        return None
    words = " ".join([str(part.get("type")), *(str(k) for k, v in part.items() if v is not None)])
    return next((medium for word, medium in _MEDIA.items() if word in words), None)


def _checked(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{where} must be a dict with a role, as in {_EXAMPLE}.")
    # Templates ask whether a key is there, and `model_dump()` gives every key.
    given = {key: value for key, value in message.items() if value is not None}
    if not given.get("tool_calls"):
        given.pop("tool_calls", None)
    elif given["role"] == "assistant":
        given["tool_calls"] = _checked_calls(given["tool_calls"], where)
    for key in ("images", "image", "audio", "videos", "video"):
        if key in given and not (isinstance(given[key], list) and not given[key]):
            raise _not_text(where, key)
    may_be_empty = given["role"] == "assistant" or "tool_calls" in given
    if "content" not in given and not may_be_empty:
        raise InvalidRequest(f'{where} has no content. Give it one, if only "".')
    role = "system" if given["role"] == "developer" else given["role"]
    return given | {"role": role, "content": content_text(given.get("content"), where)}


def _checked_calls(calls: object, where: str) -> list[dict[str, Any]]:
    checked = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        if isinstance(call, Mapping) and "function" not in call:
            function = {key: value for key, value in call.items() if key not in ("id", "type")}
            call = {"id": call.get("id"), "type": "function", "function": function}
        given = call["function"] if isinstance(call, Mapping) else None
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            raise InvalidRequest(
                f"The tool_calls of {where} must be a list of calls, as in {_CALLS_EXAMPLE}."
            )
        # Some templates write the function whole, so its keys have the order that models write.
        function = {"name": given["name"], "arguments": {}, **given}
        checked.append({**call, "function": function})  # type: ignore[dict-item]
    return checked


def _paired(messages: Sequence[Message], first: int) -> list[Message]:
    """`with_results_in_order` for a stretch of calls that begins with message number `first`."""
    Place = tuple[int, int]  # A message's index, and a call's index in it.
    by_id: defaultdict[str, deque[Place]] = defaultdict(deque)
    latest: deque[Place] = deque()
    results: dict[Place, int] = {}
    unnamed: list[tuple[int, deque[Place]]] = []
    for index, message in enumerate(messages):
        if calls := calls_of(message):
            latest = deque((index, number) for number in range(len(calls)))
            for call in calls:  # A client may use an id again in a later message.
                by_id[str(call.get("id"))].clear()
            for place, call in zip(latest, calls, strict=True):
                by_id[str(call.get("id"))].append(place)
        elif message["role"] == "tool":
            if message.get("tool_call_id") and (places := by_id[str(message["tool_call_id"])]):
                results[places.popleft()] = index
            else:
                unnamed.append((index, latest))
    for index, places in unnamed:
        while places and places[0] in results:
            places.popleft()
        if places:
            results[places.popleft()] = index

    moved, ordered = set(results.values()), []
    for index, message in enumerate(messages):
        if calls := _with_ids(calls_of(message), first + index):
            found = [results.get((index, number)) for number in range(len(calls))]
            ordered.append(message | {"tool_calls": calls})
            ordered += _results(calls, [None if at is None else messages[at] for at in found])
        elif index not in moved:
            ordered.append(dict(message))
    return ordered


def _with_ids(calls: list[dict[str, Any]], index: int) -> list[dict[str, Any]]:
    """Copies of the calls of message number `index`, each with an id of its own."""
    are_distinct = len({str(call["id"]) for call in calls if call.get("id")}) == len(calls)
    return [
        call | {"id": call["id"] if are_distinct else f"{index:05d}c{number:03d}"}
        for number, call in enumerate(calls)
    ]


def _results(calls: list[dict[str, Any]], results: list[Message | None]) -> list[Message]:
    """A message for each call up to the last that has a result, so that none shifts its place."""
    while results and results[-1] is None:
        results.pop()
    return [
        (result or {"role": "tool", "content": _NO_RESULT})
        | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        for call, result in zip(calls, results, strict=False)
    ]


def _not_text(where: str, word: str) -> InvalidRequest:
    medium = next(medium for key, medium in _MEDIA.items() if key in word)
    return InvalidRequest(f"{where} holds {medium}. Only text is supported: leave it out.")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
