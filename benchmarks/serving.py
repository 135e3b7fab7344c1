"""The server's throughput as a share of the library's, on the same requests.

    python -m benchmarks.serving [--model NAME] [--clients 16] [--rounds 3]

Each client sends 32 new tokens behind a shared, warm prefix and takes 48 back. The ways take
turns, and each round has fresh text. The clients run on this machine, and their cost counts.
"""

import argparse
import contextlib
import http.client
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import kvgrove
from benchmarks.common.machine import cpu_name, usable_cores
from benchmarks.common.text import natural_tokens
from kvgrove.checkpoint import open_checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX, OWN, NEW = 128, 32, 48
GREEDY = {"max_tokens": NEW, "temperature": 0, "ignore_eos": True}


@contextlib.contextmanager
def server_process(*flags):
    """Run `kvgrove serve` on a free port of loopback. Yields the process and its URL."""
    command = [sys.executable, "-m", "kvgrove", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (line := process.stderr.readline()).startswith("Serving "):
                said += line
                if not line:
                    raise RuntimeError(f"The server did not start:\n{said}")
            yield process, line.split()[-1]
        finally:
            process.terminate()


def over_http(url, stream, prompt):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        body = json.dumps({"prompt": prompt, "stream": stream, **GREEDY})
        connection.request("POST", "/v1/completions", body)
        response = connection.getresponse()
        if not stream:
            return json.load(response)["choices"][0]["text"]
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def from_clients(ask, prompts):
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(ask, prompts))


def measure(ways, tokens, clients, rounds):
    """Seconds for each way and round. A way has its own engine, so all can take the same text."""
    prefix = list(islice(tokens, PREFIX))
    seconds = {name: [] for name in ways}
    for way in ways.values():
        way([prefix])
    for _ in range(rounds):
        prompts = [prefix + list(islice(tokens, OWN)) for _ in range(clients)]
        texts = []
        for name, way in ways.items():
            start = time.perf_counter()
            texts.append(way(prompts))
            seconds[name].append(time.perf_counter() - start)
        if any(found != texts[0] for found in texts):
            raise RuntimeError("The server's text differs from the library's.")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    with open_checkpoint(options.model) as checkpoint:
        tokens = natural_tokens(checkpoint.folder)
    flags = ("-m", options.model, "--threads", options.threads)
    with (
        kvgrove.load(options.model, threads=options.threads) as engine,
        server_process(*flags) as (_, whole_url),
        server_process(*flags) as (_, streamed_url),
    ):
        ways = {
            "library": lambda prompts: [reply.text for reply in engine.generate(prompts, **GREEDY)],
            "server": partial(from_clients, partial(over_http, whole_url, False)),
            "server, streamed": partial(from_clients, partial(over_http, streamed_url, True)),
        }
        seconds = measure(ways, tokens, options.clients, options.rounds)
    print(f"{options.model}, {options.clients} clients, {options.threads} threads, {cpu_name()}")
    for name, times in seconds.items():
        rate = options.clients * NEW / statistics.median(times)
        shares = [base / own for base, own in zip(seconds["library"], times, strict=True)]
        each = ", ".join(f"{share:.0%}" for share in shares)
        print(f"{name:17} {rate:6.1f} tokens/s  {statistics.median(shares):4.0%}  ({each})")


if __name__ == "__main__":
    main()
