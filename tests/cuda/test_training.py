"""Whole models train through the CUDA provider on generated kernels, captured and replayed."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from benchmarks.workloads import Residual, mlp
from poptorch_like.compiler.backends.cuda import nvrtc
from tests.architectures.test_transformers import build
from tests.oracle import eager_step, sgd


class Classifier(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.net(x), labels)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(1))


class LanguageModel(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask, labels):
        return self.net(input_ids, attention_mask=attention_mask, labels=labels).loss


class Autocast(nn.Module):
    def __init__(self, model, dtype):
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, *batch):
        with torch.autocast("cpu", self.dtype):
            return self.model(*batch)


def classifying(net, *shape):
    return Classifier(net), lambda: (torch.randn(shape), torch.randint(5, shape[:1]))


def resnet():
    stem = (nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    blocks = (nn.MaxPool2d(3, 2, 1), Residual(8, 8), Residual(8, 16))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))


def language_model(name):
    net, make_batch = build(name)
    return LanguageModel(net), lambda: tuple(make_batch().values())


MODELS = {
    "mlp": lambda: classifying(mlp(12, 24, 5), 8, 12),
    "resnet": lambda: classifying(resnet(), 8, 3, 12, 12),
    "lstm": lambda: classifying(Recurrent(), 4, 5, 6),
    "bert": lambda: language_model("bert"),
    "llama": lambda: language_model("llama"),
}


def trained(model, batches, compiled):
    """The losses, and the state afterwards, of a copy of the model."""
    model = copy.deepcopy(model)
    optimizer = sgd(model.parameters())
    if compiled:
        options = poptorch.Options().useDevices(["cuda"])
        trainer = poptorch.trainingModel(model, options, optimizer)
        losses = [trainer(*batch) for batch in batches]
        assert trainer.summary().count("is replayed as a CUDA graph") == 2
    else:
        # On many processors oneDNN has no LSTM in half precision.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            losses = [eager_step(model, optimizer, *batch).detach() for batch in batches]
    return torch.stack(losses), copy.deepcopy(model.state_dict())


def assert_follows_eager(name):
    model, make_batch = MODELS[name]()
    batches = [make_batch() for _ in range(3)]
    assert_close(trained(model, batches, True), trained(model, batches, False))


@pytest.mark.parametrize("name", MODELS)
def test_three_steps_follow_eager_in_float32(gpu, name):
    assert_follows_eager(name)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", MODELS)
def test_three_steps_under_autocast_are_as_close_to_float32_as_eagers(gpu, name, dtype):
    """Two runs in half precision round differently, so each is measured against float32."""

    def error(state):
        pairs = zip(state.values(), exact.values(), strict=True)
        return torch.cat([(x - y).flatten() for x, y in pairs]).norm()

    model, make_batch = MODELS[name]()
    batches = [make_batch() for _ in range(3)]
    _, exact = trained(model, batches, False)
    ours, eagers = (trained(Autocast(model, dtype), batches, x) for x in (True, False))
    assert_close(ours[0], eagers[0], rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert 0 < error(ours[1]) < 2 * error(eagers[1])


@pytest.mark.parametrize("placement", ["stages", "replicas"])
def test_training_on_two_gpus_follows_eager(stubs, placement):
    model, make_batch = MODELS["mlp"]()
    options = poptorch.Options().useDevices(["cuda:0", "cuda:1"])
    if placement == "stages":
        poptorch.BeginBlock(model.net[2], ipu_id=1)
        options.Training.gradientAccumulation(4)
    else:
        options.replicationFactor(2)
    batches = [make_batch() for _ in range(3)]
    _, expected = trained(model, batches, False)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    for batch in batches:
        trainer(*batch)
    assert_close(model.state_dict(), expected)
    assert stubs.devices_used == 0b11


def test_a_planted_missing_barrier_fails(stubs, monkeypatch):
    def without_barriers(kernels, architecture):
        assert any("__syncthreads();" in text for text in (nvrtc.PRELUDE, *kernels.values()))
        images = build_images(kernels, architecture)
        return {name: x.replace(b"__syncthreads();", b";") for name, x in images.items()}

    def assert_normalizes_as_eager():
        x = torch.randn(2, 4096)
        assert_close(poptorch.inferenceModel(nn.Softmax(-1))(x), x.softmax(-1))

    assert_normalizes_as_eager()
    build_images = nvrtc.build
    monkeypatch.setattr(nvrtc, "build", without_barriers)
    with pytest.raises(AssertionError, match="not close"):
        assert_normalizes_as_eager()


@pytest.mark.slow
def test_the_digits_example_reaches_the_cpus_accuracy(gpu, monkeypatch, capsys):
    def run(device):
        monkeypatch.setenv("POPTORCH_DEVICES", device)
        torch.manual_seed(0)
        runpy.run_path(str(Path(__file__).parents[2] / "examples/digits.py"), run_name="__main__")
        output = capsys.readouterr().out
        return float(re.search(r"held-out digits: ([\d.]+)%", output)[1]), output

    if gpu:
        gpu.checks_accesses = False
    (accuracy, output), (on_the_cpu, _) = run("cuda"), run("cpu")
    print(f"{accuracy}% on CUDA, {on_the_cpu}% on the CPU")
    assert output.count("is replayed as a CUDA graph") == 2
    assert accuracy > 97 and abs(accuracy - on_the_cpu) < 1
