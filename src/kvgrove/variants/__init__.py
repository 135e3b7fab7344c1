"""Searching among the variants of a model, and saving one as a checkpoint."""
