"""Best-of-n tree search: grow a story by sentences, and keep the likeliest few at each level.

All branches share the state of the text that they have in common. To drop a branch is to forget
its context: nothing has to be released.
"""

import argparse
from statistics import mean

import kvgrove

OPENING = "The lighthouse keeper had not seen a ship for forty days."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--depth", type=int, default=4, help="sentences to add")
parser.add_argument("--samples", type=int, default=6, help="tries from each kept story")
parser.add_argument("--keep", type=int, default=2, help="stories kept at each level")
options = parser.parse_args()

with kvgrove.load(options.model) as engine:
    kept = [(engine.context(OPENING), [])]  # Each story, and the logprobs of its tokens.
    for level in range(1, options.depth + 1):
        grown = {}  # Keyed by tokens, so that equal draws count once.
        for story, logprobs in kept:
            for reply in engine.sample(
                story, n=options.samples, temperature=0.8, seed=0, max_tokens=32, stop=["."]
            ):
                if reply.tokens:
                    longer = reply.context + "."
                    grown[longer.tokens] = (longer, [*logprobs, *reply.logprobs])
        if not grown:
            break
        kept = sorted(grown.values(), key=lambda entry: -mean(entry[1]))[: options.keep]
        print(f"level {level}: best of {len(grown)}, mean logprob {mean(kept[0][1]):.2f}")

    print(f"\n{kept[0][0].text}\n")
    stats = engine.stats()
    print(f"{stats.computed_tokens} tokens computed, {stats.cached_tokens} reused")
