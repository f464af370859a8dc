"""The slices, the serialized product and the hints."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    MatMulSerializationMode,
    MultiConv,
    OverlapMode,
)
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager

STRICT = poptorch.Options().strictMode
START = torch.tensor([1])
REDUCING = MatMulSerializationMode.ReducingDim


class With(nn.Module):
    """`function(weight, *inputs)`."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, *inputs):
        return self.function(self.weight, *inputs)


def test_a_slice_and_an_update_follow_their_start():
    def model(x, start):
        updated = poptorch.dynamic_update(x, -x[:, :4], 1, start, 4)
        return poptorch.dynamic_slice(x, -1, start, 4, 3), updated

    compiled, x = poptorch.inferenceModel(model), torch.randn(2, 8)
    for start in (0, 3):
        expected = x[:, start : start + 4 : 3], x.slice_scatter(-x[:, :4], 1, start, start + 4)
        assert_close(compiled(x, torch.tensor([start], dtype=torch.int32)), expected)
    for start in (5, -1):
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([start], dtype=torch.int32))


def test_slices_updates_and_hints_train():
    def net(weight, start):
        part = poptorch.dynamic_slice(poptorch.nop(weight), 0, start, 2, 1)
        with poptorch.Attribute(__outline={"layer": "a"}):
            part = poptorch.set_available_memory(part**2, 0.5)
        return poptorch.dynamic_update(weight, part, 0, start + 1, 2)

    assert_trains_as_eager(Loss(With(net, 6)), [(START * i, torch.randn(6)) for i in (1, 3)])


def test_nop_stays_in_the_graph():
    def identities(function):
        model = poptorch.inferenceModel(lambda x: function(x + 1) * 2)
        model.compile(torch.ones(2))
        return str(model._latest.portable.programs["forward"]).count("Identity(")

    assert identities(poptorch.nop) == identities(torch.clone) + 1


@pytest.mark.parametrize("mode", MatMulSerializationMode)
def test_a_serialized_product_is_the_product(mode):
    def product(weight, x):
        return poptorch.serializedMatMul(x, weight, mode, 2)

    model, x = With(product, 6, 8), torch.randn(3, 4, 6)
    assert_close(model(x), x @ model.weight)
    assert_trains_as_eager(Loss(model), [(x, torch.randn(3, 4, 8))])


def test_checking_valid_operands_does_not_print_them():
    class Unprintable(torch.Tensor):
        def __repr__(self):
            raise AssertionError("Printing a tensor reads its values from the device.")

    x = torch.ones(2, 2).as_subclass(Unprintable)
    assert poptorch.serializedMatMul(x, x, REDUCING, 2).tolist() == [[2, 2], [2, 2]]


def test_half_parts_can_be_added_in_float32():
    lhs, rhs = torch.tensor([2048.0, 1, 1]).half(), torch.ones(3).half()
    model = poptorch.inferenceModel(
        lambda a, b: [poptorch.serializedMatMul(a, b, REDUCING, 3, keep) for keep in (True, False)]
    )
    assert_close(model(lhs, rhs), [torch.tensor(2050.0).half(), torch.tensor(2048.0).half()])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: poptorch.dynamic_slice(x, 0, START, 0, 1), "greater than zero"),
        (lambda x: poptorch.dynamic_slice(x, 0, START, 2, 0), "step"),
        (lambda x: poptorch.dynamic_slice(x, 0, 1, 2, 1), "torch.Tensor"),
        (lambda x: poptorch.dynamic_update(x, x[0], 0, START, 2), "same dimensionality"),
        (lambda x: poptorch.dynamic_update(x, x[:2].int(), 0, START, 2), "same dtype"),
        (lambda x: poptorch.serializedMatMul(x, x, REDUCING, 3), "divides"),
        (lambda x: poptorch.nop([x]), "torch.Tensor"),
        (lambda x: poptorch.fps(x, [0]), "not supported"),
        (lambda x: poptorch.nearest(x, x), "not supported"),
    ],
)
def test_misuse_points_at_the_line(model, message):
    with pytest.raises(poptorch.Error, match=message) as caught:
        poptorch.inferenceModel(model)(torch.ones(4, 4))
    assert __file__ in caught.value.location


def convolve(x, scope, count):
    with scope:
        return sum((torch.conv1d(x, x) for _ in range(count)), x)


def test_multi_conv_changes_nothing_and_does_not_nest(caplog):
    scope = MultiConv().availableMemoryProportions((0.5, 0.2)).partialsTypes(torch.half)
    scope.enableConvDithering(True).planType(None).perConvReservedTiles(9).cycleBackOff(0.3)
    x = torch.randn(1, 1, 3)

    def nested(x):
        with MultiConv():
            return convolve(x, scope, 2)

    with pytest.raises(poptorch.Error, match=r"Nested poptorch\.MultiConv"):
        poptorch.inferenceModel(nested)(x)
    assert_infers_as_eager(lambda x: convolve(convolve(x, scope, 2), scope, 2), x)
    assert not caplog.text


