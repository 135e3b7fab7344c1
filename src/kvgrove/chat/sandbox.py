"""Runs a chat template, which is a stranger's code, with the helpers that templates expect."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgrove.chat.replies.calls import LaidOut
from kvgrove.errors import InvalidRequest, ModelError


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    """Render a template. What goes wrong is blamed on the model or on the messages."""
    try:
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


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    helpers: dict[str, Callable[[str], Any]] = {"raise_exception": _refuse, "strftime_now": _now}
    return environment.from_string(source, helpers)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Write JSON. Unlike Jinja's own filter, this leaves `<`, `&` and the order of keys alone."""
    if isinstance(value, LaidOut) and value.layout is not None:
        return json.dumps(value, **value.layout)
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise InvalidRequest(f"The model's chat template refuses these messages: {message}")


def _now(layout: str) -> str:
    return datetime.now().strftime(layout)
