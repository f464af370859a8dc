"""The transforms that change a batch's shape."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from poptorch_like import functional as cf

GRID = (10 * torch.arange(8)[:, None] + torch.arange(10)).repeat(2, 1, 1)
"""Each pixel spells its row and its column."""
IMAGES, LABELS = GRID[:, None].float(), torch.tensor([3, 4])


def test_colout():
    twin = torch.Generator().manual_seed(0)
    rows = sorted(torch.randperm(8, generator=twin)[:6].tolist())
    columns = sorted(torch.randperm(10, generator=twin)[:5].tolist())
    image, mask = cf.colout_batch((IMAGES, GRID), 0.2, 0.5)
    expected = [[[10 * row + column for column in columns] for row in rows]] * 2
    assert image[:, 0].tolist() == mask.tolist() == expected


def test_colout_returns_the_target_only_if_it_cuts_it():
    for target, choice in [(LABELS, "auto"), (GRID[0], "auto"), (GRID.mT, "auto"), (GRID, False)]:
        assert cf.colout_batch((IMAGES, target), resize_target=choice).shape == (2, 1, 6, 8)
    assert cf.colout_batch((IMAGES, GRID[0]), resize_target=True)[1].shape == (6, 8)


@pytest.mark.parametrize("mode", ["RGB", "P", "1"])
def test_colout_of_pictures(mode):
    picture = Image.fromarray(GRID[0].byte().numpy() * 3).convert("RGB").convert(mode)
    grid, cut = cf.colout_batch((GRID[0], picture))
    expected = np.asarray(picture.convert("RGB"))[grid // 10, grid % 10]
    assert cut.mode == mode
    assert np.array_equal(cut.convert("RGB"), expected)


def test_resizing_takes_the_nearest_pixel():
    image, mask = cf.resize_batch(IMAGES, GRID, 0.5, "RESIZE", resize_targets=True)
    assert torch.equal(image, IMAGES[..., ::2, ::2])
    assert (mask.dtype, mask.tolist()) == (torch.int64, GRID[:, ::2, ::2].tolist())
    image, labels = cf.resize_batch(IMAGES, LABELS, 0.7)
    assert torch.equal(image, F.interpolate(IMAGES, scale_factor=0.7))
    assert labels is LABELS
    assert cf.resize_batch(IMAGES, LABELS, 1.5)[0] is IMAGES


def test_cropping_takes_one_window_and_the_target_follows():
    doubled, corners = GRID.repeat_interleave(2, 1).repeat_interleave(2, 2), set()
    for _ in range(200):
        image, mask = cf.resize_batch(IMAGES, doubled, 0.5, "crop", resize_targets=True)
        top, left = divmod(int(image[0, 0, 0, 0]), 10)
        assert torch.equal(image, IMAGES[..., top : top + 4, left : left + 5])
        assert torch.equal(mask[:, ::2, ::2], image[:, 0].long())
        corners.add((top, left))
    assert corners == {(top, left) for top in range(4) for left in range(5)}


def text():
    tokens = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((7,), [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]]),
        ((3,), [[1, 2, 3], [6, 7, 0]]),
        ((3, True, True), [[1, 2, 5], [6, 7, 0]]),
        ((3, False), [[1, 2, 3], [4, 5, 6], [7, 0, 0]]),
    ],
    ids=["longer", "cut", "keep-the-end", "fold"],
)
def test_sequence_length(arguments, expected):
    batch = text()
    original = batch["input_ids"]
    assert cf.set_batch_sequence_length(batch, *arguments) is batch
    assert batch["input_ids"].tolist() == expected
    assert batch["input_ids"].is_contiguous()
    assert torch.equal(batch["attention_mask"].bool(), batch["input_ids"] > 0)
    assert torch.equal(original, text()["input_ids"])


@pytest.mark.parametrize(
    ("batch", "arguments", "cause"),
    [
        (text() | {"labels": LABELS}, (3,), "labels"),
        (text() | {"labels": LABELS}, (3, False), "labels"),
        ({"input_ids": GRID[0]}, (3, True, True), "attention_mask"),
        ({"tokens": GRID[0]}, (3, False), "input_ids"),
        (text(), (0,), "curr_seq_len"),
    ],
)
def test_a_bad_batch_of_text_is_left_as_it_was(batch, arguments, cause):
    before = dict(batch)
    with pytest.raises(ValueError, match=cause):
        cf.set_batch_sequence_length(batch, *arguments)
    assert all(batch[key] is before[key] for key in before)


def test_when_to_select():
    durations = [0.49, 0.5, 0.89, 0.9]
    assert [cf.should_selective_backprop(t, 0) for t in durations] == [False, True, True, False]
    for interrupt, expected in [(0, [1, 1, 1, 1]), (2, [1, 0, 1, 0]), (3, [1, 1, 0, 1])]:
        chosen = [cf.should_selective_backprop(0.6, i, interrupt=interrupt) for i in range(4)]
        assert chosen == expected


def test_selection_draws_by_the_rank_of_the_loss():
    order, seen = torch.randperm(12), []
    x = order.float().view(12, 1, 1, 1).repeat(1, 1, 4, 6)

    def model(images):
        seen.append((images.shape[2:], torch.is_grad_enabled()))
        return images.mean((1, 2, 3))

    weights = ((np.arange(12) + 0.5) / 12) ** 3
    ranks = np.random.RandomState(0).choice(12, 3, replace=False, p=weights / weights.sum())
    images, targets = cf.select_using_loss(x, -order.float(), model, F.l1_loss, 0.25, 0.5)
    assert images[:, 0, 3, 5].tolist() == (-targets).tolist() == ranks.tolist()
    assert seen == [((2, 3), False)]


BAD_CALLS = {
    "items": (ValueError, lambda: cf.colout_batch((IMAGES, GRID, GRID))),
    "alike": (ValueError, lambda: cf.colout_batch((IMAGES, GRID.mT), resize_target=True)),
    "mode": (ValueError, lambda: cf.resize_batch(IMAGES, LABELS, 0.5, "zoom")),
    "3 dim": (ValueError, lambda: cf.resize_batch(IMAGES, LABELS, 0.5, resize_targets=True)),
    "leaves none": (ValueError, lambda: cf.resize_batch(IMAGES, LABELS, 0.01)),
    "scale_factor": (ValueError, lambda: cf.select_using_loss(GRID, GRID, abs, F.l1_loss, 1, 2)),
    "shrink": (ValueError, lambda: cf.select_using_loss(LABELS, LABELS, abs, F.l1_loss, 1, 0.5)),
    "loss_fun": (TypeError, lambda: cf.select_using_loss(GRID, GRID, abs, "l1")),
    "reduction": (TypeError, lambda: cf.select_using_loss(GRID, GRID, abs, torch.nn.L1Loss())),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_arguments(cause):
    error, call = BAD_CALLS[cause]
    with pytest.raises(error, match=cause):
        call()
