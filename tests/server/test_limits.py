"""Bodies, the queue, and clients that stall or leave."""

import contextlib
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvgrove.server import jobs
from tests.support.checks import wait_until, work
from tests.support.server import ENDLESS, refusal, request_head, user
from tests.support.steps import Steps
from tests.support.tiny import random_ids

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LONG = [random_ids(8000, seed) for seed in range(8)]
WORDY = {"messages": user("a"), "max_tokens": 100, "n": 8, "logprobs": True, "top_logprobs": 20}


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "invalid_json"),
        (b"[]", "invalid_json"),
        (b'{"prompt": "a"', "invalid_json"),
        (b'{"prompt": "\xff"}', "invalid_json"),
        (b'{"prompt": "\\ud800"}', "invalid_json"),
        (b'{"prompt": "a", "min_p": NaN}', "invalid_json"),
        (b'{"prompt": "a", "min_p": 1e999}', "invalid_json"),
        (b'{"prompt": [' + b"9" * 5000 + b"]}", "invalid_json"),
        (b'{"prompt": ' + b"[" * 64 + b"]" * 64 + b"}", "too_deep"),
        (b'{"prompt": ' + b"[" * 63 + b"]" * 63 + b"}", "invalid_value"),
        (b"[" * 1_000_000, "too_deep"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_body_that_is_not_sound_json_is_refused(server, body, code):
    assert refusal(server.http.post("/v1/completions", content=body), 400)["code"] == code


def test_json_needs_no_content_type_and_may_have_a_bom(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = "\ufeff" + json.dumps({"prompt": "🌲"})
    assert server.http.post("/tokenize", content=body.encode(), headers=form).json()["count"] == 4


def test_unknown_routes_and_methods_have_the_error_shape(server):
    assert "/v1/embeddings" in refusal(server.send("/v1/embeddings"), 404)["message"]
    refusal(server.http.get("/v1/completions"), 405)


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.connect() as connection:
        connection.sendall(request_head("/v1/completions", 5 << 20))
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_of_unknown_length_is_refused(server):
    refusal(server.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(5))), 413)


def test_a_body_of_very_many_parts_is_refused(server):
    refusal(server.send("/v1/chat/completions", messages=[{}] * 50_000), 413)
    refusal(server.send("/v1/completions", logit_bias=dict.fromkeys(range(50_000), 1)), 413)


def test_a_body_that_never_comes_times_out(new_server):
    with new_server(stall_seconds=0.05).connect() as connection:
        connection.sendall(request_head("/v1/completions", 100) + b"{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_full_queue_says_when_to_retry(new_server):
    server = new_server(queue=8)
    too_many = server.send("/v1/completions", prompt=["a", "b", "c"], n=3)
    assert refusal(too_many, 400)["code"] == "batch_too_large"

    with server.begin("/v1/completions", **ENDLESS):
        wait_until(lambda: server.service.queued == 8)
        for full in (
            server.send("/v1/completions", prompt="a"),
            server.send("/v1/score", prompt="a", options=[1, 2]),
        ):
            assert (refusal(full, 429)["code"], full.headers["Retry-After"]) == ("queue_full", "1")
        assert server.http.get("/page/state").json()["queued"] == 8

    wait_until(server.is_idle)
    assert server.post("/v1/completions", prompt="a")["choices"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ENDLESS),
        ("/v1/completions", ENDLESS | {"stream": True}),
        ("/v1/completions", {"prompt": LONG, "stream": True}),
        ("/v1/score", {"prompt": LONG, "options": [1, 2]}),
        (
            "/v1/fill",
            {"template": "{n}" + "A" * 7990 + "{x:1|2}", "records": [{"n": n} for n in range(8)]},
        ),
    ],
)
def test_a_client_that_leaves_stops_its_work_and_its_memory_returns(server, path, body):
    with work(server.engine) as done:
        before = server.engine.stats().computed_tokens
        with server.begin(path, **body):
            wait_until(lambda: server.engine.stats().computed_tokens > before)
        wait_until(server.is_idle)

    assert done.computed < 32_000  # Half of what was asked for.
    server.engine.clear()
    assert server.engine.stats().memory_used == 0


