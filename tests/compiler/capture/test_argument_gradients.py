"""A parameter that is passed as an argument, or that one is computed from, is trained."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from tests.models import Custom
from tests.oracle import assert_trains_as_eager, eager_step, sgd
from tests.twins import Holder, follows_eager

TARGET = torch.arange(8.0).view(4, 2)


def decoder(forward=lambda m, code: functional.mse_loss(m.layer(code), TARGET)):
    torch.manual_seed(0)
    return Holder(forward, layer=nn.Linear(3, 2), codes=nn.Parameter(torch.randn(4, 3)))


CALLS = {
    "itself": [lambda m: (m.codes,)] * 2,
    "rows": [lambda m, i=i: (m.codes[i : i + 2].repeat(2, 1),) for i in range(3)],
    "view": [lambda m: (m.codes[1].expand(4, 3),), lambda m: (m.codes[2].expand(4, 3),)],
    "also used inside": [lambda m: (m.codes[[0, 0, 3, 1]].tanh() * m.layer.weight[0],)] * 2,
    "at times": [lambda m: (m.codes,), lambda m: (m.codes.detach(),), lambda m: (m.codes,)],
}


@pytest.mark.parametrize("device_copies", "01")
@pytest.mark.parametrize("name", CALLS)
def test_the_gradient_reaches_the_parameter(name, device_copies, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    follows_eager(decoder, *CALLS[name], training=True)


def test_such_an_argument_may_be_written():
    def make():
        return decoder(lambda m, code: functional.mse_loss(m.layer(code.relu_()), TARGET))

    follows_eager(make, *[lambda m: (m.codes * 2,)] * 2, training=True)


def test_an_input_is_optimized_for_a_frozen_model():
    model = decoder().requires_grad_(False)
    ours, theirs = (torch.ones(4, 3, requires_grad=True) for _ in range(2))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.Adam([ours], lr=0.1))
    optimizer = torch.optim.Adam([theirs], lr=0.1)
    for _ in range(3):
        trainer(ours)
        optimizer.zero_grad()
        model(theirs).backward()
        optimizer.step()
    assert_close(ours, theirs)


def test_several_micro_batches_are_refused():
    model = decoder(lambda m, code: m.layer(code).square().mean())
    trainer = poptorch.trainingModel(model, poptorch.Options().deviceIterations(2))
    with pytest.raises(poptorch.Error, match="computed from the trained parameter codes"):
        trainer(model.codes)


def checkpointed(model, x):
    return checkpoint(model.fc, x, use_reentrant=True).pow(2).mean()


def slope(model, x):
    (gradient,) = torch.autograd.grad(model.fc(x).tanh().sum(), x, create_graph=True)
    return gradient.pow(2).mean()


@pytest.mark.parametrize("body", [checkpointed, slope])
@pytest.mark.parametrize("history", [lambda x: x, torch.sin], ids=["leaf", "computed"])
def test_an_argument_keeps_requiring_a_gradient(body, history):
    batches = [(history(torch.randn(rows, 4, requires_grad=True)),) for rows in (2, 2, 3, 4)]
    assert_trains_as_eager(Custom(body), batches)


def test_inference_sees_whether_an_argument_requires_a_gradient():
    scorer = poptorch.inferenceModel(lambda x: x + x.requires_grad)
    for flag in (False, False, False, True, True, True, False):
        assert scorer(torch.zeros(1, requires_grad=flag)).item() == flag


def test_the_arguments_of_a_short_batch_keep_requiring_gradients():
    model = Custom(slope)
    twin = copy.deepcopy(model)
    options = poptorch.Options().deviceIterations(2)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    optimizer = sgd(twin.parameters())
    for x in (torch.randn(rows, 4, requires_grad=True) for rows in (8, 7)):
        losses = [eager_step(twin, optimizer, part) for part in x.split(4)]
        assert_close(trainer(x), losses[-1])
    assert_close(model.state_dict(), twin.state_dict())


def test_the_arguments_of_an_export_keep_requiring_gradients(tmp_path):
    model, x = Custom(slope), torch.randn(2, 4, requires_grad=True)
    trainer, expected = poptorch.trainingModel(model), model(x)
    trainer.compileAndExport(tmp_path / "file", x, export_model=False)
    assert_close(trainer(x), expected)
