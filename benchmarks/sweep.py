"""Compare a sweep of every repeat of layers with measuring every pair, on one thread.

Every pair would take long, so that cost is estimated from a random sample of the candidates.
"""

import argparse
import random
import time
import warnings
from itertools import product

import psutil

import kvgrove

EXAMPLES = "4 + 3 = 7\n9 - 4 = 5\n5 + 1 - 4 = 2\n8 - 6 + 1 = 3\n"


def make_sums(count: int) -> list[tuple[str, int]]:
    """Sums whose answer is one digit: half with two terms, and half with three."""
    digits, signs = range(1, 10), {"+": 1, "-": -1}
    pools = [{str(digit): digit for digit in digits}]
    for _ in range(2):
        longer = product(pools[-1].items(), signs, digits)
        sums = {f"{text} {sign} {d}": value + signs[sign] * d for (text, value), sign, d in longer}
        pools.append({text: value for text, value in sums.items() if 0 <= value <= 9})
    unseen = (
        [pair for pair in p.items() if f"\n{pair[0]} =" not in f"\n{EXAMPLES}"] for p in pools
    )
    _, short, long = (random.Random(0).sample(pool, len(pool)) for pool in unseen)
    return [*short[: count // 2], *long][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--step", type=int, default=1, help="between the values of i and j")
    parser.add_argument("--sample", type=int, default=20, help="candidates that get every sum")
    parser.add_argument("--resume", metavar="FILE", help="the sweep's resume file")
    parser.add_argument("-o", "--output", default="sweep.png")
    options = parser.parse_args()
    warnings.simplefilter("ignore", kvgrove.LowMassWarning)  # From broken variants.
    sums, resident = make_sums(160), []

    def measure(variant: kvgrove.Engine, items: list[tuple[str, int]]) -> list[float]:
        scored = variant.score([f"{EXAMPLES}{text} = " for text, _ in items], range(10))
        resident.append(psutil.Process().memory_info().rss / 1e6)
        return [each.probs[answer] for each, (_, answer) in zip(scored, items, strict=True)]

    with kvgrove.load(options.model, threads=1) as engine:
        candidates = kvgrove.layer_repeats(engine.layer_count, options.step)
        start = time.process_time()
        sweep = engine.sweep(candidates, measure, sums, resume=options.resume, progress=True)
        seconds = time.process_time() - start
        print(sweep)
        sampled = resident[:: max(1, len(resident) // 10)]
        print(f"Resident MB along the sweep: {[*map(round, sampled)]}, at most {max(resident):.0f}")

        sample = random.Random(0).sample(list(candidates.values()), options.sample)
        start = time.process_time()
        for keywords in sample:
            with engine.variant(**keywords) as variant:
                measure(variant, sums)
        every = (time.process_time() - start) / len(sample) * len(candidates)
    print(f"CPU time: sweep {seconds:.0f} s, every pair {every:.0f} s, ratio {every / seconds:.1f}")
    sweep.plot(options.output)


if __name__ == "__main__":
    main()
