"""Many clients at once get what each would get alone."""

import gc
import http.client
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvgrove.server.service import Call
from tests.support.checks import wait_until
from tests.support.server import MODEL
from tests.support.tiny import random_ids


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this route.
def test_sixteen_clients_at_once_get_the_text_and_logprobs_of_each_alone(new_server):
    def ask(client, number):
        return client.completions.create(
            model=MODEL,
            prompt=random_ids(70) + random_ids(1 + 9 * number, seed=100 + number),
            max_tokens=24,
            temperature=number % 2,
            seed=number,
            logprobs=2,
            extra_body={"ignore_eos": True},
        )

    lonely, alone = new_server(), []
    for number in range(16):
        lonely.engine.clear()
        alone.append(ask(lonely.openai(), number))
    client, together = new_server().openai(), threading.Barrier(16)

    def ask_together(number):
        together.wait()
        return ask(client, number)

    with ThreadPoolExecutor(16) as clients:
        crowded = list(clients.map(ask_together, range(16)))

    assert [answer.choices for answer in crowded] == [answer.choices for answer in alone]
    assert sum(answer.usage.prompt_tokens_details.cached_tokens for answer in alone) == 0
    assert sum(answer.usage.prompt_tokens_details.cached_tokens for answer in crowded) >= 15 * 70


def test_2000_requests_from_32_clients_with_a_fifth_dropped(new_server, new_engine, engine):
    server = new_server(new_engine(memory="512KiB"))  # 1,024 tokens; 32 requests need twice that.
    prompts = [random_ids(40, seed=n % 5) + random_ids(3 + n % 20, seed=9 + n) for n in range(60)]
    sampling = {"max_tokens": 6, "temperature": 1, "seed": 3, "ignore_eos": True}
    expected = [engine.generate(prompt, **sampling) for prompt in prompts]

    def answer_is_right(number):
        which, stream = random.Random(number).randrange(len(prompts)), number % 2 == 0
        body = {"prompt": prompts[which], "logprobs": 0, "stream": stream, **sampling}
        is_dropped = number % 5 == 0
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        try:
            endless = {"max_tokens": 800} if is_dropped else {}
            connection.request("POST", "/v1/completions", json.dumps(body | endless))
            if is_dropped and not stream:
                return None
            response = connection.getresponse()
            assert response.status == 200
            if is_dropped:
                response.readline()
                return None
            text = response.read().decode()
        finally:
            connection.close()
        chunks = [line[6:] for line in text.split("\n\n")[:-2]] if stream else [text]
        pieces = [json.loads(chunk)["choices"][0] for chunk in chunks]
        logprobs = [value for piece in pieces for value in piece["logprobs"]["token_logprobs"]]
        found = "".join(piece["text"] for piece in pieces), logprobs
        return found == (expected[which].text, list(expected[which].logprobs))

    with ThreadPoolExecutor(32) as clients:
        outcomes = list(clients.map(answer_is_right, range(2000)))

    assert (outcomes.count(True), outcomes.count(None)) == (1600, 400)
    wait_until(server.is_idle)
    stats = server.engine.stats()
    assert stats.evicted_tokens > 0
    assert stats.cached_tokens > 0
    assert 'status="5' not in server.http.get("/metrics").text
    server.engine.clear()
    assert server.engine.stats().memory_used == 0
    gc.collect()
    assert sum(type(item) is Call for item in gc.get_objects()) < 32
