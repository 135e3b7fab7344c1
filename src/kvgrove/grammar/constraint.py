"""Which tokens a regex, a JSON schema or a tool allows next, worked out by llguidance."""

from __future__ import annotations

import codecs
import re
import threading
import time
from collections.abc import Collection, Hashable
from contextlib import nullcontext
from itertools import takewhile
from typing import TYPE_CHECKING, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from kvgrove.chat.replies.reader import new_reader
from kvgrove.chat.replies.turn import Turn
from kvgrove.errors import InvalidRequest
from kvgrove.grammar.forcing import MOST_FORCED, NO_FORCING, regex_length, schema_forces_little
from kvgrove.grammar.lark import regex_terminal
from kvgrove.grammar.limits import MOST_CHARACTERS, MOST_KEYS, check_regex
from kvgrove.grammar.reply_grammar import reply_grammar
from kvgrove.grammar.schema import guided, read_schema
from kvgrove.grammar.threads import GrammarThread
from kvgrove.grammar.trial import INITIAL_FUEL, is_always_cheap, passes_trial
from kvgrove.text.marked import plain
from kvgrove.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILED_GRAMMARS = 32
_LONGEST_ERROR = 400
# An ambiguous grammar gets slower with each token. In seconds of CPU time: what a mask may take on
# average, and how far a run of masks may exceed that.
_MASK_SECONDS, _MOST_OVERRUN = 0.05, 0.6
_DEAD_END = "no token of this model can continue a match. Loosen it."
_TOO_COSTLY = "it is too large or too intricate. Simplify it."


class Constraint(Protocol):
    """Says which tokens may come next in one reply. Not thread-safe: `copy` it for each reply.

    `allowed` and `forced` can be slow, so the engine's loop leaves them to a `GrammarThread`.
    """

    def copy(self) -> Constraint: ...

    @property
    def finished(self) -> bool:
        """Whether the text matches and nothing but the end may follow."""

    @property
    def satisfied(self) -> bool:
        """Whether the text so far matches, so that the reply may end here."""

    def allowed(self) -> NDArray[np.bool_]:
        """A new mask over the vocabulary. It holds the EOS ids if and only if `satisfied`."""

    def forced(self) -> list[int]:
        """The tokens that must come next. They are not consumed."""

    def advance(self, token: int) -> None:
        """Consume a token that was allowed or forced."""


