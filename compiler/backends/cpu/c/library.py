"""Collects kernels into the sources of one custom-op library."""

from collections.abc import Sequence

from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.compiler.backends.cpu.c.loop_nests import nest_function
from poptorch_like.compiler.backends.cpu.plan import Kernel
from poptorch_like.compiler.dump import Dump

DOMAIN = "poptorch_like.kernels"
_ROUTINES = ("multiply", "transpose")
_SIGNATURE = "void nest{}(char *const *p, int t, long n, JobQueue *queue)"


def build_library(kernels: Sequence[Kernel], threads: int, dump: Dump | None) -> bytes:
    """Kernel i becomes the op `Kernel` with `number=i`."""
    functions: dict[str, int] = {}
    tables = [_tables(i, kernel, functions) for i, kernel in enumerate(kernels)]
    declarations = [f"{_SIGNATURE.format(number)};" for number in functions.values()]
    listed = ", ".join(f"&kernel{i}" for i in range(len(kernels)))
    index = [*declarations, *tables, f"const Kernel *const kernels[] = {{{listed}}};"]
    bodies = [f"{_SIGNATURE.format(i)} {{\n{source}\n}}" for source, i in functions.items()]
    # Each file costs a compiler start, so only a large library is worth splitting.
    count = max(min(threads, len(bodies) // 8), 1)
    parts = [bodies[i::count] for i in range(count)]
    parts[-1] += index
    sources = ['#include "kernels.h"\n' + "\n".join(part) + "\n" for part in parts]
    if dump:
        dump.text("kernels.c", "\n".join(sources))
    called = [f"{name}.c" for name in _ROUTINES if any(f"{name}(" in text for text in functions)]
    return toolchain.build(sources, ["driver.c", *called])


def _tables(number: int, kernel: Kernel, functions: dict[str, int]) -> str:
    inputs = len(kernel.inputs) + (not kernel.allocates)
    buffers = {value: i for i, value in enumerate(kernel.inputs)}
    buffers |= {value: i for i, value in enumerate(kernel.outputs, start=inputs)}
    nests, pointers = [], []
    for nest in kernel.nests:
        function = nest_function(kernel, nest)
        name = f"nest{functions.setdefault(function.source, len(functions))}"
        nests.append(f"{{{name}, {len(function.pointers)}, {function.length}}}")
        for buffer, start, per_task in function.pointers:
            size = buffer.dtype.itemsize
            if buffer in kernel.scratch:
                pointers.append(f"{{-1, {kernel.scratch[buffer] + start * size}, 0}}")
            else:
                pointers.append(f"{{{buffers[buffer]}, {start * size}, {per_task * size}}}")
    shapes = [value.shape for value in kernel.outputs] + [(kernel.allocates,)] * bool(
        kernel.allocates
    )
    scratch = inputs + len(shapes) - 1 if kernel.allocates else inputs - 1
    dims = ", ".join(str(size) for shape in shapes for size in (len(shape), *shape))
    counts = (inputs, len(shapes), scratch, len(nests), kernel.tasks, kernel.workers)
    return (
        f"static const LoopNest nests{number}[] = {{{', '.join(nests)}}};\n"
        f"static const Pointer pointers{number}[] = {{{', '.join(pointers)}}};\n"
        f"static const int64_t shapes{number}[] = {{{dims}}};\n"
        f"static const Kernel kernel{number} = {{{', '.join(map(str, counts))}, "
        f"{kernel.scratch_bytes}, nests{number}, pointers{number}, shapes{number}}};"
    )
