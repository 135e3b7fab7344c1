"""The ways in which models write their thinking and their tool calls, as data.

Reading a call, writing it into a history and holding it to a grammar all follow these records.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

JSON_CONSTANTS = ("true", "false", "null")
PYTHON_CONSTANTS = ("True", "False", "None")


@dataclass(frozen=True)
class Notation:
    """How named values are written: a call's arguments, or an object among them."""

    brackets: tuple[str, str] = ("{", "}")
    key: tuple[str, str] = ('"', '": ')  # What stands before and after a key.
    after_value: str = ""
    separator: str = ", "
    quote: str = '"'  # Empty if a string is bare, and runs up to `after_value`.
    constants: tuple[str, str, str] = JSON_CONSTANTS
    sorts_keys: bool = False
    lists: Notation | None = None  # That of a list among the values, if it is another.
    objects: Notation | None = None

    @property
    def escapes(self) -> bool:
        """Whether a backslash in a string escapes the next character."""
        return self.quote in ('"', "'")


JSON = Notation()
_PYTHON = Notation(key=("'", "': "), quote="'", constants=PYTHON_CONSTANTS)
_KEYWORDS = replace(_PYTHON, brackets=("(", ")"), key=("", "="), lists=_PYTHON, objects=JSON)
_GEMMA = Notation(key=("", ":"), separator=",", quote='<|"|>', sorts_keys=True)


def _elements(before_key: str, after_key: str, after_value: str) -> Notation:
    key = before_key, after_key
    return Notation(("", ""), key, after_value, separator="", quote="", lists=JSON, objects=JSON)


@dataclass(frozen=True)
class CallFormat:
    """How a block of calls is written: `opening`, one or more of `call`, and `closing`.

    `call` has the fields `$name` and `$arguments`, and may have `$id` and `$note`. White space is
    as it is written; a reader takes any.
    """

    opening: str
    call: str
    closing: str = ""
    separator: str | None = None  # Between the calls of a block. None if a block holds one.
    between: str | None = ""  # Between blocks. None if a reply holds one.
    notation: Notation = JSON
    note: str = ""  # What is written for `$note`, which says nothing that we need.
    only_first: bool = False  # Whether it counts only before any content.

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, with its name inside."""
        return self.call.startswith("{")

    @property
    def tag(self) -> str:
        """The text by which a block is known to begin. Empty for bare JSON."""
        return self.opening.strip().removesuffix("[").rstrip()

    @property
    def may_lack_tag(self) -> bool:
        """Whether a call shows by its own start and its closing tag, if the model omits `tag`."""
        return bool(self.closing.strip()) and self.separator is None and self.call[0] != "$"

    @property
    def pieces(self) -> list[str]:
        """`call`, cut into its fields and the text between them."""
        return [piece for piece in re.split(r"(\$[a-z]+)", self.call) if piece]


@dataclass(frozen=True)
class Thinking:
    """The text around a model's thinking, with the white space that is written there."""

    opening: str
    closing: str
    answer: str = ""  # What opens the content, for a model that marks it.
    framing: tuple[str, ...] = ()  # Text between the parts of a reply that belongs to none.
    anywhere: bool = False  # Whether the model may think again after some content.
    remark: tuple[str, str] = ("", "")  # What stands around content that a call follows.


THINK = Thinking("<think>\n", "\n</think>\n\n")
THINKING = (
    Thinking(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        framing=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
            "<|call|><|start|>assistant",
            "<|call|>",
            "<|end|>",
            "<|return|>",
        ),
        anywhere=True,
        remark=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
    ),
    Thinking(  # Gemma 4
        "<|channel>thought\n", "\n<channel|>", framing=("<|tool_response>",), anywhere=True
    ),
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("<seed:think>", "</seed:think>"),
    THINK,
)

OBJECT = '{"name": "$name", "arguments": $arguments}'
_OBJECT_WITH_ID = '{"name": "$name", "arguments": $arguments, "id": "$id"}'
_FUNCTION = "<function=$name>\n$arguments</function>"
_CHANNEL = "$name$note<|message|>$arguments"

BARE = CallFormat("", OBJECT, separator="; ", between=None, only_first=True)
_TAGGED = CallFormat("<tool_call>\n", OBJECT, "\n</tool_call>", between="\n")
_LIST = CallFormat("<tool_call>[", OBJECT, "]", ", ", between=None)
_GRANITE = tuple(
    replace(_LIST, opening=opening, call=call)
    for opening in ("<tool_call>[", "<|tool_call|>[")
    for call in ('{"arguments": $arguments, "name": "$name"}', OBJECT)
)
PYTHON_LIST = CallFormat(
    "<|tool_call_start|>[", "$name$arguments", "]<|tool_call_end|>", ", ", None, _KEYWORDS
)
_MISTRAL = (
    CallFormat("[TOOL_CALLS]", "$name[ARGS]$arguments"),
    CallFormat("[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]$arguments"),
    replace(_LIST, opening="[TOOL_CALLS][", call=_OBJECT_WITH_ID),
)
_ADDRESSED = CallFormat(
    " to=functions.", _CHANNEL, between=None, note="<|channel|>commentary json", only_first=True
)
_IN_CHANNEL = CallFormat(
    "<|channel|>commentary to=functions.", _CHANNEL, between=None, note=" <|constrain|>json"
)


def _glm(gap: str) -> CallFormat:
    notation = _elements(f"{gap}<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>")
    return CallFormat("<tool_call>", "$name$arguments", "</tool_call>", notation=notation)


# Each family has the formats that its models mix. A template's own is found among them.
FAMILIES: tuple[tuple[CallFormat, ...], ...] = (
    (_TAGGED,),  # Qwen 2.5 and 3, Hermes, Granite 4
    (  # Qwen3.5, Qwen3-Coder, Nemotron 3
        replace(
            _TAGGED, call=_FUNCTION, notation=_elements("<parameter=", ">\n", "\n</parameter>\n")
        ),
    ),
    (_glm("\n"), _glm("")),  # GLM 4.5 to 4.7
    (CallFormat("<|tool_call>call:", "$name$arguments", "<tool_call|>", notation=_GEMMA),),
    (  # gpt-oss
        _ADDRESSED,
        _IN_CHANNEL,
        replace(_IN_CHANNEL, opening="<|channel|>analysis to=functions."),
        replace(_ADDRESSED, opening="<|end|><|start|>assistant to=functions.", only_first=False),
    ),
    _MISTRAL,
    (PYTHON_LIST,),  # LFM2
    (BARE, replace(BARE, opening="<|python_tag|>", only_first=False)),  # Llama 3
)

# For templates that list the tools but write no calls: a telling text in the template or among
# the added tokens, and the formats that go with it.
UNWRITTEN: tuple[tuple[str, tuple[CallFormat, ...]], ...] = (
    ("only with <|tool_call|>", _GRANITE[::-1]),  # Granite 3.3
    ("<|tool_call|>", _GRANITE),  # Granite 3.1 is told this tag, and writes the other.
    ("<|tool_call_start|>", (replace(PYTHON_LIST, notation=replace(_KEYWORDS, quote='"')),)),
    ("<tool_call>", (_TAGGED,)),  # SmolLM3
)
