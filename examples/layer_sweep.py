"""Does running some layers twice make a model write better stories?

Each variant writes stories, and the base model rates them from its probabilities behind a rubric.
The sweep spends most stories on the variants that lead, and tests the leader on new ones.

A result is only as good as its judge, so the judge is tested first. Believe none under about 3B
parameters. SmolLM3-3B preferred all 12 sound stories to copies with a wrong ending. SmolLM2-135M,
SmolLM2-360M and OLMo 2 1B preferred 8 or 9, which luck can give too. So the default model is only a
demonstration: it tells a story from a jumble of words, and little more. Read the winner's stories.
"""

import argparse
import warnings
from itertools import product

from rate_stories import rate

import kvgrove

HEROES = ["a fox", "an old sailor", "a shy robot", "a baker", "two sisters", "a young king"]
HEROES += ["a dragon", "a postman", "a lost kitten", "an inventor", "a ghost", "a farmer"]
THINGS = [
    "a key",
    "a storm",
    "a letter",
    "a map",
    "a broken clock",
    "a promise",
    "a bridge",
    "a song",
]
# Stories that make sense, in two halves.
SOUND = [
    ("Tom lost his ring in the lake.", "Years later, he found it inside a fish."),
    ("The mill caught fire at night.", "The neighbours came with buckets and saved it."),
    ("Ana practised the violin all winter.", "In spring she played, and the hall cheered."),
    ("A thirsty crow found a deep jug.", "It dropped in stones until the water rose."),
    ("The last bus had already left.", "So Omar walked home under the stars."),
    ("Grandmother could no longer read.", "So each evening the boy read to her."),
    ("A puppy shivered by the road.", "Lena wrapped it in her coat and took it home."),
    ("The ship was lost in the fog.", "At last the crew saw the lighthouse and cheered."),
    ("Ben planted one small acorn.", "His grandchildren now climb the oak."),
    ("The thief crept into the bank.", "But he sneezed, and the guard caught him."),
    ("Mia forgot her lines on stage.", "A friend whispered them, and the play went on."),
    ("No rain had fallen for months.", "The villagers dug a well, and the crops lived."),
]


def check_judge(judge: kvgrove.Engine) -> str:
    """Say how often the judge rates a sound story above a spoiled copy. Chance gives half."""
    sound = rate(judge, [f"{start} {end}" for start, end in SOUND])
    spoiled = {
        "its words in alphabetical order": [" ".join(sorted(" ".join(s).split())) for s in SOUND],
        "another story's ending": [f"{s[0]} {SOUND[i - 1][1]}" for i, s in enumerate(SOUND)],
    }
    lines = []
    for fault, stories in spoiled.items():
        wins = sum(good > bad for good, bad in zip(sound, rate(judge, stories), strict=True))
        lines.append(f"The judge prefers a story to a copy with {fault} in {wins} of {len(SOUND)}.")
    return "\n".join(lines)


def write(writer: kvgrove.Engine, topics: list[tuple[str, str]], tokens: int) -> list[str]:
    prompts = [f"A very short story about {hero} and {thing}:\nOnce," for hero, thing in topics]
    return [
        f"Once,{reply.text}" for reply in writer.generate(prompts, max_tokens=tokens, stop="\n")
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--step", type=int, default=6, help="between the values of i and j")
    parser.add_argument("--stories", type=int, default=48, help="the most for a variant, up to 96")
    parser.add_argument("--tokens", type=int, default=40, help="the most in a story")
    parser.add_argument("--resume", metavar="FILE", help="keep the scores here, and go on from it")
    parser.add_argument("--save", metavar="FOLDER", help="write the winner here, if there is one")
    parser.add_argument("-o", "--output", default="layer_sweep.png")
    options = parser.parse_args()

    # After a spoiled story, the judge may expect no rating at all.
    warnings.simplefilter("ignore", kvgrove.LowMassWarning)
    topics = [(hero, thing) for thing, hero in product(THINGS, HEROES)][: options.stories]
    with kvgrove.load(options.model) as engine:
        print(check_judge(engine))
        candidates = kvgrove.layer_repeats(engine.layer_count, options.step)

        def measure(variant: kvgrove.Engine, some: list[tuple[str, str]]) -> list[float]:
            return rate(engine, write(variant, some, options.tokens))

        sweep = engine.sweep(candidates, measure, topics, resume=options.resume, progress=True)
        print(sweep)
        sweep.plot(options.output)
        print(f"Wrote {options.output}")
        if sweep.best is not None:
            winner = engine.variant(**candidates[sweep.best])
            for name, writer in {"Base": engine, "Winner": winner}.items():
                print(f"{name}: {write(writer, topics[:1], options.tokens)[0]}")
            if options.save:
                winner.save(options.save)
