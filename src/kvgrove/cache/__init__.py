"""The prefix tree, its pages and their eviction. Integers only."""
