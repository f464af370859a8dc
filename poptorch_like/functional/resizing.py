"""Smaller images for cheaper steps. Each size is compiled once, so keep to a few."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.functional.checks import check_positive, check_range
from poptorch_like.functional.images import image_size, is_picture, pick_pixels


def colout_batch(
    sample: Any, p_row: float = 0.15, p_col: float = 0.15, resize_target: bool | str = "auto"
) -> Any:
    """Drop random rows and columns, the same for the whole batch.

    `sample` is a tensor, a PIL image, or a pair of image and target. The result is a pair only if
    the target is cut too: under `"auto"`, if it is an image of the same size.
    """
    check_range(0, 1, p_row=p_row, p_col=p_col)
    if resize_target not in (True, False, "auto"):
        raise ValueError(f'resize_target must be True, False or "auto", got {resize_target!r}.')
    image, *targets = sample if isinstance(sample, tuple | list) else [sample]
    if len(targets) > 1:
        raise ValueError(f"sample must be an image or (image, target), got {len(sample)} items.")
    size, target = image_size(image), targets[0] if targets else None
    if resize_target == "auto":
        is_map = isinstance(target, Tensor) and target.dim() > 2 and image_size(target) == size
        resize_target = is_map or is_picture(target)
    cuts_target = resize_target and target is not None
    if cuts_target and image_size(target) != size:
        raise ValueError(
            f"The target has the size {image_size(target)} and the image {size}, so they cannot "
            "be cut alike. Pass resize_target=False."
        )
    rows, columns = (
        torch.randperm(side)[: _shrunk(side, 1 - p)].sort().values
        for side, p in zip(size, (p_row, p_col), strict=True)
    )
    image = pick_pixels(image, rows, columns)
    return (image, pick_pixels(target, rows, columns)) if cuts_target else image


def resize_batch(
    input: Tensor,
    target: Tensor,
    scale_factor: float,
    mode: str = "resize",
    resize_targets: bool = False,
) -> tuple[Tensor, Tensor]:
    """Shrink the last two dimensions, by nearest neighbour (`"resize"`) or a random `"crop"`."""
    check_positive(scale_factor=scale_factor)
    if mode.lower() not in ("resize", "crop"):
        raise ValueError(f'mode must be "resize" or "crop", got {mode!r}.')
    if scale_factor >= 1:
        return input, target
    images = [input, target] if resize_targets else [input]
    if any(not isinstance(image, Tensor) or image.dim() < 3 for image in images):
        raise ValueError(
            "A batch to resize must be a tensor of 3 dimensions or more. For class labels, pass "
            "resize_targets=False."
        )
    for dim in (-2, -1):
        shrink = _crop if mode.lower() == "crop" else _subsample
        images = shrink(images, dim, scale_factor)
    return images[0], images[1] if resize_targets else target


def _crop(images: list[Tensor], dim: int, scale: float) -> list[Tensor]:
    size = images[0].shape[dim]
    offset = int(torch.randint(size - _shrunk(size, scale), ()))
    sizes = [image.shape[dim] for image in images]
    return [
        image.narrow(dim, offset * own // size, _shrunk(own, scale))
        for image, own in zip(images, sizes, strict=True)
    ]


def _subsample(images: list[Tensor], dim: int, scale: float) -> list[Tensor]:
    """Positions are interpolated, not values, so that every dtype and rank works."""

    def nearest(image: Tensor) -> Tensor:
        _shrunk(image.shape[dim], scale)
        positions = torch.arange(image.shape[dim], dtype=torch.float32, device=image.device)
        return functional.interpolate(positions[None, None], scale_factor=scale)[0, 0].long()

    return [image.index_select(dim, nearest(image)) for image in images]


def _shrunk(size: int, scale: float) -> int:
    if int(scale * size) < 1:
        raise ValueError(f"Keeping {scale:g} of {size} pixels leaves none. Keep more.")
    return int(scale * size)
