"""Autocast regions: which policy holds at a torch call, in an eager run and in a trace alike."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode

from poptorch_like.ops.autocast import cast_rules
from poptorch_like.ops.autocast.cast_rules import Region
from poptorch_like.options.policy import Casting
from poptorch_like.options.precision import PrecisionSettings

ANNOTATION = "_poptorch_autocast"
"""The attribute in which `module.autocast(enabled)` keeps its argument."""


class Scope:
    """The regions of one thread's eager code, or of one trace."""

    def __init__(self, settings: PrecisionSettings | None = None) -> None:
        self.settings = settings
        """None outside a trace."""
        self._region = Region()
        self.is_watching = settings is not None
        """Whether some mode already hands this scope's calls to `cast_call`."""
        self._modules: list[tuple[nn.Module, contextlib.ExitStack]] = []

    @contextlib.contextmanager
    def entered(self, region: Region) -> Iterator[None]:
        outer = self.region()
        self.move_to(region)
        try:
            yield
        finally:
            self.move_to(outer)

    def region(self) -> Region:
        return self._region

    def move_to(self, region: Region) -> None:
        self._region = region

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Make this the thread's scope, and let it see which modules run."""
        outer, _thread.scope = _thread.scope, self
        try:
            with (
                module_hooks.register_module_forward_pre_hook(self._before),
                module_hooks.register_module_forward_hook(self._after, always_call=True),
            ):
                yield
        finally:
            _thread.scope = outer

    def _before(self, module: nn.Module, _args: Any) -> None:
        if _thread.scope is not self:
            return
        undo = contextlib.ExitStack()
        self._modules.append((module, undo))
        self._enter_module(module, undo)

    def _enter_module(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        if ANNOTATION in vars(module):
            undo.enter_context(autocast_region(vars(module)[ANNOTATION]))
        region = current()
        classes = region.casting.classes if region.casting else ()
        if listed := tuple(cls for cls in type(module).__mro__ if cls in classes):
            undo.enter_context(self.entered(region._replace(inside=listed + region.inside)))
        if isinstance(module, nn.RNNBase) and "check_input" not in vars(module):
            vars(module)["check_input"] = functools.partial(_check_all_but_dtype, module)
            undo.callback(vars(module).pop, "check_input")

    def _after(self, module: nn.Module, _args: Any, _result: Any) -> None:
        if _thread.scope is self and self._modules and self._modules[-1][0] is module:
            self._modules.pop()[1].close()


_latest_regions: weakref.WeakKeyDictionary[nn.Module, Region] = weakref.WeakKeyDictionary()


class _EagerScope(Scope):
    """Notes each module's region, for a checkpoint that runs it again during backward."""

    def __init__(self) -> None:
        super().__init__()
        self.is_watching = True

    def _enter_module(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        _latest_regions[module] = self.region()
        super()._enter_module(module, undo)


class _RecomputingScope(Scope):
    """Puts each module back in the region where it last ran."""

    def _enter_module(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        if module in _latest_regions and not self.region().as_eager:
            undo.enter_context(self.entered(_latest_regions[module]))
            undo.enter_context(_EagerCalls(self))
        super()._enter_module(module, undo)


@contextlib.contextmanager
def recomputing_alike() -> Iterator[None]:
    """For an eager backward pass: a module that a checkpoint runs again gets its region back."""
    with _RecomputingScope().installed(), contextlib.ExitStack() as stack:
        if _latest_regions:
            # A scope belongs to one thread, and autograd would give a GPU's work to another.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _check_all_but_dtype(layer: nn.RNNBase, x: Tensor, batch_sizes: Tensor | None) -> None:
    """A recurrent layer refuses mixed dtypes before the call in which they are reconciled."""
    dtype = layer.weight_ih_l0.dtype
    assert isinstance(dtype, torch.dtype)
    type(layer).check_input(layer, cast_rules.cast_all(x, dtype), batch_sizes)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()


_thread = _Thread()


def current() -> Region:
    return _thread.scope.region()


def casting_is_active() -> bool:
    """Whether a policy casts the calls that are made here."""
    return current().casting is not None


@contextlib.contextmanager
def casting_disabled() -> Iterator[None]:
    """A region in which no policy casts."""
    with autocast_region(False):
        yield


@contextlib.contextmanager
def autocast_region(enabled: bool) -> Iterator[None]:
    """A region under the executor's policy. Eager code has no executor, so only False acts."""
    scope, region = _thread.scope, current()
    if not enabled:
        region = region._replace(casting=None, inside=())
    # Within a policy of the model's own, eager and compiled runs must agree.
    elif scope.settings and scope.settings.autocast and not region.as_eager:
        region = region._replace(casting=scope.settings.casting)
    with scope.entered(region):
        yield


@contextlib.contextmanager
def policy_region(casting: Casting, *, verbose: bool = False) -> Iterator[None]:
    """A region under `casting`, eager or traced."""
    scope = _thread.scope
    with contextlib.ExitStack() as stack:
        if not scope.is_watching:
            scope = _EagerScope()
            stack.enter_context(scope.installed())
            stack.enter_context(_EagerCalls(scope))
        if scope.settings is None or scope.settings.autocast:
            stack.enter_context(scope.entered(Region(casting, (), True, verbose)))
        yield


class _EagerCalls(TorchFunctionMode):
    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if _thread.scope is not self._scope or not casting_is_active():
            return function(*args, **kwargs or {})
        return cast_rules.cast_call(self, current(), function, function, args, dict(kwargs or {}))
