"""An executor's view of the user's model: its weights, and the modes that it was wrapped in.

Training also adds two methods to the model, as PopTorch does. The model's class is left as it is.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

from torch import Tensor, jit, nn, strided

from poptorch_like._executors import trainers_of
from poptorch_like.compiler.capture.python.parameters import named_weight_holders
from poptorch_like.ops.poptorch.blocks import block_mark
from poptorch_like.options.errors import Error

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_IDLE: dict[str, Callable[[], Any]] = {"copyWeightsToHostIfNeeded": bool, "destroy": NoneType}
"""What each added method does without an executor: return False, and return None."""


def module_repr(module: nn.Module) -> str:
    """The model's layers, as an executor's `repr` shows them, with their `BeginBlock` marks."""
    return repr(_Marked(module))


class _Marked:
    """Takes the place of a module while it is printed."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __repr__(self) -> str:
        # The module's own repr does the layout: a ModuleList folds the layers that print alike.
        copied = _shallow_copy(self._module)
        vars(copied)["_modules"] = {
            name: _Marked(child) if child is not None and _has_marks(child) else child
            for name, child in self._module._modules.items()
        }
        return f"{block_mark(self._module) or ''}{copied!r}"


def _has_marks(module: nn.Module) -> bool:
    return any(map(block_mark, module.modules()))


def _shallow_copy(module: nn.Module) -> nn.Module:
    """`copy.copy` would go through `__getstate__`, which a parametrized module refuses."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module))
    return copied


class _Function(nn.Module):
    """Lets a plain callable be wrapped. A bound method keeps its module's mode at wrap time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        owner = getattr(function, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None


def _refuse_torchscript(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if isinstance(module, jit.ScriptModule):
            raise Error(
                f"{name or 'The model'} is a TorchScript module, whose weights cannot be traced.",
                fix="Use the nn.Module that it was made from: remove torch.jit.script or trace.",
            )


class WrappedModel:
    def __init__(self, model: nn.Module | Callable[..., Any], training: bool) -> None:
        if not isinstance(model, nn.Module) and (training or not callable(model)):
            wrapper = "trainingModel needs" if training else "inferenceModel needs a callable or"
            raise Error(f"{wrapper} a torch.nn.Module, got {type(model).__name__}.")
        self.root = model if isinstance(model, nn.Module) else _Function(model)
        _refuse_torchscript(self.root)
        self._training = training
        # Holds the root's plain attributes as they are now, and shares the rest.
        self._snapshot = _shallow_copy(self.root)
        self._modes = {module: module.training for module in self.root.modules()}
        self._mode_handed_out: bool | None = None

    @property
    def public(self) -> nn.Module:
        """What `executor.model` is: the user's object for training, else a shallow copy."""
        return self.root if self._training else self._snapshot

    def hand_out(self) -> nn.Module:
        """`public`. A change of its mode before the next call is meant for this executor."""
        if self._mode_handed_out is None:
            self._mode_handed_out = self.public.training
        return self.public

    def follow_handed_out_mode(self) -> bool:
        """Adopt the mode set by `executor.model.train()` or `.eval()`. True if there was one."""
        before, self._mode_handed_out = self._mode_handed_out, None
        if before is None or before == self.public.training:
            return False
        self._adopt_modes()
        return True

    def train(self, mode: bool) -> None:
        """Set this executor's mode. An inference executor leaves the user's model alone."""
        others = {module: module.training for module in self.root.modules()}
        self.public.train(mode)
        self._adopt_modes()
        if not self._training:
            for module, flag in others.items():
                module.training = flag

    def follow_frozen_submodules(self) -> None:
        """Submodules set to eval since wrapping, as for a frozen batch norm, compile that way."""
        if self.root.training or not self._training:
            for module in list(self.root.modules())[1:]:
                self._modes[module] = self._modes.get(module, True) and module.training

    def modes(self) -> dict[nn.Module, bool]:
        """Each module's mode here. One added since wrapping comes with its own."""
        self._modes = {m: self._modes.get(m, m.training) for m in self.root.modules()}
        return self._modes

    def attributes(self) -> dict[nn.Module, dict[str, Any]]:
        """What the modules' attributes are during a trace."""
        values = {module: {"training": mode} for module, mode in self.modes().items()}
        present = vars(self.root)
        plain = {
            k: v for k, v in vars(self._snapshot).items() if k in present or not self._training
        }
        values[self.root] = plain | values[self.root]
        return values

    def weights(self, others: Iterable[Tensor]) -> dict[str, Tensor]:
        """Parameters, buffers and `others`, each once. A tied weight has its first name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, holder, key in named_weight_holders(self.root):
            if nn.parameter.is_lazy(holder[key]):
                raise Error(
                    f"{name} belongs to a lazy module and has no shape yet.",
                    fix="Call the model once eagerly before the wrapper's first call.",
                )
            if holder[key] is None:
                continue
            if holder[key].layout != strided:
                raise Error(
                    f"{name} is a sparse tensor, and those cannot be compiled.",
                    fix="Convert it with to_dense(), or pass a graph as a list of edges.",
                )
            found.setdefault(id(holder[key]), (name, holder[key]))
        for i, tensor in enumerate(others):
            found.setdefault(id(tensor), (f"<outside>.{i}", tensor))
        return dict(found.values())

    def registries(self) -> list[dict[Any, Any]]:
        return [vars(module)[name] for module in self.root.modules() for name in _REGISTRIES]

    def _adopt_modes(self) -> None:
        self._modes = {module: module.training for module in self.root.modules()}
        self._modes[self.root] = self.public.training
        self._mode_handed_out = None


class _Mark:
    """Calls the method of its name on the model's trainers, without keeping them alive."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self.name, self._model = name, weakref.ref(model)

    def __call__(self) -> Any:
        results = [getattr(executor, self.name)() for executor in trainers_of(self._model())]
        return any(results) or _IDLE[self.name]()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or saved model has no executor, and must load without this library."""
        return functools.partial, (_IDLE[self.name],)


def mark(model: nn.Module) -> None:
    """Add the methods, except where the model has its own of that name."""
    for name, idle in _IDLE.items():
        if not hasattr(model, name) or getattr(vars(model).get(name), "func", None) is idle:
            vars(model)[name] = _Mark(name, model)


def unmark(model: nn.Module) -> None:
    """The methods go with the last executor."""
    for name in _IDLE:
        if isinstance(vars(model).get(name), _Mark) and not trainers_of(model):
            del vars(model)[name]
