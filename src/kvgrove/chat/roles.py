"""Giving a chat an order of roles that its template takes.

A message that may not stand where it is joins the turn before it. Nothing moves further, so the
earlier turns keep their tokens.
"""

from collections.abc import Sequence

from kvgrove.chat.messages import Message, calls_of
from kvgrove.chat.template import ChatTemplate


def with_roles_that_fit(messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
    """The messages, of which some may be joined or have another role. It changes them in place."""
    runs: list[list[Message]] = []  # The messages of a run become one.
    for message in messages:
        before, role = runs[-1][0]["role"] if runs else "start", message["role"]
        if role == "system" and not template.takes(before, role):
            if not message["content"].strip():
                continue
            if before not in ("start", "system"):
                message["content"] = _in_tags(message)
            if before in ("system", "user", "tool"):
                runs[-1].append(message)
                continue
            role = message["role"] = "user"
        if role == "user" and before in ("user", "tool") and not template.takes(before, role):
            if before == "tool":
                message["content"] = _in_tags(message)
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def with_replies_joined(messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
    """The messages, with each reply in one. Some clients send its text and its calls apart."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        is_second = last.get("role") == message["role"] == "assistant" and not calls_of(last)
        if is_second and (calls_of(message) or not template.takes("assistant", "assistant")):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def _in_tags(message: Message) -> str:
    return f"<{message['role']}>\n{message['content']}\n</{message['role']}>"


def _joined(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(message["content"] for message in run if message["content"])
    return run[-1] | run[0] | {"content": content}
