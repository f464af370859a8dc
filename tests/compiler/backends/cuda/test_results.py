"""Generated CUDA kernels against eager PyTorch, at each size where they take another form."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda import loop_nest
from tests.compiler.codegen.random_programs import random_program
from tests.compiler.codegen.test_random_programs import CLOSE
from tests.oracle import Loss, assert_trains_as_eager

pytestmark = pytest.mark.usefixtures("gpu")


def whole(*shape):
    """Sums of these are exact in any order."""
    return torch.randint(-4, 5, shape).float()


def assert_exact(function, *inputs):
    assert_close(poptorch.inferenceModel(function)(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("POPTORCH_TEST_PROGRAMS", 8))))
def test_random_programs(seed):
    function, inputs = random_program(seed)
    assert_close(poptorch.inferenceModel(function)(*inputs), function(*inputs), **CLOSE)


REDUCED = {
    "rows": [((5, n), [1]) for n in (10, 33, 128, 132, 1000, 1031, 4096, 4100)],
    "split rows": [((3, 9001), [1]), ((70_000,), [0]), ((2, 3, 8192), [2])],
    "columns": [((r, c), [0]) for r, c in ((10, 3), (64, 260), (65, 8), (1021, 2), (700, 129))],
    "middle axes": [((3, 200, 12), [1]), ((2, 49, 64), [1]), ((300, 11, 5), [1])],
    "several axes": [((6, 5, 40), [0, 2]), ((20, 5, 3), [0, 2]), ((4, 3, 5, 2, 8), [1, 3])],
}


@pytest.mark.parametrize("cases", REDUCED.values(), ids=list(REDUCED))
def test_reductions(cases):
    def reduce(tensors):
        pairs = zip(tensors, cases, strict=True)
        return [(x.sum(axes), (x - 9).amax(axes), x.long().amin(axes)) for x, (_, axes) in pairs]

    assert_exact(reduce, [whole(*shape) for shape, _ in cases])


def test_extrema_keep_nan_from_any_thread():
    x = whole(300, 300)
    x[torch.arange(0, 300, 2), torch.arange(0, 300, 2)] = torch.nan

    def function(x):
        return x.amax(0), x.amin(1)

    assert_close(poptorch.inferenceModel(function)(x), function(x), equal_nan=True)


@pytest.mark.parametrize("width", [12, 260, 1031, 4096, 4104])
def test_layer_norm_and_softmax_train(width):
    net = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), nn.Softmax(-1))
    batches = [(torch.randn(3, 7, 4), torch.randn(3, 7, width) * width) for _ in range(2)]
    assert_trains_as_eager(Loss(net, lambda x, y: (x * y).mean()), batches, rtol=1e-4, atol=1e-5)


def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(loop_nest, "_LARGEST_INT", 0)
    net = nn.Sequential(nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1), nn.LayerNorm(12))
    assert_trains_as_eager(Loss(net), [(torch.randn(3, 8, 7, 23), torch.randn(3, 8, 4, 12))])


def test_variance_in_one_pass_does_not_cancel():
    x = torch.randn(3001, 8) * 1e-2 + 1e3
    x[0, 0], x[:, 1] = 1e5, 0.1

    def variance(x):
        mean = x.mean(0, keepdim=True, dtype=torch.float64).to(x.dtype)
        return (x - mean).square().sum(0)

    assert_close(
        poptorch.inferenceModel(variance)(x), variance(x.double()).float(), rtol=1e-3, atol=0
    )


def test_views_pads_and_joins():
    def function(x, y):
        left, right = x.chunk(2, -1)
        return (
            torch.cat([-right, left], -1) + x,
            torch.cat([x[..., :3], y[:, :6].unsqueeze(-1), x[..., 8:]], -1),
            functional.pad(x, (8, 16, 1, 2), value=7).flatten(1)[:, 8:],
            torch.stack([x[:, i] * i for i in range(6)], 1),
            y.t().contiguous() * 2,
            x.flip(-1).bfloat16(),
        )

    assert_exact(function, whole(40, 6, 32), whole(40, 100))


@pytest.mark.parametrize(("rows", "count", "width"), [(2, 1500, 6), (300, 77, 132), (1000, 40, 1)])
def test_rows_are_added_to_a_table(rows, count, width):
    indices = torch.randint(rows, (count,))
    assert_exact(
        lambda table, *rest: table.index_add(0, *rest),
        whole(rows, width),
        indices,
        whole(count, width),
    )


def test_scatters():
    def function(x, indices, source):
        return (
            x.scatter_add(1, indices, source),
            x.scatter_reduce(0, indices % 5, source, "amax"),
            x.bool().scatter(2, indices[:, :, :1] % 3, True),
        )

    assert_exact(function, whole(5, 9, 4), torch.randint(9, (4, 7, 3)), whole(4, 7, 3))


POOLS = {
    "overlapping": nn.MaxPool2d(3, 2, 1),
    "dilated": nn.MaxPool2d((2, 3), (1, 3), dilation=(3, 2)),
    "apart": nn.AvgPool2d(2, 3, ceil_mode=True),
    "wide": nn.AvgPool2d(9, 1, 4),
}


@pytest.mark.parametrize("pool", POOLS.values(), ids=list(POOLS))
def test_pooling_trains(pool):
    net, x = nn.Sequential(nn.BatchNorm2d(8), pool), torch.randn(3, 8, 11, 12)
    assert_trains_as_eager(Loss(net), [(x, torch.randn_like(pool(x)))] * 2)


def test_rows_are_written_in_another_order():
    def function(x):
        rows = (x - x.amax(-1, keepdim=True)).transpose(0, 1).reshape(-1, 32)
        heads = x.unflatten(-1, (2, 16)).transpose(1, 2).flatten(2)
        return rows.bfloat16(), rows.sum(0), heads.sum((0, 1)), heads.double() + 1

    assert_exact(function, whole(3, 30, 32))
