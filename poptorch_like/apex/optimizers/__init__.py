"""Apex's fused optimizers. Each works under `trainingModel` and in an eager loop."""

from poptorch_like.apex.optimizers.fused_adagrad import FusedAdagrad
from poptorch_like.apex.optimizers.fused_adam import FusedAdam
from poptorch_like.apex.optimizers.fused_lamb import FusedLAMB, FusedMixedPrecisionLamb
from poptorch_like.apex.optimizers.fused_novograd import FusedNovoGrad
from poptorch_like.apex.optimizers.fused_sgd import FusedSGD

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
]
