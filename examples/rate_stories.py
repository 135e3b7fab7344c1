"""Rate stories behind a few-shot rubric, from the probabilities of the ratings.

The rubric is computed once. Each story is a fork of it, so no story sees another.
"""

import argparse

import kvgrove

RUBRIC = """\
Each story is rated from 0 (nonsense) to 9 (clear and well told).

Story: The baker rose before dawn, lit her oven, and left a warm loaf for the boy next door.
Rating: 9

Story: the the of and door door it was was a the of of to and the
Rating: 0

Story: He went to the shop. He went to the shop. He went to the shop. He went to the shop.
Rating: 1

Story: When the river froze, Ilse skated to the far village and came home with the doctor.
Rating: 9

Story: A king had a horse. It was a king. The horse had a thing and it was the horse.
Rating: 3

Story: blue ing seven ,, under quickly fish ment the ) able
Rating: 0

Story: The old dog waited at the station each night, until one spring his friend stepped down.
Rating: 8

"""
STORIES = [
    "Mara found a key in the garden, and by evening she had found the little door it opened.",
    "The cat sat. The cat sat. The cat sat. The cat sat. The cat sat.",
    "spoon of running the the yellow ness because ,, of under",
]


def rate(engine: kvgrove.Engine, stories: list[str]) -> list[float]:
    """The expected rating of each story, from 0 to 9."""
    rubric = engine.context(RUBRIC)
    # `plain` keeps a story from writing control tokens. The prompt ends in a space, as the
    # rubric's own lines do before their digit.
    prompts = [rubric + "Story: " + kvgrove.plain(story) + "\nRating: " for story in stories]
    return [scores.expected for scores in engine.score(prompts, range(10))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

    with kvgrove.load(parser.parse_args().model) as engine:
        for story, rating in zip(STORIES, rate(engine, STORIES), strict=True):
            print(f"{rating:.1f}  {story}")
        stats = engine.stats()
        print(f"{stats.computed_tokens} tokens computed, {stats.cached_tokens} reused")
