"""Which tokens a regex or a JSON schema allows next, worked out by llguidance."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.errors import InvalidRequest
from kvgrove.text.marked import plain
from kvgrove.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILED_GRAMMARS = 32
_LONGEST_ERROR = 400
_DEAD_END = "no token of this model can continue a match. Loosen it."


class Constraint:
    """The state of one reply under a grammar. Not thread-safe: `copy` it for each reply.

    Every method raises `InvalidRequest` if the grammar turns out to be more than llguidance
    or the vocabulary can follow.
    """

    def __init__(
        self, matcher: LLMatcher, keyword: str, vocab_size: int, eos_ids: tuple[int, ...]
    ) -> None:
        self._matcher = matcher
        self._keyword = keyword
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids

    def copy(self) -> Constraint:
        matcher = self._matcher.deep_copy()
        return Constraint(matcher, self._keyword, self._vocab_size, self._eos_ids)

    @property
    def finished(self) -> bool:
        """Whether the text matches and nothing but the end may follow."""
        self._check()
        return self._matcher.is_stopped()

    @property
    def satisfied(self) -> bool:
        """Whether the text so far matches, so that the reply may end here."""
        return self._matcher.is_accepting()

    def allowed(self) -> NDArray[np.bool_]:
        """A mask over the vocabulary. It holds the EOS ids if and only if `satisfied`."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[list(self._eos_ids)] = self.satisfied
        if not mask.any():
            raise _invalid(self._keyword, _DEAD_END)
        return mask

    def forced(self) -> list[int]:
        """The tokens that must come next. They are not consumed."""
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return list(takewhile(lambda token: token not in self._eos_ids, tokens))

    def advance(self, token: int) -> None:
        """Consume a token that was allowed or forced."""
        if token not in self._eos_ids:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _invalid(self._keyword, self._matcher.get_error())


class Grammars:
    """Compiles grammars for one vocabulary. Thread-safe, and free until first used."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = tuple(token for token in eos_ids if 0 <= token < vocab_size)
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None
        self._compiled = lru_cache(_COMPILED_GRAMMARS)(self._compile)

    def compile(
        self, *, regex: str | None = None, json_schema: Mapping[str, Any] | str | None = None
    ) -> Constraint:
        """A constraint at the start of a reply. Raises `InvalidRequest` for a bad grammar."""
        if (regex is None) == (json_schema is None):
            raise InvalidRequest("Give either regex or json_schema, not both.")
        if regex is None:
            keyword, source = "json_schema", _schema_text(json_schema)
        elif isinstance(regex, str):
            keyword, source = "regex", regex
        else:
            raise InvalidRequest(f"regex must be a str, not {type(regex).__name__}.")
        check_text(source)
        with self._lock:
            return self._compiled(keyword, source).copy()

    def matches(self, regex: str, text: str) -> bool:
        """Whether all of `text` matches `regex`, in the dialect that `compile` reads."""
        matcher = self.compile(regex=regex)._matcher
        tokens = self._tokenizer.encode_continuation(plain(text))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def _compile(self, keyword: str, source: str) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        if self._index is None:
            self._index = _index_vocabulary(self._tokenizer, self._vocab_size)
        try:
            if keyword == "regex":
                # Whoever writes \d wants 0 to 9, not the digits of every script.
                grammar = f"start: /{regex_to_lark(source or '(?:)', 'd')}/"
            else:
                # One way to write the white space lets keys and punctuation be forced.
                grammar = LLMatcher.grammar_from_json_schema(
                    source,
                    {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                )
        except ValueError as error:
            raise _invalid(keyword, str(error)) from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._index, grammar, log_level=0, limits=limits)
        constraint = Constraint(matcher, keyword, self._vocab_size, self._eos_ids)
        matcher.compute_bitmask()  # A grammar that nothing matches fails here, before any work.
        constraint._check()
        return constraint


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for.

    It has one more token, for the end: a model may have several EOS ids, or none.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), b"<end>"]
        self.bos_token_id = None
        self.eos_token_id = vocab_size
        controls = (token for token in tokenizer.controls.texts if token < vocab_size)
        self.special_token_ids = [*controls, vocab_size]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_continuation(plain(text))


def _index_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size)))


def _schema_text(schema: object) -> str:
    try:
        value = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(value, Mapping):
            return json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"json_schema is not valid JSON: {error}.") from None
    raise InvalidRequest(
        f"json_schema must be a dict or the JSON text of one, not {type(value).__name__}. "
        "For a pydantic model, pass Model.model_json_schema()."
    )


def _invalid(keyword: str, cause: str) -> InvalidRequest:
    if cause.startswith("NoExtension"):
        cause = _DEAD_END
    # The rest points into the grammar that llguidance made, which the user never saw.
    cause = re.sub(
        r"(?s)^at \d+\(\d+\): | \(in regex\)|\n +1 \| start: .*|<non-verbose/>", "", cause
    )
    return InvalidRequest(f"Cannot follow this {keyword}: {cause.strip()[:_LONGEST_ERROR]}")
