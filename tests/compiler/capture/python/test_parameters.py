"""Weights that forward finds by some other way than its attributes, and what a trace leaves."""

import collections
import copy
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()


def batches():
    return [tuple(torch.randn(2, 4, 3)) for _ in range(3)]


class Calling(nn.Module):
    """What `function` refers to is no part of this module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


REACHES = {
    "called": lambda net: lambda x: net(x),
    "forward": lambda net: lambda x: net[1].forward(x),
    "parameter": lambda net: lambda x: x @ net[0].weight,
    "buffer": lambda net: lambda x: x + net[1].running_mean,
    "bare buffer": lambda net: lambda x, mean=net[1].running_mean: x + mean,
    "returned": lambda net: lambda x: net[0].bias,
}


@pytest.mark.parametrize("reach", REACHES)
def test_weights_in_a_closure_are_live(reach):
    net, x = network(), torch.randn(4, 3)
    model = Calling(REACHES[reach](net))
    runner = poptorch.inferenceModel(model)
    for _ in range(2):
        assert_close(runner(x), model(x))
        net.load_state_dict({name: value + 1 for name, value in net.state_dict().items()})


def test_a_view_kept_as_an_attribute_follows_its_weight():
    class Tied(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.transposed

    model = Tied(3, 3)
    reference = copy.deepcopy(model)
    model.transposed, reference.transposed = model.weight.t(), reference.weight.t()
    trainer = poptorch.trainingModel(Loss(model), optimizer=sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for batch in batches():
        assert_close(trainer(*batch), eager_step(Loss(reference), optimizer, *batch))


def test_a_reached_module_may_be_replaced_or_switched():
    net, x = network(), torch.randn(4, 3)
    runner = poptorch.inferenceModel(Calling(lambda x: net(x)))
    for change in (
        lambda: None,
        lambda: setattr(net[0], "weight", nn.Parameter(torch.randn(3, 3))),
        lambda: net.half().float(),
        lambda: net.append(nn.Tanh()),
        net.train,
    ):
        change()
        reference = copy.deepcopy(net)
        assert_close(runner(x), reference(x))
        assert_close(net.state_dict(), reference.state_dict())


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(3, 3), [network().train(), nn.GRU(3, 3)]

    def forward(self, x):
        return self.rest[1](self.rest[0](self.first(x)))[0]


@pytest.mark.parametrize("optimized", [False, True])
def test_modules_in_a_plain_list_train_only_if_the_optimizer_has_them(optimized):
    def everything(model):
        return nn.ModuleList([model, *model.net.rest])

    model = Loss(Hidden())
    reference = copy.deepcopy(model)
    ours, theirs = (
        sgd((everything(m) if optimized else m).parameters()) for m in (model, reference)
    )
    trainer = poptorch.trainingModel(model, optimizer=ours)
    for batch in batches():
        assert_close(trainer(*batch), eager_step(reference, theirs, *batch))
    assert_close(everything(model).state_dict(), everything(reference).state_dict())
    assert all(weight.grad is None for weight in everything(model).parameters())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, factor)
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        x, factor = ctx.saved_tensors
        return grad * factor, 2 * (grad * x).sum(0)


class Aliased(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.aliases = [self.bias]

    def forward(self, x):
        return Scale.apply(super().forward(x), self.aliases[0])


def test_a_real_weight_passed_to_a_function_gets_its_gradient():
    model = Loss(Aliased())
    assert_trains_as_eager(model, batches())
    assert model.net.bias.grad is None
    eager_step(model, sgd(model.parameters()), *batches()[0])
    assert type(model.net.bias.grad) is torch.Tensor


SEEN = {}


class Untidy(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.fails, self.calls = fails, 0
        self.layer, self.norm = nn.LSTM(3, 3), nn.BatchNorm1d(3, momentum=None)
        self.log = types.SimpleNamespace(rows={"all": []}, recent=collections.deque(maxlen=2))

    def forward(self, x):
        y = self.last = SEEN["y"] = self.norm(self.layer(x)[0])
        self.calls += 1
        self.log.rows["all"].append((y, 1))
        self.log.recent.append(y)
        self.register_buffer("late", y.detach())
        return y * y.sum().item() if self.fails else y


def test_a_hook_that_forward_installs_once_is_there_once():
    class Lazy(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "hooked"):
                self.hooked = self[0].register_forward_hook(lambda _, args, y: y + 1)
            return super().forward(x)

    model = Lazy(nn.Identity())
    runner = poptorch.inferenceModel(model)
    assert [run(torch.zeros(n)).tolist() for n, run in ((1, runner), (2, runner), (1, model))] == [
        [1],
        [1, 1],
        [1],
    ]


@pytest.mark.filterwarnings("ignore:forward reads and then assigns")
@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_leaves_the_model_and_the_globals_as_they_were(fails):
    def switches():
        backends = torch.backends
        return (
            (torch.is_grad_enabled(), torch.get_rng_state().tolist(), poptorch.isRunningOnIpu()),
            (backends.mha.get_fastpath_enabled(), backends.cuda.flash_sdp_enabled()),
            torch.distributions.Distribution._validate_args,
            len(nn.modules.module._global_forward_pre_hooks),
        )

    model, batch = Loss(Untidy(fails)), batches()[0]
    reference, weights, before = copy.deepcopy(model), list(model.parameters()), switches()
    SEEN.clear()
    trainer = poptorch.trainingModel(model)
    if fails:
        with pytest.raises(poptorch.Error, match="reads a tensor's value"):
            trainer.compile(*batch)
    else:
        trainer.compile(*batch)
    assert switches() == before and not SEEN
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert vars(model.net).keys() == vars(reference.net).keys()
    assert (model.net.calls, model.net.log) == (0, reference.net.log)
    assert model.net.norm.momentum is None
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert_close(model(*batch), reference(*batch), rtol=0, atol=0)
