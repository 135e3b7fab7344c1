"""Fill a form with a plain `generate` loop over token ids.

Each call passes the whole prompt so far, and only its new tokens are computed. There is no cache
to carry from slot to slot, and none to roll back between rows.
"""

import argparse

import kvgrove

HEAD = """\
Country: France
Capital: Paris
Language: French
Currency: euro

"""
COUNTRIES = ["Japan", "Italy", "Egypt"]
SLOTS = ["Capital", "Language", "Currency"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

with kvgrove.load(parser.parse_args().model) as engine:
    for country in COUNTRIES:
        print(country)
        ids = engine.tokenize(f"{HEAD}Country: {country}")
        for slot in SLOTS:
            ids += engine.tokenize(f"\n{slot}:", add_special_tokens=False)
            reply = engine.generate(ids, max_tokens=8, stop=["\n"])
            ids += reply.tokens
            reuse = f"{reply.cached_tokens} of {reply.prompt_tokens} tokens reused"
            print(f"  {slot + ':':9} {reply.text.strip()!r:20} {reuse}")
