"""Views of the stubs' device memory, which is the host's."""

import ctypes

import torch


def tensor_at(address, dtype, shape, strides=None):
    """The tensor at this address. Strides count elements, and default to contiguous ones."""
    layout = torch.empty(shape, dtype=dtype, device="meta")
    if not layout.numel():
        return torch.empty(shape, dtype=dtype)
    strides = layout.stride() if strides is None else strides
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
