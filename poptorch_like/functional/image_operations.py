"""The operations of AugMix and RandAugment. Each takes a PIL image and a severity up to 10."""

from collections.abc import Callable

import numpy as np

from poptorch_like.functional.checks import optional_import
from poptorch_like.functional.images import Picture

Operation = Callable[[Picture, float], Picture]


def autocontrast(image: Picture, severity: float) -> Picture:
    return optional_import("PIL.ImageOps").autocontrast(image)


def equalize(image: Picture, severity: float) -> Picture:
    return optional_import("PIL.ImageOps").equalize(image)


def posterize(image: Picture, severity: float) -> Picture:
    return optional_import("PIL.ImageOps").posterize(image, 4 - int(0.4 * _level(severity)))


def solarize(image: Picture, severity: float) -> Picture:
    return optional_import("PIL.ImageOps").solarize(image, 256 - int(25.6 * _level(severity)))


def rotate(image: Picture, severity: float) -> Picture:
    degrees = int(3 * _signed_level(severity))
    return image.rotate(degrees, optional_import("PIL.Image").Resampling.BILINEAR)


def shear_x(image: Picture, severity: float) -> Picture:
    return _affine(image, 1, 0.03 * _signed_level(severity), 0, 0, 1, 0)


def shear_y(image: Picture, severity: float) -> Picture:
    return _affine(image, 1, 0, 0, 0.03 * _signed_level(severity), 1, 0)


def translate_x(image: Picture, severity: float) -> Picture:
    return _affine(image, 1, 0, int(_signed_level(severity) * image.width / 30), 0, 1, 0)


def translate_y(image: Picture, severity: float) -> Picture:
    return _affine(image, 1, 0, 0, 0, 1, int(_signed_level(severity) * image.height / 30))


def color(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Color", _factor(severity))


def contrast(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Contrast", _factor(severity))


def brightness(image: Picture, severity: float) -> Picture:
    factor = _factor(severity)
    return _enhance(image, "Brightness", 0.75 * factor if factor > 1 else factor)


def sharpness(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Sharpness", _factor(severity))


def color_original(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Color", _original_factor(severity))


def contrast_original(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Contrast", _original_factor(severity))


def brightness_original(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Brightness", _original_factor(severity))


def sharpness_original(image: Picture, severity: float) -> Picture:
    return _enhance(image, "Sharpness", _original_factor(severity))


_SAFE: list[Operation] = [
    *(autocontrast, equalize, posterize, rotate, solarize),
    *(shear_x, shear_y, translate_x, translate_y),
]
augmentation_sets: dict[str, list[Operation]] = {
    "safe": _SAFE,
    "all": [*_SAFE, color, contrast, brightness, sharpness],
    "original": [
        *_SAFE,
        color_original,
        contrast_original,
        brightness_original,
        sharpness_original,
    ],
}


def _coin() -> bool:
    return np.random.uniform() > 0.5


def _level(severity: float) -> float:
    return np.random.uniform(0.1, severity)


def _signed_level(severity: float) -> float:
    return _level(severity) * (-1 if _coin() else 1)


def _factor(severity: float) -> float:
    return np.random.uniform(1, severity) if _coin() else np.random.uniform(1 - 0.09 * severity, 1)


def _original_factor(severity: float) -> float:
    return 0.18 * _level(severity) + 0.1


def _affine(image: Picture, *matrix: float) -> Picture:
    pillow = optional_import("PIL.Image")
    return image.transform(image.size, pillow.Transform.AFFINE, matrix, pillow.Resampling.BILINEAR)


def _enhance(image: Picture, quality: str, factor: float) -> Picture:
    return getattr(optional_import("PIL.ImageEnhance"), quality)(image).enhance(factor)
