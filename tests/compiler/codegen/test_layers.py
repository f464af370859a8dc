"""Layers whose lowering the generator chooses by shape, against eager PyTorch."""

import copy

import pytest
import torch
from torch import nn

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd


def _after_conv(channels, *layers):
    """A leading layer makes the rest compute their input gradients too."""
    return nn.Sequential(nn.Conv2d(channels, channels, 1), *layers)


class Recurrent(nn.Module):
    def __init__(self, rnn_class, width=24):
        super().__init__()
        self.rnn = rnn_class(10, width, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


CASES = {
    "3x3": (lambda: _after_conv(32, nn.Conv2d(32, 48, 3, padding=1)), (4, 32, 12, 12)),
    "3x3-odd": (
        lambda: _after_conv(33, nn.Conv2d(33, 35, 3, padding=(0, 2))),
        (3, 33, 17, 13),
    ),
    "3x3-one-image": (lambda: _after_conv(32, nn.Conv2d(32, 32, 3)), (1, 32, 34, 30)),
    "strided": (lambda: _after_conv(5, nn.Conv2d(5, 18, 3, 2, 1)), (6, 5, 15, 14)),
    "dilated": (lambda: _after_conv(3, nn.Conv2d(3, 7, (3, 2), 1, 2, 2)), (2, 3, 9, 11)),
    "grouped": (lambda: _after_conv(12, nn.Conv2d(12, 18, 3, 2, 1, groups=3)), (4, 12, 9, 9)),
    "depthwise": (lambda: _after_conv(24, nn.Conv2d(24, 24, 3, 1, 1, groups=24)), (8, 24, 12, 12)),
    "one-channel": (lambda: _after_conv(1, nn.Conv2d(1, 24, 3, 2, (1, 2), (2, 1))), (3, 1, 11, 9)),
    "depthwise-5": (lambda: _after_conv(9, nn.Conv2d(9, 9, 5, 2, 2, groups=9)), (3, 9, 13, 13)),
    "transposed": (lambda: _after_conv(6, nn.ConvTranspose2d(6, 10, 3, 2, 1, 1)), (2, 6, 7, 5)),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(4, 16, 5), nn.Conv1d(16, 3, 2, 3)), (5, 4, 40)),
    "conv3d": (
        lambda: nn.Sequential(nn.Conv3d(2, 4, 2), nn.Conv3d(4, 5, 3, 2, 1)),
        (2, 2, 6, 5, 7),
    ),
    "pools": (
        lambda: _after_conv(
            8, nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, ceil_mode=True), nn.MaxPool2d(2)
        ),
        (16, 8, 21, 21),
    ),
    "norms": (
        lambda: _after_conv(
            16, nn.BatchNorm2d(16), nn.SiLU(), nn.GroupNorm(4, 16), nn.LayerNorm(14)
        ),
        (12, 16, 14, 14),
    ),
    "few-rows": (
        lambda: nn.Sequential(nn.Linear(700, 600), nn.Tanh(), nn.Linear(600, 7)),
        (33, 700),
    ),
    "one-row": (lambda: nn.Sequential(nn.Linear(300, 400), nn.GELU(), nn.Linear(400, 1)), (1, 300)),
    "many-rows": (lambda: nn.Sequential(nn.Linear(90, 130), nn.Linear(130, 50)), (7, 131, 90)),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(48, 3, 64, 0.0, "gelu", batch_first=True),
        (6, 37, 48),
    ),
    "encoder-long": (
        lambda: nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True),
        (3, 70, 16),
    ),
    "lstm": (lambda: Recurrent(nn.LSTM), (6, 5, 10)),
    "lstm-wide": (lambda: Recurrent(nn.LSTM, 170), (2, 5, 10)),
    "gru": (lambda: Recurrent(nn.GRU), (3, 4, 10)),
}


@pytest.mark.parametrize(("make", "shape"), CASES.values(), ids=list(CASES))
def test_trains_as_eager(make, shape):
    net = make()
    target = torch.randn_like(net(torch.randn(shape)))
    batches = [(torch.randn(shape), target) for _ in range(3)]
    # Sums of up to 700 float32 terms, taken in another order than torch's.
    trainer = assert_trains_as_eager(Loss(net), batches, rtol=1e-4, atol=2e-5)
    assert "Kernel" in trainer.summary()