@pytest.mark.parametrize(
    ("setter", "value", "error", "message"),
    [
        ("availableMemoryProportions", [0.5, 1.0], AssertionError, "proportions"),
        ("partialsTypes", "half", ValueError, "Invalid partials types"),
        ("enableConvDithering", 1, ValueError, "bool"),
        ("planType", "parallel", AssertionError, "Invalid plan type"),
        ("perConvReservedTiles", 0.5, AssertionError, "int"),
        ("cycleBackOff", 2.0, AssertionError, "cycleBackOff"),
    ],
)
def test_multi_convs_settings_are_checked(setter, value, error, message):
    with pytest.raises(error, match=message):
        getattr(MultiConv(), setter)(value)


def overlapped(x):
    (x,) = poptorch.set_overlap_for_input([x], OverlapMode.OverlapAccumulationLoop)
    return poptorch.set_overlap_for_output(-x, OverlapMode.OverlapDeviceIterationLoop)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: convolve(x, MultiConv(), 0), "no convolution"),
        (lambda x: convolve(x, MultiConv().enableConvDithering([True] * 2), 3), "2 values for 3"),
        (lambda x: poptorch.dynamic_slice(x, 2, START, 2, 1), "must be a factor"),
        (overlapped, "not supported with poptorch.PipelinedExecution"),
    ],
)
def test_what_poptorch_would_reject_is_noted(model, message, caplog):
    x = torch.randn(1, 1, 3)
    assert_infers_as_eager(model, x)
    assert caplog.text.count(message) == 1
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(model, STRICT())(x)


def test_overlap_needs_io_tiles_and_all_outputs():
    options = poptorch.Options().strictMode().setExecutionStrategy(poptorch.ShardedExecution())

    def run():
        return poptorch.inferenceModel(overlapped, options.clone())(torch.ones(1))

    with pytest.raises(poptorch.Error, match="No IO tiles"):
        run()
    options.TensorLocations.numIOTiles(32)
    assert run() == -1
    options.outputMode(poptorch.OutputMode.Final)
    with pytest.raises(poptorch.Error, match="output mode"):
        run()


IDENTITIES = {
    "nop": poptorch.nop,
    "print": poptorch.ipu_print_tensor,
    "memory": lambda x: poptorch.set_available_memory(x, 0.3),
    "input": lambda x: poptorch.set_overlap_for_input(input_tensor=x, mode=OverlapMode.NoOverlap),
    "output": lambda x: poptorch.set_overlap_for_output(x, OverlapMode.NoOverlap),
    "loss": lambda x: poptorch.identity_loss(x, "none"),
}


@pytest.mark.parametrize("identity", IDENTITIES.values(), ids=list(IDENTITIES))
def test_an_identity_runs_eagerly_with_its_gradient_and_wants_a_tensor(identity):
    x, seed = torch.randn(3, requires_grad=True), torch.randn(3)
    assert_close((identity(x), *torch.autograd.grad(identity(x), x, seed)), (x, seed))
    with pytest.raises(poptorch.Error, match=r"torch\.Tensor"):
        identity(1.0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: poptorch.identity_loss(x, "max"),
        lambda x: poptorch.set_available_memory(x, 1.5),
        lambda x: poptorch.serializedMatMul(x, x, "input_channels", 2),
        lambda x: poptorch.serializedMatMul(x, x, MatMulSerializationMode.ReducingDim, 2.0),
        lambda x: poptorch.serializedMatMul(x, 2.0, MatMulSerializationMode.Disabled),
        lambda x: poptorch.ipu_print_tensor(x, float_format="hex"),
    ],
)
def test_a_wrong_argument_is_an_assertion_error(misuse):
    with pytest.raises(AssertionError):
        misuse(torch.ones(2, 2))


@pytest.mark.parametrize("mode", MatMulSerializationMode)
def test_a_serialized_product_is_split_as_asked(mode):
    executor = poptorch.inferenceModel(lambda a, b: poptorch.serializedMatMul(a, b, mode, 2))
    executor.compile(torch.ones(4, 6), torch.ones(6, 10))
    (graph,) = executor._latest.executable.programs.values()
    parts = [(*n.inputs[0].shape, n.output.shape[1]) for n in graph.nodes if n.op == "MatMul"]
    split = {"InputChannels": (2, 6, 10), "ReducingDim": (4, 3, 10), "OutputChannels": (4, 6, 5)}
    assert parts == ([split[mode.name]] * 2 if mode.name in split else [(4, 6, 10)])
