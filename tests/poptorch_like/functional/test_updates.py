"""Clipping and averaging: eagerly by their formulas, and compiled against that."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import functional as cf
from poptorch_like.apex import amp
from tests.oracle import Loss, eager_step, sgd

CLIPPED = {  # With a threshold of 1, where the gradients have the joint norm 13.
    "norm": ([[3 / 13, -4 / 13], [0, 0]], [0, 12 / 13]),
    "value": ([[1.0, -1], [0, 0]], [0.0, 1]),
    "adaptive": ([[1.2, -1.6], [0, 0]], [0.0, 5]),
}


def with_gradients():
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor([[2, 0], [0, 0]]), "bias": torch.tensor([3, 4])})
    layer.weight.grad, layer.bias.grad = torch.tensor([[3.0, -4], [0, 0]]), torch.tensor([0.0, 12])
    return layer


def under_o2(model):
    return amp.initialize(model, sgd(model.parameters()), opt_level="O2", verbosity=0)[0]


def normed():
    return Loss(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.BatchNorm1d(3)))


@pytest.mark.parametrize("given", [lambda layer: layer, nn.Module.parameters])
@pytest.mark.parametrize("kind", CLIPPED)
def test_clipping(kind, given):
    layer = with_gradients()
    cf.apply_gradient_clipping(given(layer), kind, 1, False)
    assert_close([layer.weight.grad, layer.bias.grad], list(map(torch.tensor, CLIPPED[kind])))


@pytest.mark.parametrize("kind", ["norm", "value", "adaptive"])
def test_a_sparse_gradient_is_clipped_as_a_dense_one(kind):
    weight = torch.randn(5, 2)
    sparse, dense = (
        nn.Embedding(5, 2, sparse=is_sparse, _weight=weight.clone()) for is_sparse in (True, False)
    )
    for table in (sparse, dense):
        table(torch.tensor([1, 1, 3])).sum().backward()
        cf.apply_gradient_clipping(table, kind, 0.1)
    assert sparse.weight.grad.is_sparse
    assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)


def test_compiled_clipping_recompiles_only_for_a_new_type(traces):
    model = Loss(nn.Linear(3, 3))
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for rule in [(kind, threshold) for kind in CLIPPED for threshold in (0.1, 0.1, 0.02)]:
        batch = torch.randn(2, 4, 3)
        cf.apply_gradient_clipping(trainer, *rule)
        trainer(*batch)
        optimizer.zero_grad()
        reference(*batch)[1].backward()
        cf.apply_gradient_clipping(reference, *rule)
        optimizer.step()
        assert_close(model.state_dict(), reference.state_dict())
    assert len(traces) == 3


def test_bad_clipping_changes_nothing():
    layer = with_gradients()
    with pytest.raises(ValueError, match="adaptive"):
        cf.apply_gradient_clipping(layer, "l2", 1)
    with pytest.raises(NotImplementedError, match="fsdp_enabled"):
        cf.apply_gradient_clipping(layer, "norm", 1, True)
    with pytest.raises(TypeError, match="trainingModel"):
        cf.apply_gradient_clipping(poptorch.inferenceModel(layer), "norm", 1)
    assert layer.bias.grad[1] == 12
    with pytest.warns(cf.NoEffectWarning, match="executor"):
        cf.apply_gradient_clipping(nn.Linear(1, 1), "norm", 1)


def filled(value):
    layer = nn.BatchNorm1d(1)
    layer.load_state_dict({k: torch.full_like(v, value) for k, v in layer.state_dict().items()})
    return layer


@pytest.mark.parametrize(
    ("weight", "average", "count"), [(20, 11, 11), (28, 11.8, 11), (10, 10, 10)]
)
def test_the_average_covers_buffers_and_truncates_integers(weight, average, count):
    ema = filled(10)
    cf.compute_ema(filled(weight), ema, 0.9)
    assert [t.item() for t in ema.state_dict().values()] == pytest.approx([average] * 4 + [count])


@pytest.mark.parametrize("halve", [nn.Module.half, under_o2], ids=["half", "O2"])
def test_a_half_average_takes_steps_that_half_would_lose(halve):
    model = halve(nn.Linear(1, 1, bias=False))
    model.load_state_dict({"weight": torch.ones(1, 1)})
    ema = copy.deepcopy(model)
    model.load_state_dict({"weight": torch.full((1, 1), 1.25)})
    for _ in range(200):
        cf.compute_ema(model, ema, 0.999)
    assert ema.weight == torch.tensor(1.25 - 0.25 * 0.999**200).half()


@pytest.mark.parametrize("in_graph", [False, True])
def test_the_average_of_a_constant_is_that_constant(in_graph):
    model = Loss(nn.Linear(3, 3))
    model.register_buffer("positions", torch.cat([torch.arange(2048), torch.tensor([2**31 - 5])]))
    model.register_buffer("seed", torch.tensor(2**62 + 1))
    model.register_buffer("mask", torch.tensor([-torch.inf, torch.finfo().min]))
    trainer = poptorch.trainingModel(model, poptorch.Options().deviceIterations(50))
    ema = copy.deepcopy(model)
    for smoothing in (0.9, 0):
        if in_graph:
            cf.track_ema(trainer, smoothing)
            trainer(*torch.randn(2, 50, 3))
            cf.copy_ema(trainer, ema)
        else:
            cf.compute_ema(trainer, ema, smoothing)
        assert_close([*ema.buffers()], [*model.buffers()], rtol=0, atol=0)


@pytest.mark.parametrize("other", [nn.BatchNorm1d(2), nn.LayerNorm(1)], ids=["shape", "name"])
def test_an_average_of_another_model_is_refused(other):
    ema = filled(10)
    with pytest.raises(ValueError, match="running_mean"):
        cf.compute_ema(other, ema)
    assert ema.weight == 10


def test_the_average_in_the_graph_follows_every_update_and_survives_freezing():
    model = normed()
    reference, expected, found = (copy.deepcopy(model) for _ in range(3))
    options, optimizer = poptorch.Options().deviceIterations(2), sgd(reference.parameters())
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    with pytest.raises(ValueError, match="track_ema"):
        cf.copy_ema(trainer, found)
    for duration, smoothing in [(0, 0.5), (0, 0.75), (1, 0.75)]:
        cf.track_ema(trainer, smoothing)
        cf.freeze_layers(trainer, None, duration)
        cf.freeze_layers(reference, optimizer, duration)
        x, y = torch.randn(2, 2, 8, 3)
        trainer(x.flatten(0, 1), y.flatten(0, 1))
        for batch in zip(x, y, strict=True):
            eager_step(reference, optimizer, *batch)
            cf.compute_ema(reference, expected, smoothing)
    cf.copy_ema(trainer, found)
    # The graph's count truncates once, at the end: 0.5, 1.25, 1.69, 2.27, 2.95, 3.71.
    expected.net[2].num_batches_tracked.fill_(3)
    assert_close(found.state_dict(), expected.state_dict())


def test_the_average_goes_on_after_surgery():
    model, batch = normed(), torch.randn(2, 8, 3)
    trainer = poptorch.trainingModel(model)
    cf.track_ema(trainer, 0)
    trainer(*batch)
    trainer.destroy()
    ema = copy.deepcopy(cf.apply_ghost_batchnorm(model, 4))
    trainer(*batch)
    cf.copy_ema(trainer, ema)
    assert_close(ema.state_dict(), model.state_dict())


def test_an_average_resumes_and_the_host_reads_current_weights():
    trainer, on_host, in_graph = poptorch.trainingModel(normed()), normed(), normed()
    scorer, (x, y) = poptorch.inferenceModel(in_graph.net.eval()), torch.randn(2, 8, 3)
    scorer(x)
    cf.track_ema(trainer, 0.5, start=on_host)
    trainer(x, y)
    cf.compute_ema(trainer, on_host, 0.5)
    cf.copy_ema(trainer, in_graph)
    assert_close(scorer(x), on_host.net.eval()(x))
