"""Finds a model's files, reads its weights, and computes its fingerprint."""

from kvgrove.checkpoint.gguf.reader import GgufCheckpoint
from kvgrove.checkpoint.reader import open_checkpoint
from kvgrove.checkpoint.stored import Checkpoint
from kvgrove.checkpoint.tensor import Tensor

__all__ = ["Checkpoint", "GgufCheckpoint", "Tensor", "open_checkpoint"]
