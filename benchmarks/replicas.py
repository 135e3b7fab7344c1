"""Reuse and throughput of two replicas of one thread each, against other ways to serve.

    python -m tests.support.network python -m benchmarks.replicas [--model NAME] [--clients 8]

Eight prefixes come in shuffled order, and one replica's memory holds six. There is no shared tier.
Then one hot prefix comes. Each way starts cold, gets the same requests, and must answer alike.
"""

import argparse
import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import kvgrove
from benchmarks.common.machine import cpu_name
from benchmarks.common.text import natural_tokens
from benchmarks.serving import DEFAULT_MODEL, server_process
from kvgrove.checkpoint import open_checkpoint

PREFIXES, HELD, OWN, NEW = 8, 6, 32, 16


def complete(url, prompt):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        body = {"prompt": prompt, "max_tokens": NEW, "temperature": 0, "ignore_eos": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        answer = json.load(connection.getresponse())
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def measure(urls, prompts, length, clients):
    """Requests a second, the share of the reusable tokens that was reused, and the texts."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(complete, urls * len(prompts), prompts))
    rate = len(prompts) / (time.perf_counter() - start)
    reusable = length * (len(prompts) - len({tuple(prompt[:length]) for prompt in prompts}))
    reused = sum(min(cached, length) for _, cached in answers)
    return rate, reused / reusable, [text for text, _ in answers]


def make_loads(tokens, length, each):
    prefixes = [list(islice(tokens, length)) for _ in range(PREFIXES + 1)]
    shuffled = prefixes[:PREFIXES] * each
    random.Random(0).shuffle(shuffled)
    starts = {"8 prefixes": shuffled, "1 hot prefix": prefixes[-1:] * len(shuffled)}
    return {name: [[*one, *islice(tokens, OWN)] for one in load] for name, load in starts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--prefix", type=int, default=512, help="Tokens of a prefix.")
    parser.add_argument("--each", type=int, default=8, help="Requests for each prefix.")
    parser.add_argument("--ways", type=int, default=4, help="Run only so many of the ways.")
    options = parser.parse_args()
    with open_checkpoint(options.model) as checkpoint:
        loads = make_loads(natural_tokens(checkpoint.folder), options.prefix, options.each)
    with kvgrove.load(options.model, threads=1) as engine:
        memory = HELD * options.prefix * engine._instance.layout.bytes_per_token
    ways = {
        "one server, both memories": [("--memory", 2 * memory)],
        "--replicas 2": [("--memory", memory, "--replicas", 2)],
        "two servers, round-robin": [("--memory", memory)] * 2,
        "one server": [("--memory", memory)],
    }
    print(f"{options.model}, {options.clients} clients, --memory {memory}, {cpu_name()}")
    first = {}
    for way, servers in islice(ways.items(), options.ways):
        with contextlib.ExitStack() as stack:
            started = (server_process("-m", options.model, "--threads", 1, *one) for one in servers)
            urls = [stack.enter_context(server)[1] for server in started]
            for load, prompts in loads.items():
                rate, reused, texts = measure(urls, prompts, options.prefix, options.clients)
                base, expected = first.setdefault(load, (rate, texts))
                if texts != expected:
                    raise RuntimeError(f"The text of '{way}' differs from that of one server.")
                figures = f"{rate:5.2f} requests/s  {rate / base:4.2f} times  {reused:6.1%} reused"
                print(f"{way:26} {load:13} {figures}", flush=True)


if __name__ == "__main__":
    main()
