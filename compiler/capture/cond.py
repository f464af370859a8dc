"""Traces the branches of `cond`. Both may run, so the one not taken must leave no mark.

Its checks do not fire, its writes to older tensors are undone, and its gradients are zero even
where it computed NaN.

The same holds for what is computed before the `cond` for one branch alone. Such an `x.log()` gets
a gradient of zero when the other branch is taken, which its formula would turn into NaN at 0.
"""

import functools
import graphlib
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from poptorch_like import _torch
from poptorch_like.compiler.capture.calls import Calls
from poptorch_like.compiler.capture.python.branches import call_without_changes
from poptorch_like.compiler.capture.tracer import schemas
from poptorch_like.compiler.capture.tracer.recorder import tensors_in
from poptorch_like.ops import context
from poptorch_like.ops.aten.markers import ENTER_BRANCH, LEAVE_BRANCH
from poptorch_like.ops.loops import LEAVES_STEP, autograd_nodes
from poptorch_like.ops.poptorch.arguments import misuse, require_alike
from poptorch_like.ops.registry import aten

CHOICE = "cond"
"""In the metadata of the autograd node that selects a result, the key of the condition."""


def trace_choice(
    taken: Tensor, then: Callable[[], list[Tensor]], otherwise: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """The results of `then` if the scalar `taken` is true, else those of `otherwise`."""
    trace = context.running()
    assert isinstance(trace, Calls)
    earlier = len(trace.marks)
    first = _trace_branch(taken, lambda: call_without_changes(then, trace.weights))
    second = _trace_branch(~taken, lambda: call_without_changes(otherwise, trace.weights))
    require_alike("cond's bodies must return matching tensors", first, second)
    # A branch's loss counts only through the result, or it would train when it is not taken.
    marks = trace.marks[earlier:]
    del trace.marks[earlier:]
    results = []
    for pair in zip(first, second, strict=True):
        results.append(torch.where(taken, *pair))
        selection: Any = results[-1].grad_fn
        if selection:
            selection.metadata[CHOICE] = taken
        if own := [mark for mark in marks if mark.node in map(trace.recorder.node, pair)]:
            trace.mark_loss(results[-1], explicit=any(mark.explicit for mark in own))
    return results


def guard_conditional_gradients(loss: Any) -> dict[int, Tensor]:
    """Afterwards what was computed for a branch alone is as harmless as the branch itself.

    Returns, by the id of each leaf that only branches use, whether one of them is taken.
    """
    leaves = {}
    for node, needed in conditional_nodes(loss):
        if hasattr(node, "variable"):
            leaves[id(node.variable)] = needed
        else:
            _guard_backward(node, needed, is_exclusive=True)
    return leaves


def _trace_branch(taken: Tensor, body: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`body()`, whose effects count only if the scalar `taken` is true."""
    start = _torch.forward_number()
    ENTER_BRANCH()
    try:
        with _guarded_assignments(taken), _GuardedWrites(taken) as writes:
            results = body()
    finally:
        LEAVE_BRANCH(taken)
    if any(tensor.requires_grad for tensor in writes.older):
        raise misuse(
            "A branch of cond writes in place to a tensor from outside it that has a gradient.",
            "Pass the tensor among the branch's inputs, and return its new value.",
        )
    for node in autograd_nodes(results, range(start + 1, _torch.forward_number() + 1)):
        _guard_backward(node, taken)
    return results


def _guarded_assignments(taken: Tensor) -> RemovableHandle:
    """Until the handle is removed, `module.buffer = value` acts only if the branch is taken."""
    thread = threading.get_ident()

    def guard(module: nn.Module, name: str, new: Tensor | None) -> Any:
        old = getattr(module, name, None)
        if threading.get_ident() != thread or new is None or old is None or new is old:
            return None
        return torch.where(taken, new, old) if new.shape == old.shape else None

    return nn.modules.module.register_module_buffer_registration_hook(guard)


class _GuardedWrites(_torch.DispatchMode):
    """Makes a write to a tensor from outside the branch act only if the branch is taken."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self._taken = taken
        # Each entry holds its tensor, so that no id is used twice.
        self._own: dict[int, Tensor] = {}
        self.older: list[Tensor] = []
        """The tensors from outside the branch that it wrote."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        with _torch.no_function_modes():
            named = schemas.by_name(op, args, kwargs or {})
            targets = tensors_in([named[name] for name in _written(op)])
            older = [x for x in targets if _torch.storage_id(x) not in self._own]
            before = [tensor.clone() for tensor in older]
            result = op(*args, **(kwargs or {}))
            for tensor, value in zip(older, before, strict=True):
                tensor.copy_(torch.where(self._taken, tensor, value))
            self.older += older
            if op is aten.lift_fresh.default or not (op.is_view or targets):
                given = set(map(_torch.storage_id, tensors_in(named)))
                made = {_torch.storage_id(tensor): tensor for tensor in tensors_in(result)}
                self._own |= {key: tensor for key, tensor in made.items() if key not in given}
            return result


def _written(op: Any) -> Sequence[str]:
    if op is aten.native_batch_norm.default:  # Its schema does not say so.
        return ("running_mean", "running_var")
    return () if torch.Tag.inplace_view in op.tags else schemas.written(op)


def _guard_backward(node: Any, taken: Tensor, is_exclusive: bool = False) -> None:
    """`is_exclusive` says that no gradient reaches the node unless `taken` holds."""
    # torch's formulas turn a zero into zero or NaN. Clearing only NaN keeps the gradient of a
    # value that the branch happened to make first, and that is cached and used outside it too.
    may_be_shared = not (
        is_exclusive or isinstance(node, torch.autograd.function.BackwardCFunction)
    )

    # A loop's gradients are cleared once, where they leave it.
    chosen = node.metadata.get(LEAVES_STEP, [True] * len(node.next_functions))

    def cleared(grad: Tensor) -> Tensor:
        return grad.where(taken | ~grad.isnan() if may_be_shared else taken, 0)

    def leave(grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        LEAVE_BRANCH(taken)
        pairs = zip(grads, chosen, strict=True)
        return tuple(cleared(x) if is_chosen and x is not None else x for x, is_chosen in pairs)

    node.register_prehook(lambda _: ENTER_BRANCH())
    node.register_hook(leave)


class _Case:
    """The runs in which the scalar `holds` is true, or all runs if it is None."""

    def __init__(self, holds: Tensor | None = None) -> None:
        self.holds = holds
        self.whole: _Case = self
        self.rest: _Case | None = None
        """The other half, if this is a half of `whole`."""
        self._halves: dict[int, list[_Case]] = {}

    def halves(self, taken: Tensor) -> list["_Case"]:
        if id(taken) not in self._halves:
            first, second = self._halves[id(taken)] = [
                _Case(side if self.holds is None else side & self.holds) for side in (taken, ~taken)
            ]
            first.whole = second.whole = self
            first.rest, second.rest = second, first
        return self._halves[id(taken)]


def _union(cases: list[_Case]) -> _Case:
    """Halves join again, so that what both branches use needs no guard."""
    cases = list(dict.fromkeys(cases))
    while half := next((case for case in cases if case.rest in cases), None):
        cases = [case for case in cases if case not in (half, half.rest, half.whole)] + [half.whole]
    conditions = [case.holds for case in cases if case.holds is not None]
    if len(conditions) < len(cases):
        return next(case for case in cases if case.holds is None)
    return cases[0] if len(cases) == 1 else _Case(functools.reduce(operator.or_, conditions))


def conditional_nodes(root: Any) -> Iterator[tuple[Any, Tensor]]:
    """The autograd nodes that a gradient from `root` reaches only in some runs, and in which."""
    sources = autograd_graph(root)
    if not any(CHOICE in node.metadata for node in sources):
        return
    arriving = {root: [_Case()]}
    for node in reversed(list(graphlib.TopologicalSorter(sources).static_order())):
        case = _union(arriving.pop(node))
        if case.holds is not None:
            yield node, case.holds
        taken = node.metadata.get(CHOICE)
        for i, (source, _) in enumerate(node.next_functions):
            if source is not None:
                leaving = case if taken is None else case.halves(taken)[i]
                arriving.setdefault(source, []).append(leaving)


def autograd_leaves(root: Any) -> list[Tensor]:
    """The leaf tensors that get a gradient from the autograd node `root`."""
    return [node.variable for node in autograd_graph(root) if hasattr(node, "variable")]


def autograd_graph(root: Any) -> dict[Any, list[Any]]:
    """Each autograd node behind `root`, with those to which it passes gradients."""
    found: dict[Any, list[Any]] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = [source for source, _ in node.next_functions if source is not None]
            pending += found[node]
    return found
