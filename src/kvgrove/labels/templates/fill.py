"""`Engine.fill`: a record through a template, a slot at a time.

A row's context is always its text so far, tokenized as one piece. So no row depends on the
rows beside it, and the cache finds what they share without being told.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from kvgrove.batch import PAGE_SIZE
from kvgrove.calls.chat import chat_context
from kvgrove.calls.context import Context, new_context
from kvgrove.checks import blaming
from kvgrove.errors import InvalidRequest
from kvgrove.labels.chat_frame import NO_THINKING, ChatFrame
from kvgrove.labels.form import Calibration, Draft, Form, Steps
from kvgrove.labels.records import no_column, read_records
from kvgrove.labels.row import Row, Schema
from kvgrove.labels.run import run_form
from kvgrove.labels.subjects import cell_text
from kvgrove.labels.templates.parse import (
    Choice,
    FreeText,
    ParsedTemplate,
    TemplatePart,
    Value,
    parse_template,
)
from kvgrove.labels.templates.slots import Blank, answer, check
from kvgrove.runtime.instance import Instance
from kvgrove.text.marked import Marked

_WORTH_A_SNAPSHOT = 2 * PAGE_SIZE  # Tokens of a row's own. Fewer are computed again for each slot.

_Fixed = tuple[str | Value, ...]


class FillTask:
    """A checked template, which needs no engine. A task can be pickled."""

    def __init__(self, template: str | Sequence[Mapping[str, Any]]) -> None:
        self.template = parse_template(template)
        self.slots = self.template.slots()
        self.columns: tuple[str, ...] = tuple(column.name for column in self.template.columns())

    def form(self, instance: Instance, scope: str | None = None) -> Form:
        return _TemplateForm(instance, self, scope)


def fill(
    instance: Instance, template: Any, given: Any, *, scope: str | None, **keywords: Any
) -> Iterator[Row]:
    """Return the rows of `Engine.fill`. The `keywords` are those of `run_form`."""
    if (records := read_records(given)) is None:
        raise InvalidRequest(
            f"records must be a frame or an iterable of mappings, not {type(given).__name__}. "
            'For one record, write [{"name": "value"}].'
        )
    return run_form(FillTask(template).form(instance, scope), records, **keywords)


class _TemplateForm(Form):
    """A template, prepared for one engine: an opening, then each slot and the text after it."""

    def __init__(self, instance: Instance, task: FillTask, scope: str | None) -> None:
        self.instance, self._template, self._scope = instance, task.template, scope
        self.schema = Schema(tuple(task.slots), task.columns)
        self._columns, self._frame = task.template.columns(), ChatFrame(instance)
        self._opening, self._blanks = _plan(task.template)
        self.head = new_context(instance, "", prefill=False, scope=scope)
        if task.template.messages:
            # Also a trial, so that a chat that the model refuses is not blamed on a row.
            self.start = self._open_chat(dict.fromkeys(task.columns, "x"))
        else:
            if self._opening and isinstance(self._opening[0], str):
                self.head += self._opening[0]  # Tokenized once, for all rows.
                self._opening = self._opening[1:]
            self.start = self.head
        self.growth = 0
        for blank, fixed in self._blanks:
            check(instance, blank, scope)
            self.growth += PAGE_SIZE  # A fork in a page copies it.
            self.growth += sum(_tokens(instance, p) for p in fixed if isinstance(p, str))
            if isinstance(blank.slot, FreeText):
                self.growth += blank.slot.max_tokens

    def check_columns(self, columns: Collection[Any]) -> None:
        for slot in self.schema.slots:
            if slot.name in columns:
                raise InvalidRequest(
                    f"The slot {slot.place} is named like a column. Rename one of them."
                )
        for column in self._columns:
            if column.name not in columns:
                raise no_column(column.name, columns, f" for {column.place}")

    def open(self, draft: Draft) -> None:
        if not isinstance(record := draft.record, Mapping):
            raise InvalidRequest(
                f"A record must be a mapping such as a dict, not {type(record).__name__}."
            )
        self.check_columns(record)
        for name in (column.name for column in self._columns):
            place = f"The column {name!r}"
            draft.known[name] = text = cell_text(record[name], place)
            self.instance.tokenizer.check_fits(text, self.instance.context_size, place)
        draft.is_empty = bool(self._columns) and not any(map(str.strip, draft.known.values()))
        if self._template.messages:
            draft.context = self._fitting(self._open_chat(draft.known))
        else:
            draft.context = self._fitting(self.head + self._render(self._opening, draft.known))

    def steps(self, draft: Draft, calibration: Calibration, until: str | None) -> Steps:
        for blank, fixed in self._blanks:
            name = blank.slot.name
            is_long = len(draft.context) - len(self.start) >= _WORTH_A_SNAPSHOT
            draft.wants_snapshot = is_long and blank is not self._blanks[-1][0]
            with blaming(blank.slot.place):
                text = yield from answer(self.instance, blank, draft, calibration.get(name))
            if name == until:
                return
            added = text + self._render(fixed, draft.known)
            draft.context = self._fitting(draft.context + added)

    def calibration_passes(self) -> list[list[str]]:
        return [[slot.name] for slot in self.schema.slots if isinstance(slot, Choice)]

    def _fitting(self, context: Context) -> Context:
        context._prompt.transcript.check_fits(self.instance.context_size, "The row")
        return context

    def _open_chat(self, known: Mapping[str, str]) -> Context:
        """Render the messages, up to the first slot if there is one."""
        *earlier, last = self._template.messages
        messages = [{**each.keys, "content": self._render(each.parts, known)} for each in earlier]
        content = self._render(self._opening, known)
        if last.keys["role"] != "assistant":
            messages.append({**last.keys, "content": content})
            return chat_context(self.instance, messages, {}, scope=self._scope)
        is_bare_reply = (
            last.keys.keys() == {"role"} and earlier and earlier[-1].keys["role"] == "user"
        )
        if is_bare_reply and self._frame.answer_follows_generation_prompt:
            context = chat_context(self.instance, messages, NO_THINKING, scope=self._scope)
            return context + Marked.whole(content)
        # Many chat templates trim a message, and the space before a slot matters.
        kept = content.rstrip()
        messages.append({**last.keys, "content": kept})
        context = chat_context(
            self.instance, messages, NO_THINKING, scope=self._scope, continue_final_message=True
        )
        return context + Marked.whole(content[len(kept) :])

    def _render(self, parts: Sequence[TemplatePart], known: Mapping[str, str]) -> str:
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += Marked.whole(part) if self._template.messages else part
            else:
                text += Marked.whole(known[part.name])
        return text


def _tokens(instance: Instance, text: str) -> int:
    tokenizer, most = instance.tokenizer, instance.context_size
    return most if tokenizer.exceeds(text, most) else len(tokenizer.encode(text))


def _plan(template: ParsedTemplate) -> tuple[_Fixed, list[tuple[Blank, _Fixed]]]:
    """Cut the parts at each slot: what comes first, then each blank and what follows it."""
    runs: list[list[str | Value]] = [[]]
    blanks = []
    for part, following in zip(template.parts, (*template.parts[1:], ""), strict=False):
        if isinstance(part, str | Value):
            runs[-1].append(part)
            continue
        lead, before = "", runs[-1][-1] if runs[-1] else ""
        if not isinstance(part, Choice) and isinstance(before, str) and before.endswith(" "):
            lead, runs[-1][-1] = " ", before[:-1]
        after = following if isinstance(following, str) else ""
        digits_follow = not isinstance(following, str) or after[:1].isdigit()
        blanks.append(Blank(part, lead, after, bool(template.messages), digits_follow))
        runs.append([])
    opening, *rest = map(tuple, runs)
    return opening, list(zip(blanks, rest, strict=True))
