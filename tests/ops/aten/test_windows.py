"""A window costs no more than the part of it that lies on the input."""

import random

import pytest
import torch
from torch.nn import functional

import poptorch_like as poptorch
from tests.sweep.compare import Call, Status, compare

HUGE = 1 << 20
"""Padded out in two dimensions, such a window would need terabytes."""

CASES = {
    "average": lambda x: functional.avg_pool2d(x, HUGE, ceil_mode=True),
    "average-padded": lambda x: functional.avg_pool2d(x, 2001, 1, 1000, count_include_pad=False),
    "average-far-apart": lambda x: functional.avg_pool2d(x, 2000, 1003, 1000, ceil_mode=True),
    "average-3d": lambda x: functional.avg_pool3d(x[None], (2, 7, 6), (1, 4, 9), 1, True),
    "max": lambda x: functional.max_pool2d_with_indices(x, HUGE, ceil_mode=True),
    "max-one-axis": lambda x: functional.max_pool2d(x, (2001, 2), (2, 1), (1000, 0)),
    "max-dilated": lambda x: functional.max_pool2d(x, 2, 2 * HUGE, 0, HUGE, ceil_mode=True),
    "conv-dilated": lambda x: functional.conv2d(x, x[..., :3, :3], None, 1, HUGE, HUGE),
    "conv-strided": lambda x: functional.conv2d(x, x[..., :3, :3], None, HUGE, HUGE + 1),
    "conv-transposed": lambda x: functional.conv_transpose2d(
        x, x[..., :3, :3], None, 1, HUGE, dilation=HUGE
    ),
    "unfold": lambda x: functional.unfold(x, 3, HUGE, HUGE),
    "replicate": lambda x: functional.pad(x[0], (40, -2), "replicate"),
    "slice": lambda x: x[..., ::HUGE, 1::HUGE],
}


@pytest.mark.parametrize("function", CASES.values(), ids=list(CASES))
def test_a_window_far_larger_than_the_input_follows_eager_in_little_memory(function):
    x = torch.randn(2, 2, 7, 6, requires_grad=True)
    with torch.backends.mkldnn.flags(enabled=False):
        outcome = compare(function, (x,), backward=True)
    assert outcome.status == Status.PASS, outcome.detail
    compiled = poptorch.inferenceModel(Call(function, (x,), {}, backward=True))
    compiled(x.detach())
    assert compiled._latest.programs["forward"].activation_bytes < 300 * x.nbytes


def random_layer(draw):
    k, s, d = (tuple(draw(1, most) for _ in range(2)) for most in (9, 5, 3))
    p, half = (draw(0, 12), draw(0, 3)), tuple(draw(0, n // 2) for n in k)
    weight, ceil = torch.randn(2, 2, *k), bool(draw(0, 1))
    amounts = [draw(-4, 6) for _ in range(4)]
    return [
        lambda x: functional.avg_pool2d(x, k, s, half, ceil, bool(s[0] % 2)),
        lambda x: functional.max_pool2d(x, k, s, half, (1, d[1]), ceil),
        lambda x: functional.conv2d(x, weight * x.mean(), None, s, p, d),
        lambda x: functional.conv_transpose2d(
            x, weight * x.mean(), None, s, p, (s[0] - 1, 0), 1, d
        ),
        lambda x: functional.fold(functional.unfold(x, k, d, p, s) ** 2, x.shape[2:], k, d, p, s),
        lambda x: functional.pad(x, amounts, "replicate"),
    ][draw(0, 5)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_random_windows_that_hang_over_small_maps(seed, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    draw, seen = random.Random(seed).randint, []
    for _ in range(25):
        x = torch.randn(2, 2, draw(1, 6), draw(1, 6), requires_grad=True)
        seen.append(compare(random_layer(draw), (x,), backward=True))
    assert max(seen).status == Status.PASS, max(seen).detail


@pytest.mark.parametrize("name", ["average", "conv-dilated"])
def test_the_size_of_the_map_may_vary(name):
    compiled = poptorch.inferenceModel(CASES[name])
    for size in (7, 6, 5, 4):
        x = torch.randn(2, 2, size, 6)
        with torch.backends.mkldnn.flags(enabled=False):
            torch.testing.assert_close(compiled(x), CASES[name](x))
    assert len(compiled._traces.entries) == 2


def test_work_that_cannot_fit_is_refused_when_compiling_with_its_operator_and_line():
    def distances(x):
        return x @ x.T

    with pytest.raises(poptorch.RecoverableError, match=r"(?s)GiB.*MatMul.*return x @ x\.T"):
        poptorch.inferenceModel(distances).compile(torch.randn(2 * HUGE, 2))
