"""Tensor subclasses keep their class, attributes and functions, and dicts keep their order."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import poptorch_like as poptorch
from tests.twins import Holder, follows_eager


class Squashed(nn.Parameter):
    """A weight that `linear` reads through tanh."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is functional.linear:
                args = (args[0], args[1].tanh(), *args[2:])
            return function(*args, **kwargs or {})


class Mask(Tensor):
    def inverted(self):
        return 1 - self


class Rewrapped(Tensor):
    """Wraps its results by hand, as many libraries do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return Tensor._make_subclass(cls, result * 2) if function is torch.neg else result


@pytest.mark.parametrize("training", [False, True])
def test_the_torch_function_of_a_weight_is_traced(training):
    def make():
        torch.manual_seed(0)
        layer = nn.Linear(3, 2)
        layer.weight = Squashed(3 * torch.randn(2, 3))
        return Holder(lambda m, x: m.layer(x).square().mean(), layer=layer)

    follows_eager(make, *[lambda _: (torch.ones(4, 3),)] * 3, training=training)


def test_each_call_sees_the_class_of_its_argument():
    def function(x):
        return x.inverted().softmax(0) if isinstance(x * 1, Mask) else x / 255

    scorer, x = poptorch.inferenceModel(function), torch.rand(3)
    for given in (x, x, x, x.as_subclass(Mask), x):
        ours, theirs = scorer(given), function(given)
        assert type(ours) is type(theirs)
        assert_close(ours, theirs)


def test_each_call_sees_the_attributes_of_a_plain_tensor_and_a_parameter():
    def function(x):
        return x * getattr(x, "scale", 1) + isinstance(x, nn.Parameter)

    scorer, plain, marked = poptorch.inferenceModel(function), torch.ones(2), torch.ones(2)
    for given in (plain, plain, plain, marked, marked, marked, plain, nn.Parameter(plain)):
        marked.scale = getattr(marked, "scale", 1) + 1
        assert_close(scorer(given), function(given))


def test_attributes_of_a_subclass_go_in_and_out(tmp_path):
    def function(x):
        y = (x.as_subclass(Tensor) * x.scale + x.shift).as_subclass(Mask)
        y.total = y.as_subclass(Tensor).sum()
        return y

    scorer = poptorch.inferenceModel(function)
    for scale in (2, 3):
        x = torch.ones(2).as_subclass(Mask)
        x.scale, x.shift = scale, torch.rand(2)
        assert_close((scorer(x), scorer(x).total), (function(x), function(x).total))
    scorer.save(tmp_path / "file", export_model=False)
    loaded = poptorch.inferenceModel(function)
    loaded.loadExecutable(tmp_path / "file")
    assert_close(loaded(x).total, function(x).total)
    assert "Loaded from" in loaded.summary()


def test_a_subclass_may_wrap_its_results_itself():
    x, constant = torch.ones(2).as_subclass(Rewrapped), torch.ones(2).as_subclass(Rewrapped)

    def function(x):
        return torch.neg(torch.neg(x)) + torch.neg(constant)

    assert_close(poptorch.inferenceModel(function)(x), torch.full((2,), 2.0))


def test_a_subclass_argument_trains():
    def make():
        torch.manual_seed(0)
        return Holder(lambda m, x: functional.mse_loss(m.layer(x), x), layer=nn.Linear(3, 3))

    follows_eager(make, *[lambda _: (torch.ones(2, 3).as_subclass(Mask),)] * 2, training=True)


def test_a_subclass_that_replaces_operators_is_refused():
    with pytest.raises(poptorch.Error, match=r"TwoTensor.*__torch_dispatch__"):
        poptorch.inferenceModel(torch.neg)(TwoTensor(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize("strict", [False, True])
def test_each_call_sees_the_order_of_its_dicts_and_keywords(strict):
    def function(features, **more):
        return torch.cat([*features.values(), *more.values()]), dict(features)

    scorer = poptorch.inferenceModel(function, poptorch.Options().strictMode(strict))
    forward = {"a": torch.zeros(1), "b": torch.ones(1)}
    backward = dict(reversed(forward.items()))
    for features, more in ((forward, forward), (backward, forward), (backward, backward)):
        ours, theirs = scorer(features, **more), function(features, **more)
        assert_close(ours, theirs)
        assert list(ours[1]) == list(theirs[1])
