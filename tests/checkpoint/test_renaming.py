"""Folders as training tools and MLX save them."""

import re

import pytest

import kvgrove
from tests.support.checks import assert_same_bits
from tests.support.families import copy_model, mean_kl, wrap
from tests.support.tiny import random_ids, write_tiny

IDS = random_ids(50)


def renamed(folder, copy, pattern, replacement):
    def weights(old):
        return {re.sub(pattern, replacement, name): tensor for name, tensor in old.items()}

    return copy_model(folder, copy, weights=weights)


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "model."),
        ("^", "base_model.model."),
        (r"(layers\.\d+\.)", r"\1_checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_a_prefix_changes_nothing(tiny_model, new_engine, tmp_path, backend, pattern, replacement):
    folder = tiny_model(tied=False)
    copy = renamed(folder, tmp_path / "copy", pattern, replacement)

    ours, original = new_engine(copy, backend=backend), new_engine(folder, backend=backend)

    assert ours.fingerprint == original.fingerprint
    assert_same_bits(ours.logits(IDS), original.logits(IDS))


def test_a_text_model_that_was_nested_again_loads(family_folder, new_engine, tmp_path):
    folder = wrap(family_folder("qwen3_5_text"), tmp_path / "hub")
    copy = renamed(folder, tmp_path / "copy", r"language_model\.", "language_model." * 3)

    assert new_engine(copy).fingerprint == new_engine(folder).fingerprint


def test_a_missing_tensor_shows_those_that_are_stored(tiny_folder, new_engine, tmp_path):
    copy = renamed(tiny_folder, tmp_path / "copy", r"q_proj\.", "q_proj.base_layer.")

    with pytest.raises(kvgrove.ModelError, match=r"is missing.* have .*q_proj\.base_layer\.weight"):
        new_engine(copy)


def as_mlx(old):
    """What mlx-lm's `sanitize` does to these families."""
    import torch

    new, is_qwen_hybrid = {}, any("linear_attn" in name for name in old)
    for name, tensor in old.items():
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            new[name] = tensor.swapaxes(1, 2)
        elif is_qwen_hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
            new[name] = tensor.float() + 1
        elif match := re.fullmatch(r"(.*)\.experts\.\d+\.(\w+)\.weight", name):
            each = (f"{match[1]}.experts.{expert}.{match[2]}.weight" for expert in range(7))
            new[f"{match[1]}.switch_mlp.{match[2]}.weight"] = torch.stack([old[e] for e in each])
        elif match := re.fullmatch(r"(.*)\.(input_linear\.weight|experts\.gate_up_proj)", name):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                new[f"{match[1]}.switch_mlp.{part}_proj.weight"] = half
        else:
            down = r"(output_linear\.weight|experts\.down_proj)$"
            new[re.sub(down, "switch_mlp.down_proj.weight", name)] = tensor
    return new


@pytest.mark.parametrize(
    "family", ["granitemoe", "lfm2", "qwen3_5_text", "qwen3_moe", "qwen3_next"]
)
def test_a_folder_of_floats_from_mlx_is_the_same_model(family, family_folder, new_engine, tmp_path):
    folder = family_folder(family)
    copy = copy_model(folder, tmp_path / "copy", weights=as_mlx)

    assert mean_kl(*(new_engine(each).logits(IDS, last=50) for each in (copy, folder))) < 1e-8


def test_a_hybrid_from_mlx_is_saved_in_transformers_form(family_folder, new_engine, tmp_path):
    engine = new_engine(
        copy_model(family_folder("qwen3_5_text"), tmp_path / "copy", weights=as_mlx)
    )

    engine.save(tmp_path / "saved")

    assert_same_bits(new_engine(tmp_path / "saved").logits(IDS), engine.logits(IDS))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX's quantization"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            "bitsand",
        ),
        ({"quantization_config": {"quant_method": "exl3"}}, "'exl3'"),
    ],
    ids=["mlx", "bitsandbytes", "exl3"],
)
def test_another_scheme_is_refused_before_the_download(hub, new_engine, tmp_path, config, cause):
    hub.publish("owner/tiny", write_tiny(tmp_path / "remote", config=config))

    with pytest.raises(kvgrove.ModelError, match=cause):
        new_engine("owner/tiny")
    assert "model.safetensors" not in hub.downloads
