"""The CUDA backend without a card: in Triton's interpreter, or only compiled.

Triton decides when it is imported whether it interprets, so that is chosen by TRITON_INTERPRET.
"""

import contextlib
import functools
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from kvgrove import loading
from tests.support.backends import DEVICE

ON_CARD = DEVICE.startswith("cuda")
# A prompt of three segments. In the interpreter those are shorter.
LENGTH = 600 if ON_CARD else 135


def assert_near(ours, theirs):
    """Within what bf16 costs a tiny model with large weights. A wrong op is off by far more.

    It goes by the median row, as a router may choose another expert where two are nearly equal.
    """
    assert ours.shape == theirs.shape
    assert np.isfinite(ours).all()
    errors = abs(ours - theirs).mean(-1) / theirs.std()
    assert np.median(errors) < 0.03
    assert np.mean(errors < 0.1) >= 0.9


def use_host(monkeypatch, architecture=90, shared_bytes=227 << 10, free_bytes=1 << 30):
    """Let `device="cuda"` load into the host's memory. A graph is a list of launches."""
    import torch

    from kvgrove.backends.cuda import card, load, workspace
    from kvgrove.backends.cuda.kernels import attention, experts, linear, recurrent, rows
    from kvgrove.selftest import child

    class HostCard(card.Card):
        replays = 0

        def __init__(self, device):
            self.device, self.architecture = torch.device("cpu"), architecture
            self.name = "host"
            self.processors, self.shared_bytes, self.total_bytes = 4, shared_bytes, 80 << 30

        def free_bytes(self):
            return free_bytes

        def mark(self):
            return lambda: None

        def capture(self, work):
            launches, launch = [], rows.launch
            with monkeypatch.context() as patch:
                for module in (attention, experts, linear, recurrent, rows):
                    patch.setattr(module, "launch", lambda *a, **k: launches.append((a, k)))
                work()

            def replay():
                HostCard.replays += 1
                for arguments, keywords in launches:
                    launch(*arguments, **keywords)

            return replay

        def _selected(self):
            return np.errstate(all="ignore")

        def _staged(self, values):
            return values

    for module in (load, child):
        monkeypatch.setattr(module, "Card", HostCard)
    monkeypatch.setattr(workspace, "_PART_BYTES", 1 << 20)
    return HostCard


def use_interpreter(monkeypatch, **card):
    """As `use_host`, and every kernel runs in Triton's interpreter."""
    os.environ["TRITON_INTERPRET"] = "1"
    _mend_interpreter()
    monkeypatch.setattr("kvgrove.backends.cuda.program.SEGMENT", 64)
    monkeypatch.setattr("kvgrove.backends.cuda.kernels.recurrent._SCAN_COLUMNS", 16)
    return use_host(monkeypatch, **card)


def skip_check(monkeypatch, tile=None):
    """Let every load pass. The check takes far longer than most tests do."""
    monkeypatch.setattr("kvgrove.selftest.verdict.approve", lambda *_: tile)


def fall_back_on_cpu(monkeypatch):
    """Let the transformers backend run on the CPU, whatever device is asked for."""
    on_any = loading._open_transformers
    monkeypatch.setattr(
        loading,
        "_open_transformers",
        lambda model, given: on_any(model, replace(given, device=None)),
    )


@functools.cache
def _mend_interpreter():
    """Give Triton 3.6's interpreter bf16, a card's order of sums, NumPy 2.4, and some speed."""
    import triton.language as tl
    from triton.runtime import interpreter

    assert isinstance(tl.zeros, interpreter.InterpretedFunction), "Triton was imported too early."
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, patch_lang = builder.cast_impl, interpreter._patch_lang

    def widened(x):
        is_bf16 = x.dtype.scalar == tl.bfloat16
        return (x.data.astype(np.uint32) << 16).view(np.float32) if is_bf16 else x.data

    def cast_to_nearest(self, x, dtype):
        if dtype.scalar == tl.bfloat16:
            bits = widened(x).astype(np.float32).view(np.uint32)
            return handle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)
        if x.dtype.scalar == tl.bfloat16:
            x = handle(widened(x), tl.float32)
        return cast(self, x, dtype)

    def ordered_dot(self, a, b, total, *_):
        """Sixteen products at a time, in rising k. NumPy's own order depends on the shape."""
        sums, a, b = total.data, widened(a).astype(np.float64), widened(b).astype(np.float64)
        for k in range(0, len(b), 16):
            sums = (sums + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
        return handle(sums, tl.float32)

    def pick_bytes(self, text, constraints, values, *_):
        """The kernels' one line of PTX, as its manual defines it for digits below 8."""
        assert text.startswith("prmt.b32")
        low, high, selector = (each.data.astype(np.uint32).astype(np.uint64) for each in values)
        assert not (selector & 0x8888).any()
        both = high << 32 | low
        word = sum((both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))
        return SimpleNamespace(get_result=lambda _: handle(word.astype(np.int32), tl.int32))

    class Scope:
        def restore(self):
            """The language stays patched: patching it for each call takes most of the time."""

    def patch_once(function):
        if "patched" not in vars(Scope):
            Scope.patched = [patch_lang(each.fn) for each in (_first_kernel(), tl.zeros)]
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return Scope()

    builder.cast_impl, builder.create_dot = cast_to_nearest, ordered_dot
    builder.create_inline_asm, interpreter._patch_lang = pick_bytes, patch_once
    handle.__post_init__ = lambda self: None
    with contextlib.suppress(AttributeError):
        object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def _first_kernel():
    from kvgrove.backends.cuda.kernels import common

    return common.sigmoid
