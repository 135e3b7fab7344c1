"""Reads a GGUF file as if it were the checkpoint that it was converted from."""
