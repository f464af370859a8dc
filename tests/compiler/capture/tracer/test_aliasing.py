"""Arguments, weights and results keep their strides, and the memory that they share."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.twins import Holder, follows_eager


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def arange():
    return torch.arange(12.0)


ARGUMENTS = {
    "contiguous copies": (lambda x: x.contiguous().mul_(2) + x, lambda: arange().view(3, 4).t()),
    "reshape copies": (
        lambda x: x.reshape(-1).add_(1) + x.sum(),
        lambda: arange().view(3, 4)[:, :2],
    ),
    "is_contiguous": (lambda x: x + x.is_contiguous(), lambda: arange()[::2]),
    "as_strided": (lambda x: x.as_strided((3,), (4,)) + 0, lambda: arange()[::2]),
    "expanded": (lambda x: x.as_strided((2,), (2,)) + x.stride(0), lambda: arange().expand(2, 12)),
    "written": (lambda x: x[1:].mul_(2) + x[:1], lambda: arange().view(3, 4).t()[::2]),
    "channels last": (
        lambda x: x.relu().permute(0, 2, 3, 1).view(-1, 3),
        lambda: arange().view(1, 2, 2, 3).permute(0, 3, 1, 2),
    ),
}


@pytest.mark.parametrize(("function", "make"), ARGUMENTS.values(), ids=list(ARGUMENTS))
def test_forward_sees_the_strides_of_an_argument(function, make):
    ours, theirs = make(), make()
    assert_close(poptorch.inferenceModel(function)(ours), function(theirs))
    assert_close(ours, theirs)


def test_each_call_has_its_own_strides():
    def function(x):
        return x.contiguous().add_(1) + x

    scorer = poptorch.inferenceModel(function, poptorch.Options().strictMode())
    for transposed in (False, False, False, True, False):
        ours, theirs = (torch.ones(2, 2).t() if transposed else torch.ones(2, 2) for _ in range(2))
        assert_close(scorer(ours), function(theirs))


def test_the_gaps_between_the_elements_of_an_argument_are_refused():
    with pytest.raises(poptorch.Error, match="between the elements"):
        poptorch.inferenceModel(lambda x: x.as_strided((3,), (1,)) + 0)(arange()[::2])


@pytest.mark.parametrize("iterations", [1, 2])
def test_results_have_the_strides_of_eager(iterations, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval()
    x = channels_last(4, 3, 8, 8)
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(iterations))
    for _ in range(3):
        assert_close(scorer(x), model(x), check_stride=True)
    assert_close(scorer(x[:3]), model(x[:3]), check_stride=True)
    scorer.compileAndExport(tmp_path / "file", x)
    loaded = poptorch.load(tmp_path / "file")
    assert_close(loaded(x), model(x), check_stride=True)
    assert "Loaded from" in loaded.summary()


def test_a_transposed_result_can_be_viewed_as_in_eager():
    result = poptorch.inferenceModel(lambda x: {"y": (x + 1).t()})(arange().view(3, 4))["y"]
    assert_close(result.t().view(-1), arange() + 1)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_channels_last_model_trains_as_in_eager(kernel):
    def forward(m, x):
        maps = m.conv(x)
        return (maps.flatten(1).relu_().mean() + maps.permute(0, 2, 3, 1).view(-1, 4).mean()) ** 2

    model = Holder(forward, conv=nn.Conv2d(3, 4, kernel)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 5)
    follows_eager(lambda: copy.deepcopy(model), *[lambda _: (x,)] * 2, training=True)


def ring(forward):
    memory = torch.arange(6.0)
    return Holder(forward, left=memory[:4], right=memory[2:], grid=memory.view(2, 3).t())


@pytest.mark.parametrize("device_copies", "01")
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (m.left.add_(x), m.right * 1, m.grid * 1)[1:],
        lambda m, x: (m.left.add_(x), m.right.mul_(2), m.grid[0].neg_(), m.left * 1)[3],
    ],
    ids=["one written", "all written"],
)
def test_buffers_that_overlap_see_each_others_writes(forward, device_copies, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    follows_eager(lambda: ring(forward), *[lambda _: (torch.ones(4),)] * 3)


def test_an_argument_may_share_memory_with_a_written_buffer():
    def make():
        return Holder(lambda m, x: m.memory.mul_(2)[:2] + x, memory=torch.arange(4.0))

    calls = [lambda m: (m.memory[:2],), lambda _: (torch.ones(2),), lambda m: (m.memory[2:],)]
    follows_eager(make, *calls * 2)


def test_a_written_argument_may_share_memory_with_another_or_with_a_buffer():
    def make():
        return Holder(lambda m, a, b: a.add_(1).sum() + b + m.memory, memory=torch.arange(3.0))

    def twice(_):
        x = torch.arange(4.0)
        return x[1:], x[:3]

    follows_eager(make, twice, lambda m: (m.memory, m.memory), twice)


def tied(frozen=True):
    torch.manual_seed(0)
    model = Holder(
        lambda m, x: functional.mse_loss(m.decode(m.encode(x).tanh()), x),
        encode=nn.Linear(3, 5),
        decode=nn.Linear(5, 3),
    )
    model.decode.weight.requires_grad_(not frozen).data = model.encode.weight.data.t()
    return model


@pytest.mark.parametrize("device_copies", "01")
def test_a_view_of_a_trained_weight_follows_each_update_of_a_call(device_copies, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    model, twin, x = tied(), tied(), torch.randn(6, 3)
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, twin))
    trainer = poptorch.trainingModel(model, poptorch.Options().deviceIterations(3), ours)
    for _ in range(2):
        trainer(x)
        for part in x.chunk(3):
            theirs.zero_grad()
            twin(part).backward()
            theirs.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_two_trained_weights_in_the_same_memory_are_refused():
    with pytest.raises(poptorch.Error, match="share memory"):
        poptorch.trainingModel(tied(frozen=False))(torch.randn(2, 3))


def test_a_write_to_memory_that_is_also_read_as_another_dtype_is_refused():
    memory = torch.zeros(2)
    model = Holder(
        lambda m: m.floats.add_(1) + m.bits, floats=memory, bits=memory.view(torch.int32)
    )
    with pytest.raises(poptorch.Error, match="shares memory with"):
        poptorch.inferenceModel(model)()
