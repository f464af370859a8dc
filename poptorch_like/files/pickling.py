"""The one pickled part of a saved file: the model, the optimizer and the options."""

import inspect
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poptorch_like.executor.model import _Function
from poptorch_like.files.unpickling import RestrictedUnpickler, require_own_methods
from poptorch_like.optim.recipes import innermost
from poptorch_like.optim.several import Optimizers
from poptorch_like.options import Options
from poptorch_like.options.errors import Error
from poptorch_like.options.group import OptionGroup

_PUBLIC_MODULES = tuple(
    f"poptorch_like{suffix}"
    for suffix in (
        *("", ".optim", ".autocasting", ".functional", ".torch_core"),
        *(".apex.normalization", ".apex.optimizers", ".apex.parallel"),
    )
)
_OF_THIS_RUN = ("cache_dir", "distributed_process_id", "num_distributed_processes")


class Objects(NamedTuple):
    model: nn.Module
    optimizer: Optimizers | None
    options: Options


def dumps(objects: Objects, tensors: Mapping[str, Tensor]) -> bytes:
    """The pickle refers to `tensors` by name, and holds none of their data."""
    content = objects._asdict() | {"options": _values(objects.options)}
    if isinstance(objects.model, _Function):
        content["model"] = objects.model.forward
    if isinstance(objects.optimizer, list):
        content["optimizer attributes"] = [*map(_dropped_attributes, objects.optimizer)]
    elif objects.optimizer is not None:
        content["optimizer attributes"] = _dropped_attributes(objects.optimizer)
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, tensors).dump(content)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise Error(
            f"The model cannot be pickled: {error}",
            fix="Define its classes and functions at the top of a module, or pass "
            "export_model=False and open the file with loadExecutable.",
        ) from error
    return buffer.getvalue()


def loads(data: bytes, tensors: Mapping[str, Tensor], *, trusted: bool) -> Objects:
    """A `trusted` pickle may run any code. Another raises `UntrustedError` if it tries to."""
    unpickler = (_TrustingUnpickler if trusted else _CheckingUnpickler)(io.BytesIO(data))
    unpickler.tensors = tensors
    content, options = unpickler.load(), Options()
    _restore(options, content["options"])
    model, optimizer = content["model"], content["optimizer"]
    if dropped := content.get("optimizer attributes"):
        is_list = isinstance(optimizer, list)
        pairs = zip(optimizer, dropped, strict=True) if is_list else [(optimizer, dropped)]
        for member, attributes in pairs:
            if not trusted:
                require_own_methods(innermost(member), attributes)
            vars(innermost(member)).update(attributes)
    return Objects(model if isinstance(model, nn.Module) else _Function(model), optimizer, options)


def _dropped_attributes(optimizer: Any) -> dict[str, Any]:
    """torch's own pickle drops these, although the step reads some: `max_grad_norm`, say."""
    owner = innermost(optimizer)
    kept = owner.__getstate__()
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name in kept or name.startswith("_") or inspect.isroutine(value))
    }


def _values(group: OptionGroup) -> dict[str, Any]:
    """Plain values, so that options which a later release adds get their defaults."""
    return {
        "values": {k: v for k, v in group._values.items() if k not in _OF_THIS_RUN},
        "groups": {name: _values(inner) for name, inner in group._groups().items()},
    }


def _restore(group: OptionGroup, saved: Mapping[str, Any]) -> None:
    group._values.update(saved["values"])
    for name, inner in group._groups().items():
        if name in saved["groups"]:
            _restore(inner, saved["groups"][name])


def _location(tensor: Tensor) -> tuple[Any, ...]:
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
    return tensor.device, tensor.data_ptr(), *layout


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(file, protocol=4)
        self._names = {
            _location(tensor): name for name, tensor in tensors.items() if tensor.numel()
        }

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        # A parameter is pickled as usual, around its data, which is such a tensor.
        if type(value) is Tensor and not (value.requires_grad or vars(value) or value.is_sparse):
            name = self._names.get(_location(value))
            return ("complex" if value.is_complex() else "tensor", name) if name else None
        # Our classes go by their public names, which stay when their modules move.
        if isinstance(value, type) and value.__module__.startswith("poptorch_like."):
            for module in _PUBLIC_MODULES:
                if getattr(sys.modules.get(module), name := value.__name__, None) is value:
                    return module, name
        return None


class _PersistentIds:
    """Resolves what `_Pickler` wrote by name."""

    tensors: Mapping[str, Tensor]
    find_class: Callable[[str, str], Any]

    def persistent_load(self, key: Any) -> Any:
        space, name = key
        if space == "complex":
            return torch.view_as_complex(self.tensors[name]).detach()
        return self.tensors[name] if space == "tensor" else self.find_class(space, name)


class _TrustingUnpickler(_PersistentIds, pickle.Unpickler):
    pass


class _CheckingUnpickler(_PersistentIds, RestrictedUnpickler):
    pass
