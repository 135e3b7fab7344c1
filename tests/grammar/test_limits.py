"""No grammar ends the process, or holds up the replies of others."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice

import psutil
import pytest

from kvgrove import InvalidRequest
from kvgrove.chat.replies.tools import Tool
from kvgrove.grammar import constraint, limits
from tests.grammar import costly
from tests.grammar.costly import FORMS, forced_call, write_some

AT_LIMITS = {
    kind: (lambda size, make=make: {"run": Tool(make(size), True)}, size)
    for kind, (make, size) in costly.SCHEMAS_AT_LIMITS.items()
} | {"tools": (costly.many_tools, limits.MOST_TOOLS)}


def each_kind_and_format():
    """Every pair is slow to run. Each kind runs quickly in one format, and the formats rotate."""
    for row, kind in enumerate(AT_LIMITS):
        for column, form in enumerate(FORMS):
            marks = () if column == row % len(FORMS) else pytest.mark.slow
            yield pytest.param(kind, form, marks=marks, id=f"{kind}-{column}")


@pytest.mark.parametrize(("kind", "form"), list(each_kind_and_format()))
def test_each_limit_can_be_reached_and_not_passed(grammars, kind, form):
    make, size = AT_LIMITS[kind]

    write_some(grammars.for_turn(forced_call(form, make(size))))

    with pytest.raises(InvalidRequest, match=f"at most {size:,}"):
        grammars.for_turn(forced_call(form, make(size + 1)))


def outcome(grammars, turn, content, scope=None):
    try:
        write_some(grammars.for_turn(turn, **content, scope=scope))
    except InvalidRequest as refusal:
        return str(refusal)
    return "followed"


def test_random_costly_grammars_are_followed_or_refused_plainly(grammars):
    requests = islice(costly.requests(9), 0, None, 2)  # The slow test runs every kind.

    outcomes = [outcome(grammars, turn, content) for _, turn, content in requests]

    assert 3 < outcomes.count("followed") < len(outcomes) - 3
    assert [text for text in outcomes if "panic" in text or len(text) > 500] == []


def test_a_small_schema_that_doubles_at_each_reference_is_refused(grammars):
    make, _ = costly.SCHEMAS["doubling"]

    with pytest.raises(InvalidRequest, match="too large or too intricate"):
        grammars.compile(json_schema=make(30))


def test_endless_forced_text_is_written_token_by_token(engine):
    schema = {"type": "array", "minItems": 10**9, "items": {"const": "ab " * 3000}}

    reply = engine.generate("A", json_schema=schema, max_tokens=8)

    assert len(reply.tokens) == 8
    assert ('["' + "ab " * 8).startswith(reply.text)


def test_a_grammar_whose_masks_stay_slow_is_refused(grammars, monkeypatch):
    matcher = grammars.compile(regex="[0-9]*")
    monkeypatch.setattr(time, "thread_time", partial(next, count(0, 0.2)))

    write_some(matcher, tokens=3)
    with pytest.raises(InvalidRequest, match="too large or too intricate"):
        write_some(matcher, tokens=3)


def test_a_schema_that_holds_itself_is_refused(grammars):
    schema = {"type": "array"}
    schema["items"] = schema

    with pytest.raises(InvalidRequest, match="levels of nesting"):
        grammars.compile(json_schema=schema)


def test_descriptions_do_not_reach_the_grammar(grammars):
    def source(note):
        grammars.compile(json_schema={"type": "string", "description": note}, scope="notes")
        return list(grammars._compiled)[-1]

    assert source("One.") == source("Another.")


def test_a_scope_reuses_its_own_grammars_only(engine, monkeypatch):
    compiled, compile_ = [], constraint.Grammars._compile
    monkeypatch.setattr(
        constraint.Grammars, "_compile", lambda *given: compiled.append(1) or compile_(*given)
    )

    counts = []
    for scope in ("alice", "alice", "bob"):
        engine.generate(engine.context("A", scope=scope), regex="yes|no")
        counts.append(len(compiled))

    assert counts == [1, 1, 2]


@contextlib.contextmanager
def held(monkeypatch, owner, name, applies):
    """Calls of a method wait until the block ends. It gives the event that one is waiting."""
    waiting, released, method = threading.Event(), threading.Event(), getattr(owner, name)

    def slow(*given):
        if applies(*given):
            waiting.set()
            assert released.wait(60)
        return method(*given)

    monkeypatch.setattr(owner, name, slow)
    try:
        yield waiting
    finally:
        released.set()


def test_a_slow_compile_holds_up_no_other_call(engine, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        with held(monkeypatch, constraint.Grammars, "_compile", lambda *a: "slow" in a[2]) as begun:
            slow = pool.submit(engine.generate, "A", regex="slow")
            assert begun.wait(60)

            assert engine.generate("B", regex="quick").text == "quick"

        assert slow.result().text == "slow"


def test_a_slow_mask_holds_up_no_other_reply(engine, monkeypatch):
    request = {"json_schema": {"enum": ["one", "two"]}}
    expected = engine.generate("A", **request)

    def is_schema(matcher):
        return matcher._keyword == "json_schema"

    with held(monkeypatch, constraint._Matcher, "allowed", is_schema) as begun:
        slow, cancelled = engine.stream(["A", "C"], **request)
        assert begun.wait(60)

        assert len(engine.generate("B", regex="[0-9]{5}").text) == 5
        cancelled.cancel()
        assert cancelled.result(60).finish_reason == "cancelled"
        assert not slow.done()

    assert (slow.result(60).tokens, slow.result().logprobs) == (expected.tokens, expected.logprobs)


def resident_bytes(process):
    total = 0
    for each in (process, *process.children()):
        with contextlib.suppress(psutil.Error):
            # Between its fork and its exec, a child shows our own memory.
            total += each.memory_info().rss * (each is process or "-S" in each.cmdline())
    return total


@pytest.mark.slow
@pytest.mark.posix  # Windows does not count the time of children.
@pytest.mark.parametrize("seed", range(4))
def test_costly_grammars_take_little_time_and_memory_and_delay_nobody(engine, grammars, seed):
    """The times are CPU times, which a busy machine does not inflate."""
    process, worst = psutil.Process(), {"seconds": (0, ""), "MB": (0, ""), "delay": (0, "")}

    def small_request():
        """The CPU time that the process spends while a small request waits."""
        start = time.process_time()
        engine.generate(engine.context("B", scope="other"), regex="[0-9]{4}")
        return time.process_time() - start

    def own_time():
        return sum(process.cpu_times()[:4]) - time.thread_time()

    small_request()
    with ThreadPoolExecutor(1) as pool:
        for name, turn, content in costly.requests(seed):
            start, before = own_time(), resident_bytes(process)
            request = pool.submit(outcome, grammars, turn, content, "costly")
            while not request.done():
                worst["MB"] = max(worst["MB"], ((resident_bytes(process) - before) / 1e6, name))
                worst["delay"] = max(worst["delay"], (small_request(), name))
                time.sleep(0.03)
            request.result()
            worst["seconds"] = max(worst["seconds"], (own_time() - start, name))

    print(worst)
    assert worst["seconds"][0] < 2
    assert worst["MB"][0] < 200
    assert worst["delay"][0] < 0.5
