"""Short-time Fourier transforms, where torch's own forms need sizes or values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.overrides.varying_images import is_symbolic, pad
from poptorch_like.ops.registry import aten, overrides


@overrides(torch.stft, Tensor.stft)
def stft(function: Callable[..., Tensor], input: Tensor, n_fft: int, **options: Any) -> Tensor:
    """torch's form in C++ would fix a symbolic size."""
    window, length = options["window"], options["win_length"] or n_fft
    is_covered = (
        is_symbolic(*input.shape)
        and input.ndim in (1, 2)
        and window is not None
        and window.shape == (length,)
        and length <= n_fft
        and not (input.is_complex() or window.is_complex())
        and options["return_complex"] is not None
        and options["align_to_window"] is None
    )
    if not is_covered:
        return function(input, n_fft, **options)
    if options["center"]:
        ends = [n_fft // 2] * 2
        input = pad(functional.pad, input[None], ends, mode=options["pad_mode"], value=None)[0]
    left, hop = (n_fft - length) // 2, options["hop_length"]
    frames = input.unfold(-1, n_fft, n_fft // 4 if hop is None else hop)
    frames = frames * functional.pad(window, (left, n_fft - length - left))
    transform = torch.fft.fft if options["onesided"] is False else torch.fft.rfft
    spectrum: Tensor = transform(frames, norm="ortho" if options["normalized"] else None).mT
    return spectrum if options["return_complex"] else torch.view_as_real(spectrum)


@overrides(torch.istft, Tensor.istft)
def istft(_function: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch reads the window to check it. Its form in Python divides by zero instead."""
    decomposition = _torch.torch_decomposition(aten.istft.default)
    assert decomposition is not None
    signal: Tensor = decomposition(input, *args, **options)
    _torch.assert_async(
        signal.isfinite().all() | ~input.isfinite().all(),
        "The windows of istft do not overlap enough to cover every sample",
    )
    return signal
