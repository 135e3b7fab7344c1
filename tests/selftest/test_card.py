"""The check of the CUDA kernels passes the true ones, and catches each injected fault."""

import re
import warnings

import pytest

import kvgrove
from tests.support import cards
from tests.support.card_faults import FAULTS, use_check
from tests.support.tiny import random_ids

pytestmark = pytest.mark.triton

ON_CUDA = {"device": "cuda", "memory": "8MB"}
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 24}
FAMILIES = {
    "experts": ("qwen3_moe", {**_EXPERTS, "mlp_only_layers": []}),
    "hybrid": ("qwen3_5_text", _DELTA_NET),
    "windows": ("mistral", {"sliding_window": 512}),
}
MODELS = ("llama", "int4", *FAMILIES)
WITHOUT_FALLBACK = ("int4", "hybrid")
QUICK = ("a wrong row that is not the last", "a crash")


@pytest.fixture
def load(new_engine, tiny_model, family_folder, monkeypatch):
    """`load(name)` gives an engine that works, on one of MODELS, and its warnings as one text."""
    cards.fall_back_on_cpu(monkeypatch)

    def load(name):
        if name in FAMILIES:
            folder = family_folder(FAMILIES[name][0], **_SMALL | FAMILIES[name][1])
        else:
            folder = tiny_model(hidden=32, heads=2, kv_heads=1, intermediate=32)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            engine = new_engine(folder, quantize="int4" if name == "int4" else None, **ON_CUDA)
        own = (each for each in caught if each.category is RuntimeWarning)
        prompt = random_ids(9)
        on_cpu = new_engine(folder, quantize="int4" if name == "int4" else None)
        cards.assert_near(*(each.logits(prompt, last=9) for each in (engine, on_cpu)))
        return engine, " ".join(str(each.message) for each in own)

    return load


def slow_unless(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("model", slow_unless(MODELS, ["llama"]))
def test_the_true_kernels_pass_and_become_the_default(load, monkeypatch, model):
    use_check(monkeypatch)

    engine, said = load(model)

    assert (engine.exact, said) == (True, "")
    assert engine.kernels.startswith("cuda sm_")


@pytest.mark.parametrize("name", slow_unless(FAULTS, QUICK))
def test_a_fault_is_caught(load, monkeypatch, name):
    fault = FAULTS[name]
    use_check(monkeypatch, fault)
    if fault.finding == "hung":
        monkeypatch.setattr("kvgrove.selftest.verdict._STAGE_SECONDS", 15)

    if fault.model in WITHOUT_FALLBACK:
        with pytest.raises(kvgrove.ModelError, match=fault.finding):
            load(fault.model)
        return
    engine, said = load(fault.model)

    assert re.search(fault.finding, said), said
    assert engine.exact == ("one tile" in fault.finding) == ("transformers backend" not in said)
