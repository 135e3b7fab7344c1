"""Tenants, and who may call a server that has no keys."""

import httpx
import pytest

from kvgrove.errors import InvalidRequest
from kvgrove.server.auth import check_settings
from kvgrove.server.middleware import PUBLIC_PATHS
from kvgrove.server.settings import Settings
from tests.support.server import STORY, TOKEN, bearer, refusal, user

KEYS = ("key-of-a", "key-of-b")
SECRET = "SECRET " + STORY
REQUESTS = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 1},
    "/v1/chat/completions": {"messages": user(SECRET), "max_tokens": 1},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 1},
    "/v1/messages": {"messages": user(SECRET), "max_tokens": 1},
    "/v1/score": {"prompt": SECRET, "options": ["A", "B"]},
    "/v1/fill": {"template": SECRET + "{x:A|B}", "records": [{}]},
}

pytestmark = pytest.mark.filterwarnings("ignore:.*options have only")  # The model is random.


def cached_tokens(answer):
    usage = answer.get("usage") or answer.get("rows", [answer])[0]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
    return details.get("cached_tokens", details.get("cache_read_input_tokens"))


def test_a_tenant_never_hits_anothers_prompt(new_server):
    server = new_server(keys=KEYS)
    for path, body in REQUESTS.items():
        server.engine.clear()
        first, again, other = (server.post(path, KEYS[n], **body) for n in (0, 0, 1))
        assert cached_tokens(first) == cached_tokens(other) == 0
        assert cached_tokens(again) > 20


def test_no_route_shows_anothers_text_pins_or_responses(new_server):
    server, (a, b) = new_server(keys=KEYS), KEYS
    pin = server.post("/v1/cache/pins", a, prompt=SECRET)["id"]
    response = server.post("/v1/responses", a, **REQUESTS["/v1/responses"])["id"]

    def shown(key):
        pages = [server.http.get(path, headers=bearer(key)) for path in ("/page/state", "/metrics")]
        pages += [
            server.send(path, key, prompt="SEC?") for path in ("/v1/cache/explain", "/page/match")
        ]
        assert all(page.status_code == 200 for page in pages)
        return ["RET" in page.text for page in pages]

    assert shown(a) == [True, False, True, True]
    assert shown(b) == [False] * 4
    assert server.post("/v1/cache/explain", b, prompt=SECRET)["reason"] == "new"
    for method, path in (
        ("DELETE", f"/v1/cache/pins/{pin}"),
        ("GET", f"/v1/responses/{response}"),
        ("DELETE", f"/v1/responses/{response}"),
    ):
        refusal(server.http.request(method, path, headers=bearer(b)), 404)
    refusal(server.send("/v1/responses", b, input="a", previous_response_id=response), 404)


def test_the_disk_tier_keeps_tenants_apart_and_holds_no_key(new_server, new_engine, tmp_path):
    body = {"prompt": SECRET * 4, "max_tokens": 1}
    with new_engine(cache_dir=tmp_path) as engine:
        new_server(engine, keys=KEYS).post("/v1/completions", KEYS[0], **body)

    server = new_server(new_engine(cache_dir=tmp_path), keys=KEYS[::-1])

    assert cached_tokens(server.post("/v1/completions", KEYS[1], **body)) == 0
    assert cached_tokens(server.post("/v1/completions", KEYS[0], **body)) > 64
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEYS[0].encode() in path.read_bytes() for path in files)


def test_every_route_but_the_public_ones_needs_a_key(new_server):
    server = new_server(keys=KEYS)
    listed = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in listed for method in listed[path]]
    for method, path in [*routes, ("get", "/page/state"), ("post", "/page/match")]:
        for headers in (
            {},
            bearer("wrong"),
            {"x-api-key": "wrong"},
            {"Authorization": f"Basic {KEYS[0]}"},
        ):
            response = server.http.request(method, path, headers=headers)
            assert response.status_code == (200 if path in PUBLIC_PATHS else 401)
    assert len(routes) > 12


def test_with_keys_a_page_elsewhere_may_call(new_server):
    server, origin = new_server(keys=KEYS), {"Origin": "http://front.example"}
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }

    preflight = server.http.options("/v1/chat/completions", headers=origin | asks)
    answer = server.http.get(
        "/v1/models", headers=origin | bearer(KEYS[0]) | {"Host": "llm.example"}
    )

    assert (preflight.status_code, answer.status_code) == (200, 200)
    assert answer.headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_keys_a_foreign_host_or_origin_is_refused(server, headers, status):
    for path in ("/", "/page/state"):
        assert server.http.get(path, headers=headers).status_code == status


def test_an_open_server_answers_to_addresses_but_not_to_other_names(new_server):
    server = new_server(allow_remote=True)
    assert server.http.get("/", headers={"Host": "192.0.2.1:8000"}).status_code == 200
    refusal(server.http.get("/", headers={"Host": "other.example"}), 403)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "name.example"])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(host):
    with pytest.raises(InvalidRequest, match="--allow-remote"):
        check_settings(Settings(host))
    check_settings(Settings(host, api_keys=KEYS))
    check_settings(Settings(host, allow_remote=True))


@pytest.mark.parametrize("key", ["", " ", "two words", "schlüssel"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(InvalidRequest, match="--api-key"):
        check_settings(Settings(api_keys=(key,)))


def test_without_keys_only_the_token_shows_cached_text(either_server, new_engine):
    server = either_server(new_engine)
    server.post("/v1/completions", prompt=STORY * 4 + "SECRET", max_tokens=1)
    asked = {"prompt": STORY * 4 + "S?"}

    def answers(**how):
        with httpx.Client(base_url=server.url, trust_env=False, verify=False, **how) as http:
            posts = [http.post(path, json=asked) for path in ("/page/match", "/v1/cache/explain")]
            return [http.get("/page/state"), *posts]

    for how in ({"headers": bearer(TOKEN)}, {"params": {"token": TOKEN}}):
        assert all("ECRET" in answer.text for answer in answers(**how))
    for how in ({}, {"headers": bearer("none")}, {"params": {"token": ""}}):
        state, match, explained = answers(**how)
        assert refusal(state, 401)["code"] == refusal(match, 401)["code"] == "invalid_token"
        assert explained.json()["reason"] == "diverged"
        assert "ECRET" not in explained.text


def test_the_totals_of_several_tenants_need_the_token(either_server, new_engine):
    server, (a, b) = either_server(new_engine, keys=KEYS), KEYS

    def metrics(secret):
        return server.http.get("/metrics", headers=bearer(secret)).raise_for_status().text

    def figures(secret):
        return [line for line in metrics(secret).splitlines() if "_created" not in line]

    before = figures(b)
    server.post("/v1/completions", a, prompt=[7] * 77, max_tokens=1)

    assert figures(b) == before
    assert "kvgrove_tenant_prompt_tokens_total 77.0" in figures(a)
    assert "kvgrove_computed_tokens_total" in metrics(TOKEN)
    refusal(server.send("/v1/completions", TOKEN, prompt="a"), 401)
