"""The transforms that keep a batch's shape, except for the photographic ones."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from poptorch_like import functional as cf
from tests.oracle import Loss, assert_trains_as_eager

LABELS, NEXT = torch.tensor([5, 6, 7]), torch.tensor([1, 2, 0])


def flat_images():
    return torch.tensor([0.0, 4, 8]).view(3, 1, 1, 1).repeat(1, 2, 10, 20)


def test_mixup():
    x = flat_images()
    mixed, others, mixing = cf.mixup_batch(x, LABELS, 0.25, indices=NEXT)
    assert (mixed[:, 1, 2, 3].tolist(), others.tolist(), mixing) == ([1, 5, 6], [6, 7, 5], 0.25)
    assert torch.equal(x, flat_images())
    assert cf.mixup_batch(x, LABELS, alpha=0)[2] == 0


def test_mixup_draws_its_share_from_numpy_and_its_partners_from_torch():
    share = np.random.RandomState(0).beta(0.7, 0.7)
    order = torch.randperm(9, generator=torch.Generator().manual_seed(0))
    _, others, mixing = cf.mixup_batch(torch.zeros(9), torch.arange(9), alpha=0.7)
    assert (mixing, others.tolist()) == (min(share, 1 - share), order.tolist())


def test_cutmix_fills_the_box():
    x, expected = flat_images(), flat_images()
    mixed, others, area, box = cf.cutmix_batch(x, LABELS, bbox=(1, 10, 6, 30), indices=NEXT)
    expected[:, :, 1:6, 10:] = torch.tensor([4.0, 8, 0]).view(3, 1, 1, 1)
    assert torch.equal(mixed, expected)
    assert (others.tolist(), area, box) == ([6, 7, 5], 0.75, (1, 10, 6, 20))
    assert torch.equal(x, flat_images())


@pytest.mark.parametrize("length", [None, 0.5])
def test_cutmix_draws_its_box(length):
    twin = np.random.RandomState(0)
    for _ in range(20):
        share = length or (1 - twin.beta(1, 1)) ** 0.5
        centre = np.array([twin.randint(10), twin.randint(20)])
        half = (share * np.array([10, 20])).astype(int) // 2
        expected = np.clip([centre - half, centre + half], 0, [10, 20])
        mixed, _, area, box = cf.cutmix_batch(flat_images(), LABELS, length, indices=NEXT)
        assert list(box) == expected.flatten().tolist()
        assert area == pytest.approx((mixed == flat_images()).double().mean().item())


@pytest.mark.parametrize(("uniform", "low", "extra"), [(False, 0, 0), (True, -3, 2)])
def test_cutout(uniform, low, extra):
    twin, x = np.random.RandomState(0), torch.ones(3, 2, 10, 20)
    rows, columns = torch.arange(10)[:, None], torch.arange(20)
    for _ in range(10):
        expected = x.clone()
        for _ in range(2):
            row, column = twin.randint(low, 10 + extra), twin.randint(low, 20 + extra)
            expected *= ((rows - row + 0.5).abs() > 2) | ((columns - column + 0.5).abs() > 2)
        assert torch.equal(cf.cutout_batch(x, 2, 0.5, uniform), expected)
    assert x.all()


def test_cutout_of_a_picture_is_that_of_its_tensor():
    picture = Image.new("RGB", (20, 10), (9, 9, 9))
    result = np.asarray(cf.cutout_batch(picture))
    np.random.seed(0)
    assert (np.moveaxis(result, 2, 0) == cf.cutout_batch(torch.full((3, 10, 20), 9)).numpy()).all()
    assert np.all(picture)


@pytest.mark.parametrize(
    ("transform", "arguments", "cause"),
    [
        (cf.cutmix_batch, {"length": 0.5, "bbox": (0, 0, 1, 1)}, "not both"),
        (cf.cutmix_batch, {"bbox": (3, 0, 1, 1)}, "bbox"),
        (cf.cutmix_batch, {"alpha": -1}, "alpha"),
        (cf.mixup_batch, {"mixing": 2}, "mixing"),
        (cf.mixup_batch, {"indices": NEXT[:1]}, "indices has 1"),
    ],
)
def test_bad_mixing(transform, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        transform(flat_images(), LABELS, **arguments)


def test_smooth_labels():
    expected = torch.tensor([[0.1, 0.7, 0.1, 0.1], [0.1, 0.1, 0.1, 0.7]])
    logits, target = torch.zeros(2, 4), torch.tensor([1, 3])
    assert_close(cf.smooth_labels(logits, target, 0.4), expected)
    assert_close(cf.smooth_labels(logits, F.one_hot(target), 0.4), expected)
    assert_close(cf.smooth_labels(logits.T[None], target[None], 0.4), expected.T[None])
    with pytest.warns(UserWarning, match="negative"):
        assert_close(cf.smooth_labels(logits, -target, 0.4), torch.full((2, 4), 0.1))


@pytest.mark.parametrize(
    ("target", "error"), [([0, 4], ValueError), ([0.5, 1], ValueError), ([[0], [1]], RuntimeError)]
)
def test_bad_labels(target, error):
    with pytest.raises(error):
        cf.smooth_labels(torch.zeros(2, 4), torch.tensor(target))


def test_labels_are_smoothed_inside_a_compiled_forward():
    model = Loss(nn.Linear(3, 4), lambda y, target: F.cross_entropy(y, cf.smooth_labels(y, target)))
    batches = [(torch.randn(5, 3), torch.randint(4, (5,))) for _ in range(3)]
    assert_trains_as_eager(model, batches)
    scores, loss = model(*batches[0])
    assert_close(loss, F.cross_entropy(scores, batches[0][1], label_smoothing=0.1))
