"""A convolution's result depends on just the pixels and weights that eager's depends on."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import assert_infers_as_eager


def test_an_infinite_pixel_gives_infinity_and_no_nan():
    x = torch.randn(2, 32, 16, 16)
    x[0, 0, 5, 5] = math.inf
    assert_infers_as_eager(nn.Conv2d(32, 32, 3, padding=1), x)


def test_a_pixel_under_zero_weights_has_no_effect():
    """As in a PixelCNN, whose rows must not see later ones."""
    x, weight = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3) / 10
    weight[:, :, 2] = 0
    top = poptorch.inferenceModel(lambda x, w: F.conv2d(x, w, padding=1)[:, :, :3])
    before = top(x, weight)
    x[:, :, 3] = -1e9
    assert top(x, weight).equal(before)
    assert_close(before, F.conv2d(x, weight, padding=1)[:, :, :3])


def test_a_weight_gradient_ignores_pixels_that_a_tap_never_reads():
    x, grad = torch.randn(2, 32, 18, 18), torch.randn(2, 32, 16, 16)
    x[:, :, -1] = 1e9

    def top_taps(x, grad):
        return nn.grad.conv2d_weight(x, (32, 32, 3, 3), grad)[:, :, :2]

    # Sums of 512 float32 terms, taken in another order than torch's.
    assert_infers_as_eager(top_taps, x, grad, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("channels", [8, 19, 96])
def test_a_large_depthwise_window_and_its_gradients_are_exact_on_whole_numbers(channels):
    def all_three(x, weight, grad):
        settings = {"padding": 3, "groups": channels}
        return (
            F.conv2d(x, weight, **settings),
            nn.grad.conv2d_input(x.shape, weight, grad, **settings),
            nn.grad.conv2d_weight(x, weight.shape, grad, **settings),
        )

    x, grad = torch.randint(-4, 5, (2, 3, channels, 9, 12)).float()
    weight = torch.randint(-4, 5, (channels, 1, 7, 7)).float()
    assert_infers_as_eager(all_three, x, weight, grad, rtol=0, atol=0)


def test_a_short_maximum_down_the_rows_keeps_nan_to_its_own_column():
    x = torch.randn(3, 20, 40)
    x[0, 0, 1] = x[1, 19, 39] = math.nan
    found = poptorch.inferenceModel(lambda x: x.amax(1))(x)
    assert_close(found, x.amax(1), equal_nan=True)
