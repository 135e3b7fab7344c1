"""The grammar of a whole reply to a chat: free thinking, then content or calls."""

import json
from collections.abc import Mapping
from functools import cached_property

from kvgrove.chat.replies.formats import JSON, CallFormat, Notation
from kvgrove.chat.replies.turn import Turn
from kvgrove.errors import InvalidRequest
from kvgrove.grammar.argument_grammar import ArgumentRules
from kvgrove.grammar.custom_input import custom_arguments
from kvgrove.grammar.forcing import NO_FORCING, schema_forces_little
from kvgrove.grammar.lark import ANY, Lark, quoted
from kvgrove.grammar.limits import MOST_NAME, MOST_TOOLS, check_json, check_limit
from kvgrove.grammar.schema import Schema, guided, moved, read_schema

_ID = "[a-zA-Z0-9]{9}"  # The only models that write ids are Mistral's.
_GAP = r"/\s{0,2}/"


def reply_grammar(turn: Turn, content: str | None, controls: Mapping[str, int]) -> str:
    """The grammar in Lark syntax. `content` is the rule of the content, or None if it is free."""
    try:
        lark = Lark(controls)
        source = _ReplyRules(turn, lark).source(content)
        return source if lark.forces_little else NO_FORCING + source
    except InvalidRequest:
        raise
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"A tool's parameters are not a valid schema: {error}.") from None


