"""Compiles kernels for a card that is not there, and prints a line of JSON for each.

python -m tests.support.compiling ARCHITECTURE JOB...

A job is one of these, where SIZE is that of the tile, from 0 to 2:

    product:TYPE:SIZE, and likewise gated, experts and adapted
    embedding:TYPE
    attention:HEAD_DIM:narrow or attention:HEAD_DIM:wide
    scan
    model:PATH, for all of a model's kernels
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tests.support import cards, sass

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
_WIDTH = 4096  # Triton compiles alike for all multiples of 16.


def main(architecture, *jobs):
    os.environ.update(TRITON_INTERPRET="0", TRITON_DUMP_PTXAS_LOG="1")
    import triton
    from triton.backends.compiler import GPUTarget

    from kvgrove.backends.cuda.tiles import Tiling

    run, seen, architecture = triton.JITFunction.run, set(), int(architecture)

    def only_compile(kernel, *arguments, warmup, **keywords):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            built = run(kernel, *arguments, warmup=True, **keywords)
        if built.hash not in seen:
            seen.add(built.hash)
            given = dict(zip(kernel.arg_names, arguments, strict=False))
            print(json.dumps({"job": job, **_facts(built, given, log.getvalue())}), flush=True)

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = only_compile
    tiling = Tiling(architecture, SHARED_BYTES[architecture], 128)
    with tempfile.TemporaryDirectory() as cache:  # ptxas says nothing of a cached kernel.
        os.environ["TRITON_CACHE_DIR"] = cache
        for job in jobs:
            name, _, details = job.partition(":")
            JOBS[name](tiling, *([details] if name == "model" else job.split(":")[1:]))


def product(form, tiling, kind, size):
    import torch

    from kvgrove.backends.cuda.kernels.linear import Finish, Operand, Routes, linear

    x, gated = torch.empty(16, _WIDTH, dtype=torch.bfloat16), form != "product"
    low, numbers = x[:, :16] if form == "adapted" else None, torch.empty(8, dtype=torch.int32)
    routes = Routes(numbers, numbers, 32, 4, False) if form == "experts" else None
    weights = Operand(kind, _fields(kind), lora=low)
    out = torch.empty(16, _WIDTH, dtype=torch.bfloat16 if gated else torch.float32)
    tile = tiling._replace(size=int(size)).linear(1, _WIDTH, kind != "bf16", gated)
    up, finish = (weights, Finish("silu")) if gated else (None, Finish(adds=True))
    linear(x, out, 16, weights, up, finish, tile, torch.empty(1 << 20), low, routes)


def embedding(_, kind):
    import torch

    from kvgrove.backends.cuda.kernels.rows import embed

    ids = torch.empty(16, 8, dtype=torch.int32)
    embed(kind, _fields(kind), ids, ids, torch.empty(16, _WIDTH), 1, adds=False)


def attention(tiling, head_dim, which):
    import torch

    from kvgrove.backends.cuda import plan
    from kvgrove.backends.cuda.kernels.attention import attend
    from kvgrove.models import ops

    op = ops.Attend(ops.Slice("q", 0, 32 * int(head_dim)), None, None, "out", int(head_dim), 0.1)
    tiles = tiling.attention(op.head_dim)
    cut = plan.Cut(4, 8, tiles[0].lines, tiles[1].lines, 1, 128, plan.SEGMENT)
    numbers, halves = torch.zeros(plan.ITEM_SIZE, dtype=torch.int32), torch.empty(8).bfloat16()
    step = {(cut, name): numbers[:0] for name in ("narrow", "wide", "counts")}
    step |= dict.fromkeys(["tables", "positions", (cut, "bases"), (cut, which)], numbers)
    attend(op, halves, halves, halves, None, torch.empty(8), step, cut, tiles)


def scan(_):
    import torch

    from kvgrove.backends.cuda import plan
    from kvgrove.backends.cuda.kernels.recurrent import delta_net
    from kvgrove.models import ops

    op = ops.DeltaNet("x", None, None, "out", 16, 128, 32, 128, None, None)
    floats, numbers = torch.empty(16, 64), torch.zeros(plan.SCAN_SIZE, dtype=torch.int32)
    step = {"scans": numbers, "ranks": numbers}
    delta_net(op, (floats,) * 3, floats, (floats,) * 2, floats, floats, step)


def model(tiling, path):
    import pytest

    import kvgrove

    patch = pytest.MonkeyPatch()
    cards.use_host(patch, tiling.architecture, tiling.shared_bytes)
    for size in range(3):
        cards.skip_check(patch, tile=size)
        with kvgrove.load(path, device="cuda", backend="native", memory="32MB") as engine:
            engine.context([5] * 300)
            engine.generate([5] * 301, max_tokens=1, top_logprobs=2, logit_bias={3: 1})


JOBS = {
    **{form: partial(product, form) for form in ("product", "gated", "experts", "adapted")},
    "embedding": embedding,
    "attention": attention,
    "scan": scan,
    "model": model,
}


def _fields(kind):
    from kvgrove.backends.cuda.weights import Piece
    from kvgrove.models.ops import Matrix

    piece = Piece(Matrix((), _WIDTH), range(16), kind)
    piece.allocate("cpu")
    return piece.fields


def _facts(built, given, log):
    ttgir, ptx, code = built.asm["ttgir"], built.asm["ptx"], _disassemble(built.asm["cubin"])
    loop = max(sass.loops(code), key=len, default=[])
    names = ("KIND", "UP", "ROWS", "COLUMNS", "DEPTH", "LINES")
    return {
        "name": built.name,
        **{name: given[name] for name in names if name in given},
        "warps": built.metadata.num_warps,
        "shared": built.metadata.shared,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]),
        "serialised": "instructions are serialized" in log,
        "overwritten": len(sass.overwritten_registers(code)),
        "loop": {
            "instructions": len(loop),
            "barriers": sass.count(loop, "BAR"),
            "spill_loads": sass.count(loop, "LDL"),
            "global_loads": sass.count(loop, "LDG.", "LD."),
        },
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", ttgir))),
        "products": sorted(set(re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)", ptx))),
        "rough_angles": "cos.approx" in ptx,
    }


def _disassemble(cubin):
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        command = [knobs.nvidia.cuobjdump.path, "-sass", path]
        tools = {"NVDISASM_PATH": str(Path(knobs.nvidia.nvdisasm.path).parent)}
        listing = subprocess.run(command, capture_output=True, env=os.environ | tools, check=True)
    return sass.parse(listing.stdout.decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
