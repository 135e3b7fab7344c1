"""Keeping what users wrote from becoming control tokens on its way through a chat template."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvgrove.chat.time_limit import check_time
from kvgrove.errors import InvalidRequest
from kvgrove.text.marked import Marked
from kvgrove.text.tokenizer import Tokenizer, check_text

_FIRST_PRIVATE_USE = 0xF0000
_PRIVATE_USE = re.compile("[\U000f0000-\U0010ffff]")
_SCALARS = (int, float, bool, type(None))


class Disguise:
    """Carries plain text through a template, which may trim, cut and join it.

    One character of whatever could be or become a control token travels as a private-use
    character, and is marked plain when it is put back. A token with a plain character in it
    is never parsed.
    """

    def __init__(self, tokenizer: Tokenizer, inputs: object) -> None:
        """`inputs` is all that the template gets. No character in it can be a stand-in."""
        all_text = json.dumps(
            inputs, ensure_ascii=False, check_circular=False, skipkeys=True, default=_as_json
        )
        self._controls = tokenizer.controls
        taken = set() if all_text.isascii() else set(_PRIVATE_USE.findall(all_text))
        candidates = map(chr, range(_FIRST_PRIVATE_USE, 0x110000))
        self._unused = (letter for letter in candidates if letter not in taken)
        self._stand_ins: dict[str, str] = {}

    def unused_character(self) -> str:
        for letter in self._unused:
            return letter
        raise InvalidRequest("The messages hold every private-use character. Remove some.")

    def hide(self, value: Any, *, is_name: bool = False) -> Any:
        """A copy of `value` with every string in it disguised.

        Templates look names up, and build control tokens from roles, so a name's edges stay.
        """
        check_time()
        if isinstance(value, Mapping):
            return {
                self.hide(key, is_name=True): self.hide(item, is_name=key in ("role", "type"))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [item if type(item) in _SCALARS else self.hide(item) for item in value]
        return self._hide_text(value, edges=not is_name) if isinstance(value, str) else value

    def reveal(self, text: str) -> Marked:
        if not self._stand_ins:
            return Marked(text)
        for stand_in in self._stand_ins.values():  # `tojson` and `string` may have escaped it.
            for escaped in (json.dumps(stand_in), ascii(stand_in)):
                text = text.replace(escaped[1:-1], stand_in)
        stand_ins = re.compile(f"[{''.join(self._stand_ins.values())}]")
        spans = tuple(hit.span() for hit in stand_ins.finditer(text))
        for letter, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, letter)
        return Marked(text, spans)

    def _hide_text(self, text: str, *, edges: bool) -> str:
        check_text(text)
        positions = set(self._controls.starts_in(text))
        if edges and self._controls.may_begin_at_end(text.rstrip()):
            positions.add(len(text.rstrip()) - 1)
        if edges and self._controls.may_end_at_start(text.lstrip()):
            positions.add(len(text) - len(text.lstrip()))
        if not positions:
            return str.__str__(text)  # An ordinary str, also of a marked one or an enum.
        text, pieces, start = str.__str__(text), [], 0
        for position in sorted(positions):
            if text[position] not in self._stand_ins:
                self._stand_ins[text[position]] = self.unused_character()
            pieces += [text[start:position], self._stand_ins[text[position]]]
            start = position + 1
        return "".join([*pieces, text[start:]])


def _as_json(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
