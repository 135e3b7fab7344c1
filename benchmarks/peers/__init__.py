"""The parts of `python -m benchmarks`, which times kvgrove beside other engines."""
