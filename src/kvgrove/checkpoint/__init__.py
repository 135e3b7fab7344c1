"""Finds a model's files, reads its weights, and says which model it is."""

from kvgrove.checkpoint.reader import Checkpoint, open_checkpoint
from kvgrove.checkpoint.tensor import Tensor

__all__ = ["Checkpoint", "Tensor", "open_checkpoint"]
