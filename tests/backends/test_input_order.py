"""A matrix whose columns are stored in another order than its inputs, as in GPTQ's act-order."""

import numpy as np
import pytest

from kvgrove.backends.cpu import weights as cpu_weights
from tests.models.test_adapters import adapt
from tests.support.checks import assert_same_bits
from tests.support.families import assert_close, copy_model
from tests.support.tiny import random_ids

PROMPT = random_ids(18)


def shuffle_columns(folder, copy, monkeypatch, weights_module):
    """A copy of the model with shuffled columns, whose order the backend is then told."""

    def order_of(name, size):
        expert = int(name.split("experts.")[1].split(".")[0]) if "experts." in name else 0
        return np.random.default_rng([expert, size]).permutation(size).astype(np.int32)

    def is_shuffled(name):
        return name.endswith(("_proj.weight", "lm_head.weight"))

    def shuffled(tensors):
        return {
            name: each[:, order_of(name, each.shape[1])] if is_shuffled(name) else each
            for name, each in tensors.items()
        }

    def input_order(checkpoint, matrix):
        names = [matrix.parts[0].name.format(expert) for expert in range(matrix.experts or 1)]
        if checkpoint.path == copy and is_shuffled(names[0]):
            return np.stack([order_of(name, matrix.in_features) for name in names])
        return None

    monkeypatch.setattr(weights_module, "input_order", input_order)
    return copy_model(folder, copy, weights=shuffled)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_cpu_permutes_inputs_but_not_an_adapters(
    new_engine, family_folder, tmp_path, monkeypatch, family
):
    folder = family_folder(family, moe_intermediate_size=20, intermediate_size=78)
    adapt(folder, tmp_path / "lora", target_modules=["q_proj", "o_proj"])
    copy = shuffle_columns(folder, tmp_path / "copy", monkeypatch, cpu_weights)

    def logits(model, **keywords):
        return new_engine(model, adapter=tmp_path / "lora", **keywords).logits(PROMPT, last=18)

    assert_close(logits(copy), logits(folder))
    assert_same_bits(logits(copy, chunk_size=1, threads=2), logits(copy))
