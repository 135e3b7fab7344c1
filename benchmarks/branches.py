"""The time and the memory of a token with 64 branches from one warm prefix, and with 640."""

from itertools import islice
from statistics import median

import kvgrove
from benchmarks.options import parser_with_model, positive
from benchmarks.small import show, spread, text_for, timed
from benchmarks.workloads import distinct_tokens


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--rounds", type=positive, default=1)
    parser.add_argument("--tokens", type=positive, default=4, help="in each branch")
    options = parser.parse_args(arguments)
    length, few, many = (256, 8, 80) if options.quick else (4000, 64, 640)
    text = text_for(options.model)
    prefix = list(islice(text, length))
    prompts = [[*prefix, token] for token in distinct_tokens(text, many)]
    per_token, used = {few: [], many: []}, {}
    with (
        kvgrove.load(options.model, threads=options.threads, speculate=False) as engine,
        engine.context(prefix).pin(),
    ):
        prefix_bytes = engine.stats().memory_used
        for count in [few, many] * options.rounds + [few]:
            engine.clear()
            seconds, _ = timed(
                engine.generate, prompts[:count], max_tokens=options.tokens, ignore_eos=True
            )
            per_token[count].append(1000 * seconds / (count * options.tokens))
            used[count] = engine.stats().memory_used

    rows = [["branches", "ms a token", f"against {few}", "prefix, MB", "more for each branch, MB"]]
    for count, times in per_token.items():
        ratio = median(times) / median(per_token[few])
        sizes = (prefix_bytes, (used[count] - prefix_bytes) / count)
        rows.append([str(count), spread(times), f"{ratio:.2f}", *(f"{s / 1e6:.2f}" for s in sizes)])
    show(options, rows)


if __name__ == "__main__":
    main()
