"""Autocast regions: which policy holds at a torch call, in an eager run and in a trace alike."""

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode

from poptorch_like.ops import cast_rules
from poptorch_like.ops.marks import LOSS_FUNCTIONS
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.policy import Casting, Entry, op_name
from poptorch_like.options.precision import PrecisionSettings

ANNOTATION = "_poptorch_autocast"
"""The attribute in which `module.autocast(enabled)` keeps its argument."""


class Region(NamedTuple):
    """What holds at one point of a forward pass."""

    casting: Casting | None = None
    """None while casting is off."""
    inside: tuple[Entry, ...] = ()
    """The policy's module classes whose instances are running, innermost first."""
    as_eager: bool = False
    """An enclosing region also acts eagerly, so unlisted operations must follow torch."""
    verbose: bool = False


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
        if listed := tuple(kind for kind in type(module).__mro__ if kind in classes):
            undo.enter_context(self.entered(region._replace(inside=listed + region.inside)))
        if isinstance(module, nn.RNNBase) and "check_input" not in vars(module):
            vars(module)["check_input"] = functools.partial(_check_all_but_dtype, module)
            undo.callback(vars(module).pop, "check_input")

    def _after(self, module: nn.Module, _args: Any, _result: Any) -> None:
        if _thread.scope is self and self._modules and self._modules[-1][0] is module:
            self._modules.pop()[1].close()


_latest_regions: weakref.WeakKeyDictionary[nn.Module, Region] = weakref.WeakKeyDictionary()


class _EagerScope(Scope):
    def __init__(self) -> None:
        super().__init__()
        self.is_watching = True

    def _enter_module(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        _latest_regions[module] = self.region()
        super()._enter_module(module, undo)


class _RecomputingScope(Scope):
    def _enter_module(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        if module in _latest_regions and not self.region().as_eager:
            undo.enter_context(self.entered(_latest_regions[module]))
            undo.enter_context(_EagerCalls(self))
        super()._enter_module(module, undo)


def recomputing_alike() -> AbstractContextManager[None]:
    """For an eager backward pass: a module that a checkpoint runs again gets its region back."""
    return _RecomputingScope().installed()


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


def cast_call(
    mode: TorchFunctionMode,
    function: Callable[..., Any],
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    mixing: cast_rules.Mixing | None = None,
) -> Any:
    """`run`, which computes `function`, in the dtype that the region or else `mixing` chooses."""
    region, name = current(), op_name(function)
    casting = region.casting
    if casting and function is functional.multi_head_attention_forward:
        with mode:
            return _open_attention(*args, **kwargs)
    operands = cast_rules.floats_in((args, kwargs)) if cast_rules.is_castable(name, kwargs) else []
    found = {x.dtype for x in operands}
    mixed, in_place = len(found) > 1, name.endswith("_") or kwargs.get("inplace") is True
    dtype = None
    if casting and operands:
        if name in casting.refused and operands[0].dtype in HALF_TYPES:
            raise NotImplementedError(_refusal(name))
        dtype = casting.dtype_for(name.removesuffix("_"), region.inside, mixed)
    if in_place:
        is_destination = dtype is not None and args and args[0] is operands[0]
        dtype = operands[0].dtype if is_destination else None
    elif dtype is None and mixed and mixing and not region.as_eager:
        # The user's own `torch.autocast` reconciles the operands in its own way.
        dtype = None if torch.is_autocast_enabled("cpu") else mixing.dtype_for(name, operands)
    # A distance function is the user's own code, which may need the dtype that it is given.
    is_loss = function in LOSS_FUNCTIONS and not kwargs.get("distance_function")
    if is_loss and casting and not region.as_eager:
        run = functools.partial(cast_rules.call_widened, run)
    if dtype is None or found == {dtype}:
        return run(*args, **kwargs)
    if region.verbose:
        print(f"Casting the inputs of {name} to {dtype}")
    return cast_rules.call_in(dtype, name, run, args, kwargs)


def _refusal(name: str) -> str:
    if name == "binary_cross_entropy":
        return (
            "binary_cross_entropy is unsafe on a half input: its gradient overflows. Drop the "
            "sigmoid and use binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss."
        )
    return f"{name} needs float32, which a half tensor cannot take in place. Use {name[:-1]}."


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
        return cast_call(self, function, function, args, dict(kwargs or {}))


def _opened(function: Any) -> Callable[..., Any]:
    """A copy of a function of `torch.nn.functional` that does not hand itself to a mode whole."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


_open_attention = _opened(functional.multi_head_attention_forward)
