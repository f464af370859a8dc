"""The hand-written matmul, at each size where it changes its way."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import assert_infers_as_eager

SIZES = {
    "each height": [(rows, 7, 19) for rows in range(1, 21)],
    "each depth": [(rows, depth, 33) for depth in range(2, 10) for rows in (1, 2, 6)],
    "each width": [(rows, 9, columns) for columns in (3, 4, 8, 9, 16, 24, 48) for rows in (8, 11)],
    "one vector wide": [(rows, depth, 16) for depth in (3, 4, 6, 8, 11, 1030) for rows in (5, 20)],
    "several blocks": [
        (97, 321, 70),
        (203, 1045, 130),
        (200, 2, 129),
        (192, 13, 1),
        (101, 512, 520),
    ],
}


class Each(torch.nn.ModuleList):
    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def whole(*shape):
    return torch.randint(-4, 5, shape).float()


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=list(SIZES))
def test_matmuls_of_whole_numbers_are_exact(sizes, is_transposed):
    def matmuls(pairs):
        return [(a.mT if is_transposed else a) @ b for a, b in pairs]

    pairs = [
        (whole(2, *((k, m) if is_transposed else (m, k))), whole(2, k, n)) for m, k, n in sizes
    ]
    found = poptorch.inferenceModel(matmuls)(pairs)
    torch.testing.assert_close(found, matmuls(pairs), rtol=0, atol=0)


@pytest.mark.usefixtures("_threads")
def test_flat_matmuls_with_biases_are_exact_whoever_does_their_parts():
    sizes = [(1, 700, 1003), (7, 330, 517), (13, 2000, 136), (5, 1050, 7), (3, 40, 16)]
    sizes += [(2, 333, 261), (3, 900, 135)]
    layers = [torch.nn.Linear(depth, columns) for _, depth, columns in sizes]
    model = Each(layers)
    for weight in model.parameters():
        weight.data = whole(*weight.shape)
    scorer = poptorch.inferenceModel(model)
    for _ in range(30):
        inputs = [whole(rows, depth) for rows, depth, _ in sizes]
        torch.testing.assert_close(scorer(inputs), model(inputs), rtol=0, atol=0)


@pytest.mark.usefixtures("_threads")
def test_shared_matmuls_round_alike_in_every_run():
    net = torch.nn.Sequential(torch.nn.Linear(600, 900), torch.nn.Tanh(), torch.nn.Linear(900, 300))
    scorer, x = poptorch.inferenceModel(net), torch.randn(6, 600)
    first = scorer(x)
    torch.testing.assert_close(first, net(x))
    assert all(torch.equal(scorer(x), first) for _ in range(200))


def test_matrices_whose_batch_is_innermost_in_memory():
    def function(left, right):
        left = left.permute(2, 0, 1)
        return left @ right, left.mT @ right

    inputs = torch.randint(-4, 5, (26, 26, 64)).float(), torch.randint(-4, 5, (64, 26, 9)).float()
    assert_close(poptorch.inferenceModel(function)(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(2050, 70), (70, 2050)], ids=["tall", "wide"])
def test_a_large_narrow_matmul_with_a_bias_is_exact_on_whole_numbers(rows, columns):
    x, weight, bias = (
        torch.randint(-4, 5, shape).float() for shape in [(rows, 130), (columns, 130), (columns,)]
    )
    assert_infers_as_eager(lambda *each: F.linear(*each).relu(), x, weight, bias, rtol=0, atol=0)
