"""Draws that OpInfo lacks, or samples too thinly to judge."""

import pytest
import torch
from torch import distributions
from torch.nn import functional as F

import poptorch_like as poptorch
from tests.sweep.compare import Call, Status, compare

DRAWS = {
    "randperm": lambda x: torch.randperm(len(x)),
    "randint-wide": lambda x: torch.randint(-(2**62), 2**62 + 5, x.shape),
    "randint-parity": lambda x: torch.randint(2, x.shape),
    "random_": lambda x: x.to(torch.int8).random_(),
    "random_-range": lambda x: x.detach().clone().random_(3, 9),
    "multinomial": lambda x: torch.multinomial(x[::100] * (x[::100] > 1), 3),
    "multinomial-replacement": lambda x: torch.multinomial(x[::100] * (x[::100] < 3), 2000, True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True),
    "rrelu": lambda x: F.rrelu(x - 2, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x.view(-1, 4), hard=True),
    "uniform_-erfinv_": lambda x: torch.empty_like(x).uniform_(-0.9, 0.9).erfinv_(),
    "Normal": lambda x: distributions.Normal(x, x).rsample(),
    "Exponential": lambda x: distributions.Exponential(x).rsample(),
    "Gamma": lambda x: distributions.Gamma(x, 2.0).sample(),
    "Beta": lambda x: distributions.Beta(x, 0.4).sample(),
    "Categorical": lambda x: distributions.Categorical(logits=x.view(-1, 5)).sample(),
}


def compiled(function, x):
    return poptorch.inferenceModel(Call(function, (x,), {}, backward=False))(x)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_eager(name):
    x = torch.linspace(0.2, 4, 1000).requires_grad_()
    outcome = compare(DRAWS[name], (x,), backward=True)
    assert outcome.status == Status.PASS, outcome.detail


def test_randperm_holds_each_number_once():
    (drawn,) = compiled(DRAWS["randperm"], torch.zeros(5000))
    assert torch.equal(drawn.sort().values, torch.arange(5000))


@pytest.mark.parametrize(("samples", "replacement", "too_few"), [(6, False, 5), (3, True, 0)])
def test_multinomial_refuses_too_few_weights(samples, replacement, too_few):
    weights = torch.ones(7)
    with pytest.raises(RuntimeError, match=f"got {too_few} weights"):
        compiled(lambda x: x.multinomial(samples, replacement), weights[:too_few])

    masked = poptorch.inferenceModel(lambda x, mask: x[mask].multinomial(samples, replacement))
    assert set(masked(weights, torch.arange(7) < 6).tolist()) <= set(range(6))
    with pytest.raises(RuntimeError, match=f"got {too_few} weights"):
        masked(weights, torch.arange(7) < too_few)


@pytest.mark.parametrize(
    ("draw", "complaint"),
    [
        (torch.bernoulli, "probabilities"),
        (lambda x: torch.multinomial(x, 1), "not negative"),
        (lambda x: torch.normal(0, x), "std"),
        (lambda x: torch.rand(2, generator=torch.Generator()), "randomSeed"),
    ],
)
def test_bad_parameters_are_refused(draw, complaint):
    with pytest.raises(poptorch.Error, match=complaint):
        compiled(draw, torch.tensor([0.5, -0.5]))
