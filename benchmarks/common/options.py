"""The flags that the benchmarks share."""

import argparse

from benchmarks.common.machine import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser_with_model(
    description: str | None, prog: str | None = None, default: str = MODEL
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description=description)
    add = parser.add_argument
    add("-m", "--model", default=default, help=f"hub name or folder (default: {default})")
    add("--threads", type=positive, default=usable_cores(), help="default: the physical cores")
    add("--quick", action="store_true", help="small sizes, for tuning")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
