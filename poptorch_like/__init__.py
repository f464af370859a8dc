"""PopTorch's API without an IPU: whole training steps, compiled for ONNX Runtime."""

import gc
import importlib
from typing import TYPE_CHECKING

from poptorch_like._version import __version__, private_names_of

with private_names_of("torch"):
    from poptorch_like import _torch

from poptorch_like import (
    _moved,
    _onnxruntime,
    compat,
    enums,
    optim,
    poptorch_core,
    replica_groups,
    testing,
)
from poptorch_like.compiler.capture.python.parsers import ICustomArgParser, registerCustomArgParser
from poptorch_like.data import AsynchronousDataAccessor, DataLoader
from poptorch_like.hardware import ipuHardwareIsAvailable, ipuHardwareVersion
from poptorch_like.ops.context import isRunningOnIpu
from poptorch_like.ops.poptorch.marks import identity_loss
from poptorch_like.optim.recipes import register_update_rule
from poptorch_like.options import Options, TensorLocationSettings, garbage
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
from poptorch_like.precision import *

__all__ = [
    "CPU",
    "AnchorMode",
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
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
    "MixedPrecisionStats",
    "MixedPrecisionTrainer",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorCoreConfig",
    "TensorCoreInfo",
    "TensorCoreOperationType",
    "TensorCorePrecision",
    "TensorLocationSettings",
    "UnrecoverableError",
    "UnsupportedOpError",
    "VariableRetrievalMode",
    "__version__",
    "autocast",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "fps",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "module_repr",
    "nearest",
    "nop",
    "optim",
    "poptorch_core",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "register_custom_op",
    "register_custom_op_library",
    "register_decomposition",
    "register_lowering",
    "register_update_rule",
    "removeBlocks",
    "saveTimeline",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "suggestSplit",
    "testing",
    "trainingModel",
]

_COMPANIONS = ("apex", "functional", "profiling", "torch_core")

if TYPE_CHECKING:
    from poptorch_like import apex, functional, profiling, torch_core
    from poptorch_like._deferred import *
else:

    def __getattr__(name: str) -> object:
        """The compiler and the companion APIs load on first use, which keeps the import quick."""
        if name in _COMPANIONS:
            return importlib.import_module(f"{__name__}.{name}")
        if name in compat.private.MODULES:
            return importlib.import_module(f"{compat.private.__name__}.{name}")
        if name in __all__:
            with garbage.quick_collections():
                globals()[name] = getattr(importlib.import_module(f"{__name__}._deferred"), name)
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
