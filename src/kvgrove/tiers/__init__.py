"""State outside memory: the disk tier, the shared store, and the runtime's link to them."""
