"""What the cache does for a generation loop that you write yourself.

The loop passes its whole text to the model for every new token. Without a cache, each pass would
compute all of that text again. Here each pass computes one token.
"""

import argparse

import kvgrove

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

with kvgrove.load(parser.parse_args().model) as engine:
    tokens = engine.tokenize("Once upon a time, at the edge of a great forest, there lived")
    passed = 0
    for _ in range(30):
        passed += len(tokens)
        tokens.append(int(engine.logits(tokens).argmax()))
    print(engine.detokenize(tokens))
    print(f"\n{passed} tokens passed, {engine.stats().computed_tokens} computed\n")

    # A second story that begins alike branches off from the first.
    engine.generate("Once upon a time, at the edge of the sea,", max_tokens=10)
    print(engine.tree())
