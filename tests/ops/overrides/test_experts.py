"""Routed experts follow eager PyTorch, and multiply only their own rows."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager
from tests.sweep.compare import Call

grouped_mm = torch._grouped_mm


def by_loop(rows, experts, ends):
    starts = [0, *ends.tolist()]
    parts = [rows[a:b] @ w for a, b, w in zip(starts, starts[1:], experts, strict=False)]
    return torch.cat([*parts, rows.new_zeros(len(rows) - starts[-1], experts.shape[2])])


@pytest.mark.parametrize("fusion", ["never", "always"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_groups_of_any_size_and_their_gradients(fusion, dtype, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)

    def layers(multiply):
        return lambda x, up, down, ends: multiply(multiply(x, up.mT, ends).tanh(), down, ends)

    shapes = (300, 19), (4, 203, 19), (4, 203, 5)
    tensors = [(torch.randn(shape, dtype=dtype) / 8).requires_grad_() for shape in shapes]
    ours, eager = (
        Call(layers(each), (*tensors, torch.zeros(4)), {}, True) for each in (grouped_mm, by_loop)
    )
    compiled = poptorch.inferenceModel(ours)
    for sizes in ([75] * 4, [0, 300, 0, 0], [1, 140, 17, 142], [3, 0, 76, 2], [0] * 4):
        arguments = [*(x.detach() for x in tensors), torch.tensor(sizes).cumsum(0).int()]
        assert_close(compiled(*arguments), eager(*arguments))
    with pytest.raises(poptorch.Error, match="must ascend"):
        compiled(*arguments[:3], torch.tensor([5, 2, 900, 300]).int())


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_half_precision_and_groups_of_the_inner_dimension(fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)

    def both(x, experts, ends):
        return grouped_mm(x, experts, ends), grouped_mm(x.T, x.cos(), ends)

    x, experts = torch.randn(16, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16()
    ends = torch.tensor([8, 8, 16]).int()
    assert_close(poptorch.inferenceModel(both)(x, experts, ends), both(x, experts, ends))


class Mixture(nn.Module):
    def __init__(self, experts, width=8):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.weights = nn.Parameter(torch.randn(experts, width, width) / width)

    def forward(self, x):
        share, chosen = self.router(x).softmax(1).max(1)
        order = chosen.argsort()
        ends = chosen.bincount(minlength=len(self.weights)).cumsum(0).int()
        return grouped_mm(x[order], self.weights.mT, ends)[order.argsort()] * share[:, None]


def test_a_mixture_trains_on_batches_that_vary():
    batches = [tuple(torch.randn(2, rows, 8)) for rows in (12, 30, 2, 17)]
    assert len(assert_trains_as_eager(Loss(Mixture(5)), batches)._traces.entries) == 2


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_memory_does_not_grow_with_the_rows_times_the_experts(fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    rows, ends = torch.randn(4096, 64), torch.arange(1, 65).int() * 64
    compiled = poptorch.inferenceModel(lambda *arguments: grouped_mm(*arguments))
    compiled(rows, torch.randn(64, 64, 64), ends)
    assert compiled._latest.programs["forward"].activation_bytes < 8 * rows.nbytes
