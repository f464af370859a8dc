"""bfloat16 matmuls and convolutions sum in float32, with the processor's instruction or without."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cpu import pairs
from tests.compiler.graphs import graph_of, ops


def whole(*shape):
    return torch.randint(-4, 5, shape).bfloat16()


def assert_rounded_once(function, *calls):
    scorer = poptorch.inferenceModel(function)
    for inputs in calls:
        exact = function(*(x.float() for x in inputs))
        assert_close(scorer(*inputs), [x.bfloat16() for x in exact], rtol=0, atol=0)


def with_gradients(function):
    def both(x, weight):
        inputs = [each.detach().requires_grad_() for each in (x, weight)]
        y = function(*inputs)
        grad = (torch.arange(y.numel()) % 5).view(y.shape).to(y.dtype)
        return [y.detach(), *torch.autograd.grad(y, inputs, grad)]

    return both


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1), (torch.float16, 0)])
def test_only_bfloat16_is_paired(dtype, count):
    def build(g, a, b):
        return g.matmul(g.cast(a, torch.float32), g.transpose(g.cast(b, torch.float32), (1, 0)))

    graph = pairs.pair_matmuls(graph_of(build, dtype, a=(2, 9), b=(3, 9)))
    assert (ops(graph)["PairMatMul"], ops(graph)["MatMul"]) == (count, 1 - count)


@pytest.mark.parametrize(
    "sizes", [(1, 8, 9), (13, 33, 70), (96, 2112, 40), (203, 46, 192), (21, 46, 16)], ids=str
)
def test_matmuls_of_whole_numbers(sizes):
    rows, depth, columns = sizes
    assert_rounded_once(with_gradients(F.linear), (whole(rows, depth), whole(columns, depth)))


def test_a_depth_that_varies_and_a_matrix_that_a_batch_shares():
    calls = [(whole(3, 10, depth), whole(1, depth, 12)) for depth in (16, 18, 9, 64, 2)]
    assert_rounded_once(lambda a, b: [a @ b], *calls)


@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [
        (lambda x, w: F.conv2d(x, w, padding=1), [(4, 64, 5, 6), (24, 64, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, stride=2, groups=2), [(3, 20, 7, 7), (16, 10, 3, 2)]),
        (lambda x, w: F.conv1d(x, w, groups=16), [(2, 16, 9), (16, 1, 3)]),
        (lambda x, w: F.conv_transpose1d(x, w, stride=2), [(2, 9, 5), (9, 12, 3)]),
    ],
    ids=["plain", "grouped", "depthwise", "transposed"],
)
def test_convolutions_of_whole_numbers(convolve, shapes):
    assert_rounded_once(with_gradients(convolve), [whole(*shape) for shape in shapes])


@pytest.mark.parametrize("widths", [(64, 200), (19, 5)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_groups_of_whole_numbers_that_start_at_any_row(widths, transposed):
    def by_loop(x, experts, ends):
        parts = x.tensor_split(ends[:-1].tolist())
        return torch.cat([part @ expert for part, expert in zip(parts, experts, strict=True)])

    def gradients(multiply, x, experts, ends):
        return with_gradients(lambda a, b: multiply(a, b.mT if transposed else b, ends))(x, experts)

    x, experts = whole(1200, widths[0]), whole(3, *(widths[::-1] if transposed else widths))
    scorer = poptorch.inferenceModel(lambda *inputs: gradients(torch._grouped_mm, *inputs))
    for sizes in ([400] * 3, [1, 1198, 1], [513, 0, 687]):
        ends = torch.tensor(sizes).cumsum(0).int()
        exact = gradients(by_loop, x.float(), experts.float(), ends)
        assert_close(scorer(x, experts, ends), [y.bfloat16() for y in exact], rtol=0, atol=0)
