"""Unpickles a model from a file that is not trusted. Two rules keep the file from running code.

- Only the rebuilders of tensors and plain data are called. Other objects are allocated empty and
  given their attributes.
- The file can refer only to what a model is made of, so `os.system` cannot come back as a hook.
"""

import collections
import enum
import functools
import importlib
import inspect
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


def _names(table: Mapping[str, str]) -> frozenset[str]:
    return frozenset(f"{module}:{name}" for module, row in table.items() for name in row.split())


_REBUILDERS = _names(
    {
        "argparse": "Namespace",
        "builtins": "bool bytearray complex dict float frozenset int list range set slice str",
        "collections": "Counter OrderedDict deque",
        "datetime": "date datetime timedelta timezone",
        "fractions": "Fraction",
        "functools": "partial",
        "logging": "getLogger",
        "numpy": "dtype",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy.core.multiarray": "_reconstruct scalar",
        "pathlib": "Path PosixPath WindowsPath",
        "pathlib._local": "Path PosixPath WindowsPath",
        "torch": "Size device",
        "torch._C": "Generator",
        "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_sparse_tensor "
        "_rebuild_tensor_v2 _rebuild_tensor_v3",
        "torch.serialization": "_get_layout",
        "types": "SimpleNamespace",
    }
)
"""What a pickle may call, under the names that pickles give them."""
_INERT = _names(
    {
        "_operator": "add matmul mul neg sub truediv",
        "builtins": "Ellipsis abs max min sum",
        "numpy": "ndarray",
        "torch._C": "TensorBase _VariableFunctionsClass",
    }
)
"""What it may refer to besides, but never call."""
_MODEL_PACKAGES = (
    *("torch.ao.", "torch.distributions.", "torch.functional.", "torch.nn.", "torch.optim."),
    *("torch.utils.hooks.", "poptorch_like.apex.", "poptorch_like.functional."),
    *("poptorch_like.operations.", "poptorch_like.ops.poptorch.", "poptorch_like.torch_core."),
    "math.",
)
"""The parts of torch, this library and Python whose functions and objects a model may hold."""
_OPENING_FILES = ("from_file", "register_custom_op_library")
_OWNERS = (nn.Module, torch.optim.Optimizer, Tensor)
_PLAIN_ALLOCATORS = (object, dict, list, set, tuple, str, int, float)
_PLAIN_STEPS: Mapping[int, Any] = pickle._Unpickler.dispatch


class UntrustedError(pickle.UnpicklingError):
    """The pickle does more than rebuild a model. The message says what."""


class RestrictedUnpickler(pickle._Unpickler):
    """Python's own unpickler, since only that one lets each call be checked."""

    dispatch: ClassVar[dict[int, Any]] = dict(_PLAIN_STEPS)
    stack: list[Any]

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._rebuilders: list[Any] = []
        # These would call or return whatever they are given, so checked forms take their place.
        self._checked: dict[str, Callable[..., Any]] = {
            "builtins:getattr": _method,
            "builtins:type": _type_of_none,
            "collections:defaultdict": _default_dict,
            "kernels._internals.layer.layer:_rebuild_kernel_func": self._module_like,
            "torch._tensor:_rebuild_from_type_v2": self._tensor_of_type,
            "torch.storage:_load_from_bytes": _storage,
        }

    def find_class(self, module: str, name: str) -> Any:
        stored = f"{module}:{name}"
        if stored in self._checked:
            self._rebuilders.append(self._checked[stored])
            return self._checked[stored]
        is_listed = stored in _REBUILDERS or stored in _INERT
        # Importing runs code too, and some of Python's own modules are programs.
        is_program = _is_standard(module) or module.endswith(".__main__")
        if is_program and not is_listed and module != "math":
            raise UntrustedError(f"refers to {stored:.200}")
        found = super().find_class(module, name)
        if stored in _REBUILDERS:
            self._rebuilders.append(found)
        elif not (is_listed or _belongs_in_a_model(found)):
            raise UntrustedError(f"refers to {stored:.200}")
        return found

    def _require_rebuilder(self, function: Any) -> None:
        is_listed = any(function is rebuilder for rebuilder in self._rebuilders)
        is_class = isinstance(function, type) and (
            issubclass(function, enum.Enum | nn.UninitializedParameter | nn.UninitializedBuffer)
            or (_is_ours(function) and issubclass(function, torch.optim.Optimizer))
        )
        if not (is_listed or is_class):
            raise UntrustedError(f"calls {_name_of(function)}")

    def _tensor_of_type(self, rebuild: Any, cls: Any, arguments: Any, state: Any) -> Any:
        self._require_rebuilder(rebuild)
        unchecked = super().find_class("torch._tensor", "_rebuild_from_type_v2")
        return unchecked(rebuild, cls, arguments, state)

    def _module_like(self, module: str, name: str) -> nn.Module:
        """Hugging Face wraps some functions, such as rotary embeddings, in local module classes."""
        model = None if _is_standard(module) else getattr(importlib.import_module(module), name)
        if not isinstance(model, nn.Module):
            raise UntrustedError(f"refers to {module:.100}:{name:.100}")
        return type(model)()

    def _reduce(self) -> None:
        self._require_rebuilder(self.stack[-2])
        _PLAIN_STEPS[pickle.REDUCE[0]](self)

    def _allocate(self, opcode: bytes, depth: int) -> None:
        cls = self.stack[-depth]
        if not (_belongs_in_a_model(cls) or any(cls is each for each in self._rebuilders)):
            raise UntrustedError(f"calls {_name_of(cls)}")
        _PLAIN_STEPS[opcode[0]](self)

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, type | enum.Enum) or inspect.isroutine(target):
            raise UntrustedError(f"changes {_name_of(target)}")
        for attributes in state if type(state) is tuple else [state]:
            if isinstance(attributes, dict):
                require_own_methods(target, attributes)
        _PLAIN_STEPS[pickle.BUILD[0]](self)

    def _refuse(self) -> None:
        raise UntrustedError("makes objects in a way that no saved model does")

    dispatch[pickle.REDUCE[0]] = _reduce
    dispatch[pickle.NEWOBJ[0]] = functools.partial(_allocate, opcode=pickle.NEWOBJ, depth=2)
    dispatch[pickle.NEWOBJ_EX[0]] = functools.partial(_allocate, opcode=pickle.NEWOBJ_EX, depth=3)
    dispatch[pickle.BUILD[0]] = _build
    dispatch.update(dict.fromkeys(pickle.INST + pickle.OBJ, _refuse))


