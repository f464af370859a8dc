"""PopTorch's API without an IPU: whole training steps, compiled for ONNX Runtime."""

import importlib.util
from typing import Any

from poptorch_like import enums, optim, poptorch_core, testing
from poptorch_like._version import __version__
from poptorch_like.compiler.capture.extension import register_decomposition, register_lowering
from poptorch_like.compiler.capture.nest import ICustomArgParser, registerCustomArgParser
from poptorch_like.data import DataLoader
from poptorch_like.executor import PoplarExecutor, inferenceModel, trainingModel
from poptorch_like.executor.hooks import registerPostCompileHook, registerPreCompileHook
from poptorch_like.executor.wrapped import module_repr
from poptorch_like.hardware import ipuHardwareIsAvailable, ipuHardwareVersion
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

_SUBMODULES = ("apex", "autocasting", "compat", "functional", "profiling", "torch_core")
_FACES = ("precision", "parallel", "executables", "operations")


def __getattr__(name: str) -> Any:
    """The companion APIs load on first use."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for face in _FACES:
        if (
            not name.startswith("_")
            and name not in _FACES
            and importlib.util.find_spec(f"{__name__}.{face}")
        ):
            module = importlib.import_module(f"{__name__}.{face}")
            if name in module.__all__:
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
