"""Faults for the CUDA backend's check to find. Each is an edit of the backend's source.

The edit is made in the check's own process, on a copy of the file.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import cards

_ONE_BIT = "1.0000001192092896"


class Fault(NamedTuple):
    """`finding` is a pattern for what the check says. `model` is one of the test's models."""

    file: str
    old: str
    new: str
    finding: str
    model: str = "llama"


FAULTS = {
    "a wrong row that is not the last": Fault(
        "kernels/attention.py",
        "s = tl.dot(q, tl.trans(k))",
        "s = tl.dot(q, tl.trans(k)) * tl.where(position == 20, -1.0, 1.0)[:, None]",
        "hidden states that are up to",
    ),
    "one bit in a tile of attention": Fault(
        "kernels/attention.py",
        "_tree_sum(p))",
        f"_tree_sum(p) * ({_ONE_BIT} if q.shape[0] > 16 else 1.0))",
        "attention or scans other bits.*one tile",
    ),
    "one bit in a tile of a product": Fault(
        "kernels/linear.py",
        "y = y * scale",
        f"y = y * scale * ({_ONE_BIT} if ROWS == 16 else 1.0)",
        "other bits.*one tile",
    ),
    "a wrong expert": Fault(
        "kernels/linear.py",
        "outputs = (expert * N",
        "outputs = (tl.maximum(expert, 1) * N",
        "hidden states that are up to",
        "experts",
    ),
    "a scan without decay": Fault(
        "kernels/recurrent.py", "state * decay", "state", "hidden states that are up to", "hybrid"
    ),
    "a wrong snapshot": Fault(
        "kernels/recurrent.py",
        "_floats_at(one), state,",
        f"_floats_at(one), state * {_ONE_BIT},",
        "scans other bits in chunks",
        "hybrid",
    ),
    "a window that is one token short": Fault(
        "kernels/attention.py",
        "age < window",
        "age < window - 1",
        "hidden states that are up to",
        "windows",
    ),
    "a wrong draw": Fault(
        "kernels/sampling.py", "tl.load(ask + 5)", "(1 - tl.load(ask + 5))", "draw a wrong token"
    ),
    "a bias that bans nothing": Fault(
        "kernels/sampling.py", "-INFINITY, new), real)", "old, old), real)", "draw a wrong token"
    ),
    "a step that misreads the token just drawn": Fault(
        "kernels/rows.py", "tl.maximum(earlier, 0)", "earlier * 0", "when forks decode"
    ),
    # Writes and reads wrap alike, so attention still finds its keys.
    "an offset that wraps at 32 bits": Fault(
        "kernels/attention.py",
        "page * (PLACE // 2)",
        "(page * (PLACE // 2)).to(tl.int32)",
        "other (bits|replies)|crashed|illegal",
    ),
    "slots that nothing wrote are read": Fault(
        "kernels/attention.py", " if MASK else d < D", " if False else d < D", "not finite"
    ),
    "a page that is not copied": Fault(
        "arena.py", "for source, target in pairs:", "for source, target in ():", "other|not finite"
    ),
    "a graph that replays nothing": Fault(
        "backend.py", "        replay()\n", "", "other (bits|replies)"
    ),
    "wrong 4-bit weights": Fault(
        "kernels/weights.py", "_half(both >> 16))\n", "_half(both))\n", "up to", "int4"
    ),
    "a race that shows late": Fault(
        "kernels/rows.py",
        "float(op.epsilon)",
        "op.epsilon + ('round 2' in open(__import__('sys').argv[1] + '/progress').read()) / 9",
        "from one run to the next",
    ),
    "a kernel that does not compile": Fault(
        "kernels/rows.py", "tl.cos(", "tl.cosine(", "could not be checked.*cosine"
    ),
    "a crash": Fault(
        "kernels/rows.py",
        "tl.load(gains + columns,",
        "tl.load(gains + (1 << 50) + columns,",
        "crashed in their check|illegal",
    ),
    "a hang": Fault(
        "kernels/common.py", "kernel[grid]", "__import__('time').sleep(900) or kernel[grid]", "hung"
    ),
}


def use_check(monkeypatch, fault=None, **card):
    """Let loads run the real check, with a `Fault` or none. Without a card, it is a small one."""
    if not cards.ON_CARD:
        cards.use_interpreter(monkeypatch, **card)
    call = f"from {__name__} import child; child({json.dumps([fault, card])!r})"
    monkeypatch.setattr(
        "kvgrove.selftest.verdict._CHILD", f"import sys; sys.path[:] = sys.argv[2:]; {call}"
    )


def child(settings):
    """The check's process."""
    fault, card = json.loads(settings)
    if fault is not None:
        _edit_source(Fault(*fault), Path(sys.argv[1]))
    if not cards.ON_CARD:
        import pytest

        from kvgrove.selftest import card as check

        assert os.environ["TRITON_INTERPRET"] == "1"
        cards.use_interpreter(pytest.MonkeyPatch(), **{"free_bytes": 10 << 30, **card})
        repeats = 2 if "round 2" in settings else 1
        check.CARD_SIZES = check.Sizes(67, chunk=37, forks=2, new_tokens=4, repeats=repeats)
    from kvgrove.selftest.child import main

    main()


def _edit_source(fault, folder):
    *parents, name = fault.file.split("/")
    package = importlib.import_module(".".join(["kvgrove.backends.cuda", *parents]))
    source = (Path(package.__path__[0]) / name).read_text("utf-8")
    assert fault.old in source, "The fault no longer fits the source."
    (folder / name).write_text(source.replace(fault.old, fault.new), "utf-8")
    package.__path__.insert(0, str(folder))
