"""A graph from Dynamo as a callable: compiled on its first call, or split around what cannot be."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler.capture.region.nodes import Uncompilable, first_line, line_of, name_of
from poptorch_like.compiler.capture.tracer.aliasing import overlap
from poptorch_like.dynamo import refusals, rewriting
from poptorch_like.dynamo.call import Call
from poptorch_like.dynamo.compilation import Compilations
from poptorch_like.options.log import logger

_CALLS_KEPT = 256


class Region:
    """It relies on Dynamo's guards, and looks only at the arguments that those leave open."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._compilations = module, Compilations(module)
        self._open = self._compilations.open_arguments
        self._calls: dict[Hashable, Call] = {}
        self._floats: dict[int, str] = {}
        self._instead: Callable[..., Any] | None = None
        """Set once it is known that the region cannot be compiled whole."""
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        if _torch.is_transforming():
            self._log_whole("it is called under torch.func or forward-mode gradients")
            return self._module(*args)
        if self._instead:
            return self._instead(*args)
        key = tuple([_key(args[i]) for i in self._open])
        if (call := self._calls.get(key)) is None:
            with self._lock:
                self._prepare(args, key)
            return self(*args)
        if call.written and _shares_memory(args, call.written):
            self._log_whole("it writes to an argument that shares memory with another")
            return self._module(*args)
        return call(args)

    def _prepare(self, args: Sequence[Any], key: Hashable) -> None:
        if self._instead or key in self._calls:
            return
        if reason := refusals.of_whole(args):
            self._log_whole(reason)
            self._instead = self._module
            return
        try:
            if reasons := refusals.of_nodes(self._module.graph, args, self._changed_floats(args)):
                raise Uncompilable(reasons)
            self._calls[key] = self._compilations.call_for(args)
        except Uncompilable as refusal:
            self._split(refusals.with_followers(self._module.graph, refusal.reasons))
        if len(self._calls) > _CALLS_KEPT:
            del self._calls[next(iter(self._calls))]

    def _changed_floats(self, args: Sequence[Any]) -> set[int]:
        """A float is a constant of the programs, until it is seen to change."""
        floats = {i: repr(x) for i, x in enumerate(args) if isinstance(x, float)}
        return {i for i, text in floats.items() if self._floats.setdefault(i, text) != text}

    def _split(self, reasons: Mapping[fx.Node, str]) -> None:
        for node in self._module.graph.nodes:
            if reason := reasons.get(node):
                _log_once(f"torch runs {name_of(node)} at {line_of(node)}, since {reason}.")
        self._instead = rewriting.around(self._module, reasons, Region).forward
        self._calls.clear()

    def _log_whole(self, reason: str) -> None:
        _log_once(f"torch runs the graph at {first_line(self._module.graph)}, since {reason}.")


@functools.cache
def _log_once(message: str) -> None:
    logger.warning(message)


def _key(argument: Any) -> object:
    if isinstance(argument, Tensor):
        is_strided = argument.layout is torch.strided and not argument.is_nested
        return is_strided and (argument.shape, argument.stride(), argument.requires_grad)
    return repr(argument) if isinstance(argument, int | float) else type(argument)


def _shares_memory(args: Sequence[Any], written: set[int]) -> bool:
    """Whether a written argument overlaps another argument. Dynamo has no guard for this."""
    storages = [_torch.storage_address(x) if isinstance(x, Tensor) else 0 for x in args]
    if len(set(storages)) == len(storages):
        return False
    own = {storages[i]: i for i in written}
    near = [i for i, storage in enumerate(storages) if storage and storage in own]
    if len(near) == len(own):
        return False
    return any(overlap(args[i], args[k]) for i in written for k in near if k != i)
