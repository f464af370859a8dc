"""What a loop needs of the wrapper: functions, scalars, the gradients' norm, and a warning."""

import copy
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

import poptorch_like as poptorch
import poptorch_like.functional as cf
from tests.oracle import Loss, eager_step, sgd


def pair():
    return torch.randn(8, 3), torch.randn(8, 2)


def loss_function(body, head):
    return lambda x, y: mse_loss(head(body(x)), y)


@pytest.mark.usefixtures("memory")
def test_a_function_trains_what_its_optimizer_holds_and_follows_its_modules():
    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
    parts = nn.ModuleList([body, nn.Linear(4, 2)])
    reference = copy.deepcopy(parts)
    trainer = poptorch.trainingModel(loss_function(*parts), optimizer=sgd(body.parameters()))
    theirs = sgd(reference[0].parameters())
    for mode in (True, True, False, True):
        parts.train(mode)
        reference.train(mode)
        data = pair()
        assert_close(trainer(*data), eager_step(loss_function(*reference), theirs, *data))
        assert_close(parts.state_dict(), reference.state_dict())


def test_a_method_trains_its_module():
    class Task(nn.Linear):
        def training_step(self, x, y):
            return mse_loss(self(x), y)

    model, data = Task(3, 2), pair()
    reference = copy.deepcopy(model)
    poptorch.trainingModel(model.training_step)(*data)
    eager_step(reference.training_step, torch.optim.SGD(reference.parameters(), 0.01), *data)
    assert_close(model.state_dict(), reference.state_dict())


def test_a_function_needs_an_optimizer_and_has_no_state_dict(tmp_path):
    layer = nn.Linear(3, 2)
    function = loss_function(layer, torch.tanh)
    with pytest.raises(poptorch.Error, match="Pass an optimizer"):
        poptorch.trainingModel(function)
    trainer = poptorch.trainingModel(function, optimizer=sgd(layer.parameters()))
    trainer(*pair())
    for use in (
        trainer.state_dict,
        lambda: trainer.load_state_dict({}),
        lambda: trainer.save(tmp_path),
    ):
        with pytest.raises(poptorch.Error, match="modules that the function uses"):
            use()


class Tokens(nn.Linear):
    def forward(self, num_items_in_batch, x, labels):
        return cross_entropy(super().forward(x), labels, reduction="sum") / num_items_in_batch


def tokens(rows):
    labels = torch.randint(4, (rows,)).where(torch.arange(rows) % 3 > 0, -100)
    return (labels >= 0).sum(), torch.randn(rows, 3), labels


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_scalar_goes_whole_to_each_micro_batch(replicas, tmp_path):
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1"]).replicationFactor(replicas)
    options.Training.gradientAccumulation(4 // replicas)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    model = Tokens(3, 4)
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    theirs = sgd(reference.parameters())
    for rows in (8, 8, 12, 16, 6, 8):  # Six rows are a short batch.
        data = tokens(rows)
        trainer(*data)
        eager_step(reference, theirs, *data)
        assert_close(model.state_dict(), reference.state_dict())
    trainer.exportStep(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    assert session.get_inputs()[0].shape == []


def test_repeated_inference_gets_each_calls_scalar():
    scaled = poptorch.inferenceModel(torch.mul, poptorch.Options().deviceIterations(3))
    for factor in torch.randn(4):
        x = torch.randn(6)
        assert_close(scaled(x, factor.clone()), x * factor)


def test_a_shared_scalar_cannot_be_written():
    options = poptorch.Options().deviceIterations(2)
    counting, count = poptorch.inferenceModel(lambda x, n: x * n.add_(1), options), torch.ones(())
    with pytest.raises(poptorch.Error, match="writes to n, a 0-d tensor"):
        counting(torch.ones(2), count)
    assert count == 1


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("way", ["recorded", "max_grad_norm", "clipping", "own step"])
def test_the_gradient_norm_is_that_of_the_last_update_before_clipping(way):
    model, options = Loss(nn.Linear(3, 2)), poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(2).recordGradientNorm(way in ("recorded", "own step"))
    reference = copy.deepcopy(model)
    limit = 0.1 if way in ("max_grad_norm", "clipping") else torch.inf
    own_limit = limit if way == "max_grad_norm" else None
    optimizer = poptorch.optim.SGD(model.parameters(), 0.1, loss_scaling=8, max_grad_norm=own_limit)
    trainer = poptorch.trainingModel(model, options, optimizer)
    if way == "clipping":
        cf.apply_gradient_clipping(trainer, "norm", limit)
    if way == "own step":
        optimizer.register_step_post_hook(lambda *_: None)
    theirs = torch.optim.SGD(reference.parameters(), 0.1)
    for x, y in (pair(), pair()):
        trainer(x, y)
        for part in zip(x.chunk(2), y.chunk(2), strict=True):
            theirs.zero_grad()
            reference(*part)[1].backward()
            norm = nn.utils.clip_grad_norm_(reference.parameters(), limit)
            theirs.step()
        assert trainer.gradientNorm() == pytest.approx(norm.item(), rel=1e-5)


def test_a_gradient_norm_that_is_not_there_is_an_error():
    trainer = poptorch.trainingModel(Loss(nn.Linear(3, 2)))
    trainer(*pair())
    with pytest.raises(poptorch.Error, match="recordGradientNorm"):
        trainer.gradientNorm()
    cf.apply_gradient_clipping(trainer, "norm", 1.0)
    trainer.compile(*pair())
    with pytest.raises(poptorch.Error, match="no update yet"):
        trainer.gradientNorm()


def test_a_leftover_step_warns_once_and_leaves_the_update_compiled():
    model = Loss(nn.Linear(3, 2))
    optimizer = sgd(model.parameters())
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(*pair())
        eager_step(model, optimizer, *pair())
        optimizer.zero_grad()
        optimizer.step(lambda: model(*pair())[1].backward())
        assert not caught
        for _ in range(3):
            optimizer.zero_grad()
            trainer(*pair())
            optimizer.step()
    assert ["neither does any clipping" in str(each.message) for each in caught] == [True]
    assert "own step" not in trainer.summary()
