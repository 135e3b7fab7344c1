"""Made-up rows with known answers, which even a random model's hidden states tell apart."""

import random

from kvgrove import Question

WORDS = {
    "fruit": ["apple", "pear", "plum", "fig"],
    "tool": ["hammer", "saw", "drill", "nail"],
    "beast": ["cow", "dog", "cat", "horse"],
}
QUESTIONS = {"kind": Question("What is it?", list(WORDS))}
GOLD = {"kind": "truth"}


def made_up_rows(count, seed=0, weights=None):
    draw = random.Random(seed).choices
    kinds = draw(list(WORDS), weights, k=count)
    return [{"text": " ".join(draw(WORDS[kind], k=6)), "truth": kind} for kind in kinds]


def share_right(rows):
    return sum(row.values["kind"] == row.record["truth"] for row in rows) / len(rows)
