"""Images as tensors and as Pillow's objects. Pillow is imported only where it is needed."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poptorch_like.functional.checks import optional_import
from poptorch_like.options.log import warn

Picture = Any
"""A `PIL.Image.Image`."""


def is_picture(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def image_size(image: Any) -> tuple[int, int]:
    """The height and the width."""
    if is_picture(image):
        return image.height, image.width
    if not isinstance(image, Tensor):
        raise TypeError(f"An image must be a tensor or a PIL image, got {type(image).__name__}.")
    if image.dim() < 2:
        raise ValueError(f"An image needs the shape (..., H, W), got {list(image.shape)}.")
    return image.shape[-2], image.shape[-1]


def with_pixels(picture: Picture, pixels: np.ndarray) -> Picture:
    """An image of these pixels, with the mode and the palette of `picture`."""
    pillow = optional_import("PIL.Image")
    if picture.mode == "1":  # Its bytes are packed, unlike its array's.
        return pillow.fromarray(pixels.astype(bool))
    result = pillow.frombytes(picture.mode, pixels.shape[1::-1], pixels.tobytes())
    if picture.palette:
        result.putpalette(picture.getpalette())
    return result


def pick_pixels(image: Any, rows: Tensor, columns: Tensor) -> Any:
    if is_picture(image):
        return with_pixels(image, np.asarray(image)[np.ix_(rows.numpy(), columns.numpy())])
    return image.index_select(-2, rows.to(image.device)).index_select(-1, columns.to(image.device))


def for_each_picture(transform: Callable[[Picture], Picture], images: Any) -> Any:
    """Transform a PIL image, a CHW or NCHW tensor, or a list of those, one image at a time."""
    if is_picture(images):
        return transform(images.copy())
    if isinstance(images, list):
        return [for_each_picture(transform, image) for image in images]
    image_size(images)
    if images.dim() not in (3, 4) or images.shape[-3] not in (1, 3):
        raise ValueError(
            f"Images need the shape CHW or NCHW, with 1 or 3 channels, got {list(images.shape)}."
        )
    pillow = optional_import("PIL.Image")
    batch = _to_bytes(images).reshape(-1, *images.shape[-3:]).movedim(1, -1).squeeze(-1)
    results = [np.atleast_3d(transform(pillow.fromarray(image))) for image in batch.numpy()]
    scaled = torch.from_numpy(np.stack(results)).movedim(-1, 1).contiguous() / 255
    scaled = scaled.to(images.device, images.dtype if images.is_floating_point() else None)
    return scaled if images.dim() == 4 else scaled[0]


def _to_bytes(images: Tensor) -> Tensor:
    # In the image's own dtype, the product rounds a float16 level back to its whole number.
    levels = (images.detach().cpu() * (255 if images.is_floating_point() else 1)).float()
    if levels.min() < 0 or levels.max() > 255:
        warn("Pixels outside [0, 1], or [0, 255] for ints, are clipped. Augment, then normalise.")
    return levels.clamp(0, 255).to(torch.uint8)
