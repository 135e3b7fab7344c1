"""The front and its replicas behave as one server. Here they share a process, without Ray."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from kvgrove.frontend import counters
from tests.support.checks import wait_until
from tests.support.fronts import fronting
from tests.support.replicas import metric
from tests.support.server import ENDLESS, MODEL, STORY, bearer, refusal, serving, user
from tests.support.steps import Steps

pytestmark = pytest.mark.filterwarnings("ignore:.*probability", "ignore:deprecated")

LONG = STORY * 4
GREEDY = {"temperature": 0, "max_tokens": 6}
_VARYING = re.compile(r'(cmpl-|resp_|msg_|pin_)\w+|"(created(_at)?|cached_tokens|cache_w\w+)":\d+')


@pytest.fixture
def new_front(new_engine):
    with contextlib.ExitStack() as stack:

        def start(memory="8MB", **settings):
            engines = [new_engine(memory=memory) for _ in range(2)]
            return *stack.enter_context(fronting(engines, **settings)), engines

        yield start


def cached(served, prompt, key=None):
    return served.post("/v1/cache/explain", key, prompt=prompt)["cached_tokens"]


def last_asked(transport):
    return transport.questions[-1][0]


def test_each_route_answers_as_the_single_server_does(new_front, new_engine):
    front, _, _ = new_front()
    posts = [
        ("/v1/completions", {"prompt": [LONG, "a"], "n": 2, "seed": 1, "logprobs": 2}),
        ("/v1/completions", {"prompt": [5, 6], "max_tokens": 1, "seed": 1, "stream": True}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0, "stream": True}),
        ("/v1/chat/completions", {"messages": user("a"), "model": MODEL, **GREEDY}),
        ("/v1/responses", {"input": "a", "temperature": 0, "max_output_tokens": 3}),
        ("/v1/messages", {"messages": user("a"), "max_tokens": 3, "temperature": 0}),
        ("/v1/messages", {"messages": []}),
        ("/v1/messages/count_tokens", {"messages": user("a")}),
        ("/v1/responses", {"input": [{"id": "none"}]}),
        ("/v1/chat/completions", {"messages": user("a"), "min_tokens": 1}),
        ("/v1/score", {"prompt": LONG, "options": [1, 2]}),
        ("/v1/fill", {"template": "{a} {b:x|y}", "records": [{"a": 1}]}),
        ("/v1/cache/pins", {"prompt": LONG}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [50]}),
        ("/page/match", {"prompt": LONG}),
        ("/v1/completions", {"prompt": "a", "unheard_of": 1, "seed": 1}),
        ("/v1/completions", {"prompt": ["a"] * 3, "n": 100}),
        ("/v1/completions", {"prompt": "A" * 9000}),
        ("/v1/completions", {"prompt": "a", "model": "other"}),
        ("/v1/responses", {"input": "a", "previous_response_id": "none"}),
        ("/v1/cache/pins", {"prompt": "a", "seconds": 0}),
        ("/v1/cache/pins", {}),
        ("/health", {}),
    ]
    gets = ["/", "/page/script.js", "/health", "/openapi.json", "/v1/models", "/v1/models/a/b"]
    gets += ["/tokenizer_info", "/v1/responses/none", "/v1/score", "/nothing"]

    def answers(served):
        found = [served.send(path, **body) for path, body in posts]
        found += [served.http.get(path) for path in gets]
        found += [served.http.post("/v1/score", content=body) for body in ("", "[]", "{")]
        found += [served.http.get("/v1/models", headers={"Origin": "http://a.test"})]
        return [(r.status_code, r.headers["content-type"], _VARYING.sub("", r.text)) for r in found]

    with serving(new_engine(memory="8MB")) as single:
        assert answers(front) == answers(single)


def test_tenants_stay_apart_and_replicas_see_no_key(new_front):
    front, transport, _ = new_front(keys=["secret-a", "secret-b"])
    refusal(front.send("/v1/completions", prompt="a"), 401)
    front.post("/v1/completions", "secret-a", prompt=LONG)
    stored = front.post("/v1/responses", "secret-a", input="a", max_output_tokens=1)["id"]
    pin = front.post("/v1/cache/pins", "secret-a", prompt=LONG)["id"]

    assert cached(front, LONG, "secret-a") > 0 == cached(front, LONG, "secret-b")
    other = bearer("secret-b")
    refusal(front.http.get(f"/v1/responses/{stored}", headers=other), 404)
    refusal(front.http.delete(f"/v1/cache/pins/{pin}", headers=other), 404)
    refusal(front.send("/v1/responses", "secret-b", input="b", previous_response_id=stored), 404)
    assert front.http.get("/page/state", headers=other).json()["branches"] == []
    assert "secret" not in repr(transport.questions)


def test_the_queue_is_that_of_the_whole_service_and_a_client_that_leaves_frees_it(new_front):
    front, _, engines = new_front(memory="64MB", queue=16)

    def running():
        return [counters(engine).running for engine in engines]

    with front.begin("/v1/completions", **ENDLESS):
        wait_until(lambda: front.service.queued == 8)
        with front.begin("/v1/completions", **ENDLESS, stream=True):
            wait_until(lambda: running() == [8, 8])
            assert refusal(front.send("/v1/completions", prompt="a"), 429)["code"] == "queue_full"
    wait_until(lambda: (running(), front.service.queued) == ([0, 0], 0))
    assert all(engine.stats().computed_tokens < 32_000 for engine in engines)


def test_the_pin_budget_is_that_of_the_whole_service(new_front):
    front, _, engines = new_front(memory="200KB")
    pin = front.post("/v1/cache/pins", prompt=[7] * 128)["id"]
    second = front.send("/v1/cache/pins", prompt=[8] * 128)
    assert refusal(second, 429)["code"] == "pinned_share_exceeded"

    assert front.http.delete(f"/v1/cache/pins/{pin}").json()["deleted"]
    for engine in engines:
        engine.clear()
        assert engine.stats().memory_used == 0
    front.post("/v1/cache/pins", prompt=[8] * 128)


def test_a_pin_outlives_its_replica(new_front):
    front, transport, engines = new_front()
    pin = front.post("/v1/cache/pins", prompt=LONG)
    first = last_asked(transport)
    del transport.replicas[first]
    other = engines[1 - int(first)]
    wait_until(lambda: any(root.pinned for root in other._instance.branches(None, 1)))

    other.clear()
    assert cached(front, LONG) >= pin["prompt_tokens"] - 1
    front.http.delete(f"/v1/cache/pins/{pin['id']}")
    other.clear()
    assert other.stats().memory_used == 0


def test_a_conversation_goes_on_at_its_replica_or_at_another(new_front):
    front, transport, _ = new_front()
    options = {"model": MODEL, "temperature": 0, "max_output_tokens": 4}
    responses = front.openai().responses
    *_, done = responses.create(input=LONG, stream=True, **options)
    options |= {"input": "and then", "previous_response_id": done.response.id}
    warm = responses.create(**options)
    del transport.replicas[last_asked(transport)]
    cold = responses.create(**options)

    assert cold.output_text == warm.output_text
    assert cold.usage.input_tokens == warm.usage.input_tokens > done.response.usage.input_tokens
    assert warm.usage.input_tokens_details.cached_tokens >= done.response.usage.input_tokens
    assert responses.retrieve(done.response.id).output_text == done.response.output_text


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_without_a_token_yet_is_retried(new_front, stream):
    front, transport, engines = new_front()
    create = front.openai().chat.completions.create

    def text():
        answer = create(model=MODEL, messages=user(LONG), stream=stream, **GREEDY)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    expected = text()
    victim = last_asked(transport)
    steps = Steps(engines[int(victim)])
    with ThreadPoolExecutor() as pool, steps.held():
        answer = pool.submit(text)
        steps.allow(0)
        del transport.replicas[victim]
        assert answer.result(60) == expected
    assert metric(front, "retries_total") == {None: 1}


@pytest.mark.parametrize("route", ["completions", "responses"])
def test_a_stream_that_has_begun_ends_in_an_error(new_front, route):
    front, transport, engines = new_front()
    for engine in engines:
        Steps(engine, lambda step: step == 2 and wait_until(lambda: not transport.replicas))
    prompt = {"prompt" if route == "completions" else "input": "the"}
    stream = getattr(front.openai(), route).create(
        model=MODEL, stream=True, temperature=0, **prompt
    )
    next(stream)
    transport.replicas.clear()
    with pytest.raises(openai.APIError, match="failed in the middle"):
        list(stream)


def test_an_answer_without_an_end_is_an_error_and_no_hang(new_front):
    front, transport, _ = new_front()

    async def break_off(replica_id, question):
        yield [{"type": "http.response.start", "status": 200, "headers": []}]

    transport.ask = break_off
    assert "broke off" in refusal(front.send("/v1/completions", prompt="a"), 503)["message"]
    assert front.service.queued == 0


def test_without_a_replica_it_says_so_and_then_recovers(new_front):
    front, transport, engines = new_front(stall_seconds=0.3)
    transport.replicas.clear()
    assert refusal(front.send("/v1/completions", prompt="a"), 503)["code"] == "replica_unavailable"
    refusal(front.http.get("/health"), 503)
    transport.add("new", engines[0])
    wait_until(lambda: front.http.get("/health").is_success)
    front.post("/v1/completions", prompt="a")


def test_metrics_and_the_page_cover_all_replicas(new_front):
    front, _, engines = new_front()
    usages = [front.post("/v1/completions", prompt=[n] * 100)["usage"] for n in (7, 8, 7)]

    computed = {str(n): engine.stats().computed_tokens for n, engine in enumerate(engines)}
    assert metric(front, "computed_tokens_total") == computed
    assert metric(front, "requests_total", route="/v1/completions", status="200") == {None: 3}
    assert sum(metric(front, "time_to_first_token_seconds_count").values()) == 3
    state = front.http.get("/page/state").json()
    assert len(state["branches"]) == 2
    assert state["memory_used"] == sum(engine.stats().memory_used for engine in engines)
    assert state["cached_tokens"] == usages[2]["prompt_tokens_details"]["cached_tokens"] == 99