def test_a_client_that_leaves_keeps_no_pin(new_server, new_engine):
    server = new_server(new_engine(chunk_size=1))
    with server.begin("/v1/cache/pins", prompt=LONG[0]):
        wait_until(lambda: server.engine.stats().computed_tokens)
    wait_until(server.is_idle)

    server.engine.clear()
    assert server.engine.stats().memory_used == server.service.tenants[None].pins.used == 0


def test_a_slow_reader_holds_nothing_up_and_loses_nothing(new_server):
    server = new_server(queue=8)
    with server.begin("/v1/chat/completions", stream=True, ignore_eos=True, **WORDY) as slow:
        wait_until(lambda: server.engine.stats().computed_tokens and server.is_idle())

        assert len(server.post("/v1/completions", prompt="a", n=8)["choices"]) == 8

        received = b""
        while b"[DONE]" not in received[-100:]:
            received += slow.recv(1 << 16)
    assert len(received) > 500_000  # Far more than the buffers took while nobody read.
    assert received.count(b'"top_logprobs"') == 800


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/completions", {"prompt": "a"}), ("/v1/responses", {"input": "a"})]
)
def test_a_failure_inside_is_reported_without_its_details(server, monkeypatch, path, body):
    async def fail(*_):
        raise RuntimeError("details")

    monkeypatch.setattr(jobs.Jobs, "_read", fail)

    whole, streamed = server.send(path, **body), server.send(path, stream=True, **body)

    assert refusal(whole, 500)["type"] == "server_error"
    assert "server_error" in streamed.text.strip().rpartition("\n")[2]
    assert "details" not in refusal(whole, 500)["message"]
    wait_until(server.is_idle)


def test_a_body_may_be_compressed_but_not_past_the_limit(server):
    def send(content, encoding="zstd"):
        return server.http.post(
            "/tokenize", content=content, headers={"Content-Encoding": encoding}
        )

    for length in (10, 100_000):
        packed = zstd.compress(json.dumps({"prompt": "A" * length}).encode())
        assert send(packed).json()["count"] == length
    refusal(send(zstd.compress(b" " * (5 << 20))), 413)
    assert "zstd" in refusal(send(b"{}" * 9), 400)["message"]
    assert "gzip" in refusal(send(b"{}", "gzip"), 415)["message"]


def test_large_bodies_wait_for_room_and_small_ones_do_not(new_server):
    sizes = {"small_body_bytes": 1000, "body_bytes": 5000, "all_bodies_bytes": 10_000}
    server = new_server(keys="ab", **sizes)
    large = {"prompt": "A", "user": "x" * 3000, "max_tokens": 1}
    with ThreadPoolExecutor() as pool:
        with Steps(server.engine).held():
            first = pool.submit(server.post, "/v1/completions", "a", **large)
            wait_until(lambda: server.service.queued)
            second = pool.submit(server.post, "/tokenize", "a", prompt="A" * 3000)

            assert server.post("/tokenize", "a", prompt="A")["count"] == 1
            assert server.post("/tokenize", "b", prompt="A" * 3000)["count"] == 3000
            assert not second.done()
        assert first.result()["choices"]
        assert second.result()["count"] == 3000


def test_a_large_body_does_not_wait_for_good(new_server):
    server = new_server(
        small_body_bytes=50, body_bytes=200, all_bodies_bytes=200, stall_seconds=0.3
    )
    with Steps(server.engine).held(), server.begin("/v1/completions", prompt="A" * 150):
        wait_until(lambda: server.service.queued)
        assert refusal(server.send("/tokenize", prompt="A" * 150), 429)["code"] == "too_busy"
    wait_until(lambda: server.send("/tokenize", prompt="A" * 150).is_success)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", lambda text: {"prompt": text}),
        ("/v1/completions", lambda text: {"prompt": ["a", text], "echo": True}),
        ("/v1/chat/completions", lambda text: {"messages": user(text)}),
        ("/v1/responses", lambda text: {"input": text}),
        ("/v1/score", lambda text: {"prompt": text, "options": [1, 2]}),
        ("/v1/cache/pins", lambda text: {"prompt": text}),
    ],
)
def test_a_long_text_is_refused_before_it_is_tokenized_in_full(server, path, body):
    error = refusal(server.send(path, **body("ABC " * 250_000)), 400)

    assert error["code"] == "context_length_exceeded"
    assert "more than 8192 tokens" in error["message"]
    assert "slide" not in error["message"] + server.send(path, **body("A" * 9000)).text


