"""What is computed before a `cond`, for a branch that is not taken, leaves no mark either."""

import itertools

import pytest
import torch

import poptorch_like as poptorch
from poptorch_like import cond
from tests.models import Custom
from tests.oracle import assert_trains_as_eager


def infinite_slope(y):
    return (y * 0).sqrt()


def as_an_input(a, b, y):
    return cond(a, torch.neg, [infinite_slope(y)], torch.sin, [y])[0]


def as_an_outer_tensor(a, b, y):
    risky = infinite_slope(y)
    return cond(~a, lambda: y, [], lambda: risky, [])[0]


def for_two_branches(a, b, y):
    risky = infinite_slope(y)
    return sum(cond(a, lambda: risky, [], torch.sin, [y]) + cond(b, lambda: risky, [], abs, [y]))


def through_a_chain(a, b, y):
    (risky,) = cond(b, infinite_slope, [y], torch.sin, [y])
    return cond(a, lambda: risky, [], torch.cos, [y])[0]


def swapped_in_a_loop(a, b, y):
    def swap(p, q):
        return cond(a, lambda: (q, p), [], lambda: (p, q), [])

    return poptorch.for_loop(25, swap, [y, infinite_slope(y)])[0]


@pytest.mark.parametrize(
    "body", [as_an_input, as_an_outer_tensor, for_two_branches, through_a_chain, swapped_in_a_loop]
)
def test_nan_reaches_the_gradients_only_where_it_does_in_eager(body):
    model = Custom(lambda self, a, b, x: poptorch.identity_loss(body(a, b, self.fc(x)), "sum"))
    model.fc.bias.requires_grad_(False)
    options = poptorch.Options().anchorTensor("gradient", "Gradient___fc.weight")
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0))
    x, start = torch.randn(2, 4), model.fc.weight.detach().clone()
    for choices in itertools.product(torch.tensor([False, True]), repeat=2):
        (expected,) = torch.autograd.grad(model(*choices, x), model.fc.weight)
        trainer(*choices, x)
        torch.testing.assert_close(trainer.getAnchoredTensor("gradient"), expected, equal_nan=True)
        model.fc.load_state_dict({"weight": start}, strict=False)


def test_an_index_check_before_the_branch_is_still_made():
    def body(self, taken, x, index):
        picked = self.fc(x)[index]
        return poptorch.identity_loss(cond(taken, torch.sum, [picked], torch.sum, [x])[0], "sum")

    yes, x, index = torch.tensor(True), torch.randn(2, 4), torch.tensor([1])
    trainer = assert_trains_as_eager(Custom(body), [(yes, x, index)])
    with pytest.raises(IndexError):
        trainer(~yes, x, index + 1)
