"""Every family and type of weights, adapters and variants: near the CPU's, and exact."""

import json

import numpy as np
import pytest

from kvgrove.checkpoint import open_checkpoint
from kvgrove.checkpoint.quantized import BLOCKS
from tests.support.cards import ON_CARD, assert_near
from tests.support.checks import assert_same_bits, work
from tests.support.families import HYBRIDS, NATIVE_FAMILIES, float32_model, logits_of, mean_kl
from tests.support.tiny import random_ids, write_safetensors

pytestmark = pytest.mark.triton
slow = pytest.mark.slow

PROMPT = random_ids(600 if ON_CARD else 47)  # Longer than the families' windows.
SHORT = PROMPT if ON_CARD else PROMPT[:18]


def assert_exact(engine, whole, prompt, split):
    """`engine` is empty, and `whole` has the logits at every position, computed in one step."""
    engine.context(prompt[:split]).pin()
    with work(engine) as counts:
        forks = engine.logits([prompt[:-1], [*prompt[:split], 9, 9]])
    assert_same_bits(forks[0], whole[-2])
    assert counts.cached > 0
    assert_same_bits(engine.logits(prompt), whole[-1])


@pytest.mark.parametrize("family", [pytest.param(name, marks=slow) for name in NATIVE_FAMILIES])
def test_a_family(card_engine, new_engine, family_folder, family):
    folder = family_folder(family)
    prompt = SHORT if family in HYBRIDS else PROMPT  # The interpreter scans slowly.
    whole = card_engine(folder).logits(prompt, last=len(prompt))

    assert_near(whole, new_engine(folder, precision="portable").logits(prompt, last=len(prompt)))
    assert_exact(card_engine(folder, chunk_size=33), whole, prompt, len(prompt) - 5)


def test_gpt2(card_engine, new_engine, tiny_model):
    folder = tiny_model(family="gpt2", dtype="f32", layers=1)
    whole = card_engine(folder).logits(SHORT, last=len(SHORT))

    assert_near(whole, new_engine(folder).logits(SHORT, last=len(SHORT)))
    assert_exact(card_engine(folder), whole, SHORT, 9)


@slow
@pytest.mark.parametrize("family", HYBRIDS if ON_CARD else ["lfm2"])
def test_a_hybrid_decodes_as_it_scores_and_restores_its_snapshot(
    card_engine, family_folder, tmp_path, family
):
    folder, prompt = family_folder(family), PROMPT[:-30]
    first, second = card_engine(folder), card_engine(folder)
    reply = first.generate(prompt, max_tokens=30 if ON_CARD else 4, ignore_eos=True)
    first.context(prompt).save(tmp_path / "state")
    second.restore(tmp_path / "state")

    with work(second) as counts:
        scored = second.logprobs([*prompt, *reply.tokens], last=len(reply.tokens))

    assert_same_bits(scored, np.float32(reply.logprobs))
    assert counts.computed <= 32 + len(reply.tokens)


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_type_decodes_as_on_the_cpu(card_engine, kind):
    import torch

    from kvgrove.backends.cuda.kernels.rows import embed
    from kvgrove.backends.cuda.weights import Piece
    from kvgrove.backends.quant_layout import dequantize
    from kvgrove.models.ops import Matrix
    from tests.support.gguf_files import random_blocks

    size = 512 if BLOCKS[kind].values > 32 else 160
    blocks = random_blocks(kind.upper(), (5, size)).view(BLOCKS[kind].layout)
    device = "cuda" if ON_CARD else "cpu"
    piece, out = Piece(Matrix((), size), range(5), kind), torch.zeros(5, size, device=device)
    piece.allocate(device)
    piece.write(np.arange(5), blocks)
    ids = torch.arange(5, dtype=torch.int32, device=device)

    embed(kind, piece.fields, ids, ids, out, 1, adds=False)

    assert piece.size == blocks.nbytes
    np.testing.assert_allclose(out.cpu().numpy(), dequantize(kind, blocks), rtol=1e-6, atol=1e-7)


def mixed(name):
    return "Q6_K" if "attn_v" in name or "ffn_up" in name else "F16" if "embd" in name else "Q4_K"


