"""The benchmark: `python -m benchmarks`. It is not a test."""
