"""The process in which the CUDA kernels are checked. `verdict` starts it."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from kvgrove.backends.cuda.card import Card
from kvgrove.checkpoint import open_checkpoint
from kvgrove.errors import Error
from kvgrove.selftest.card import CardCheck
from kvgrove.selftest.sample import with_small_biases
from kvgrove.selftest.verdict import PROGRESS, REQUEST, VERDICT, CheckRequest, Verdict
from kvgrove.selftest.ways import UnequalBits, WrongNumbers

_ONE_TILE = 1


def main() -> None:
    folder = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with (folder / PROGRESS).open("a", buffering=1, encoding="utf-8") as progress:
        request = pickle.loads((folder / REQUEST).read_bytes())
        verdict = judge(request, lambda stage: print(stage, file=progress))
    verdict.write(folder / VERDICT)
    os._exit(0)  # After a fault, CUDA's own cleaning up may never end.


def judge(request: CheckRequest, report: Callable[[str], object]) -> Verdict:
    """Run the check. If tiles disagree, try one tile for every step, so that none can differ."""
    try:
        card = Card(request.device)
        with open_checkpoint(request.path) as checkpoint:
            model = with_small_biases(request.model, checkpoint)
            check = CardCheck(card, model, checkpoint, request.quantize, request.threads, report)
        try:
            check.run(tile=None)
        except UnequalBits as unequal:
            check.run(tile=_ONE_TILE)
            return Verdict(True, str(unequal), _ONE_TILE)
    except WrongNumbers as wrong:
        return Verdict(False, str(wrong))
    except Exception as error:
        traceback.print_exc()
        return Verdict(False, f"could not be checked ({_name_cause(error)})", lasting=False)
    return Verdict(True)


def _name_cause(error: BaseException) -> str:
    while isinstance(error, Error) and error.__cause__ is not None:  # The engine wraps errors.
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    # A compiler's message ends with its cause, and CUDA's with advice.
    line = lines[0 if isinstance(error, RuntimeError) else -1][:300].rstrip(".")
    if isinstance(error, subprocess.CalledProcessError) or "C compiler" in line:
        line += ". Triton needs a C compiler and Python's headers"
    return f"{type(error).__name__}: {line}"


def _end_with_parent() -> None:
    """The parent holds the other end of stdin. Left alone, a hung check would keep the card."""
    os.read(0, 1)
    os._exit(1)
