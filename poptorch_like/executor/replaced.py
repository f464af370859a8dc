"""Keeps training a parameter that the model has replaced with a copy of it.

PopTorch knows a compiled weight by its name. Optimum relies on that: for each checkpoint it joins
its split embeddings and cuts off their padding, and then makes them again. The optimizer would be
left with the old parameters, and the new ones would stand still. They do so in eager PyTorch, so
this holds only for a program that imports this library as `poptorch`.
"""

import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from poptorch_like.compiler.capture.python.parameters import named_weight_holders


def restore_originals(
    root: nn.Module, before: Mapping[str, Tensor], optimized: Sequence[Tensor]
) -> None:
    """Put the optimizer's parameters back where copies of them stand, with the copies' values.

    `before` has the model's weights by name, as of the last call.
    """
    if sys.modules.get("poptorch") is not sys.modules["poptorch_like"]:
        return
    holders = list(named_weight_holders(root))
    known = set(map(id, optimized))
    lost = known - {id(holder[key]) for _, holder, key in holders}
    originals: dict[int, Tensor] = {}
    for name, holder, key in holders:
        old, new = before.get(name), holder[key]
        if old is not None and id(old) in lost and id(new) not in known and _is_copy(new, old):
            originals[id(new)] = old
            if not torch.equal(new, old):
                old.detach().copy_(new.detach())
    for _, holder, key in holders:
        if id(holder[key]) in originals:
            holder[key] = originals[id(holder[key])]


def _is_copy(new: Tensor | None, old: Tensor) -> bool:
    """The last rows may differ, as padding does. A layer with fresh weights is no copy."""
    if type(new) is not type(old) or new is None or not new.requires_grad:
        return False
    if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        return False
    first = slice(len(old) // 2 + 1) if old.ndim else ()
    return torch.equal(new[first], old[first])
