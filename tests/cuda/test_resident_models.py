"""Models and batches that already lie on the GPU. With the stubs, that memory is the host's."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from benchmarks.workloads import Llama, Recurrent, Residual, WithLoss, mlp, transformer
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
        expected = eager_step(mixed(reference), optimizer, *batch)
        assert_close(mixed(trainer)(*batch), expected, **close)
    assert_close(model.state_dict(), reference.state_dict(), **close)


def lying_on(device, x):
    class Elsewhere(torch.Tensor):
        """Claims another device, since a CPU build of torch has no GPU tensors."""

        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cpu = False

    Elsewhere.device = torch.device(device)
    return x.as_subclass(Elsewhere)


@pytest.mark.parametrize("executor", ["cpu", "cuda"])
def test_results_go_to_the_device_of_the_inputs(gpu, executor):
    x, options = torch.arange(6.0), poptorch.Options().useDevices([executor])
    model = poptorch.inferenceModel(lambda a, b: (a + b, a.sum()), options)
    on_meta = model(x, lying_on("meta", x))
    assert [(each.device.type, each.shape) for each in on_meta] == [("meta", (6,)), ("meta", ())]
    kept = model(lying_on("cpu", x), x)
    assert_close(model(x, -x), (x - x, x.sum()))
    assert_close(kept, (x + x, x.sum()))
