"""Traces the body of `for_loop` once, if that one step can stand for all.

It cannot if the body has side effects, such as counting in Python or updating a buffer. The trace
then starts again, and unrolls the loop.
"""

from collections.abc import Callable, Iterator
from types import FrameType

import torch
from torch import Tensor, fx

from poptorch_like.compiler.capture import effects
from poptorch_like.compiler.capture.calls import Calls
from poptorch_like.compiler.capture.python.monitor import Monitor, unmonitored
from poptorch_like.compiler.capture.python.state import PythonState
from poptorch_like.compiler.capture.tracer.seeded import TRACE_SEED
from poptorch_like.ops import context
from poptorch_like.ops.aten import loops
from poptorch_like.ops.aten.markers import ENTER_BRANCH
from poptorch_like.ops.loops import MustUnroll, is_unrolled, scan

_HOOKING = frozenset({"register_hook", "register_prehook", "retain_grad"})
"""A hook may have its side effects in the backward pass, when it is too late to unroll."""


class _BodyState(PythonState):
    """Ends the trace before a body reads what it cannot put back, such as an iterator's item."""

    def on_code(self, frame: FrameType) -> None:
        super().on_code(frame)
        self._require_repeatable()

    def on_attribute(self, name: str) -> None:
        super().on_attribute(name)
        self._require_repeatable()

    def on_outside_read(self, name: str) -> None:
        super().on_outside_read(name)
        self._require_repeatable()

    def _require_repeatable(self) -> None:
        if self.incomparable:
            raise _NotRepeatable


class _NotRepeatable(BaseException):
    """A body's own `except Exception` must not catch this."""


def traces_once(count: int) -> bool:
    """Whether to try one step for all. A trace that has read an iterator cannot start again."""
    trace = context.current()
    return isinstance(trace, Calls) and not (is_unrolled(count) or trace.incomparable)


def trace_loop(
    count: int, step: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor], body: object
) -> list[Tensor]:
    """Apply `step`, which calls the user's `body`, to its own results `count` times."""
    trace, state = context.running(), _BodyState()
    assert isinstance(trace, Calls)
    source, memory = trace.source(), trace.recorder.memory
    before, oldest, writes = _effects(trace), memory.storages, len(memory.written)
    first = next(iter(reversed(trace.recorder.graph.nodes)))
    unmonitored(state.add)(body, "body")

    def watched(carried: list[Tensor], _entries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        try:
            with Monitor(state).running():
                results = step(carried)
        except (Exception, _NotRepeatable):
            # The body may need a value that only an unrolled step knows. A real error recurs.
            raise MustUnroll(source) from None
        # The gradients of a branch depend on a condition, which no single step has for all.
        branches = trace.settings.training and any(x.target is ENTER_BRANCH for x in _after(first))
        if (
            unmonitored(state.changes)()
            or state.incomparable
            or not _HOOKING.isdisjoint(state.names_outside_torch)
            or any(number < oldest for number in memory.written[writes:])
            or _effects(trace) != before
            or torch.initial_seed() != TRACE_SEED
            or branches
        ):
            raise MustUnroll(source)
        return results, []

    return scan(watched, [x.clone() for x in inputs], steps=count)[0]


@unmonitored
def _effects(trace: Calls) -> tuple[object, ...]:
    """What changes if a body does more than compute its results."""
    host, blocks = effects.current(), context.blocks()
    assert host is not None and blocks is not None
    counts = (trace.marks, trace.recorder.missing, blocks.opened, host.requests)
    return trace.weights.changed(), *map(len, counts)


def require_no_escapes(graph: fx.Graph) -> None:
    """Unroll a loop if the code after it uses a tensor that its body has left in a cache."""
    for opening in graph.find_nodes(op="call_function", target=loops.OPEN_LOOP):
        origin, inside = opening.meta["origin"], set()
        for node in _after(opening):
            inside.add(node)
            if node.target is loops.CLOSE_LOOP and node.args[0] is opening:
                break
        own = (x for x in inside if x.op == "call_function" and x.target not in loops.RESULTS)
        later = (user for node in own for user in node.users if user not in inside)
        if not origin.backward and not all(user.meta["origin"].backward for user in later):
            raise MustUnroll(origin.source)


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "root":
        yield node
