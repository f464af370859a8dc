"""AugMix (Hendrycks et al., 2020) and RandAugment (Cubuk et al., 2020).

Both take a PIL image, a CHW or NCHW tensor, or a list, and draw anew for each image. Tensors pass
through 8 bits and come back as floats in [0, 1].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poptorch_like.functional.checks import check_count, check_positive, check_range
from poptorch_like.functional.image_operations import Operation, augmentation_sets
from poptorch_like.functional.images import Picture, for_each_picture, with_pixels


def augmix_image(
    img: Any,
    severity: float = 3,
    depth: int = -1,
    width: int = 3,
    alpha: float = 1.0,
    augmentation_set: Sequence[Operation] = augmentation_sets["all"],
) -> Any:
    """Blend an image with `width` chains of `depth` operations, or of 1 to 3 if `depth <= 0`."""
    _check(severity, augmentation_set)
    check_count(1, width=width)
    check_positive(alpha=alpha)

    def augment(image: Picture) -> Picture:
        weights = np.random.dirichlet([alpha] * width)
        share = np.random.beta(alpha, alpha)
        pixels = np.asarray(image, np.float64)
        mixed = pixels.copy()
        # Summed as differences, or rounding would truncate an untouched 128 to 127.
        for weight in weights:
            steps = depth if depth > 0 else np.random.randint(1, 4)
            chain = _chain(image.copy(), steps, severity, augmentation_set)
            mixed += share * weight * (np.asarray(chain) - pixels)
        return with_pixels(image, mixed.astype(np.uint8))

    return for_each_picture(augment, img)


def randaugment_image(
    img: Any,
    severity: float = 9,
    depth: int = 2,
    augmentation_set: Sequence[Operation] = augmentation_sets["all"],
) -> Any:
    """Apply `depth` operations, picked at random, one after another."""
    _check(severity, augmentation_set)
    check_count(0, depth=depth)
    return for_each_picture(lambda image: _chain(image, depth, severity, augmentation_set), img)


def _chain(image: Picture, steps: int, severity: float, operations: Sequence[Operation]) -> Picture:
    for _ in range(steps):
        image = operations[np.random.randint(len(operations))](image, severity)
    return image


def _check(severity: float, operations: Sequence[Operation]) -> None:
    check_range(0, 10, severity=severity)
    if not len(operations) or not all(map(callable, operations)):
        raise ValueError(
            f'augmentation_set must list functions, as augmentation_sets["safe"] does, got '
            f"{operations!r}."
        )