def _train(threads):
    torch.manual_seed(0)
    net = _after_conv(16, nn.BatchNorm2d(16), nn.Dropout(0.3), nn.Conv2d(16, 16, 3, padding=1))
    x = torch.randn(16, 16, 20, 20)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        trainer = poptorch.trainingModel(Loss(net), poptorch.Options().randomSeed(1))
        for _ in range(3):
            trainer(x, x)
    finally:
        torch.set_num_threads(before)
    return net.state_dict()


def test_runs_repeat_exactly_and_threads_change_only_rounding():
    torch.testing.assert_close(_train(3), _train(3), rtol=0, atol=0)
    torch.testing.assert_close(_train(3), _train(1))


def test_dropout_draws_the_same_without_kernels(monkeypatch):
    def masked():
        return poptorch.inferenceModel(nn.Dropout(0.4), poptorch.Options().randomSeed(3))(
            torch.ones(70, 300)
        )

    fused = masked()
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    assert torch.equal(fused, masked())
    assert (fused == 0).float().mean() == pytest.approx(0.4, abs=0.02)


class Shuffler(nn.Module):
    """State that is read against the order in which it is written."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(200, 200) / 14)
        self.register_buffer("a", torch.randn(200, 200))
        self.register_buffer("b", torch.randn(200, 200))

    def forward(self, x):
        a = self.a.clone()
        self.a.copy_(self.b.t())
        self.b.copy_(a.flip(0) + 1)
        return x @ self.weight + a


@pytest.mark.parametrize("fusion", ["always", "never"])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_state_is_never_read_after_it_is_overwritten(fusion, accumulation, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    model, reference = Loss(Shuffler()), Shuffler()
    reference.load_state_dict(model.net.state_dict())
    options = poptorch.Options()
    options.Training.gradientAccumulation(accumulation)
    x = torch.randn(200 * accumulation, 200)
    poptorch.trainingModel(model, options)(x, x)
    for micro_batch in x.chunk(accumulation):
        reference(micro_batch)
    torch.testing.assert_close(dict(model.net.named_buffers()), dict(reference.named_buffers()))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)


@pytest.mark.parametrize("length", [24, 96])
def test_attention_backward_sees_the_forward_dropout(length, monkeypatch):
    def weights():
        torch.manual_seed(0)
        model, x = Loss(Attention()), torch.randn(2, 3, length, 16)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        poptorch.trainingModel(model, poptorch.Options().randomSeed(0), optimizer)(x, x)
        return model.state_dict()

    fused = weights()
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    torch.testing.assert_close(fused, weights())


@pytest.mark.parametrize("threads", [1, 2])
def test_long_attention_keeps_no_score_matrix(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x = torch.randn(4, 4, 256, 16)
    trainer = poptorch.trainingModel(Loss(nn.Sequential(*(Attention() for _ in range(6)))))
    trainer.compile(x, x)
    scores = 4 * 4 * 256 * 256 * 4
    assert trainer._latest.programs["gradient"].activation_bytes < 4 * scores


def test_stages_hand_maps_over_as_they_lie():
    net = _after_conv(8, nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 6, 3), nn.Conv2d(6, 4, 1))
    reference, x, target = (
        Loss(copy.deepcopy(net)),
        torch.randn(10, 8, 12, 14),
        torch.randn(10, 4, 4, 5),
    )
    for ipu, layer in enumerate(net[3:], start=1):
        poptorch.BeginBlock(layer, ipu_id=ipu)
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1", "cpu:2"])
    options.Training.gradientAccumulation(5)
    trainer = poptorch.trainingModel(Loss(net), options, sgd(net.parameters()))
    optimizer = sgd(reference.parameters())
    for _ in range(2):
        trainer(x, target)
        eager_step(reference, optimizer, x, target)
    torch.testing.assert_close(net.state_dict(), reference.net.state_dict())
    taken = trainer._latest.programs["stage1/forward"].inputs.values()
    assert [t.shape[-1] for t in taken if t.shape[0] == 2] == [8]  # Channels last.