def require_own_methods(target: object, attributes: Mapping[Any, Any]) -> None:
    """Loading calls methods such as `named_modules`, so the file must not replace any."""
    for name, value in attributes.items():
        is_method = inspect.isroutine(inspect.getattr_static(type(target), str(name), None))
        if is_method and callable(value) and name != "forward":
            raise UntrustedError(f"replaces the method {name} of a {type(target).__name__}")


def _belongs_in_a_model(item: Any) -> bool:
    if isinstance(item, type):
        return _is_rebuildable(item)
    if inspect.isroutine(item):
        return _is_model_function(item)
    return isinstance(item, torch.dtype | torch.memory_format | enum.Enum | nn.Module)


def _is_rebuildable(cls: type) -> bool:
    """Whether it is a module, an optimizer or a tensor, or is rebuilt without running code."""
    if cls is Tensor or _is_ours(cls) or _is_in_model_package(cls):
        return True
    if _is_standard(cls.__module__) or _package(cls.__module__) == "torch":
        return False
    if issubclass(cls, (*_OWNERS, enum.Enum)):
        return True
    set_state = getattr(cls, "__setstate__", None)
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return (
        (is_named_tuple or any(cls.__new__ is base.__new__ for base in _PLAIN_ALLOCATORS))
        and (set_state is None or set_state.__module__ == "dataclasses")
        and not hasattr(cls, "__del__")
    )


def _is_model_function(function: Any) -> bool:
    """Whether it is a tensor operation, or comes from the program or from a library's models."""
    home = getattr(getattr(function, "__objclass__", function), "__module__", None) or "builtins"
    if function.__name__ in _OPENING_FILES:
        return False
    if _is_in_model_package(function):
        return True
    if not inspect.isfunction(function):
        return _package(home) == "torch" and hasattr(torch.ops.aten, function.__name__)
    if _is_standard(home) or _package(home) in ("torch", "poptorch_like"):
        return False
    members = vars(sys.modules[home])
    folders = Path(members.get("__file__") or "").parts
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(folders)
    return not is_installed or any(
        isinstance(cls, type) and issubclass(cls, nn.Module) and cls.__module__ == home
        for cls in list(members.values())
    )


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_standard(module: str) -> bool:
    return _package(module) in sys.stdlib_module_names


def _is_ours(item: Any) -> bool:
    return _package(item.__module__) == "poptorch_like"


def _is_in_model_package(item: Any) -> bool:
    return f"{getattr(item, '__module__', '')}.".startswith(_MODEL_PACKAGES)


def _name_of(item: Any) -> str:
    name = getattr(item, "__qualname__", type(item).__name__)
    return f"{getattr(item, '__module__', '')}:{name}"[:200]


def _method(owner: Any, name: str) -> Any:
    """Pickle writes torch's functions, and bound methods, as calls of `getattr`."""
    found = getattr(owner, name)
    function = found.__func__ if isinstance(found, types.MethodType) else found
    if name.startswith("__") or not _belongs_in_a_model(function):
        raise UntrustedError(f"refers to {_name_of(found)}")
    return found


def _type_of_none(_none: None) -> type:
    """Pickle writes `NoneType` as `type(None)`."""
    return types.NoneType


def _default_dict(factory: Any = None) -> dict[Any, Any]:
    """Looking up a missing key calls the factory."""
    if factory is not None and _name_of(factory) not in _REBUILDERS:
        raise UntrustedError(f"calls {_name_of(factory)}")
    return collections.defaultdict(factory)


def _storage(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        raise UntrustedError("hides other objects in a tensor's storage") from error
