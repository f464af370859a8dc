"""BlurPool (Zhang, 2019): a low-pass filter wherever an image is subsampled."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import Policy, operate


def _binomial_filter(channels: int) -> Tensor:
    taps = torch.tensor([1.0, 2.0, 1.0])
    return (taps.outer(taps) / 16).repeat(channels, 1, 1, 1)


def _blur(x: Tensor, weights: Tensor, stride: Any) -> Tensor:
    channels = x.shape[-3]
    weights = weights.to(x.dtype).expand(channels, 1, 3, 3)
    return functional.conv2d(x, weights, stride=stride, padding=1, groups=channels)


class BlurMaxPool2d(nn.Module):
    """`pool` at stride 1, then a blur at its stride."""

    filt2d: Tensor

    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        if pool.return_indices:
            raise ValueError(
                "A MaxPool2d with return_indices cannot be blurred. Pass replace_maxpools=False."
            )
        self.kernel_size, self.stride = pool.kernel_size, pool.stride
        self.padding, self.dilation = pool.padding, pool.dilation
        self.register_buffer("filt2d", _binomial_filter(1))

    def forward(self, x: Tensor) -> Tensor:
        peaks = functional.max_pool2d(x, self.kernel_size, 1, self.padding, self.dilation)
        return _blur(peaks, self.filt2d, self.stride)


class BlurConv2d(nn.Module):
    """A blur and then `conv`; or `conv`, set to stride 1, and then a blur at its stride."""

    blur_filter: Tensor

    def __init__(self, conv: nn.Conv2d, blur_first: bool = True) -> None:
        super().__init__()
        self.conv, self.blur_first, self.stride = conv, blur_first, conv.stride
        channels = conv.in_channels if blur_first else conv.out_channels
        self.register_buffer("blur_filter", _binomial_filter(channels))
        if not blur_first:
            conv.stride = (1, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.blur_first:
            return self.conv(_blur(x, self.blur_filter, 1))
        return _blur(self.conv(x), self.blur_filter, self.stride)


def apply_blurpool(
    model: nn.Module,
    replace_convs: bool = True,
    replace_maxpools: bool = True,
    blur_first: bool = True,
    min_channels: int = 16,
    optimizers: Optimizers = None,
) -> nn.Module:
    """Blur in each `MaxPool2d`, and in each strided `Conv2d` with `min_channels` inputs."""

    def convert(conv: nn.Conv2d, _index: int) -> nn.Module | None:
        is_wanted = max(conv.stride) > 1 and conv.in_channels >= min_channels
        return BlurConv2d(conv, blur_first) if is_wanted else None

    policies: dict[type, Policy] = {}
    if replace_convs:
        policies[nn.Conv2d] = convert
    if replace_maxpools:
        policies[nn.MaxPool2d] = lambda pool, _: BlurMaxPool2d(pool)
    wanted = f"MaxPool2d, or strided Conv2d with {min_channels} input channels or more,"
    operate(model, policies, optimizers, wanted=wanted, spared=(BlurConv2d,))
    return model