class _Matcher:
    """The state of one reply under a grammar.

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
        self._bits: bytes | None = None  # The mask of the next token, once it is computed.
        self._overrun = 0.0

    def copy(self) -> _Matcher:
        matcher = self._matcher.deep_copy()
        return _Matcher(matcher, self._keyword, self._vocab_size, self._eos_ids)

    @property
    def finished(self) -> bool:
        self._check()
        return self._matcher.is_stopped()

    @property
    def satisfied(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._compute_mask(), np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[list(self._eos_ids)] = self.satisfied
        if not mask.any():
            raise _invalid(self._keyword, _DEAD_END)
        return mask

    def forced(self) -> list[int]:
        self._compute_mask()  # This finds the forced text too, and unlike the next frees the GIL.
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return list(takewhile(lambda token: token not in self._eos_ids, tokens))

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._bits = None
            self._matcher.consume_token(token)
            self._check()

    def _compute_mask(self) -> bytes:
        if self._bits is None:
            start = time.thread_time()
            self._bits = self._matcher.compute_bitmask()
            self._check()
            # One slow mask is forgiven, since Python's collector may have run meanwhile.
            seconds = min(time.thread_time() - start, _MOST_OVERRUN)
            self._overrun = max(self._overrun + seconds - _MASK_SECONDS, 0)
            if self._overrun > _MOST_OVERRUN:
                raise _invalid(self._keyword, _TOO_COSTLY)
        return self._bits

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _invalid(self._keyword, self._matcher.get_error())


class _OneCall:
    """Leaves a reply free, and ends it with its first call."""

    satisfied = True

    def __init__(self, turn: Turn, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._turn, self._tokenizer, self._vocab_size = turn, tokenizer, vocab_size
        self._reader = new_reader(turn)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens: list[int] = []
        self.finished = False

    def copy(self) -> _OneCall:
        twin = _OneCall(self._turn, self._tokenizer, self._vocab_size)
        for token in self._tokens:
            twin.advance(token)
        return twin

    def allowed(self) -> NDArray[np.bool_]:
        return np.ones(self._vocab_size, np.bool_)

    def forced(self) -> list[int]:
        return []

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        parts = self._reader.push(self._decoder.decode(self._tokenizer.token_bytes(token)))
        self.finished |= any(part.kind == "tool_call" for part in parts)


class Grammars:
    """Compiles grammars for one vocabulary. Thread-safe, and free until first used.

    Each scope has its own compiled grammars, since a quick answer would tell of another's.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = tuple(token for token in eos_ids if 0 <= token < vocab_size)
        self._index: LLTokenizer | None = None
        self._index_lock = threading.Lock()
        self._lock = threading.Lock()  # For the next two, and never held while compiling.
        self._compiled: dict[tuple[Hashable, str, str], _Matcher] = {}  # The oldest use first.
        self._turns: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()

    def compile(
        self, *, regex: str | None = None, json_schema: object = None, scope: Hashable = None
    ) -> Constraint:
        """A constraint at the start of a reply. Raises `InvalidRequest` for a bad grammar."""
        keyword, rule, options = _content_rule(regex, json_schema)
        return self._start(keyword, f"{options}start: {rule}", scope)

    def for_turn(
        self,
        turn: Turn,
        *,
        regex: str | None = None,
        json_schema: object = None,
        scope: Hashable = None,
    ) -> Constraint | None:
        """The constraint on the reply to a chat, whose content may have a regex or a schema."""
        keyword, content, options = "", None, ""
        if regex is not None or json_schema is not None:
            keyword, content, options = _content_rule(regex, json_schema)
        if content is None and not turn.holds_calls:
            is_one = turn.tools and not turn.parallel
            return _OneCall(turn, self._tokenizer, self._vocab_size) if is_one else None
        if turn.holds_calls or turn.calls_beside_schema:
            keyword = f"{keyword} or these tools" if keyword else "tool's schema"
        controls = {t: i for i, t in self._tokenizer.controls.texts.items() if i < self._vocab_size}
        return self._start(keyword, options + reply_grammar(turn, content, controls), scope)

    def matches(self, regex: str, text: str) -> bool:
        """Whether all of `text` matches `regex`, in the dialect that `compile` reads."""
        keyword, rule, options = _content_rule(regex, None)
        matcher = self._start(keyword, f"{options}start: {rule}", None)._matcher
        tokens = self._tokenizer.encode_continuation(plain(text))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def _start(self, keyword: str, grammar: str, scope: Hashable) -> _Matcher:
        check_text(grammar)
        key = scope, keyword, grammar
        if (matcher := self._recall(key)) is None:
            with self._lock:
                turn = self._turns.setdefault(scope, threading.Semaphore())
            # A scope compiles one large grammar at a time, which bounds its memory and its cores.
            with nullcontext() if is_always_cheap(grammar) else turn:
                matcher = self._recall(key) or (
                    GrammarThread().submit(lambda: self._compile(keyword, grammar)).result()
                )
                self._remember(key, matcher)
        return matcher.copy()

    def _recall(self, key: tuple[Hashable, str, str]) -> _Matcher | None:
        with self._lock:
            if key in self._compiled:
                self._compiled[key] = self._compiled.pop(key)
            return self._compiled.get(key)

    def _remember(self, key: tuple[Hashable, str, str], matcher: _Matcher) -> None:
        with self._lock:
            compiled = self._compiled
            compiled[key] = matcher
            while len(compiled) > _COMPILED_GRAMMARS or (
                sum(len(grammar) for *_, grammar in compiled) > 2 * MOST_CHARACTERS
            ):
                del compiled[next(iter(compiled))]

    def _compile(self, keyword: str, grammar: str) -> _Matcher:
        from llguidance import LLMatcher, LLParserLimits

        if not is_always_cheap(grammar) and not passes_trial(grammar):
            raise _invalid(keyword, _TOO_COSTLY)
        with self._index_lock:
            if self._index is None:
                self._index = _index_vocabulary(self._tokenizer, self._vocab_size)
        limits = LLParserLimits(
            max_items_in_row=5 * MOST_KEYS, initial_lexer_fuel=INITIAL_FUEL, verbose_errors=False
        )
        matcher = LLMatcher(self._index, grammar, log_level=0, limits=limits)
        constraint = _Matcher(matcher, keyword, self._vocab_size, self._eos_ids)
        constraint._compute_mask()  # A grammar that nothing matches fails here, before any work.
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
        # llguidance first tries bytes, and gives text from then on because `plain` refuses them.
        return self._tokenizer.encode_continuation(plain(text))


def _index_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size)))


def _content_rule(regex: object, json_schema: object) -> tuple[str, str, str]:
    """Which of the two was given, its rule in llguidance's Lark syntax, and any options."""
    if (regex is None) == (json_schema is None):
        raise InvalidRequest("Give either regex or json_schema, not both.")
    if regex is None:
        schema = read_schema(json_schema)
        return "json_schema", guided(schema), "" if schema_forces_little(schema) else NO_FORCING
    if not isinstance(regex, str):
        raise InvalidRequest(f"regex must be a str, not {type(regex).__name__}.")
    check_regex(regex)
    return "regex", regex_terminal(regex), "" if regex_length(regex) <= MOST_FORCED else NO_FORCING


def _invalid(keyword: str, cause: str) -> InvalidRequest:
    if cause.startswith("NoExtension"):
        cause = _DEAD_END
    elif re.search("panic|too large|too big|[Tt]oo many|fuel", cause):
        cause = _TOO_COSTLY
    # The rest points into a grammar that the user never saw, or names llguidance's own options.
    cause = re.sub(
        r"(?s)^at \d+\(\d+\): | \(in regex\)|\n +\d+ \| .*|<non-verbose/>|failed to compile JSON "
        r"schema: |\s*Enable 'coerce_one_of'.*?anyOf",
        "",
        cause,
    )
    return InvalidRequest(f"Cannot follow this {keyword}: {cause.strip()[:_LONGEST_ERROR]}")
