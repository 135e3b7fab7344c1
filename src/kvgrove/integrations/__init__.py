"""Adapters that let other tools use a kvgrove engine."""