class _ReplyRules:
    def __init__(self, turn: Turn, lark: Lark) -> None:
        self._turn, self._lark = turn, lark
        # A tag leads into one format: the first, which is nearest to the template's.
        by_tag = {form.tag: form for form in reversed(turn.forms)}
        self._forms = [form for form in turn.forms if by_tag[form.tag] is form]
        self._arguments: dict[tuple[str, Notation], str] = {}

    def source(self, content: str | None) -> str:
        turn, lark, thinking = self._turn, self._lark, self._turn.thinking
        is_free = content is None and not turn.required
        may_think = turn.stage == "start" and (turn.may_think or is_free)
        is_whole = may_think or turn.stage == "thinking"
        if turn.required:
            answer = self._blocks(self._forms[0])
        elif content is None and not thinking.answer:
            answer = self._prose_and_calls()
        else:
            opening = lark.literal(thinking.answer * is_whole)
            own = lark.rule(content) if content else lark.without(thinking.framing)
            has_calls = turn.holds_calls or turn.calls_beside_schema
            answer = lark.either([f"{opening} {own}", *map(self._blocks, self._forms * has_calls)])
        if not is_whole:
            return lark.source(answer)
        closing = thinking.closing.strip()
        thought = lark.through(lark.without([closing]), closing)
        thought += "" if is_free or thinking.answer else f" {_GAP}"
        if not may_think:
            return lark.source(f"{thought} {answer}")
        tag = thinking.opening.strip()
        opening = lark.through(_GAP, tag) if is_free and not thinking.answer else lark.literal(tag)
        return lark.source(f"({opening} {thought})? {answer}")

    def _prose_and_calls(self) -> str:
        """Free text, in which a tag begins a block of calls."""
        turn, lark = self._turn, self._lark
        anywhere = [form for form in self._forms if not form.only_first]
        prose = lark.without(form.tag for form in anywhere)
        starts = [turn.thinking.opening.strip()] * (turn.stage != "content")
        starts += [form.tag or "{" for form in self._forms if form.only_first]
        first = prose
        if starts:
            first = lark.terminal(rf"{prose} & ~(/\s*/ ({' | '.join(map(quoted, starts))}) {ANY})")
        rests = {form: self._after_tag(form) for form in self._forms}
        more = ""
        if turn.parallel and self._forms[0].between is not None:
            again = lark.either(f"{lark.through(prose, f.tag)} {rests[f]}" for f in anywhere)
            more = lark.rule(f"{again}* {prose}")
        blocks = (
            f"{lark.through(_GAP if form.only_first else first, form.tag)} {rest} {more}"
            for form, rest in rests.items()
        )
        return lark.either([first, *blocks])

    def _blocks(self, form: CallFormat) -> str:
        """One block of calls, or as many as are allowed."""
        lark = self._lark
        lead = form.opening[: form.opening.index(form.tag) + len(form.tag)]
        rest = self._after_tag(form)
        if not self._turn.parallel or form.between is None:
            return lark.rule(f"{lark.literal(lead)} {rest}")
        return lark.rule(
            f"{lark.literal(lead)} {rest} ({lark.literal(form.between + lead)} {rest})*"
        )

    def _after_tag(self, form: CallFormat) -> str:
        lark = self._lark
        has_custom = any(tool.input_grammar for tool in self._turn.tools.values())
        calls = self._object(form) if form.is_object and not has_custom else self._patterned(form)
        if self._turn.parallel and form.separator is not None:
            calls += f" ({lark.literal(form.separator)} {calls})*"
        opening = form.opening[form.opening.index(form.tag) + len(form.tag) :]
        return lark.rule(f"{lark.literal(opening)} {calls} {lark.literal(form.closing)}")

    @cached_property
    def _schemas(self) -> dict[str, Schema]:
        turn = self._turn
        check_limit("The list of tools", len(turn.tools), MOST_TOOLS, "entries")
        given = {
            name: tool.parameters if tool.strict or turn.required else {"type": "object"}
            for name, tool in turn.tools.items()
        }
        check_json(*given.values(), subject="The list of strict tools")
        check_limit("A tool's name", max(map(len, given), default=0), MOST_NAME, "characters")
        schemas = {name: read_schema(schema) for name, schema in given.items()}
        self._lark.forces_little &= all(map(schema_forces_little, schemas.values()))
        return schemas

    def _object(self, form: CallFormat) -> str:
        """A call that is one JSON object."""
        alike = [other.call for other in self._turn.forms if other.opening == form.opening]
        orders = [json.loads(call.replace("$arguments", '"$arguments"')) for call in alike]
        if not self._turn.required and not all(tool.strict for tool in self._turn.tools.values()):
            # Arguments that break one tool's schema would lead into the name of a free tool.
            orders = [fields for fields in orders if next(iter(fields)) == "name"] or orders
        calls, definitions = [], {}
        for number, (name, parameters) in enumerate(self._schemas.items()):
            place = f"#/$defs/tool{number}"
            definitions[f"tool{number}"] = moved(parameters, place)
            schemas = {
                "$name": {"const": name},
                "$arguments": {"$ref": place},
                "$id": {"type": "string", "pattern": f"^{_ID}$"},
            }
            for fields in orders:
                properties = {key: schemas[field] for key, field in fields.items()}
                call = {"type": "object", "properties": properties, "required": list(properties)}
                calls.append(call | {"additionalProperties": False})
        return self._lark.shared_rule(guided({"anyOf": calls, "$defs": definitions}))

    def _patterned(self, form: CallFormat) -> str:
        """A call that is written out piece by piece: its name first, and then its arguments."""
        lark, calls = self._lark, []
        alike = [other.call for other in self._turn.forms if other.opening == form.opening]
        call = min(alike, key=lambda call: call.index("$name")) if form.is_object else form.call

        def with_ids(text: str, name: str) -> str:
            texts = (lark.literal(part.replace("$name", name)) for part in text.split("$id"))
            return f" /{_ID}/ ".join(texts)

        head, _, tail = call.replace("$note", form.note).partition("$arguments")
        for name in self._schemas:
            if (name, form.notation) not in self._arguments:
                self._arguments[name, form.notation] = self._arguments_of(name, form.notation)
            arguments = self._arguments[name, form.notation]
            calls.append(f"{with_ids(head, name)} {arguments} {with_ids(tail, name)}")
        return lark.either(calls)

    def _arguments_of(self, name: str, notation: Notation) -> str:
        lark, schema = self._lark, self._schemas[name]
        if grammar := self._turn.tools[name].input_grammar:
            return lark.rule(custom_arguments(lark, *grammar, notation))
        if notation is JSON:
            return lark.shared_rule(guided(schema))
        return ArgumentRules(lark, schema).arguments(notation)
