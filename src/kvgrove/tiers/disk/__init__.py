"""The disk tier: a folder of blocks that processes share."""
