"""Safetensors checkpoints that are quantised already: GPTQ, AWQ, compressed-tensors and FP8."""
