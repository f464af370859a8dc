"""The operators that stand for a loop in a trace. `ops/loops.py` calls them.

The trace has one step in line, between `open_loop` and `close_loop`. The other operators take the
tensor that `open_loop` returns, which only names the loop.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.loop_builder import Loop
from poptorch_like.ops.registry import Lowering, lowers


def _like(_loop: Tensor, x: Tensor, *steps: int) -> Tensor:
    return x.new_empty((*steps, *x.shape))


def _like_entry(_loop: Tensor, sequence: Tensor) -> Tensor:
    return sequence.new_empty(sequence.shape[1:])


_SHAPE_RULES: dict[str, Callable[..., Tensor | None]] = {
    "open_loop(SymInt steps, bool reverse, Tensor? forward) -> Tensor": lambda *_: torch.empty(()),
    "loop_carried(Tensor loop, Tensor initial) -> Tensor": _like,
    "loop_entry(Tensor loop, Tensor sequence) -> Tensor": _like_entry,
    "loop_final(Tensor loop, Tensor carried) -> Tensor": _like,
    "loop_stack(Tensor loop, Tensor x, SymInt steps) -> Tensor": _like,
    "loop_sum(Tensor loop, Tensor x) -> Tensor": _like,
    "close_loop(Tensor loop, Tensor[] carried, Tensor[] following) -> ()": lambda *_: None,
}
_library = torch.library.Library("poptorch_like", "FRAGMENT")
for _schema, _shape_rule in _SHAPE_RULES.items():
    _name = _library.define(_schema)
    torch.library.register_fake(f"poptorch_like::{_name}", _shape_rule, lib=_library)

_ops = torch.ops.poptorch_like
OPEN_LOOP, CLOSE_LOOP = _ops.open_loop.default, _ops.close_loop.default
CARRIED, ENTRY = _ops.loop_carried.default, _ops.loop_entry.default
FINAL, STACK, SUM = _ops.loop_final.default, _ops.loop_stack.default, _ops.loop_sum.default
RESULTS = (FINAL, STACK, SUM)
"""They are called before the loop closes, but what they give lies outside it."""


def _named(handle: Value) -> Loop:
    assert handle.node is not None
    return handle.node.attrs["loop"]


@lowers(OPEN_LOOP)
def open_loop(g: Lowering, steps: int, reverse: bool, forward: Value | None) -> Value:
    loop = g.open_loop(steps, reverse, None if forward is None else _named(forward))
    return g.op("LoopName", (), (), g.out.dtype, loop=loop)


@lowers(CARRIED)
def carried(g: Lowering, loop: Value, initial: Value) -> Value:
    return g.carried(_named(loop), initial)


@lowers(ENTRY)
def entry(g: Lowering, loop: Value, sequence: Value) -> Value:
    return g.entry(_named(loop), sequence)


@lowers(FINAL)
def final(g: Lowering, loop: Value, value: Value) -> Value:
    return g.final(_named(loop), value)


@lowers(STACK)
def stack(g: Lowering, loop: Value, value: Value, _steps: int) -> Value:
    return g.stacked(_named(loop), value)


@lowers(SUM)
def total(g: Lowering, loop: Value, value: Value) -> Value:
    return g.summed(_named(loop), value)


@lowers(CLOSE_LOOP)
def close_loop(g: Lowering, loop: Value, values: list[Value], following: list[Value]) -> None:
    _named(loop).following.update(zip(values, following, strict=True))
    g.close_loop(_named(loop))
