"""Fill a form for each record. The form's head is computed once, however many records follow."""

import argparse

import kvgrove

FORM = """\
Review: Lovely staff, and the best soup I have had in years.
Mood: good
Stars: 5
Topic: the soup

Review: We waited an hour, and then the order was wrong.
Mood: bad
Stars: 1
Topic: the long wait

Review: A cosy room and a fine apple pie.
Mood: good
Stars: 4
Topic: the apple pie

Review: The pasta was bland and cost too much.
Mood: bad
Stars: 2
Topic: the bland pasta

Review: Superb pizza. We will be back next week!
Mood: good
Stars: 5
Topic: the pizza

Review: {review}
Mood: {mood:good|bad}
Stars: {stars:1..5}
Topic:{topic:text(8)}
"""
RECORDS = [
    {"review": "The bread was warm and the view was wonderful."},
    {"review": "Cold fish on a dirty plate. Never again."},
    {"review": "Great coffee, though the music was a little loud."},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

with kvgrove.load(parser.parse_args().model) as engine:
    for row in engine.fill(FORM, RECORDS):
        print(row.values, f"expected stars: {row.scores['stars'].expected:.1f}")
    stats = engine.stats()
    print(f"{stats.computed_tokens} tokens computed, {stats.cached_tokens} reused")
