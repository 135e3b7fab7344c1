"""What speculation gains when the reply copies from the prompt, and what it costs on free text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import kvgrove
from benchmarks.common.measuring import ratios, show, spread, text_for, timed
from benchmarks.common.options import parser_with_model, positive

FREE_PROMPT = "Write a long story about a girl who finds a map in her grandfather's attic."
LEAD_IN = 8  # Tokens of the copy that the prompt gives, so that even a small model goes on copying.
MOST_PASSAGES = 10


def decode(engine: kvgrove.Engine, prompt: list[int], **keywords: Any) -> tuple[float, list[int]]:
    engine.clear()  # Or the tree would draft the reply of the round before.
    engine.context(prompt)
    seconds, reply = timed(engine.generate, prompt, ignore_eos=True, **keywords)
    return seconds, list(reply.tokens)


def passage_that_is_copied(
    engine: kvgrove.Engine, text: Iterator[int], count: int
) -> tuple[list[int], list[int]]:
    """A passage and the prompt to copy it. A small model strays from some, so try a few."""
    title = engine.tokenize("Original:\n")
    again = engine.tokenize("\n\nExact copy:\n", add_special_tokens=False)
    for _ in range(MOST_PASSAGES):
        passage = list(islice(text, LEAD_IN + count))
        prompt = title + passage + again + passage[:LEAD_IN]
        if engine.generate(prompt, max_tokens=count, ignore_eos=True).tokens == passage[LEAD_IN:]:
            break
    return passage, prompt


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args(arguments)
    count = 24 if options.quick else 200
    text = text_for(options.model)
    rows = [["reply", "off, s", "on, s", "speed-up", "tokens equal to the passage"]]
    with (
        kvgrove.load(options.model, threads=options.threads, speculate=False) as plain,
        kvgrove.load(options.model, threads=options.threads, speculate=True) as drafting,
    ):
        passage, copy_prompt = passage_that_is_copied(drafting, text, count)
        story = list(plain.chat([{"role": "user", "content": FREE_PROMPT}]).tokens)
        cases = {
            "a copy of a passage": (copy_prompt, 0),
            "free text, greedy": (story, 0),
            "free text, sampled": (story, 0.8),
        }
        for name, (prompt, temperature) in cases.items():
            times, replies = {plain: [], drafting: []}, {}
            for seed in range(options.rounds):
                for engine in list(times)[:: -1 if seed % 2 else 1]:
                    seconds, replies[engine] = decode(
                        engine, prompt, max_tokens=count, temperature=temperature, seed=seed
                    )
                    times[engine].append(seconds)
                if replies[plain] != replies[drafting]:
                    raise SystemExit(f"Speculation changed the tokens of {name}.")
            copied = sum(a == b for a, b in zip(replies[plain], passage[LEAD_IN:], strict=True))
            off, on = times.values()
            equal = "" if prompt is story else f"{copied}/{count}"
            rows.append([name, spread(off), spread(on), spread(ratios(off, on)), equal])
    show(options, rows)


if __name__ == "__main__":
    main()
