"""Runs a chat template, which is a stranger's code, with the helpers that templates expect."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from kvgrove.chat.replies.calls import LaidOut
from kvgrove.chat.time_limit import check_time, time_limit
from kvgrove.errors import InvalidRequest, ModelError

_LARGEST_PRODUCT = 1_000_000  # In items of a repeated text or list, or in bits of a number.


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    """Render a template. What goes wrong is blamed on the model or on the messages."""
    try:
        with time_limit():
            return _compile(source).render(variables)
    except (TemplateSyntaxError, SecurityError) as error:
        raise ModelError(
            f"The model's chat template is damaged or unsafe: {error}. Correct it in the "
            "model's folder, or give the prompt as text."
        ) from error
    except InvalidRequest:
        raise
    except Exception as error:  # Template code can raise anything on messages it did not foresee.
        raise InvalidRequest(
            f"The model's chat template failed on these messages: {error}. Check their roles "
            "and fields."
        ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which calls check the time and no one operation can take long."""

    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Loops read their namespaces all the time, and the full check is half of their cost.
        if type(obj) is Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        check_time()
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or isinstance(left, Sized) or isinstance(right, Sized):
            text, count = (right, left) if isinstance(right, Sized) else (left, right)
            size = _size(text) * count
        else:
            size = _size(left) + _size(right)
        if size > _LARGEST_PRODUCT:
            raise OverflowError(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _size(value: Any) -> int:
    if isinstance(value, Sized):
        return len(value)
    return value.bit_length() if isinstance(value, int) else 1


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        check_time()
        yield item


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters.update(tojson=_to_json, timed=_timed)
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree, {"raise_exception": _refuse})


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Write JSON. Unlike Jinja's own filter, this leaves `<`, `&` and the order of keys alone."""
    if isinstance(value, LaidOut) and value.layout is not None:
        return json.dumps(value, **value.layout)
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise InvalidRequest(f"The model's chat template refuses these messages: {message}")
