"""Decides whether a card's kernels may run a model, by a stored verdict or by a new check."""

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import triton
from filelock import FileLock
from tqdm import tqdm

from kvgrove import system
from kvgrove.backends import cuda
from kvgrove.backends.base import LoadOptions
from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.weights import Weights
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.files import replace_atomically
from kvgrove.models import ops
from kvgrove.models.settings import Unsupported
from kvgrove.selftest import TRUSTS_STORED
from kvgrove.selftest.sample import describe, sample_layers

REQUEST, PROGRESS, VERDICT = "request", "progress", "verdict"  # Files that the two processes share.

_STAGE_SECONDS = 300  # A stage that takes longer counts as a hang.
# The child imports from where its parent does, and never from the current folder unless that does.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from kvgrove.selftest.child import main; main()"
_COMPILER_VARIABLES = ("TRITON_", "DISABLE_MMA", "DISABLE_LLVM", "DISABLE_PTXAS", "PTXAS_")


class CheckRequest(NamedTuple):
    """What the child is to check: these ops, with the weights in the checkpoint at `path`."""

    path: Path
    model: ops.Model
    quantize: str | None
    device: str
    threads: int


class Verdict(NamedTuple):
    """The result of a check. `finding` goes on from "The kernels"."""

    passed: bool
    finding: str = ""
    tile: int | None = None  # If they passed only with this size of tile for all steps.
    lasting: bool = True  # False if the cause may pass, as a full card or a missing compiler does.
    path: str = ""  # A failure counts only for this model, as its weights may be the cause.

    def write(self, path: Path) -> None:
        replace_atomically(path, [json.dumps(self._asdict()).encode()])

    @classmethod
    def read(cls, path: Path) -> "Verdict | None":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def approve(
    options: LoadOptions, card: Card, path: Path, whole: ops.Model, weights: Weights
) -> int | None:
    """Raise Unsupported unless the kernels pass. Returns the one size of tile to use, if any.

    A verdict holds for one kind of card, its software, and the shapes and types of the model.
    """
    model = sample_layers(whole, weights.storage)
    request = CheckRequest(path, model, options.quantize, str(card.device), options.threads)
    shapes = (describe(op, weights.storage) for op in model.ops)
    with _stored_at(digest(json.dumps(card.describe()), *_software(), *shapes)) as file:
        verdict = Verdict.read(file) if file and TRUSTS_STORED.get() else None
        if verdict is None or not (verdict.passed or verdict.path == str(path)):
            verdict = _check(request)._replace(path=str(path))
            if file:
                with contextlib.suppress(OSError):
                    file.unlink(missing_ok=True)
                    if verdict.lasting:
                        verdict.write(file)
    found = f"On the {card.name}, kvgrove's CUDA kernels {verdict.finding}."
    if not verdict.passed:
        raise Unsupported(f"{found} `kvgrove doctor --device cuda -m MODEL` checks them again.")
    if verdict.tile is not None:
        message = f"{found} So all steps use one tile, which is exact and slower."
        warnings.warn(message, RuntimeWarning, stacklevel=8)
    return verdict.tile


def _software() -> Iterator[str | bytes]:
    """Triton and its tools, and our code, which may change while the version stays."""
    yield triton.__version__
    # A container may share the user's cache folder, and yet have no C compiler.
    yield str(shutil.which(os.environ.get("CC", "gcc")))
    yield from sorted(
        f"{k}={v}" for k, v in os.environ.items() if k.startswith(_COMPILER_VARIABLES)
    )
    for package in (cuda.__file__, __file__):
        yield from map(Path.read_bytes, sorted(Path(package).parent.rglob("*.py")))


@contextlib.contextmanager
def _stored_at(key: str) -> Iterator[Path | None]:
    """A verdict's file, if there is a place for it. Processes that load at once take turns."""
    with contextlib.ExitStack() as stack:
        path = None
        if (cache := system.cache_folder()) is not None:
            folder = cache.with_name("kvgrove-checks")  # The cache folder itself is a disk tier.
            path = folder / f"{key[:32]}.json"
            with contextlib.suppress(OSError, NotImplementedError):
                system.make_private_folder(folder)
                stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield path


def _check(request: CheckRequest) -> Verdict:
    """Start the child with `subprocess`, which also works in a forked or a daemonic process."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / REQUEST).write_bytes(pickle.dumps(request))
            (folder / PROGRESS).write_text("starting\n", encoding="utf-8")
            command = [sys.executable, "-c", _CHILD, name, *map(str, sys.path)]
            with (folder / "output").open("wb") as log:
                child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
            try:
                return _follow(child, folder)
            finally:
                child.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):  # A driver may hold it.
                    child.communicate(timeout=30)
    except OSError as error:
        return Verdict(False, f"could not be checked ({error})", lasting=False)


def _follow(child: subprocess.Popen[bytes], folder: Path) -> Verdict:
    """Show the child's progress until it ends, or until a stage takes too long."""
    stages, deadline = list[str](), 0.0
    with tqdm(
        bar_format="Checking this card's kernels, once: {desc} [{elapsed}]",
        **{"leave": False, "delay": 1, "miniters": 0},
        disable=False if "ipykernel" in sys.modules else None,
    ) as bar:
        while True:
            has_ended = child.poll() is not None
            if (now := (folder / PROGRESS).read_text("utf-8").splitlines()) != stages:
                stages, deadline = now, time.monotonic() + _STAGE_SECONDS
            if has_ended:
                break
            if time.monotonic() > deadline:
                return Verdict(False, f"hung for {_STAGE_SECONDS} s in their check ({stages[-1]})")
            bar.set_description_str(stages[-1], refresh=False)
            bar.update(0)
            time.sleep(0.1)
    last = (folder / "output").read_text("utf-8", "replace").strip().splitlines()[-1:]
    details = "; ".join([stages[-1], f"exit status {child.returncode}", *last])[:400]
    crash = Verdict(False, f"crashed in their check ({details})", lasting=False)
    return Verdict.read(folder / VERDICT) or crash
