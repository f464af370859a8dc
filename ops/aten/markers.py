"""Operators of our own that compute nothing, and tell the compiler something."""

import weakref

import torch

from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Check, Lowering, Unsupported, lowers

_library = torch.library.Library("poptorch_like", "FRAGMENT")
for _schema, _kernel in {
    "nop(Tensor x) -> Tensor": torch.clone,
    "packed(Tensor x) -> Tensor": torch.clone,
    "sparse_indices(Tensor ids) -> Tensor": torch.clone,
    "enter_branch() -> ()": lambda: None,
    "leave_branch(Tensor taken) -> ()": lambda taken: None,
}.items():
    _library.impl(_library.define(_schema), _kernel, "CompositeExplicitAutograd")

NOP = torch.ops.poptorch_like.nop.default
PACKED = torch.ops.poptorch_like.packed.default
SPARSE_INDICES = torch.ops.poptorch_like.sparse_indices.default
"""Marks the indices of a lookup whose gradient should be sparse."""
ENTER_BRANCH = torch.ops.poptorch_like.enter_branch.default
LEAVE_BRANCH = torch.ops.poptorch_like.leave_branch.default
torch.library.register_autograd(NOP, lambda context, grad: grad, lib=_library)

_outer_checks: weakref.WeakKeyDictionary[Lowering, list[dict[Value, Check]]]
_outer_checks = weakref.WeakKeyDictionary()


@lowers(NOP)
def nop(g: Lowering, x: Value) -> Value:
    return g.op("Identity", [x], x.shape)


@lowers(PACKED)
def packed(_g: Lowering, _x: Value) -> Value:
    raise Unsupported(
        "the lengths of a packed sequence come from the data; call pad_packed_sequence on it first"
    )


@lowers(SPARSE_INDICES)
def sparse_indices(_g: Lowering, ids: Value) -> Value:
    return ids


@lowers(ENTER_BRANCH)
def enter_branch(g: Lowering) -> None:
    _outer_checks.setdefault(g, []).append(g.checks)
    g.checks = {}


@lowers(LEAVE_BRANCH)
def leave_branch(g: Lowering, taken: Value) -> None:
    """The checks made since the branch was entered count only if it is taken."""
    inner, g.checks = g.checks, _outer_checks[g].pop()
    for failed, check in inner.items():
        g.checks.setdefault(failed & taken, check)
