"""`recomputationCheckpoint`: the values that a stage keeps for its backward pass."""

from typing import Any

import torch

from poptorch_like.ops import context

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