def test_tokenize_has_a_limit(server, monkeypatch):
    monkeypatch.setattr("kvgrove.server.service.MAX_TOKENIZED", 10_000)

    assert server.post("/tokenize", prompt="A" * 10_000)["count"] == 10_000
    for response in (
        server.send("/tokenize", prompt="A" * 10_001),
        server.send("/tokenize", prompt="ABC " * 250_000),
        server.send("/detokenize", tokens=[50] * 10_001),
    ):
        assert "more than 10,000 tokens" in refusal(response, 400)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_sure_to_be_huge_is_refused_before_any_work(server, stream):
    body = {"prompt": LONG[0][:2000], "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    with work(server.engine) as done:
        error = refusal(server.send("/v1/completions", stream=stream, **body), 400)

    assert (error["code"], done.computed) == ("answer_too_large", 0)


def test_replies_end_where_their_logprobs_fill_the_answer(new_server):
    server = new_server(answer_tokens=8 * 21 * 5)

    wordy = server.post("/v1/chat/completions", ignore_eos=True, **WORDY)
    plain = server.post("/v1/completions", prompt="a", max_tokens=120, n=8, ignore_eos=True)

    assert {choice["finish_reason"] for choice in wordy["choices"]} == {"length"}
    assert [answer["usage"]["completion_tokens"] for answer in (wordy, plain)] == [8 * 5, 8 * 120]


def test_each_tenant_has_a_share_of_the_queue(new_server):
    server = new_server(keys="abcd", queue=16)

    def begin(key, n):
        return server.begin("/v1/completions", key, **ENDLESS | {"n": n})

    with Steps(server.engine).held(), begin("a", 4), begin("a", 4):  # It may borrow, up to half.
        wait_until(lambda: server.service.queued == 8)
        assert "Your share" in refusal(server.send("/tokenize", "a", prompt="a"), 429)["message"]
        with begin("b", 8):
            wait_until(lambda: server.service.queued == 16)
            assert server.post("/tokenize", "c", prompt="a")["count"] == 1
            refusal(server.send("/v1/completions", "c", prompt="a", n=5), 429)
    wait_until(server.is_idle)
    assert len(server.post("/v1/completions", "a", prompt="a", n=16)["choices"]) == 16


def test_a_tenants_long_body_does_not_wait_for_anothers(new_server, monkeypatch):
    server, entered, leave = new_server(keys="ab"), threading.Event(), threading.Event()
    tokenize = server.engine.tokenize

    def slow_for_a(text, *more):
        if text.startswith("A"):
            entered.set()
            assert leave.wait(60)
        return tokenize(text, *more)

    monkeypatch.setattr(type(server.engine), "tokenize", lambda _, *given: slow_for_a(*given))
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(server.post, "/tokenize", "a", prompt="A" * 20_000) for _ in range(3)]
        wait_until(lambda: entered.is_set() and server.service.queued == 3)
        assert server.post("/tokenize", "b", prompt="B" * 20_000)["count"] == 20_000
        leave.set()
        assert all(answer.result()["count"] for answer in slow)


@pytest.mark.parametrize(
    ("path", "body", "ping"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}, ": ping"),
        ("/v1/chat/completions", {"messages": user("a"), "max_tokens": 1}, ": ping"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, "event: response.in_progress"),
        ("/v1/messages", {"messages": user("a"), "max_tokens": 1}, "event: ping"),
    ],
)
def test_a_stream_has_pings_while_its_prompt_is_computed(
    either_server, new_engine, path, body, ping
):
    engine = new_engine()
    server = either_server(lambda: engine, ping_seconds=0.02)

    with contextlib.ExitStack() as stack:
        with Steps(engine).held():
            answer = stack.enter_context(
                server.http.stream("POST", path, json=body | {"stream": True})
            )
            lines = answer.iter_lines()
            assert len(list(itertools.islice(filter(ping.__eq__, lines), 3))) == 3
        *_, last = filter(None, lines)

    assert any(end in last for end in ("[DONE]", '"usage":{', "message_stop"))
