"""The shared tier: blocks in Valkey or Redis, which machines share."""
