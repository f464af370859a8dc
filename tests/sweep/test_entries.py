"""A seeded part of the sweep, and proof that the sweep can tell right from wrong."""

import pytest
import torch

import poptorch_like as poptorch
from tests.sweep.compare import Status, compare
from tests.sweep.entries import DTYPES, run_entry
from tests.sweep.selection import seeded_part

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("name", "dtype"),
    [case for dtype in DTYPES for case in seeded_part(dtype, 120 if dtype == "float32" else 25)],
)
def test_entry_follows_eager(name, dtype):
    outcome = run_entry(name, dtype, limit=2)
    assert outcome.status <= Status.PASS, outcome.detail


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("linalg.inv", "factorisations"),
        ("special.bessel_j0", "exotic special functions"),
        ("item", "reads a tensor's value"),
    ],
)
def test_what_is_left_out_is_refused_with_the_reason(name, reason):
    outcome = run_entry(name, "float32", limit=4)
    assert outcome.status == Status.REFUSED and reason in outcome.detail


def two_faced(eager, compiled):
    return lambda x: (compiled if poptorch.isRunningOnIpu() else eager)(x)


@pytest.mark.parametrize(
    ("eager", "compiled"),
    [
        pytest.param(torch.sin, lambda x: x.sin() * 1.001, id="value"),
        pytest.param(torch.sin, lambda x: x.sin().double(), id="dtype"),
        pytest.param(torch.sin, lambda x: x.sin().detach() + x * 0, id="gradient"),
        pytest.param(torch.randn_like, lambda x: torch.randn_like(x) * 1.1, id="distribution"),
    ],
)
def test_a_wrong_result_is_seen(eager, compiled):
    x = torch.randn(500, requires_grad=True)
    assert compare(two_faced(eager, compiled), (x,), backward=True).status == Status.WRONG
