"""The native backend for NVIDIA cards: a model's ops in Triton."""
