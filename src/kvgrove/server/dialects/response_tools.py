"""The tools of `/v1/responses`. The model sees each of them as a plain function."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Discriminator, Tag

from kvgrove.server.chats import OfferedTool, leave_out_hosted_tool
from kvgrove.server.dialects.chat import Function
from kvgrove.server.fields import Items, RequestObject, Skipped, type_of
from kvgrove.server.wire import Json

CUSTOM_ARGUMENT = "input"  # The one argument of the function that stands for a custom tool.


class FunctionTool(Function):
    type: Literal["function"]


class FreeInput(RequestObject):
    type: Literal["text"]


class InputGrammar(RequestObject):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(RequestObject):
    """A tool that takes one text, which a grammar may constrain."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: FreeInput | InputGrammar = FreeInput(type="text")

    def offered(self) -> OfferedTool:
        about = "The tool's whole input, as plain text."
        grammar = None
        if isinstance(self.format, InputGrammar):
            grammar = self.format.syntax, self.format.definition
            about += " It follows this {} grammar:\n{}".format(*grammar)
        properties: Json = {CUSTOM_ARGUMENT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
        return OfferedTool(
            self.name, self.description, parameters, strict=True, input_grammar=grammar
        )


CallableTool = Annotated[FunctionTool | CustomTool, Discriminator("type")]


class ToolNamespace(RequestObject):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Items[CallableTool]


def _kind_of_tool(tool: object) -> str:
    kind = type_of(tool)
    return "own" if kind in ("function", "custom", "namespace") else "hosted"


ResponseTool = Annotated[
    Annotated[FunctionTool | CustomTool | ToolNamespace, Discriminator("type"), Tag("own")]
    | Annotated[Skipped, Tag("hosted")],
    Discriminator(_kind_of_tool),
]


class DeclaredTool(NamedTuple):
    """A tool as the client declared it, and as it is offered to the model."""

    tool: FunctionTool | CustomTool
    namespace: str | None
    offered: OfferedTool


def declared_tools(tools: Iterable[ResponseTool]) -> Iterator[DeclaredTool]:
    """The tools that the model can call, with those of each namespace in its place."""
    for tool in tools:
        if isinstance(tool, Skipped):
            leave_out_hosted_tool(tool.type)
        elif isinstance(tool, ToolNamespace):
            for index, member in enumerate(tool.tools):
                # Templates have no place for a namespace's description, so its first tool has it.
                about = [None if index else tool.description, member.description]
                offered = member.offered()._replace(
                    name=flat_name(tool.name, member.name),
                    description="\n\n".join(filter(None, about)) or None,
                )
                yield DeclaredTool(member, tool.name, offered)
        else:
            yield DeclaredTool(tool, None, tool.offered())


def flat_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
