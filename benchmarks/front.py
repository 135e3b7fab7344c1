"""The CPU time that the front of `kvgrove serve --replicas 2` spends on a request and on a token.

    python -m tests.support.network python -m benchmarks.front [--model NAME]

The front is one Python process, so a second of CPU time in each second is about its limit.
"""

import argparse
import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.machine import cpu_name
from benchmarks.serving import DEFAULT_MODEL, server_process

CLIENTS, REQUESTS, STREAMED, IDLE_SECONDS = 8, 400, 128, 4
PROMPT = "One, two, three, and again. " * 8


def ask(url, tokens):
    """The number of events in the answer."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "stream": tokens > 1, "ignore_eos": True}
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read())
        return sum(line.startswith(b"data: {") for line in response)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    with (
        server_process("-m", model, "--replicas", 2, "--threads", 1) as (process, url),
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        front = psutil.Process(process.pid)

        def cost(work):
            before = sum(front.cpu_times()[:2])
            result = work()
            return sum(front.cpu_times()[:2]) - before, result

        def send(count, tokens):
            return sum(clients.map(ask, [url] * count, [tokens] * count))

        send(4 * CLIENTS, 1)
        idle, _ = cost(lambda: time.sleep(IDLE_SECONDS))
        whole, _ = cost(lambda: send(REQUESTS, 1))
        streams, events = cost(lambda: send(CLIENTS, STREAMED))
    print(f"{model}, {CLIENTS} clients, {cpu_name()}")
    print(f"idle            {idle / IDLE_SECONDS:.1%} of a core")
    print(f"a request       {whole / REQUESTS * 1000:.2f} ms")
    tokens = CLIENTS * STREAMED
    print(f"a streamed token {streams / tokens * 1000:.2f} ms, in {events / tokens:.2f} events")


if __name__ == "__main__":
    main()
