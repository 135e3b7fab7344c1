"""`decode` on a free machine, and beside another program that keeps one of its cores busy."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice

import kvgrove
from benchmarks.options import parser_with_model, positive
from benchmarks.small import ratios, show, spread, text_for, timed
from benchmarks.workloads import FULL, QUICK

# Ends by itself if the benchmark is killed.
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"


@contextlib.contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as spinner:
        try:
            if sys.platform == "linux":
                os.sched_setaffinity(spinner.pid, {min(os.sched_getaffinity(0))})
            spinner.stdout.readline()
            yield
        finally:
            spinner.kill()


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args(arguments)
    sizes = QUICK if options.quick else FULL
    text = text_for(options.model)
    free, busy = [], []
    with kvgrove.load(options.model, threads=options.threads, speculate=False) as engine:

        def decode() -> float:
            prompt = list(islice(text, sizes.decode_prompt))
            keywords = {"max_tokens": sizes.decode_tokens, "ignore_eos": True}
            return timed(engine.generate, prompt, **keywords)[0]

        engine.generate([next(text)], max_tokens=4)
        for _ in range(options.rounds):
            free.append(decode())
            with one_core_busy():
                busy.append(decode())

    header = ["free, s", "one core busy, s", "times slower"]
    show(options, [header, [spread(free), spread(busy), spread(ratios(busy, free))]])


if __name__ == "__main__":
    main()
