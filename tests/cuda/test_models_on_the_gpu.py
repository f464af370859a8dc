"""Models and batches that already lie on the GPU. With the stubs, that memory is the host's."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from benchmarks.workloads import Llama, Recurrent, Residual, WithLoss, mlp, transformer
from poptorch_like.runtime.devices import transfer
from tests.oracle import eager_step, sgd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = torch.arange(32).view(2, 16) * 7 % 100, torch.arange(32).view(2, 16)
MODELS = {
    "mlp": (lambda: mlp(16, 32, 10), (torch.linspace(-2, 2, 128).view(8, 16), torch.arange(8))),
    "residual": (
        lambda: nn.Sequential(Residual(8, 16), nn.Flatten()),
        (torch.arange(2048.0).sin().view(4, 8, 8, 8), torch.arange(4)),
    ),
    "lstm": (Recurrent, TOKENS),
    "encoder": (lambda: transformer(1, 64, 0), TOKENS),
    "llama": (lambda: Llama(1, 64, 4, 2), TOKENS),
}


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_in_place_as_eager_does(gpu, name, autocast):
    net, batch = MODELS[name]
    model, batch = WithLoss(net()).to(DEVICE), [x.to(DEVICE) for x in batch]
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    mixed = torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)
    # bfloat16 has 8 bits, and eager rounds after each op that a fused kernel keeps in float32.
    close = {"rtol": 3e-2, "atol": 1e-2} if autocast else {"rtol": 1e-4, "atol": 2e-5}
    for _ in range(3):
        # oneDNN has a bfloat16 LSTM for some processors only.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            expected = eager_step(mixed(reference), optimizer, *batch)
        assert_close(mixed(trainer)(*batch), expected, **close)
    assert_close(model.state_dict(), reference.state_dict(), **close)


def test_results_belong_on_the_device_of_the_first_input_that_is_not_on_the_host():
    host, elsewhere = torch.ones(2), torch.ones(2, device="meta")
    assert transfer._results_device([host, elsewhere, host]) == elsewhere.device
    assert transfer._results_device([host]) is None


@pytest.mark.parametrize("executor", ["cpu", "cuda"])
def test_results_go_to_that_device_and_outlive_the_next_call(gpu, executor, monkeypatch):
    """A CPU build of torch has no GPU tensors, so the test names the device."""
    x, options = torch.arange(6.0), poptorch.Options().useDevices([executor])
    model = poptorch.inferenceModel(lambda a, b: (a + b, a.sum()), options)

    def call(device, *inputs):
        monkeypatch.setattr(transfer, "_results_device", lambda _: device and torch.device(device))
        return model(*inputs)

    on_meta = call("meta", x, x)
    assert [(each.device.type, each.shape) for each in on_meta] == [("meta", (6,)), ("meta", ())]
    kept = call(DEVICE, x, x)
    assert_close(call(None, x, -x), (x - x, x.sum()))
    assert_close(kept, (x.to(DEVICE) * 2, x.to(DEVICE).sum()))
