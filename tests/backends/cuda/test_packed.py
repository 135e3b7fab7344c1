"""GPTQ, AWQ and FP8 checkpoints on a card: near their weights as floats, and exact."""

import pytest

from tests.checkpoint.test_packed import FORMS, MAIN
from tests.support.cards import assert_near
from tests.support.checks import assert_same_bits
from tests.support.packed import write_packed
from tests.support.tiny import random_ids

pytestmark = pytest.mark.triton

PROMPT = random_ids(18)


def assert_its_model(card_engine, new_engine, packed, floats):
    whole = card_engine(packed).logits(PROMPT, last=18)

    assert_near(whole, new_engine(floats).logits(PROMPT, last=18))
    assert_same_bits(card_engine(packed, chunk_size=11).logits(PROMPT), whole[-1])


@pytest.mark.parametrize("name", MAIN)
def test_each_format(card_engine, new_engine, card_folder, tmp_path, name):
    assert_its_model(card_engine, new_engine, *write_packed(card_folder, tmp_path, FORMS[name][0]))


@pytest.mark.parametrize("name", ["awq", "gptq act-order by gptqmodel"])
def test_experts(card_engine, new_engine, family_folder, tmp_path, name):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "num_hidden_layers": 1}
    folder = family_folder("qwen3_moe", **sizes, moe_intermediate_size=64, mlp_only_layers=[])

    assert_its_model(card_engine, new_engine, *write_packed(folder, tmp_path, FORMS[name][0]))
