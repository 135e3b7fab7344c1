"""From messages to the text of a prompt, by the model's own template.

This is the one step that fits a chat to its template. It then proves that the template writes all
of the chat, so that text which the model would never read is an error.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from functools import partial
from typing import Any

from kvgrove.chat.disguise import Disguise
from kvgrove.chat.functions import describe_tools
from kvgrove.chat.history import Remarks, as_the_model_wrote
from kvgrove.chat.markers import Markers
from kvgrove.chat.messages import (
    Message,
    calls_of,
    checked_messages,
    parsed_arguments,
    with_results_in_order,
)
from kvgrove.chat.overflow import system_count
from kvgrove.chat.replies.tools import ToolChoice, function_of, read_tools
from kvgrove.chat.roles import with_replies_joined, with_roles_that_fit
from kvgrove.chat.template import template_of
from kvgrove.chat.time_limit import time_limit
from kvgrove.chat.tool_list import tools_that_fit, with_tools_listed
from kvgrove.errors import InvalidRequest
from kvgrove.text.marked import Marked
from kvgrove.text.tokenizer import Tokenizer


class Renderer:
    """A checked chat, of which any choice of messages can be rendered.

    Its text is to be tokenized without `add_special_tokens`, since the template writes them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        keywords: Mapping[str, Any],
        choice: ToolChoice | None = None,
        today: date | None = None,
    ) -> None:
        listed, documents = describe_tools(keywords.get("tools")) or None, keywords.get("documents")
        self.template = template = template_of(tokenizer, has_tools=bool(listed))
        if documents and "documents" not in template.source:
            raise InvalidRequest(
                "The model's chat template has no documents. Put their text into a message."
            )
        self.dates: set[str] = set()  # As the template has written them.
        self._declares_calls = tokenizer.response_template is not None
        with _bounded():
            self.tools = read_tools(listed, choice)
            self.messages = checked_messages(messages)
            self._parse_arguments()
            data = [self.messages, tools_that_fit(listed, template), documents]
            self._disguise = Disguise(tokenizer, [data, keywords, template.source])
            self._hidden, self._listed, documents = self._disguise.hide(data)
        self._end_mark = self._disguise.unused_character()
        self._variables = {
            **tokenizer.names,
            # A bound method would make a cycle, which keeps a long chat in memory.
            "strftime_now": partial(_write_date, today or datetime.now(), self.dates),
            **keywords,
            "documents": documents,
        }

    @property
    def asks_for_bare_calls(self) -> bool:
        """Whether the model has no format of its own for calls, and is told to write bare JSON."""
        template = self.template
        return not (template.lists_tools or template.writes_calls or self._declares_calls)

    def render(self, kept: Sequence[int], *, opens: bool, continues: bool = False) -> Marked:
        """The text of the messages with these indices. It `opens` a reply, or `continues` one."""
        if opens and continues:
            raise InvalidRequest(
                "add_generation_prompt opens a new message and continue_final_message continues "
                "the last one. Set only one of them."
            )
        ending = f"{self._end_mark} " * continues  # The space shows whether the template trims.
        text = self._run([self._hidden[index] for index in kept], self._listed, opens, ending)
        return self._disguise.reveal(_cut_at(text, self._end_mark) if continues else text)

    def prove(self, kept: Sequence[int], *, opens: bool) -> None:
        """Render the chat with a marker on each piece, and refuse it if one does not arrive.

        Thinking has none: many templates drop earlier thinking, and their models expect that.
        """
        if self.template.abridges:
            return
        markers: Markers[str] = Markers()
        messages = [_marked(self._hidden[at], f"messages[{at}]", markers) for at in kept]
        tools = self._listed
        if isinstance(tools, list):
            key = "description" if self.template.describes_tools else "name"
            tools = [_marked_tool(tool, key, markers) for tool in tools]
        if missing := markers.missing(self._run(messages, tools, opens)):
            raise InvalidRequest(
                f"The model's chat template leaves out {missing[0]}, so the model would never "
                "read it. Leave it out, or put it into another message."
            )

    def empty_chat(self, turns: int) -> str:
        """The text of the system message and the tools, with some turns that have next to none."""
        system = self._hidden[: system_count(self.messages)]
        turn = [{"role": "assistant", "content": "\x01"}, {"role": "user", "content": "\x01"}]
        return self._disguise.reveal(self._run(system + (turn * turns)[1:], self._listed, True))

    def _run(self, messages: list[Message], tools: Any, opens: bool, ending: str = "") -> str:
        from kvgrove.chat.sandbox import run_template  # Importing jinja2 takes a tenth of a second.

        template = self.template
        with _bounded():
            messages = with_replies_joined(with_results_in_order(messages), template)
            messages = as_the_model_wrote(messages, template)
            if isinstance(tools, list) and not template.lists_tools:
                messages = with_tools_listed(messages, tools, bare=self.asks_for_bare_calls)
            messages = with_roles_that_fit(messages, template) or messages
            remarks = Remarks(messages, template)
            messages[-1]["content"] += ending
            chat = {"messages": messages, "tools": tools, "add_generation_prompt": opens}
            return remarks.put_back(run_template(template.source, self._variables | chat))

    def _parse_arguments(self) -> None:
        """Leave nothing of how a client happened to write the calls out again."""
        for message in self.messages:
            for call in calls_of(message):
                if self.template.writes_calls and not self.template.forms:
                    return  # We do not know what this template expects.
                function = call["function"]
                tool, arguments = self.tools.get(function["name"]), function["arguments"]
                arguments = parsed_arguments(arguments)
                function["arguments"] = (
                    tool.in_order(arguments) if tool and tool.strict else arguments
                )


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    keywords: Mapping[str, Any],
    today: date | None = None,
) -> Marked:
    """The text of a whole chat, for callers that do not read its reply."""
    renderer = Renderer(tokenizer, messages, keywords, today=today)
    everything = range(len(messages))
    text = renderer.render(
        everything, opens=add_generation_prompt, continues=continue_final_message
    )
    renderer.prove(everything, opens=add_generation_prompt)
    return text


