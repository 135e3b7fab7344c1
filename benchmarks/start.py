"""Seconds from a new process to its first token, with and without a cache folder.

The model's files are in the system's cache. For a GGUF file, llama-cpp-python takes turns with
kvgrove if it is installed.
"""

import subprocess
import sys
import tempfile
from importlib.util import find_spec

from benchmarks.common.measuring import ratios, show, spread, timed
from benchmarks.common.options import parser_with_model, positive

# The prompt is new in each run, so that the disk tier has no part in the time.
OURS = """import kvgrove, os
engine = kvgrove.load({model!r}, threads={threads}, quantize={quantize!r}, cache_dir={cache!r})
print(engine.generate(f"{{os.getpid()}} is a", max_tokens=1).tokens, flush=True)
"""
THEIRS = """import llama_cpp, os
model = llama_cpp.Llama({model!r}, n_threads={threads}, n_threads_batch={threads}, verbose=False)
print(model(f"{{os.getpid()}} is a", max_tokens=1, temperature=0)["usage"], flush=True)
"""


def seconds_to_first_line(program: str) -> float:
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        seconds, line = timed(process.stdout.readline)
    if process.returncode or not line:
        raise SystemExit(f"This program failed:\n{program}")
    return seconds


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__, "python -m benchmarks.start")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as cache:
        programs = {
            "kvgrove, with a cache folder": OURS.format(**vars(options), cache=cache),
            "kvgrove, without": OURS.format(**vars(options), cache=None),
        }
        if options.model.endswith(".gguf") and find_spec("llama_cpp"):
            programs["llama-cpp-python"] = THEIRS.format(**vars(options))
        seconds_to_first_line(programs["kvgrove, with a cache folder"])  # It fills the folder.
        rounds = [[*map(seconds_to_first_line, programs.values())] for _ in range(options.rounds)]
    times = dict(zip(programs, zip(*rounds, strict=True), strict=True))
    first = next(iter(times.values()))
    rows = [[name, spread(each), spread(ratios(each, first))] for name, each in times.items()]
    show(options, [["first token", "seconds", "over the first row"], *rows])


if __name__ == "__main__":
    main()
