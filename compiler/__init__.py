"""The compiler: it captures a model, then lowers, partitions, optimizes and emits its programs."""
