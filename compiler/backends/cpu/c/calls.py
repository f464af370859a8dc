"""Prints loop nests that call a hand-written routine: matmuls, transposes and clearing."""

import math

from poptorch_like.compiler.backends.cpu.c.addressing import Addressing, Function, Pointer
from poptorch_like.compiler.backends.cpu.statements import Clear, MatMul
from poptorch_like.compiler.codegen.body import Body
from poptorch_like.compiler.codegen.index import Index, Loop, flat_position, loops_of
from poptorch_like.ops.ir.size import divides, hint, varies


def matmul_call(nest: Addressing, matmul: MatMul) -> Function:
    nest.settle(loops_of(nest.splits))
    position = flat_position(nest.across + nest.loops)
    left, right, bias, result = matmul.operands(Body(nest.kernel.materialized), position)
    located = [nest.locate(*x) for x in (left, right, bias, (matmul.target, result)) if x]
    in_left, in_right = (dict(index.terms) for _, index in located[:2])
    _, rows, panels, depth = matmul.dims

    def between(low: int, high: int) -> list[Loop]:
        return [
            loop
            for loop in nest.loops
            if divides(low, loop.stride) and not divides(high, loop.stride)
        ]

    def strided_view(loops: list[Loop]) -> str:
        dims = ", ".join(f"{{{loop.size}, {in_left.get(loop, 0)}}}" for loop in loops[::-1])
        return f"{{{math.prod(loop.size for loop in loops)}, {len(loops)}, {{{dims or '{1, 0}'}}}}}"

    inner, across = between(1, depth), between(depth, depth * panels)
    down = between(depth * panels, depth * panels * rows)
    steps = [in_right.get(loops[-1], 0) if loops else 0 for loops in (inner, across)]
    fields = (strided_view(down), strided_view(inner), matmul.target.shape[-1], *steps)
    is_fixed = not varies((*matmul.dims, *steps, *in_left.values(), fields[2]))
    storage = "static " if is_fixed else ""
    nest.head.append(f"{storage}const MatmulShape shape = {{{', '.join(map(str, fields))}}};")
    routine = "multiply" if left[0].dtype.is_floating_point else "multiply_pairs"
    operands = f"(const float *)({{}}), (const float *)({{}}), {'{}' if bias else 0}"
    line = f"{routine}(queue, &shape, {operands}, {{}});"
    return nest.call({*inner, *across, *down}, line, *located)


def clearing_call(clear: Clear) -> Function:
    target = clear.target
    return Function("clear(queue, p[0], n);", [Pointer(target, 0, 0)], target.nbytes)


def transposing_call(nest: Addressing, body: Body, store: tuple[str, Index]) -> Function | None:
    """For a loop nest that only copies, if its source is contiguous along an outer loop."""
    load = body.instructions[0]
    if load.buffer is None or load.position is None or load.dtype.itemsize != 4 or not nest.loops:
        return None
    source = nest.locate(load.buffer, load.position)
    reads, writes, inner = dict(source[1].terms), dict(store[1].terms), nest.loops[-1]
    along = next((loop for loop in nest.loops[:-1] if reads.get(loop) == 1), None)
    is_affine = all(isinstance(atom, Loop) for atom in (*reads, *writes))
    if along is None or not is_affine or writes.get(inner) != 1:
        return None
    # The result's rows may span two loops, such as those over a filter's channels and taps.
    outer = [x for x in nest.loops[-2:-1] if x is not along and writes.get(x) == inner.size]
    count, matrix_step = (outer[0].size, reads.get(outer[0], 0)) if outer else (1, 0)
    if min(hint(along.size), hint(count * inner.size)) < 4:
        return None
    steps = f"{{}}, {writes[along]}, {{}}, {reads.get(inner, 0)}"
    line = f"transpose_batch({steps}, {along.size}, {inner.size}, {count}, {matrix_step});"
    return nest.call({along, inner, *outer}, line, store, source)
