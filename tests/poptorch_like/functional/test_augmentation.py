import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from poptorch_like import functional as cf

PICTURE = Image.fromarray(np.random.RandomState(1).randint(30, 200, (30, 60, 3), np.uint8))
OPERATIONS = {op.__name__: op for ops in cf.augmentation_sets.values() for op in ops}


def affine(*matrix):
    return PICTURE.transform((60, 30), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def enhanced(quality, factor):
    return getattr(ImageEnhance, quality.title())(PICTURE).enhance(factor)


# At severity 9.1, when every draw lands at the same share of its range.
EXPECTED = {
    0.75: {  # The level is 6.85, and coins come up negative or strong.
        "autocontrast": ImageOps.autocontrast(PICTURE),
        "equalize": ImageOps.equalize(PICTURE),
        "posterize": ImageOps.posterize(PICTURE, 2),
        "solarize": ImageOps.solarize(PICTURE, 81),
        "rotate": PICTURE.rotate(-20, Image.Resampling.BILINEAR),
        "shear_x": affine(1, -0.2055, 0, 0, 1, 0),
        "shear_y": affine(1, 0, 0, -0.2055, 1, 0),
        "translate_x": affine(1, 0, -13, 0, 1, 0),
        "translate_y": affine(1, 0, 0, 0, 1, -6),
        "brightness": enhanced("brightness", 0.75 * 7.075),
        **{name: enhanced(name, 7.075) for name in ("color", "contrast", "sharpness")},
        **{
            f"{name}_original": enhanced(name, 1.333)
            for name in ("color", "contrast", "brightness", "sharpness")
        },
    },
    0.25: {  # The level is 2.35.
        "rotate": PICTURE.rotate(7, Image.Resampling.BILINEAR),
        "brightness": enhanced("brightness", 0.38575),
    },
}


@pytest.mark.parametrize(("share", "name"), [(s, name) for s in EXPECTED for name in EXPECTED[s]])
def test_an_operations_strength(share, name, monkeypatch):
    monkeypatch.setattr(np.random, "uniform", lambda low=0, high=1: low + share * (high - low))
    result = np.asarray(OPERATIONS[name](PICTURE, 9.1), int)
    assert abs(result - EXPECTED[share][name]).max() <= 1  # A level may round either way.


def test_the_sets():
    names = {key: {op.__name__ for op in ops} for key, ops in cf.augmentation_sets.items()}
    extra = {"color", "contrast", "brightness", "sharpness"}
    assert len(names["safe"]) == 9
    assert names["all"] ^ names["safe"] == extra
    assert names["original"] ^ names["safe"] == {f"{name}_original" for name in extra}


def add(amount):
    return lambda picture, severity: picture.point(lambda level: level + amount * severity)


@pytest.mark.parametrize("depth", [-1, 2])
def test_augmix(depth):
    twin = np.random.RandomState(0)
    weights, share = twin.dirichlet([0.5] * 4), twin.beta(0.5, 0.5)
    chains = [100 + 10 * (depth if depth > 0 else twin.randint(1, 4)) for _ in weights]
    result = cf.augmix_image(Image.new("L", (2, 2), 100), 5, depth, 4, 0.5, [add(2)])
    assert result.getpixel((0, 0)) == int((1 - share) * 100 + share * weights @ chains)


def test_randaugment_draws_for_each_image():
    picks = np.random.RandomState(0).randint(2, size=(6, 3))
    result = cf.randaugment_image(torch.zeros(6, 1, 2, 2), 2, 3, [add(1), add(10)])
    assert (result[:, 0, 0, 0] * 255).round().tolist() == np.where(picks, 20, 2).sum(1).tolist()


@pytest.mark.parametrize("augment", [cf.augmix_image, cf.randaugment_image])
def test_the_kind_of_input_is_kept(augment):
    for shape in [(3, 5, 1), (1, 5, 7), (2, 3, 5, 7)]:
        levels = torch.randint(256, shape, dtype=torch.uint8)
        for x in (levels, levels / 255):
            assert torch.equal(augment(x, augmentation_set=[add(0)]), levels / 255)
    assert [picture.size for picture in augment([PICTURE] * 2)] == [(60, 30)] * 2


@pytest.mark.parametrize("augment", [cf.augmix_image, cf.randaugment_image])
def test_bad_augmentation(augment):
    with pytest.raises(ValueError, match="severity"):
        augment(PICTURE, severity=11)
    with pytest.raises(ValueError, match="augmentation_set"):
        augment(PICTURE, augmentation_set="safe")
    with pytest.raises(ValueError, match="CHW"):
        augment(torch.rand(8, 8, 3))
    with pytest.warns(UserWarning, match="clipped"):
        augment(torch.randn(3, 8, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_level_survives_the_way_through_8_bits(dtype):
    levels = (torch.arange(256) / 255).view(1, 16, 16).to(dtype)
    assert torch.equal(cf.randaugment_image(levels, depth=0), levels)
