"""What a model does with a symbolic size stays right at every size, and seldom fixes it."""

import builtins

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.poptorch_like.executor.test_sizes import assert_follows, compilations, rows
from tests.versions import recompiling_on_oldest_torch


def checks_its_length(x):
    if torch.arange(x.shape[0]).sum() == 15:
        raise ValueError
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x + (x.shape[0] / 2 == 3), id="a float is compared"),
        pytest.param(lambda x: x + {"6": 1}.get(f"{x.shape[0]}", 0), id="a size is a key"),
        pytest.param(lambda x: x + isinstance(x.shape[0] / 2, float), id="a float's type"),
        pytest.param(lambda x: x[torch.arange(x.shape[0])[-2] :], id="a slice's bound"),
        pytest.param(lambda x: x + torch.arange(x.shape[0]).max().item(), id="a value is read"),
    ],
)
def test_python_sees_the_size_of_the_call(function):
    assert_follows(function, rows(4, 5, 6))


def test_a_check_of_sizes_raises_the_models_own_error():
    executor = assert_follows(checks_its_length, rows(4, 5))
    with pytest.raises(ValueError):
        executor(torch.ones(6, 4))


def test_a_quotient_that_is_one_is_broadcast(fusion):
    executor = assert_follows(lambda x: x[::8].expand(3, 4) + x[::8], rows(3, 5, 7, 2, 8))
    assert compilations(executor) == 2


def test_a_difference_that_becomes_one_is_seen():
    assert_follows(lambda x: torch.linspace(1, 2, x.shape[0] - 1), rows(4, 5, 2))


def test_a_size_that_must_be_divisible_stays_free():
    def skip(x):
        return x + x.view(x.shape[0] // 4, 4, 4).mean(1).repeat_interleave(4, 0)

    assert compilations(assert_follows(skip, rows(12, 20, 8, 44))) == 2


def test_the_length_of_a_tensor_stays_free():
    original = len
    executor = assert_follows(lambda x: x.view(len(x), 2, 2) / len(x), rows())
    assert compilations(executor) == 2
    assert builtins.len is original


def test_the_batch_of_a_recurrent_layer_stays_free():
    calls = [(torch.randn(2, n, 4),) for n in (3, 5, 8)]
    assert compilations(assert_follows(nn.GRU(4, 3), calls)) == 2


def test_the_extremes_of_long_integers_stay_free(fusion):
    calls = [
        (torch.randint(-3, 3, (n, 9)) * 2**61 + torch.randint(2**33, (n, 9)),) for n in (3, 6, 21)
    ]
    assert compilations(assert_follows(lambda x: (x.amax(0), x.amin(0)), calls)) == 2


def test_a_result_that_follows_from_sizes_is_returned_once():
    options = poptorch.Options().deviceIterations(2)
    executor = poptorch.inferenceModel(lambda x: (x + 1, torch.arange(x.shape[1]) * 2), options)
    for n in (3, 5, 8):
        assert_close(executor(torch.ones(2, n))[1], torch.arange(n) * 2)
    assert compilations(executor) == 2


def with_gradient(function):
    def run(x):
        y = function(x := x.detach().requires_grad_())
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]

    return run


KERNEL = torch.linspace(-1, 1, 36).view(2, 2, 3, 3)
ON_IMAGES = {
    "strided convolution": lambda x: functional.conv2d(x, KERNEL, stride=(2, 3), padding=1),
    "bicubic": lambda x: functional.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "corners": lambda x: functional.interpolate(x, (5, 9), mode="bilinear", align_corners=True),
    "nearest": lambda x: functional.interpolate(x, scale_factor=(0.5, 3.0)),
    "edges": lambda x: functional.pad(x, (1, 2, 3, 0), "replicate"),
    "adaptive": lambda x: functional.adaptive_avg_pool2d(x, (3, None)),
    "average": lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
}


@pytest.mark.parametrize(
    "name", [recompiling_on_oldest_torch(x) if x == "average" else x for x in ON_IMAGES]
)
def test_height_and_width_stay_free(name, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    options = poptorch.Options().varyingDimensions(x=[2, 3])
    function = with_gradient(ON_IMAGES[name])
    executor = poptorch.inferenceModel(function, options)
    for size in ((7, 10), (8, 12), (5, 9), (11, 11)):
        x = torch.randn(2, 2, *size)
        assert_close(executor(x), function(x), rtol=1e-4, atol=2e-5)
    assert compilations(executor) == 1
