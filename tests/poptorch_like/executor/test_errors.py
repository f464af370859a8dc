"""An error says what, where and what to try, and leaves the model and the wrapper whole."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import Options
from tests.models import normed
from tests.oracle import eager_step

pytestmark = pytest.mark.usefixtures("memory")


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = normed().net

    def forward(self, x, labels, fault=None):
        scores = self.net(x)
        if fault == "no loss":
            return scores.square()
        if fault == "op":
            scores = scores + torch.special.airy_ai(scores.detach())
        if fault == "branch" and scores.sum() > 0:
            scores = -scores
        return nn.functional.cross_entropy(scores, labels)


def data(rows=8):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


class Run:
    """A trainer with two iterations of four rows, beside an eager twin."""

    def __init__(self):
        self.model = Faulty()
        self.twin = copy.deepcopy(self.model)
        self.ours, self.theirs = (torch.optim.Adam(m.parameters()) for m in (self.model, self.twin))
        options = poptorch.Options().deviceIterations(2)
        self.trainer = poptorch.trainingModel(self.model, options, self.ours)
        self.assert_goes_on()

    def assert_whole(self):
        assert_close(self.model.state_dict(), self.twin.state_dict())
        assert_close(self.ours.state_dict()["state"], self.theirs.state_dict()["state"])

    def assert_goes_on(self):
        x, labels = data()
        eager_step(self.twin, self.theirs, x[:4], labels[:4])
        assert_close(self.trainer(x, labels), eager_step(self.twin, self.theirs, x[4:], labels[4:]))
        self.assert_whole()


def test_errors_at_compile_time():
    run = Run()
    cases = [
        (poptorch.Error, (*data(), "no loss"), "Couldn't find a loss.*forward.*identity_loss"),
        (poptorch.UnsupportedOpError, (*data(), "op"), r"airy_ai.*test_errors\.py:\d+.*Try"),
        (poptorch.Error, (*data(), "branch"), r"value.*test_errors\.py:\d+.*sum\(\) > 0.*where"),
        (AssertionError, data(9), r"Invalid batch dimension.* x .*Iterations\(2\).*DataLoader"),
    ]
    for error, args, text in cases:
        with pytest.raises(error, match=f"(?s){text}"):
            run.trainer(*args)
        run.assert_whole()
        run.assert_goes_on()


def test_a_label_out_of_range_stops_at_the_last_whole_update():
    run = Run()
    for row, label in ((0, 3), (7, -1)):
        x, labels = data()
        labels[row] = label
        with pytest.raises(IndexError, match=r"(?s)range.*test_errors\.py:\d+.*cross_entropy") as e:
            run.trainer(x, labels)
        assert isinstance(e.value, poptorch.Error)
        assert "test_errors.py" in e.value.location
        if row >= 4:
            eager_step(run.twin, run.theirs, x[:4], labels[:4])
        run.assert_whole()
        run.assert_goes_on()


@pytest.mark.parametrize(
    "fault",
    [lambda x: x / x, lambda x: 1 / x, lambda x: x * torch.inf, lambda x: (100 - x).exp()],
    ids=["0/0", "x/0", "0*inf", "overflow"],
)
def test_each_kind_of_floating_point_exception(fault):
    options = Options()
    options.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="Floating point exception"):
        poptorch.inferenceModel(fault, options)(torch.zeros(2))
