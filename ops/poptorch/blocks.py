"""Blocks and recomputation checkpoints. They act while a model is traced, not eagerly."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.options.strategies import checked_ipu

P = ParamSpec("P")
T = TypeVar("T")
BlockId = str | int | None


def _blocks() -> context.Blocks | None:
    """A checkpoint runs its forward again in the backward pass, where it opens no blocks."""
    trace = context.current()
    return None if trace is None or trace.is_in_backward() else context.blocks()


def _checked(ipu_id: int | None) -> int | None:
    return None if ipu_id is None else checked_ipu("A block's ipu_id", ipu_id)


class Block(nn.Module):
    """A context manager: the operations inside form a block. Equal ids are one block."""

    def __init__(self, user_id: BlockId = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, _checked(ipu_id)

    @staticmethod
    def useAutoId() -> None:
        """Name the blocks without an id "0", "1", ... from here on."""
        if blocks := _blocks():
            blocks.next_id = 0

    @staticmethod
    def start(user_id: BlockId = None, ipu_id: int | None = None) -> None:
        """Open a block that lasts until the next one."""
        if blocks := _blocks():
            if user_id is None:
                user_id, blocks.next_id = blocks.next_id, blocks.next_id + 1
            blocks.opened.append((str(user_id), _checked(ipu_id)))
            blocks.is_closed = False

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        if blocks := _blocks():
            blocks.is_closed = True


class BlockMark:
    """The forward pre-hook that `BeginBlock` adds."""

    def __init__(self, user_id: BlockId, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, _checked(ipu_id)
        self._number: int | None = None
        """Stands in for a missing id, from the first trace on."""

    def __call__(self, module: nn.Module, args: Any) -> None:
        if blocks := _blocks():
            if self._user_id is None:
                self._number = blocks.next_id if self._number is None else self._number
                blocks.next_id = max(blocks.next_id, self._number + 1)
            Block.start(self._number if self._user_id is None else self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _Callable(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def block_mark(module: nn.Module) -> BlockMark | None:
    """The module's own `BeginBlock` mark."""
    hooks = _torch.forward_pre_hooks(module).values()
    return next((hook for hook in hooks if isinstance(hook, BlockMark)), None)


def BeginBlock(
    layer_to_call: Callable[..., Any], user_id: BlockId = None, ipu_id: int | None = None
) -> nn.Module:
    """Mark a module, in place: calling it opens a block that lasts until the next one."""
    if not callable(layer_to_call):
        raise Error(
            f"BeginBlock needs a torch.nn.Module or a callable, got {type(layer_to_call).__name__}."
        )
    module = layer_to_call if isinstance(layer_to_call, nn.Module) else _Callable(layer_to_call)
    if block_mark(module):
        raise Error(
            f"This {type(module).__name__} has already been assigned to a block.",
            fix="Call poptorch.removeBlocks on it first.",
        )
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        warn(
            f"A {type(module).__name__} has no forward and is never called, so this BeginBlock "
            "opens no block. Mark the first layer inside it."
        )
    # First, so that what other hooks compute, such as a normalized weight, is in the block.
    module.register_forward_pre_hook(BlockMark(user_id, ipu_id), prepend=True)
    return module


def removeBlocks(module: nn.Module) -> None:
    """Remove the `BeginBlock` marks of `module` and of all inside it."""
    for hooks in (_torch.forward_pre_hooks(inner) for inner in module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, BlockMark)]:
            del hooks[key]


def BlockFunction(
    user_id: BlockId = None, ipu_id: int | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that runs the function inside a `Block`."""
    if callable(user_id):
        raise Error("BlockFunction needs parentheses.", fix="Write @BlockFunction(ipu_id=1).")
    block = Block(user_id, ipu_id)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def inside(*args: P.args, **kwargs: P.kwargs) -> T:
            with block:
                return function(*args, **kwargs)

        return inside

    return decorate


# `keep` marks a value that a stage keeps for its backward pass: a recomputation checkpoint.
_library = torch.library.Library("poptorch_like", "FRAGMENT")
_library.define("keep(Tensor x) -> ()")
_library.impl("keep", lambda x: None, "CompositeExplicitAutograd")
KEEP = torch.ops.poptorch_like.keep.default
"""Marks its argument's present value. It has no result, so the model's tensors stay as they are."""


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Keep these tensors for the backward pass, and recompute the rest of their stage.

    Returns what it is given: a tensor, a tuple of several, or one list or tuple.
    """
    given = tensors[0] if len(tensors) == 1 else tensors
    for tensor in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"recomputationCheckpoint needs tensors, got {type(tensor).__name__}")
        if (trace := context.current()) and not trace.is_in_backward():
            KEEP(tensor.detach())
    return given
