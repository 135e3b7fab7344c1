"""What the benchmarks share: flags, text, workloads, a clock and a way to print."""
