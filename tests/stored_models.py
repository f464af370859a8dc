"""The models in `tests/poptorch_like/files/released/`. Its pickles name this module: keep it."""

import torch
from torch import nn

import poptorch_like as poptorch
from poptorch_like import functional
from poptorch_like.apex import amp, optimizers
from poptorch_like.apex.parallel import LARC


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, images, labels):
        scores = self.layers(images)
        return scores, nn.functional.cross_entropy(scores, labels)


def dense():
    return Classifier(nn.Flatten(), nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 3))


def _marked():
    model = dense()
    poptorch.BeginBlock(model.layers[0], "first")
    model.layers[2] = poptorch.BeginBlock(torch.tanh, "second")
    return model


def pipelined():
    model, options = _marked(), poptorch.Options()
    stages = poptorch.Stage("first").ipu(0), poptorch.Stage("second").ipu(1)
    options.setExecutionStrategy(poptorch.PipelinedExecution(*stages))
    options.Training.gradientAccumulation(4)
    options.anchorTensor("bias", "layers.3.bias")
    return model, options, poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def phased():
    model, options = _marked(), poptorch.Options()
    strategy = poptorch.SerialPhasedExecution(poptorch.Phase("first"), poptorch.Phase("second"))
    strategy.phase(0).ipus(0)
    strategy.phase(1).ipus(0)
    options.setExecutionStrategy(strategy).deviceIterations(2)
    return model, options, poptorch.optim.AdamW(model.parameters(), lr=0.05)


def autocast():
    model, options = dense(), poptorch.Options()
    model.layers.autocast()
    options.Precision.autocastPolicy(poptorch.autocasting.Policy([nn.Linear], [torch.tanh]))
    options.Training.setAutomaticLossScaling(True)
    return model, options, poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def _with_amp(level):
    model, scaler = dense(), poptorch.optim.LossScaler(256.0, interval=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=scaler, verbosity=0)
    return model, poptorch.Options(), optimizer


def surgered():
    convolution = nn.Conv2d(1, 2, 3, padding=1, bias=False)
    model = Classifier(
        convolution, nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    )
    functional.apply_blurpool(model, replace_convs=False)
    functional.apply_ghost_batchnorm(model, 4)
    functional.apply_squeeze_excite(model, latent_channels=2, min_channels=1)
    optimizer = LARC(optimizers.FusedSGD(model.parameters(), lr=0.1, momentum=0.9), 0.5)
    return model, poptorch.Options(), optimizer


SETUPS = {
    "pipelined": pipelined,
    "phased": phased,
    "autocast": autocast,
    "amp_o1": lambda: _with_amp("O1"),
    "amp_o2": lambda: _with_amp("O2"),
    "surgered": surgered,
}
"""Each gives the arguments of `trainingModel`."""
OPTIMIZERS = {
    name: getattr(module, name)
    for module, names in (
        (poptorch.optim, "SGD Adam AdamW LAMB RMSprop"),
        (optimizers, "FusedSGD FusedAdam FusedLAMB FusedNovoGrad FusedAdagrad"),
    )
    for name in names.split()
}
