"""What the compiler makes of the kernels, for cards that are not there."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from kvgrove.checkpoint.quantized import BLOCKS
from tests.support.compiling import SHARED_BYTES

pytestmark = [pytest.mark.triton, pytest.mark.timeout(3600)]
slow = pytest.mark.slow

# Whole multiples of 16, as in real models: only then does Triton stage loads in shared memory.
SIZES = {"hidden": 256, "intermediate": 512, "heads": 4, "kv_heads": 1, "head_dim": 128}
EVEN = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
# Ceilings on the instructions for each weight in decoding. For the other types it is 8.
MOST_INSTRUCTIONS = {"q3_k": 9, "iq4_nl": 9, "iq4_xs": 10, "mxfp4": 9, "iq3_xxs": 12, "iq3_s": 12.5}


def compiled(architecture, *jobs, most_spilled=0):
    """The facts of each kernel of `jobs`, after the checks that hold for every kernel."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compiling", str(architecture), *jobs],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[architecture], kernel
        assert kernel["spilled"] <= most_spilled, kernel
        assert not kernel["serialised"], kernel
        assert not kernel["overwritten"], kernel
        assert not kernel["rough_angles"], kernel
        assert {depth for _, depth in kernel["products"]} <= {"k16"}, kernel
        # A width of 2 is the natural order of k. Any other deals it out to the instructions anew.
        assert set(kernel["k_widths"]) <= {"2"}, kernel
    return kernels


@pytest.mark.parametrize("architecture", [89, 90])
def test_every_type_decodes_in_few_instructions(architecture):
    kernels = compiled(architecture, *(f"gated:{kind}:0" for kind in BLOCKS))

    assert [kernel["KIND"] for kernel in kernels] == [*BLOCKS]
    for kernel in kernels:
        weights = 2 * kernel["COLUMNS"] * kernel["DEPTH"] / (32 * kernel["warps"])
        assert kernel["loop"]["instructions"] / weights <= MOST_INSTRUCTIONS.get(kernel["KIND"], 8)
        assert kernel["loop"]["global_loads"] == 0, kernel  # All is prefetched.
        assert 2 * (kernel["shared"] + 1024) <= SHARED_BYTES[architecture] + 1024, kernel


@pytest.mark.parametrize("architecture", [89, 90])
def test_the_large_tiles_and_the_scan(architecture):
    *_, scan = compiled(architecture, "gated:iq3_s:2", "product:q4_k:2", "scan")

    assert scan["loop"]["instructions"] <= 375
    assert scan["loop"]["barriers"] == 0


@pytest.mark.parametrize(("architecture", "spilled"), [(89, 256), (90, 0)])
def test_attention(architecture, spilled):
    jobs = "attention:128:narrow", "attention:128:wide"
    _, wide = compiled(architecture, *jobs, most_spilled=spilled)

    assert wide["loop"]["barriers"] <= 3
    assert wide["products"] == [["wgmma" if architecture == 90 else "mma", "k16"]]


@slow
@pytest.mark.parametrize("architecture", [86, 89, 90, 120])
def test_every_tile_of_every_type(architecture):
    jobs = [f"{op}:{kind}:{n}" for kind in BLOCKS for op in ("product", "gated") for n in range(3)]
    instructions = defaultdict(set)

    for kernel in compiled(architecture, *jobs, most_spilled=160 if architecture == 120 else 0):
        if kernel["name"] == "_linear":
            instructions[kernel["KIND"]].add(str(kernel["products"]))

    assert [len(each) for each in instructions.values()] == [1] * len(BLOCKS)


@slow
@pytest.mark.parametrize("architecture", [89, 90])
def test_quantised_embeddings_experts_and_adapters(architecture):
    jobs = [f"embedding:{kind}" for kind in BLOCKS]
    jobs += [f"{op}:{n}" for op in ("experts:mxfp4", "adapted:q4_k") for n in range(3)]

    assert len(compiled(architecture, *jobs)) == len(jobs)


@slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_all_kernels_of_a_llama(architecture, tiny_model):
    spilled = 1400 if architecture == 120 else 400  # Wide attention spills most there.

    kernels = compiled(architecture, f"model:{tiny_model(layers=1, **SIZES)}", most_spilled=spilled)

    names = {kernel["name"] for kernel in kernels}
    assert {"_linear", "_attend", "_merge_parts", "_answer", "_top", "_penalize"} <= names


@slow
@pytest.mark.parametrize("architecture", [86, 90])
def test_the_other_ops_and_the_largest_heads(architecture, family_folder):
    models = (
        family_folder(
            "gemma4_text", **EVEN, head_dim=256, global_head_dim=512, hidden_size_per_layer_input=64
        ),
        family_folder("gpt_oss", **EVEN, head_dim=64),
        family_folder("qwen3_5_text", **EVEN, linear_key_head_dim=128, linear_value_head_dim=128),
    )

    kernels = compiled(architecture, *(f"model:{each}" for each in models), most_spilled=1200)

    assert max(kernel["loop"]["spill_loads"] for kernel in kernels) <= 24
    assert {"_route", "_combine", "_convolve", "_scan"} <= {kernel["name"] for kernel in kernels}
