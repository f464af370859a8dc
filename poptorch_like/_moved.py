"""Finds the classes and functions that a release's pickles name in modules that have since moved.

A pickle imports each by its module's path, so the old paths still import, with just these names.
"""

import functools
import importlib.abc
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PUBLIC = {
    "compiler.capture.extension": "register_decomposition register_lowering",
    "compiler.capture.nest": "ICustomArgParser registerCustomArgParser",
    "control_flow": "cond for_loop",
    "executables": "load",
    "executor": "inferenceModel trainingModel",
    "executor.wrapped": "module_repr",
    "host_ops": "CPU NameScope ctc_beam_search_decoder ipu_print_tensor",
    "ops.blocks": "BeginBlock Block BlockFunction removeBlocks",
    "ops.custom": "custom_op register_custom_op register_custom_op_library",
    "ops.hints": "Attribute fps nearest nop set_available_memory",
    "ops.marks": "identity_loss",
    "ops.multi_conv": "MultiConv",
    "ops.pieces": "dynamic_slice dynamic_update serializedMatMul",
    "ops.recomputation": "recomputationCheckpoint",
}
"""By stored module, the names that `poptorch_like` itself exports."""
_TODAY = {
    ("executor.wrapped", "_Function"): "poptorch_like.executor.model:_Function",
    ("ops.blocks", "BlockMark"): "poptorch_like.ops.poptorch.blocks:BlockMark",
    ("ops.blocks", "_Callable"): "poptorch_like.ops.poptorch.blocks:_Callable",
    ("ops.scaling", "ScaleRule"): "poptorch_like.ops.optim.scaling:ScaleRule",
    ("ops.updates", "Moment"): "poptorch_like.optim:Moment",
} | {
    (module, name): f"poptorch_like:{name}"
    for module, names in _PUBLIC.items()
    for name in names.split()
}
_MODULES = {f"poptorch_like.{module}" for module, _ in _TODAY}


def find(module: str, name: str) -> object:
    """Today's object for a stored module and name. It serves as that module's `__getattr__`."""
    if today := _TODAY.get((module.removeprefix("poptorch_like."), name)):
        return pkgutil.resolve_name(today)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find, module.__name__)


sys.meta_path.append(_Finder())  # Last, so that a module which exists is found first.