def _write_date(day: date, written: set[str], layout: str) -> str:
    written.add(text := day.strftime(layout))
    return text


@contextlib.contextmanager
def _bounded() -> Iterator[None]:
    """A block that refuses a chat which takes too long or is nested too deeply."""
    try:
        with time_limit():
            yield
    except RecursionError:
        raise InvalidRequest(
            "The messages or tools are nested too deeply, or contain themselves."
        ) from None


def _marked(message: Message, where: str, markers: Markers[str]) -> Message:
    """A copy of a message, with markers behind its content and in its calls."""
    marked = dict(message)
    if message["content"].strip():
        marked["content"] += markers.new(f"the content of {where}")
    if calls := calls_of(message):
        marked["tool_calls"] = [_marked_call(call, f"a call of {where}", markers) for call in calls]
    return marked


def _marked_call(call: dict[str, Any], where: str, markers: Markers[str]) -> dict[str, Any]:
    name, arguments = call["function"]["name"] + markers.new(where), call["function"]["arguments"]
    if isinstance(arguments, Mapping) and arguments:
        arguments = {next(iter(arguments)): markers.new(f"the arguments of {where}")}
    return call | {"function": call["function"] | {"name": name, "arguments": arguments}}


def _marked_tool(tool: Any, key: str, markers: Markers[str]) -> Any:
    if (function := function_of(tool)) is None:
        return tool
    marked = {**function, key: markers.new(f"the tool {function['name']}")}
    return marked if function is tool else {**tool, "function": marked}


def _cut_at(text: str, end_mark: str) -> str:
    before, found, after = text.rpartition(end_mark)
    if not found:
        raise InvalidRequest(
            "The model's chat template leaves out the last message, so continue_final_message "
            "cannot continue it."
        )
    return before if after.startswith(" ") else before.rstrip()
