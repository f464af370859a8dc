"""PopTorch's API without an IPU: whole training steps, compiled for ONNX Runtime."""

import importlib
from typing import Any

from poptorch_like import enums, optim, poptorch_core, testing
from poptorch_like._version import __version__
from poptorch_like.compiler.capture.extension import register_decomposition, register_lowering
from poptorch_like.compiler.capture.nest import ICustomArgParser, registerCustomArgParser
from poptorch_like.data import DataLoader
from poptorch_like.executables import *  # noqa: F403
from poptorch_like.executor import PoplarExecutor, inferenceModel, trainingModel
from poptorch_like.executor.hooks import registerPostCompileHook, registerPreCompileHook
from poptorch_like.executor.wrapped import module_repr
from poptorch_like.hardware import ipuHardwareIsAvailable, ipuHardwareVersion
from poptorch_like.operations import *  # noqa: F403
from poptorch_like.ops.context import isRunningOnIpu
from poptorch_like.ops.marks import identity_loss
from poptorch_like.optim.recipes import register_update_rule
from poptorch_like.options import Options
from poptorch_like.options.enums import (
    AnchorMode,
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from poptorch_like.options.errors import (
    ConfigFileError,
    Error,
    RecoverableError,
    UnrecoverableError,
    UnsupportedOpError,
)
from poptorch_like.options.log import setLogLevel
from poptorch_like.parallel import *  # noqa: F403
from poptorch_like.precision import *  # noqa: F403

__all__ = [
    "AnchorMode",
    "AutoStage",
    "CommGroupType",
    "ConfigFileError",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "HalfFloatCastingBehavior",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConvPlanType",
    "Options",
    "OutputMode",
    "OverlapMode",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SharingStrategy",
    "SyncPattern",
    "UnrecoverableError",
    "UnsupportedOpError",
    "VariableRetrievalMode",
    "__version__",
    "enums",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "isRunningOnIpu",
    "module_repr",
    "optim",
    "poptorch_core",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "register_decomposition",
    "register_lowering",
    "register_update_rule",
    "setLogLevel",
    "testing",
    "trainingModel",
]

_FACES = ("executables", "operations", "parallel", "precision")
for _face in _FACES:
    __all__ += importlib.import_module(f"{__name__}.{_face}").__all__

_COMPANIONS = ("apex", "compat", "functional", "profiling", "torch_core")


def __getattr__(name: str) -> Any:
    """The companion APIs load on first use."""
    if name in _COMPANIONS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
