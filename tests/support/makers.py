"""Quantises a model with each format's own library: the arguments are FORMAT MODEL OUT.

It writes OUT/packed, and OUT/floats with the same weights as that library decodes them. It runs in
an environment that has those libraries, and imports nothing of kvgrove.
"""

import shutil
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def calibration(source):
    """Four rows of 256 tokens."""
    ids = AutoTokenizer.from_pretrained(source)(topics["specialnames"]).input_ids
    return [ids[at : at + 256] for at in range(0, 1024, 256)]


def gptq(source, packed, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **options)
    model = GPTQModel.load(source, config)
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration(source)]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(packed)
    modules = GPTQModel.load(packed, backend=BACKEND.TORCH, device="cpu").model.named_modules()
    return {n: m.dequantize_weight().T for n, m in modules if hasattr(m, "dequantize_weight")}


def awq(source, packed):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32, device_map="cpu")
    # Its search restores weights from `state_dict()`, which on a CPU is no copy of them.
    for module in model.model.model.layers.modules():
        module.register_state_dict_post_hook(copy_tensors)
    config = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    rows, tokenizer = calibration(source)[:2], AutoTokenizer.from_pretrained(source)
    model.quantize(tokenizer, config, calib_data=rows, max_calib_seq_len=256, apply_clip=False)
    model.save_quantized(packed)
    return {
        name: dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, 64).T
        for name, module in model.model.named_modules()
        if hasattr(module, "qweight")
    }


def copy_tensors(module, tensors, prefix, _):
    if not prefix:
        tensors.update({name: tensor.clone() for name, tensor in tensors.items()})


def compressed(source, packed, preset, **changes):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(model, recipe=QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head"]))
    model.save_pretrained(packed, save_compressed=True)
    return decoded(packed, CompressedTensorsConfig(run_compressed=False))


def fp8(source, packed):
    """transformers quantises to FP8 only on a card, so this calls the step that does it."""
    from types import SimpleNamespace

    from transformers import AutoConfig, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = AutoConfig.from_pretrained(source)
    config.quantization_config = FineGrainedFP8Config(weight_block_size=(64, 64))
    step = Fp8Quantize(SimpleNamespace(quantization_config=config.quantization_config))
    tensors = load_file(Path(source, "model.safetensors"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= step.convert({name: [tensors[name]]})
    config.save_pretrained(packed)
    save_file(tensors, Path(packed, "model.safetensors"), {"format": "pt"})
    return decoded(packed, FineGrainedFP8Config(dequantize=True))


def decoded(packed, config):
    model = AutoModelForCausalLM.from_pretrained(
        packed, dtype=torch.float32, quantization_config=config
    )
    return {name: module.weight for name, module in model.named_modules() if name.endswith("_proj")}


FORMATS = {
    "gptq-4-act-order": partial(gptq, bits=4, group_size=128, desc_act=True, sym=False),
    "gptq-8": partial(gptq, bits=8, group_size=32, desc_act=False, sym=True),
    "awq": awq,
    "compressed-4": partial(compressed, preset="W4A16", group_size=64),
    "compressed-4-asymmetric": partial(compressed, preset="W4A16_ASYM", group_size=64),
    "compressed-8": partial(compressed, preset="W8A16", group_size=64),
    "compressed-int8": partial(compressed, preset="W8A8"),
    "compressed-fp8": partial(compressed, preset="FP8_DYNAMIC"),
    "fp8": fp8,
}


def write(name, source, out):
    matrices = FORMATS[name](source, str(out / "packed"))
    stored = {}
    for shard in (out / "packed").glob("*.safetensors"):
        stored |= load_file(shard)  # AWQ changes the norms too.
    stored |= {f"{module}.weight": values for module, values in matrices.items()}
    names = load_file(Path(source, "model.safetensors"))
    floats = {name: stored[name].detach().float().contiguous() for name in names}
    (out / "floats").mkdir()
    save_file(floats, out / "floats/model.safetensors", {"format": "pt"})
    shutil.copy(Path(source, "config.json"), out / "floats")
    for file in Path(source).glob("tokenizer*.json"):
        for folder in ("packed", "floats"):
            shutil.copyfile(file, out / folder / file.name)


if __name__ == "__main__":
    write(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
