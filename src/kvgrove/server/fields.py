"""The base classes of requests, and the fields that several routes share."""

# Pydantic copies a default for each request.

from array import array
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)
from pydantic_core import PydanticCustomError

from kvgrove.chat.messages import medium_of
from kvgrove.server.settings import MAX_SAMPLES, MAX_STOPS
from kvgrove.server.stored import ResponseStore
from kvgrove.server.unknown import check_unknown_fields
from kvgrove.server.wire import Json, unsupported

Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=0)]
TokenKey = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,10}$")]
T = TypeVar("T")
# Otherwise a list of a million bad items would get a million complaints.
Items = Annotated[list[T], Field(fail_fast=True)]
Prompts = str | Items[int] | Items[str] | Items[Items[int]]


class RequestObject(BaseModel):
    """A JSON object in a request. Its types are strict, and a null is as if left out."""

    # Unknown fields are kept until the whole request is read. `RouteRequest` then judges them.
    model_config = ConfigDict(
        extra="allow",
        strict=True,
        protected_namespaces=(),
        json_schema_extra={"additionalProperties": False},
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Skipped(RequestObject):
    """An object that is left out whole, such as a tool that the API's owner would run."""

    model_config = ConfigDict(extra="ignore")

    type: str


class RouteRequest(RequestObject):
    """The body of a request. It also tells the front of several replicas how to place it."""

    is_strict: ClassVar[bool] = True  # Whether every unknown field is refused.
    computes: ClassVar[bool] = True  # Whether it runs the model.

    model: str = ""

    @model_validator(mode="after")
    def _check_unknown_fields(self) -> "RouteRequest":
        check_unknown_fields(self, strict=self.is_strict)
        return self

    def places(self, queue: int) -> int:
        """How many places it takes in a queue of `queue` sequences."""
        return 1

    def prefix(self, responses: ResponseStore) -> bytes:
        """Bytes that begin alike where two requests' prompts do."""
        return b""

    def stored_ids(self) -> set[str]:
        """The ids of the stored responses that it refers to."""
        return set()


class GenerationRequest(RouteRequest):
    """What the routes of OpenAI and Anthropic that generate text have in common."""

    is_strict = False

    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None

    @property
    def samples(self) -> int:
        """The number of replies to each prompt."""
        return 1

    def keywords(self) -> Json:
        """The keywords of `Engine.generate` that it gives. None leaves one at its default."""
        return {"temperature": self.temperature, "top_p": self.top_p}


class StreamOptions(RequestObject):
    include_usage: bool = False


class SamplingRequest(GenerationRequest):
    """What completions and chat completions have in common."""

    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    seed: int | None = None
    stop: str | Annotated[Items[str], Field(max_length=MAX_STOPS)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream_options: StreamOptions = StreamOptions()
    # These are the engine's own, and it checks their values.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    regex: str | None = None

    @property
    def samples(self) -> int:
        return self.n

    def places(self, queue: int) -> int:
        return self.n

    def keywords(self) -> Json:
        same_name = {"presence_penalty", "frequency_penalty", "min_p", "repetition_penalty"}
        same_name |= {"seed", "ignore_eos", "regex"}
        keywords = super().keywords() | self.model_dump(include=same_name, exclude_none=True)
        if self.seed == -1:  # To clients of llama.cpp and vLLM this means no seed.
            del keywords["seed"]
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        keywords["stop"] = [stop for stop in stops if stop]
        keywords["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        keywords["top_k"] = 0 if self.top_k == -1 else self.top_k  # Both mean "off" elsewhere.
        return keywords


class NamedSchema(RequestObject):
    name: str = ""
    description: str | None = None
    value: Annotated[Json | None, Field(alias="schema")] = None
    strict: bool = True  # The schema is enforced either way.


def schema_keywords(kind: str, named: NamedSchema | None, param: str) -> Json:
    """The keywords of `Engine.generate` for one of OpenAI's formats."""
    schema = named.value if named else None
    if (schema is not None) != (kind == "json_schema"):
        raise unsupported(param, "the type 'json_schema' needs a 'schema', and no other takes one.")
    if kind == "text":
        return {}
    return {"json_schema": {"type": "object"} if schema is None else schema}


def split_prompts(prompts: Prompts) -> tuple[list[Any], bool]:
    """The prompts as a list, and whether they came as one."""
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        return [prompts], False
    return list(prompts), True


def prompt_bytes(prompts: Prompts) -> bytes:
    """The first prompt, as `RouteRequest.prefix` gives it."""
    first = split_prompts(prompts)[0][0]
    return (
        first.encode()
        if isinstance(first, str)
        else array("I", (t % 2**32 for t in first)).tobytes()
    )


def type_of(given: object) -> str:
    """The `type` of a JSON object that is not validated yet, or "" if it has none."""
    return str(given.get("type") or "") if isinstance(given, dict) else ""


def only_text(given: Any) -> Any:
    """Refuse a part of a message, or a part's type, if it is an image or the like."""
    named = {"type": given} if isinstance(given, str) else given
    if medium := medium_of({"type": type_of(named)} if type_of(named) else named):
        raise PydanticCustomError("not_text", f"Only text is supported, and this is {medium}")
    return given


def _untyped_only_text(given: Any) -> Any:
    return given if type_of(given) else only_text(given)


OnlyText = BeforeValidator(_untyped_only_text)  # A part with a type is refused at that field.


def joined(content: str | list[Any]) -> str:
    """The text of a string, or of a list of parts."""
    return content if isinstance(content, str) else "".join(part.text for part in content)
