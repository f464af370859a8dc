"""A write to a half weight reaches its float32 master."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import amp
from tests.oracle import Loss

WRITES = {
    "init": lambda weight: nn.init.zeros_(weight[0]),
    "data": lambda weight: weight.data[0].zero_(),
    "numpy": lambda weight: weight.detach().numpy()[0].fill(0),
    "new data": lambda weight: setattr(weight, "data", weight.data * torch.eye(2).half()[1:].t()),
}


def under_o2(compiled):
    """A function that steps without changing anything, a half weight, and its master."""
    model, data = Loss(nn.Linear(4, 2)), (torch.randn(3, 4), torch.randn(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=1.0, verbosity=0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)

    def eager_step(*data):
        with amp.scale_loss(model(*data)[-1], optimizer) as loss:
            loss.backward()
        optimizer.step()

    step = trainer if compiled else eager_step
    return lambda: step(*data), next(model.parameters()), next(amp.master_params(optimizer))


@pytest.mark.parametrize("way", ["compiled", "device copies", "eager"])
@pytest.mark.parametrize(("write", "steps_before"), [("init", 0), *((name, 2) for name in WRITES)])
def test_the_written_elements_alone_reach_the_master(write, steps_before, way, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", str(int(way == "device copies")))
    step, weight, master = under_o2(compiled=way != "eager")
    expected = master.detach().clone()
    for _ in range(steps_before):
        step()
    WRITES[write](weight)
    expected[0] = 0
    step()
    assert_close((master, weight), (expected, expected.half()), rtol=0, atol=0)


@pytest.mark.parametrize("reads_weight", [False, True])
def test_a_write_to_the_master_is_kept(reads_weight):
    step, weight, master = under_o2(compiled=True)
    step()
    (master.detach() if reads_weight else master.data).fill_(3)
    if reads_weight:
        weight.detach().numpy()
    step()
    assert_close(weight, torch.full_like(weight, 3))
