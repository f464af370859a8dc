"""`scan`: a loop over tensors, of which a trace holds one step.

Autograd passes through that step once, and what it computes there is the step of the backward
loop. That loop opens when the gradients of the results arrive, and closes where they leave for the
initial values. A gradient that leaves the step for an outer tensor is summed over the steps.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.aten import loops as ops
from poptorch_like.ops.ir.size import always
from poptorch_like.ops.ir.symints import from_torch
from poptorch_like.options.errors import SourceLine

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From the carried tensors and the sequences' entries, to the next carried ones and the results."""
LEAVES_STEP = "leaves step"
"""In the metadata of a step's autograd node, whether each of its gradients leaves the loop."""
_FEW_STEPS = 2


class MustUnroll(BaseException):
    """One step cannot stand for all. The trace starts again, and unrolls this line's loops."""

    def __init__(self, source: SourceLine | None) -> None:
        self.source = source


def is_unrolled(steps: int) -> bool:
    """Whether `scan` would call its step once for each of so many steps, here and now."""
    trace = context.current()
    if trace is None or _torch.is_transforming() or trace.source() in trace.unrolled:
        return True
    return always(from_torch(steps), _FEW_STEPS)


def scan(
    step: Step,
    initial: Sequence[Tensor],
    sequences: Sequence[Tensor] = (),
    *,
    steps: int | None = None,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Call `step` for each entry along the sequences' first axis, or so many `steps`, at least one.

    Returns the last carried tensors, and the stacked results. `step` may read outer tensors, and
    must have no side effects.
    """
    steps = sequences[0].shape[0] if steps is None else steps
    if is_unrolled(steps):
        return _unrolled(step, list(initial), sequences, steps, reverse)
    loop, count = _Loop(steps, reverse, len(initial)), len(initial)
    with _torch.no_function_modes():
        # A carried tensor may come to need a gradient after some steps, so all are given one.
        link, *given = _Enter.apply(loop, torch.empty(0, requires_grad=True), *initial, *sequences)
    following, results = step(given[:count], given[count:])
    with _torch.no_function_modes():
        # Through a node of the step, an outer tensor that is handed on has its gradient summed.
        outputs = [x.view_as(x) for x in (*following, *results)]
        if link.grad_fn:
            loop.follow_gradients(link.grad_fn, outputs)
        left = _Leave.apply(loop, link, *outputs)
    return list(left[:count]), list(left[count:])


def _unrolled(
    step: Step, carried: Sequence[Tensor], sequences: Sequence[Tensor], steps: int, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    entries, rows = [sequence.unbind() for sequence in sequences], []
    order = slice(None, None, -1 if reverse else 1)
    for t in range(steps)[order]:
        carried, results = step(list(carried), [each[t] for each in entries])
        rows.append(results)
    return list(carried), [torch.stack(column[order]) for column in zip(*rows, strict=True)]


class _Loop:
    """What the two ends of a traced loop share. Sets of the step's inputs are bit masks."""

    def __init__(self, steps: int, reverse: bool, count: int) -> None:
        self.steps, self.reverse, self.count = steps, reverse, count
        self.source = context.running().source()
        self.name: Tensor
        self.carried: list[Tensor]
        self.needing_grad = 0
        """The inputs that need gradients. The lowest bit stands for all outer tensors."""
        self.sources: list[int] = []
        """For each output of the step, the inputs that its gradient reaches."""
        self.gradients: dict[int, Tensor] = {}
        """By their number, the gradients that the backward loop carries."""

    def follow_gradients(self, enter: Any, outputs: Sequence[Tensor]) -> None:
        """Find `sources` and `needing_grad`, and have the gradients of outer tensors summed."""
        numbers = range(_torch.number_of(enter) + 1, _torch.forward_number() + 1)
        reached: dict[Any, int] = {}

        def reach(node: Any, number: int) -> int:
            return 0 if node is None else 1 << number if node is enter else reached.get(node, 1)

        for node in sorted(autograd_nodes(outputs, numbers), key=_torch.number_of):
            edges = node.next_functions
            reached[node] = functools.reduce(operator.or_, (reach(*edge) for edge in edges), 0)
            is_outer = [x not in (None, enter) and x not in reached for x, _ in edges]
            node.metadata[LEAVES_STEP] = is_outer
            if any(is_outer):
                node.register_hook(functools.partial(self._sum_over_steps, is_outer))
        self.sources = [reach(x.grad_fn, x.output_nr) if x.requires_grad else 0 for x in outputs]
        for _ in range(self.count):
            self.needing_grad |= sum(2 << i for i in range(self.count) if self.needs_grad(i))

    def needs_grad(self, output: int) -> bool:
        return bool(self.sources and self.sources[output] & self.needing_grad)

    def _sum_over_steps(self, is_outer: list[bool], grads: Any, _: object) -> Any:
        with _torch.no_function_modes():
            pairs = zip(grads, is_outer, strict=True)
            return tuple(ops.SUM(self.name, x) if o and x is not None else x for x, o in pairs)

    def carried_gradients(self, grads: Sequence[Tensor | None]) -> list[int]:
        """The carried tensors that these gradients of the results reach, in any step."""
        found = {i for i, grad in enumerate(grads) if grad is not None}
        for _ in range(self.count):
            reached = functools.reduce(operator.or_, (self.sources[i] for i in found), 0)
            found |= {i for i in range(self.count) if reached & self.needing_grad & 2 << i}
        return sorted(i for i in found if i < self.count)


def autograd_nodes(results: Sequence[Tensor], numbers: range) -> list[Any]:
    """The nodes behind `results` that have one of these numbers, without a gap."""
    pending: list[Any] = [tensor.grad_fn for tensor in results]
    found: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in found and _torch.number_of(node) in numbers:
            found[node] = None
            pending += [source for source, _ in node.next_functions]
    return list(found)


class _Enter(torch.autograd.Function):
    """Gives a step its inputs, after a link that has autograd always come back here."""

    @staticmethod
    def forward(ctx: Any, loop: _Loop, link: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.loop, loop.name = loop, ops.OPEN_LOOP(loop.steps, loop.reverse, None)
        loop.needing_grad = sum(x.requires_grad << i for i, x in enumerate((link, *tensors)))
        loop.carried = [ops.CARRIED(loop.name, x) for x in tensors[: loop.count]]
        pairs = [(x, ops.ENTRY(loop.name, x)) for x in tensors[loop.count :]]
        ctx.mark_non_differentiable(*(entry for x, entry in pairs if not x.requires_grad))
        ctx.set_materialize_grads(False)
        return link.clone(), *loop.carried, *(entry for _, entry in pairs)

    @staticmethod
    def backward(ctx: Any, _link: Tensor | None, *grads: Tensor | None) -> Any:
        loop = ctx.loop
        with _torch.no_function_modes():
            carried = loop.gradients
            finals = {i: ops.FINAL(loop.name, x) for i, x in carried.items()}
            entries = grads[loop.count :]
            stacks = [x if x is None else ops.STACK(loop.name, x, loop.steps) for x in entries]
            following = [
                torch.zeros_like(x) if grads[i] is None else grads[i] for i, x in carried.items()
            ]
            ops.CLOSE_LOOP(loop.name, list(carried.values()), following)
        initial = (None if grads[i] is None else finals.get(i) for i in range(loop.count))
        return None, None, *initial, *stacks


class _Leave(torch.autograd.Function):
    """Takes a step's outputs, and gives the loop's."""

    @staticmethod
    def forward(ctx: Any, loop: _Loop, _link: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        results = [ops.FINAL(loop.name, x) for x in loop.carried]
        results += [ops.STACK(loop.name, x, loop.steps) for x in outputs[loop.count :]]
        ops.CLOSE_LOOP(loop.name, loop.carried, outputs[: loop.count])
        ctx.loop, ctx.types = loop, [(x.shape, x.dtype) for x in loop.carried]
        loop.carried = []  # They refer to the loop, and the collector cannot see through autograd.
        # A checkpoint swaps this for the name of the loop that it runs again.
        ctx.save_for_backward(loop.name)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if not loop.needs_grad(i)))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        loop, (forward,) = ctx.loop, ctx.saved_tensors
        if torch.is_grad_enabled() or not _torch.will_run(ctx.next_functions[0][0]):
            raise MustUnroll(loop.source)
        with _torch.no_function_modes():
            loop.name, loop.gradients = ops.OPEN_LOOP(loop.steps, not loop.reverse, forward), {}
            for i in loop.carried_gradients(grads):
                shape, dtype = ctx.types[i]
                last = torch.zeros(shape, dtype=dtype) if grads[i] is None else grads[i]
                loop.gradients[i] = ops.CARRIED(loop.name, last)
            entries = [x if x is None else ops.ENTRY(loop.name, x) for x in grads[loop.count :]]
        return None, None, *map(loop.gradients.get, range(loop.count)), *entries
