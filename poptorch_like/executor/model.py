"""An executor's view of the user's model: its weights, and the modes that it runs in.

Training also adds two methods to the model, as PopTorch does. The model's class is left as it is.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, NamedTuple

from torch import Tensor, jit, nn, strided

from poptorch_like._executors import LIVE, trainers_of
from poptorch_like._torch import CHILDREN, REGISTRIES, children, weight_registries
from poptorch_like.compiler.capture.python.guards import Guard, Guards, NamespaceGuard
from poptorch_like.compiler.capture.python.parameters import named_weight_holders
from poptorch_like.compiler.capture.python.sources import MISSING, Source
from poptorch_like.compiler.capture.tracer.recorder import TRACING
from poptorch_like.executor.guards import contents_guards
from poptorch_like.ops.poptorch.blocks import block_mark
from poptorch_like.options.errors import Error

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
        vars(copied)[CHILDREN] = {
            name: _Marked(child) if child is not None and _has_marks(child) else child
            for name, child in children(self._module).items()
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
    """Lets a plain callable be wrapped. A bound method brings its module along."""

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


class FoundWeights(NamedTuple):
    """The weights of a step, by name."""

    of_model: dict[str, Tensor]
    outside: dict[str, Tensor]
    """The optimizer's parameters that the model does not hold."""

    @property
    def all(self) -> dict[str, Tensor]:
        return self.of_model | self.outside


class WrappedModel:
    """The executor follows the mode of each module, with one exception.

    PopTorch's users wrap a model twice, and switch it to the mode of the second wrapper. So a
    trainer in training mode ignores `model.eval()`, and an inference executor in evaluation mode
    ignores `model.train()`.
    """

    def __init__(self, model: nn.Module | Callable[..., Any], training: bool) -> None:
        if not callable(model):
            wrapper, kind = "trainingModel" if training else "inferenceModel", type(model).__name__
            raise Error(f"{wrapper} needs a callable or a torch.nn.Module, got {kind}.")
        self.root = model if isinstance(model, nn.Module) else _Function(model)
        _refuse_torchscript(self.root)
        self._training = training
        self._modes = self._flags()
        self._mode_handed_out: bool | None = None
        self._copy: nn.Module | None = None
        """For inference, a shallow copy of the root. Its mode is this executor's alone."""
        self._copied: dict[str, Any] = {}
        """The attributes that the copy was last given."""
        self._renew()

    @property
    def is_function(self) -> bool:
        """Whether it is a plain function, whose weights belong to modules that it only reaches."""
        return isinstance(self.root, _Function) and self.root.owner is None

    def hand_out(self) -> nn.Module:
        """What `executor.model` is. A change of its mode is meant for this executor."""
        if self._training:
            if self._mode_handed_out is None:
                self._mode_handed_out = self.root.training
            return self.root
        if self._copy is None:
            self._copy, self._copied = _shallow_copy(self.root), dict(vars(self.root))
        self._follow(is_explicit=False)
        return self._copy

    def modes(self) -> dict[nn.Module, bool]:
        """The mode of each module here. It is the same dict for as long as they stay the same."""
        before, self._mode_handed_out = self._mode_handed_out, None
        is_explicit = before is not None and before != self.root.training
        if is_explicit or not self._guards.holds():
            self._follow(is_explicit)
        return self._modes

    def train(self, mode: bool) -> None:
        """Set this executor's mode. An inference executor leaves the user's model alone."""
        with TRACING:
            self.modes()
            flags = self._flags()
            self.root.train(mode)
            self._modes = self._flags()
            for module, flag in () if self._training else flags.items():
                module.training = flag
            self._renew()

    def _follow(self, is_explicit: bool) -> None:
        # While another thread traces this model, it has that executor's modes.
        with TRACING:
            before, is_explicit = self._modes, self._take_from_copy() or is_explicit
            if is_explicit or not self._flag_guards.holds():
                kept = set() if is_explicit else self._switched_for_others()
                flags = self._flags().items()
                modes = {m: before.get(m, flag) if m in kept else flag for m, flag in flags}
                if list(modes.items()) != list(before.items()):
                    self._modes = modes
            self._renew()

    def _switched_for_others(self) -> set[nn.Module]:
        """The modules of the models that have been switched, as a whole, to the other mode."""
        own_mode = self._training
        if self._modes[self.root] != own_mode:
            return set()
        # A plain function has no mode, but a method has that of its module.
        own = self.root.owner if isinstance(self.root, _Function) else self.root
        roots = [own] if own is not None and own.training != own_mode else []
        for other in (executor._model for executor in LIVE if executor._training != own_mode):
            if own_mode not in other._flags().values():
                roots.append(other.root)
        switched = {module for root in roots for module in root.modules()}
        return {module for module in switched if module.training != own_mode}

    def _take_from_copy(self) -> bool:
        """Give the model what was assigned to its copy. Returns whether a mode was among it."""
        present = {} if self._copy is None else vars(self._copy)
        edits = {k: v for k, v in present.items() if self._copied.get(k, MISSING) is not v}
        vars(self.root).update(edits)
        for key in self._copied.keys() - present.keys():
            vars(self.root).pop(key, None)
        return "training" in edits

    def _renew(self) -> None:
        self._flag_guards = Guards(self._mode_guards())
        guards = list(self._flag_guards)
        if self._copy is not None:
            self._copied = vars(self.root) | {"training": self._modes[self.root]}
            vars(self._copy).clear()
            vars(self._copy).update(self._copied)
            guards += contents_guards([vars(self._copy), vars(self.root)])
        self._guards = Guards(guards)

    def _flags(self) -> dict[nn.Module, bool]:
        if isinstance(self.root, _Function) and self.root.owner is not None:
            self.root.training = self.root.owner.training
        return {module: module.training for module in self.root.modules()}

    def _mode_guards(self) -> list[Guard]:
        modules = list(self.root.modules())
        flags = [NamespaceGuard(Source("", module), {"training"}) for module in modules]
        return [*flags, *contents_guards(vars(module)[CHILDREN] for module in modules)]

    def guards(self) -> list[Guard]:
        """They hold while the model has the same modes, layers and weights."""
        weights = (table for module in self._modes for table in weight_registries(module))
        return [*self._guards, *contents_guards(weights)]

    def weights(self, others: Iterable[Tensor]) -> FoundWeights:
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
        outside: dict[int, tuple[str, Tensor]] = {}
        for i, tensor in enumerate(others):
            if id(tensor) not in found:
                outside.setdefault(id(tensor), (f"<outside>.{i}", tensor))
        return FoundWeights(dict(found.values()), dict(outside.values()))

    def ties(self) -> tuple[int, ...]:
        """For each name of a weight, in order, the index of the first name of the same tensor."""
        first: dict[int, int] = {}
        holders = enumerate(named_weight_holders(self.root))
        return tuple(first.setdefault(id(holder[key]), i) for i, (_, holder, key) in holders)

    def registries(self) -> list[dict[Any, Any]]:
        return [vars(module)[name] for module in self.root.modules() for name in REGISTRIES]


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
