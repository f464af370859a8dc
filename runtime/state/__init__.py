"""The device memory of weights and optimizer state, and its agreement with the host."""
