"""Mixup (Zhang et al., 2018), CutMix (Yun et al., 2019) and Cutout (DeVries and Taylor, 2017)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poptorch_like.functional.checks import check_count, check_range
from poptorch_like.functional.images import image_size, is_picture

Box = tuple[int, int, int, int]


def mixup_batch(
    input: Tensor,
    target: Tensor,
    mixing: float | None = None,
    alpha: float = 0.2,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, float]:
    """Blend each sample with another. Returns the blend, the others' targets and their share.

    Train on `(1 - mixing) * loss(target) + mixing * loss(other_target)`.
    """
    if mixing is None:
        share = _beta(alpha)
        mixing = min(share, 1 - share)
    check_range(0, 1, mixing=mixing)
    others = _partners(input, target, indices)
    return (1 - mixing) * input + mixing * input[others], target[others], mixing


def cutmix_batch(
    input: Tensor,
    target: Tensor,
    length: float | None = None,
    alpha: float = 1.0,
    bbox: Box | None = None,
    indices: Tensor | None = None,
    uniform_sampling: bool = False,
) -> tuple[Tensor, Tensor, float, Box]:
    """Fill a box in each image from another image.

    Returns the images, the others' targets, the share of the area outside the box, and the box
    as `(x1, y1, x2, y2)`, where x indexes dimension 2.
    """
    if length is not None and bbox is not None:
        raise ValueError("Give length or bbox, not both.")
    if input.dim() != 4:
        raise ValueError(f"cutmix_batch needs images of shape NCHW, got {list(input.shape)}.")
    height, width = image_size(input)
    others = _partners(input, target, indices)
    if bbox is None:
        length = math.sqrt(1 - _beta(alpha)) if length is None else length
        check_range(0, 1, length=length)
        x1, x2 = _random_span(height, int(length * height), uniform_sampling)
        y1, y2 = _random_span(width, int(length * width), uniform_sampling)
    else:
        if len(bbox) != 4 or bbox[0] > bbox[2] or bbox[1] > bbox[3]:
            raise ValueError(f"bbox must be (x1, y1, x2, y2), x1 <= x2 and y1 <= y2, got {bbox}.")
        x1, y1, x2, y2 = map(_clip, bbox, (height, width) * 2)
    mixed = input.clone()
    mixed[:, :, x1:x2, y1:y2] = input[others, :, x1:x2, y1:y2]
    area = 1 - (x2 - x1) * (y2 - y1) / (height * width)
    return mixed, target[others], area, (x1, y1, x2, y2)


def cutout_batch(
    input: Any, num_holes: int = 1, length: float = 0.5, uniform_sampling: bool = False
) -> Any:
    """Zero the same squares in every sample of a tensor, or in a PIL image.

    `length` is their side, as a share of the image's shorter one.
    """
    check_count(0, num_holes=num_holes)
    check_range(0, 1, length=length)
    height, width = image_size(input)
    side = int(min(height, width) * length)
    result = input.copy() if is_picture(input) else input.clone()
    for _ in range(num_holes):
        top, bottom = _random_span(height, side, uniform_sampling)
        left, right = _random_span(width, side, uniform_sampling)
        if is_picture(result):
            result.paste(0, (left, top, right, bottom))
        else:
            result[..., top:bottom, left:right] = 0
    return result


def _beta(alpha: float) -> float:
    check_range(0, math.inf, alpha=alpha)
    return float(np.random.beta(alpha, alpha)) if alpha else 0.0


def _partners(input: Tensor, target: Tensor, indices: Tensor | None) -> Tensor:
    for name, given in (("target", target), ("indices", indices)):
        if given is not None and len(given) != len(input):
            raise ValueError(f"input has {len(input)} samples, but {name} has {len(given)}.")
    return torch.randperm(len(input)) if indices is None else indices


def _random_span(size: int, side: int, uniform: bool) -> tuple[int, int]:
    """With `uniform`, the centre may lie outside, so that the edges are covered as often."""
    centre = np.random.randint(-side // 2, size + side // 2) if uniform else np.random.randint(size)
    return _clip(centre - side // 2, size), _clip(centre + side // 2, size)


def _clip(position: int, size: int) -> int:
    return min(max(int(position), 0), size)
