"""State outside memory: the state file, and tiers that hold blocks of opaque bytes."""
