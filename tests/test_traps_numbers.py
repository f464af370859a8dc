"""Faults that compilers of whole training steps tend to have: in arithmetic and random draws."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch


def run(function, *inputs):
    return poptorch.inferenceModel(function)(*inputs)


def gradients(function, *inputs):
    """The gradients of the result's sum, as one training step shows them."""

    class Model(nn.Module):
        def forward(self):
            y = function(*self.inputs)
            return y, poptorch.identity_loss(y, "sum")

    model = Model()
    model.inputs = nn.ParameterList(x.clone() for x in inputs)
    result, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))()
    return result, [x - weight.detach() for x, weight in zip(inputs, model.inputs, strict=True)]


def test_integer_division_rounds_as_torch():
    a, b = torch.tensor([9, -9, 9, -9]), torch.tensor([4, 4, -4, -4])
    results = run(lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)), a, b)
    expected = torch.tensor([[2, -3, -3, 2], [1, 3, -3, -1], [2, -2, -2, 2], [1, -1, 1, -1]])
    assert_close(torch.stack(results), expected)
    assert_close(run(lambda a, b: a / b, a, b), torch.tensor([2.25, -2.25, -2.25, 2.25]))


def test_a_fully_masked_attention_row_is_zero():
    mask = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    inputs = [torch.randn(1, 1, 3, 4) for _ in range(3)]

    def attend(*qkv):
        return nn.functional.scaled_dot_product_attention(*qkv, mask)

    result, grads = gradients(attend, *inputs)
    expected = attend(*(x.requires_grad_() for x in inputs))
    assert result[0, 0, 1].tolist() == [0] * 4
    assert_close((result, grads), (expected, torch.autograd.grad(expected.sum(), inputs)))


def test_a_float_scalar_makes_an_integer_tensor_float():
    results = run(lambda mask: (1.0 - mask, 1 - mask, mask * 0.5), torch.tensor([1, 0, 0, 1]))
    assert_close(results, [*map(torch.tensor, ([0.0, 1, 1, 0], [0, 1, 1, 0], [0.5, 0, 0, 0.5]))])


def test_ties_share_the_gradient_as_in_torch():
    a, b = torch.tensor([2.0, 5, 5]), torch.tensor([2.0, 5, 7])
    assert [g.tolist() for g in gradients(torch.maximum, a, b)[1]] == [[0.5, 0.5, 0], [0.5, 0.5, 1]]
    assert gradients(torch.amax, a)[1][0].tolist() == [0, 0.5, 0.5]
    assert gradients(lambda a: a.max(0).values, a)[1][0].tolist() == [0, 1, 0]


def test_sigmoid_keeps_small_values():
    x = torch.tensor([-30.0, -19, -14])
    assert_close(run(lambda x: x.sigmoid().log(), x), x, rtol=1e-3, atol=0)


def test_no_two_masks_are_alike():
    class Twice(nn.Dropout):
        def forward(self, x):
            return super().forward(x), super().forward(x)

    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    runner = poptorch.inferenceModel(Twice(), options)
    masks = torch.cat([*runner(torch.ones(4, 256)), *runner(torch.ones(4, 256))])
    assert len(masks.unique(dim=0)) == 16
    assert masks.unique().tolist() == [0, 2]


def test_backward_uses_the_forward_mask():
    masked, (grad,) = gradients(nn.Dropout(), torch.ones(256))
    assert masked.unique().tolist() == [0, 2] and torch.equal(grad, masked)


def test_the_seed_decides_the_masks():
    first, same, other = (
        poptorch.inferenceModel(nn.Dropout(), poptorch.Options().randomSeed(seed))(torch.ones(256))
        for seed in (5, 5, 6)
    )
    assert torch.equal(first, same) and not torch.equal(first, other)


def test_a_restored_random_state_gives_the_next_masks():
    unbroken, resumed = (poptorch.inferenceModel(nn.Dropout()) for _ in range(2))
    x = torch.ones(256)
    unbroken(x)
    resumed.compile(x)
    resumed.rng_state = unbroken.rng_state
    for _ in range(2):
        assert torch.equal(resumed(x), unbroken(x))


def test_a_python_draw_is_not_frozen_in_silence():
    scorer = poptorch.inferenceModel(lambda x: x + random.random())
    assert scorer(torch.ones(1)) != scorer(torch.ones(1))


@pytest.mark.parametrize(
    "read", [lambda x: x if x.sum() > 0 else -x, lambda x: x / x.abs().max().item()]
)
def test_a_tensor_read_by_python_is_not_frozen(read):
    runner = poptorch.inferenceModel(read)
    for x in ([1.0, 2.0], [-4.0, 1.0]):
        with pytest.raises(poptorch.Error, match="reads a tensor's value"):
            runner(torch.tensor(x))
