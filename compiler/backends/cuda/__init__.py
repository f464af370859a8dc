"""The CUDA back end, which prepares programs for NVIDIA GPUs."""