@slow
@pytest.mark.parametrize("kind", [*map(str.upper, BLOCKS), mixed] if ON_CARD else [mixed])
def test_a_gguf_file(card_engine, new_engine, tmp_path, kind):
    from tests.support.gguf_files import write_quantized

    path = write_quantized(tmp_path, kind, layers=1, intermediate=256)
    whole = card_engine(path).logits(SHORT, last=len(SHORT))

    assert_near(whole, new_engine(tmp_path).logits(SHORT, last=len(SHORT)))  # Its float32 twin.
    assert_exact(card_engine(path, chunk_size=50), whole, SHORT, 9)


@pytest.mark.parametrize("quantize", [pytest.param("int8", marks=slow), "int4"])
def test_quantize(card_engine, new_engine, tiny_model, quantize):
    folder = tiny_model(layers=1)
    engine = card_engine(folder, quantize=quantize)
    whole = engine.logits(SHORT, last=len(SHORT))
    pieces = engine._instance.model._shared.weights.pieces.values()

    assert {piece.kind for each in pieces for piece in each} <= {"q8_0", "q4_1"}
    assert_near(whole, new_engine(folder, quantize=quantize).logits(SHORT, last=len(SHORT)))
    assert_exact(card_engine(folder, quantize=quantize), whole, SHORT, 9)


def write_adapter(folder, model, modules):
    random, weights = np.random.default_rng(0), {}
    with open_checkpoint(model) as checkpoint:
        for name in checkpoint.names:
            if (module := name.removesuffix(".weight")).endswith(modules):
                outputs, inputs = checkpoint.tensor(name).shape
                weights[f"{module}.lora_A.weight"] = random.normal(0, 0.15, (3, inputs))
                weights[f"{module}.lora_B.weight"] = random.normal(0, 0.15, (outputs, 3))
    write_safetensors(folder / "adapter_model.safetensors", weights, "f32")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 5}))
    return folder


def test_an_adapter(card_engine, new_engine, tiny_model, tmp_path):
    folder = tiny_model(layers=1, tied=False)
    adapter = write_adapter(tmp_path, folder, ("q_proj", "v_proj", "up_proj", "lm_head"))
    base, on_cpu = card_engine(folder), new_engine(folder)
    whole = base.variant(adapter=adapter).logits(SHORT, last=len(SHORT))

    assert_near(whole, on_cpu.variant(adapter=adapter).logits(SHORT, last=len(SHORT)))
    assert abs(whole[-1] - on_cpu.logits(SHORT)).mean() > 0.2 * whole.std()
    assert_exact(base.variant(adapter=adapter), whole, SHORT, 9)


def test_variants_take_turns_in_one_full_arena(card_engine, new_engine, tiny_model):
    folder, prompt = tiny_model(layers=1, kv_heads=1), PROMPT[:34]
    changes = {"layers": [0, 0], "rope_scaling": {"rope_type": "linear", "factor": 4}}
    base = card_engine(
        folder, memory=5 * 32 * 4 * 16
    )  # Five of its pages, or two of the variant's.
    variant = base.variant(**changes)

    first, own = base.logits(prompt), variant.logits(prompt, last=34)
    with work(base) as counts:
        assert_same_bits(base.logits(prompt), first)
    assert_same_bits(variant.logits(prompt), own[-1])

    assert counts.computed == 2
    assert_near(own, new_engine(folder).variant(**changes).logits(prompt, last=34))


def test_hidden_states(card_engine, card_folder, new_engine):
    engines = card_engine(), new_engine(card_folder)

    ours, theirs = (engine.hidden_states(SHORT, last=9) for engine in engines)

    for own, other in zip(ours, theirs, strict=True):
        assert_near(own, other)


@slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma4_unified_text"])
def test_it_is_as_near_to_float32_as_transformers_in_bf16(card_engine, family_folder, family):
    from transformers import AutoModelForCausalLM

    folder = family_folder(family)
    engine, exact = card_engine(folder), logits_of(float32_model(folder), PROMPT)
    rounded = AutoModelForCausalLM.from_pretrained(
        folder, dtype="bfloat16", experts_implementation="eager"
    ).to("cuda" if ON_CARD else "cpu")

    ours = mean_kl(engine.logits(PROMPT, last=len(PROMPT)), exact)

    assert ours <= mean_kl(logits_of(rounded, PROMPT), exact)
