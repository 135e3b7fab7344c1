"""Does running some layers twice make a better writer?

The variant (i, j) runs layers 0 to j - 1, and then goes on from layer i again. Each variant writes
stories, the base model rates them, and a heat map shows each against the base model's own. The
variants share one copy of the weights, and the rubric is computed once for the whole sweep.
"""

import argparse
from itertools import combinations
from statistics import mean

from heat_map import Cell, draw
from rate_stories import rate

import kvgrove

OPENINGS = [
    "Once upon a time, a fox found a lantern in the snow.",
    "The last train had gone, so Nadia began to walk.",
    "Every morning the old fisherman rowed out to the same rock.",
    "Nobody in the village knew who had planted the tree.",
]


def write_and_rate(
    writer: kvgrove.Engine, judge: kvgrove.Engine, stories: int, tokens: int
) -> Cell:
    openings = [OPENINGS[index % len(OPENINGS)] for index in range(stories)]
    # Every variant gets the same seeds, so it is the layers that differ and not the luck.
    replies = writer.generate(openings, max_tokens=tokens, temperature=0.7, seed=range(stories))
    texts = [" ".join((o + r.text).split()) for o, r in zip(openings, replies, strict=True)]
    return Cell(
        rating=mean(rate(judge, texts)),
        loops=sum(loops(reply.tokens) for reply in replies),
        early_stops=sum(len(reply.tokens) < tokens / 2 for reply in replies),
    )


def loops(tokens: list[int]) -> bool:
    """Whether over a third of the runs of three tokens have come before."""
    runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return len(set(runs)) < len(runs) * 2 / 3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=30, help="how many the model has")
    parser.add_argument("--step", type=int, default=5, help="between the values of i and j")
    parser.add_argument("--stories", type=int, default=8, help="for each variant")
    parser.add_argument("--tokens", type=int, default=48, help="in each story")
    parser.add_argument("-o", "--output", default="layer_sweep.png")
    options = parser.parse_args()

    with kvgrove.load(options.model) as engine:
        baseline = write_and_rate(engine, engine, options.stories, options.tokens)
        print(f"base model  {baseline}")
        cells = {}
        for i, j in combinations([*range(0, options.layers, options.step), options.layers], 2):
            with engine.variant(layers=[*range(j), *range(i, options.layers)]) as variant:
                cells[i, j] = write_and_rate(variant, engine, options.stories, options.tokens)
            print(f"({i:2}, {j:2})    {cells[i, j]}", flush=True)

    draw(cells, baseline, options.stories, options.output)
    print(f"Wrote {options.output}")
