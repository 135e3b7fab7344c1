"""What a draft model gains on replies of prose, code and sums, and what it costs where it fails.

Each prompt runs with and without the drafter in turn, from an empty cache. The times include the
prompt. The two replies must have the same tokens and logprobs.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import kvgrove
from benchmarks.common.measuring import ratios, show, timed
from benchmarks.common.options import MODEL, parser_with_model, positive
from benchmarks.peers.llama_tools import LlamaTools

# The kinds take turns, so that the first few prompts have all three.
PROMPTS = (
    "Explain to a child why the sea is salty, and why most lakes are not.",
    "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "A baker makes 14 trays of 18 rolls and sells 5 of every 6. How many are left? Show each step.",
    "Write the opening of a story about a lighthouse keeper who gets a letter with no sender.",
    "Write a JavaScript class for a queue of a fixed size that drops its oldest item when full.",
    "A train goes 150 km at 60 km/h and 120 km at 80 km/h. Work out its mean speed, step by step.",
    "Write a polite email that asks my landlord to repair the heating before the winter.",
    "Write a C function that counts the words in a string, and explain how it works.",
)
# At the last temperature a reply is nearly random, so no drafter can guess it.
TEMPERATURES = {"greedy": 0.0, "sampled": 0.7, "unguessable": 3.0}
# For llama-server: its defaults, longer drafts that stop when in doubt, and sampled drafts.
LLAMA_DRAFTS = {
    "llama.cpp, drafting": (),
    "llama.cpp, drafting up to 8": ("--spec-draft-n-max", 8, "--spec-draft-p-min", 0.6),
    "llama.cpp, sampling its drafts": ("--spec-draft-sampling", "probabilistic"),
}

# From a prompt, a number of tokens, a temperature and a seed to what the reply must be equal in.
Writer = Callable[[list[int], int, float, int], object]


def our_reply(
    engine: kvgrove.Engine, prompt: list[int], count: int, temperature: float, seed: int
) -> object:
    engine.clear()  # Or the tree would draft the reply of an earlier case.
    reply = engine.generate(
        prompt, max_tokens=count, temperature=temperature, seed=seed, ignore_eos=True
    )
    return list(reply.tokens), list(reply.logprobs)


def llama_reply(
    post: Callable[..., Any], prompt: list[int], count: int, temperature: float, seed: int
) -> None:
    settings = {"temperature": temperature, "seed": seed, "top_k": 0, "top_p": 1, "min_p": 0}
    answer = post(prompt=prompt, n_predict=count, ignore_eos=True, cache_prompt=False, **settings)
    if answer["tokens_predicted"] != count:
        raise SystemExit(f"llama-server wrote {answer['tokens_predicted']} tokens, not {count}.")


def llama_writers(options: argparse.Namespace, stack: ExitStack) -> dict[str, Writer]:
    tools = LlamaTools(options.llama, None, options.threads)
    draft = ("--spec-type", "draft-simple", "-md", options.draft, "-td", options.threads)
    servers = {"llama.cpp": ()} | {name: (*draft, *more) for name, more in LLAMA_DRAFTS.items()}
    shared = ("-c", 1024, "-np", 1, "--cache-ram", 0)
    return {
        name: partial(llama_reply, stack.enter_context(tools.serving(options.model, *shared, *own)))
        for name, own in servers.items()
    }


def compare(
    writers: dict[str, Writer], prompts: list[list[int]], count: int, case: str
) -> list[list[str]]:
    """A row for each writer. Its gain is over the same engine without a drafter."""
    if case == "unguessable":  # llama-server refuses a reply with broken characters.
        writers = {name: write for name, write in writers.items() if name.startswith("kvgrove")}
    times: dict[str, list[float]] = {name: [] for name in writers}
    for seed, prompt in enumerate(prompts):
        replies = {}
        for name in list(writers)[:: -1 if seed % 2 else 1]:
            seconds, replies[name] = timed(writers[name], prompt, count, TEMPERATURES[case], seed)
            times[name].append(seconds)
        if replies["kvgrove"] != replies["kvgrove, drafting"]:
            raise SystemExit(f"The drafter changed the {case} reply to prompt {seed}.")
    rows = []
    for name, own in times.items():
        plain = times[name.partition(",")[0]]
        gains = ratios(plain, own)
        gain = f"{sum(plain) / sum(own):.2f} ({min(gains):.2f}-{max(gains):.2f})"
        speed = f"{count * len(prompts) / sum(own):.1f}"
        rows.append([case, name, f"{sum(own):.1f}", speed, "" if own is plain else gain])
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__, default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add = parser.add_argument
    add("--draft", default=MODEL, help=f"hub name, folder or GGUF file (default: {MODEL})")
    add("--prompts", type=positive, default=len(PROMPTS), help="use only the first few")
    add("--cases", nargs="+", choices=TEMPERATURES, default=list(TEMPERATURES))
    add("--llama", type=Path, metavar="BIN", help="the folder of llama-server, to time it too")
    options = parser.parse_args(arguments)
    if options.llama and not all(name.endswith(".gguf") for name in (options.model, options.draft)):
        parser.error("--llama needs GGUF files for --model and --draft")
    count = 24 if options.quick else 100
    rows = [["replies", "engine", "s", "tokens/s", "gain (least-most of a prompt)"]]
    with ExitStack() as stack:
        writers: dict[str, Writer] = {}
        for name, draft in {"kvgrove": None, "kvgrove, drafting": options.draft}.items():
            engine = kvgrove.load(options.model, threads=options.threads, draft=draft)
            writers[name] = partial(our_reply, stack.enter_context(engine))
        if options.llama:
            writers |= llama_writers(options, stack)
        texts = ("Say hello.", *PROMPTS[: options.prompts])
        warm_up, *prompts = (
            list(engine.chat([{"role": "user", "content": text}]).tokens) for text in texts
        )
        for write in writers.values():
            write(warm_up, 8, 0.0, 0)
        for case in options.cases:
            rows += compare(writers, prompts, count, case)
    show(options, rows)


if __name__ == "__main__":
    main()
