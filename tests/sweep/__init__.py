"""PyTorch's own operator samples, run through the public API and compared with eager."""
