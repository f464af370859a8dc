"""Faults that compilers of whole training steps tend to have: in state, inputs and outputs."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd


def batches(count=3, rows=4):
    return [tuple(torch.randn(2, rows, 3)) for _ in range(count)]


def two_layers():
    return Loss(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))


def decaying(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def moved(model, before):
    return {k for k, v in model.state_dict().items() if not torch.equal(v, before[k])}


def test_tied_weights_stay_one_and_step_once():
    net = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    net[1].weight = net[0].weight
    data = [tuple(torch.randint(7, (2, 5))) for _ in range(3)]
    assert_trains_as_eager(Loss(net, nn.CrossEntropyLoss()), data, decaying)
    assert net[1].weight is net[0].weight


def test_no_gradient_is_not_a_zero_gradient():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.uncalled, self.aside = (nn.Linear(3, 3) for _ in range(3))
            self.vector = nn.Parameter(torch.ones(3))

        def forward(self, x, target):
            return self.aside(x), nn.functional.mse_loss(self.used(x) + self.vector * 0, target)

    model = Model()
    before = copy.deepcopy(model.state_dict())
    assert_trains_as_eager(model, batches(), lambda p: torch.optim.AdamW(p, weight_decay=0.5))
    assert moved(model, before) == {"used.weight", "used.bias", "vector"}


def test_only_trainable_weights_in_the_optimizer_move():
    model = two_layers()
    model.net[1].bias.requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    assert_trains_as_eager(model, batches(), lambda parameters: decaying(list(parameters)[2:]))
    assert moved(model, before) == {"net.1.weight"}


@pytest.mark.parametrize("make_optimizer", [sgd, torch.optim.AdamW])
def test_a_schedule_is_followed_without_a_new_trace(make_optimizer):
    model, traces = two_layers(), []
    reference = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda *_: traces.append(1))
    ours, theirs = make_optimizer(model.parameters()), make_optimizer(reference.parameters())
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in (ours, theirs)]
    trainer = poptorch.trainingModel(model, optimizer=ours)
    for batch in batches(8):
        assert_close(trainer(*batch), eager_step(reference, theirs, *batch))
        for schedule in schedules:
            schedule.step()
    assert_close(model.state_dict(), reference.state_dict())
    assert len(traces) == 1


@pytest.mark.parametrize("destroy", [False, True])
def test_a_layer_is_frozen_and_thawed(destroy):
    model = two_layers()
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=decaying(model.parameters()))
    optimizer = decaying(reference.parameters())
    for trainable in (True, False, True):
        for twin in (model, reference):
            twin.net[0].requires_grad_(trainable)
        for batch in batches(2):
            assert_close(trainer(*batch), eager_step(reference, optimizer, *batch))
        assert_close(model.state_dict(), reference.state_dict())
        if destroy:
            trainer.destroy()


def test_a_write_through_a_view_reaches_a_kept_row():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            row = y[1]
            y.view(3, 2)[:, 0].mul_(-3)
            return y, row, poptorch.identity_loss(y.sin() + row, "mean")

    assert_trains_as_eager(Model(3, 3), [(torch.randn(2, 3),) for _ in range(2)])


def test_one_tensor_passed_twice_is_two_inputs():
    runner, (x, y) = poptorch.inferenceModel(lambda a, b: a - 3 * b), torch.randn(2, 4)
    assert_close(runner(x, x), -2 * x)
    assert_close(runner(x, y), x - 3 * y)


def test_strides_and_offsets_are_honoured():
    layer, big = nn.Linear(4, 4), torch.randn(8, 8)
    runner = poptorch.inferenceModel(layer)
    for x in (big[:4, :4].t(), big[::2, ::2], big[0, :4].expand(4, 4), big.view(16, 4)[5:9]):
        assert_close(runner(x), layer(x.contiguous()))


def test_kept_outputs_never_change():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, self.weight, x, poptorch.identity_loss(y.square(), "mean")

    model, x, kept, copies = Model(3, 3), torch.empty(2, 3), [], []
    trainer = poptorch.trainingModel(model)
    for _ in range(3):
        kept.append(trainer(x.normal_()))
        copies.append([output.clone() for output in kept[-1]])
    assert_close(kept, copies, rtol=0, atol=0)
    before, given = copy.deepcopy(model.state_dict()), x.clone()
    for output in kept[-1]:
        output.zero_()
    assert not moved(model, before) and torch.equal(x, given)


def test_a_short_last_batch_keeps_the_state():
    rows = torch.utils.data.TensorDataset(*torch.randn(2, 10, 3))
    assert [len(x) for x, _ in poptorch.DataLoader(poptorch.Options(), rows, 4)] == [4, 4]
    loader = poptorch.DataLoader(poptorch.Options(), rows, 4, drop_last=False)
    assert [len(x) for x, _ in loader] == [4, 4, 2]
    assert_trains_as_eager(two_layers(), [*loader, *loader])


@pytest.mark.parametrize(("momentum", "shares"), [(0.3, [0.3] * 3), (None, [1, 1 / 2, 1 / 3])])
def test_batch_norm_statistics(momentum, shares):
    norm, data = nn.BatchNorm1d(3, momentum=momentum), batches()
    assert_trains_as_eager(Loss(norm), data)
    mean, variance = torch.zeros(3), torch.ones(3)
    for (x, _), share in zip(data, shares, strict=True):
        mean, variance = mean.lerp(x.mean(0), share), variance.lerp(x.var(0), share)
    assert_close((norm.running_mean, norm.running_var), (mean, variance))
    assert norm.num_batches_tracked == 3


def test_a_gradient_taken_in_forward_is_differentiated():
    class Model(nn.Sequential):
        def forward(self, x):
            y = super().forward(x.requires_grad_())
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            return poptorch.identity_loss(y.square().mean() + slope.square().mean(), "none")

    model = Model(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    assert_trains_as_eager(model, [(torch.randn(4, 3),) for _ in range(3)])


@pytest.mark.slow
def test_a_model_past_protobufs_two_gigabytes():
    width = 8192
    model = Loss(nn.Sequential(*(nn.Linear(width, width) for _ in range(9))))
    assert sum(weight.nbytes for weight in model.parameters()) > 2**31
    x, target = torch.randn(2, 2, width)
    expected = model(x, target)
    first = model.net[0].weight
    stepped = first.detach() - torch.autograd.grad(expected[1], first)[0] * 100
    assert (stepped - first).abs().max() > 1e-3  # Far more than the tolerance.
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 100))
    assert_close(trainer(x, target), expected)
    assert_close(first.detach(), stepped)
    trainer.destroy()
    with torch.no_grad():
        assert_close(poptorch.inferenceModel(model)(x, target), model(x, target))
