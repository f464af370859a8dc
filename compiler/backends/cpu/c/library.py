"""Collects kernels into the sources of one custom-op library."""

import re
from collections.abc import Mapping

from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.compiler.backends.cpu.c.loop_nests import NestPrinter
from poptorch_like.compiler.backends.cpu.plan import Kernel
from poptorch_like.compiler.dump import Dump
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.scan import CARRIED, SLICE, Scan
from poptorch_like.ops.ir.size import varies
from poptorch_like.ops.ir.variables import Variables

DOMAIN = "poptorch_like.kernels"
_ROUTINES = {
    "multiply(": ["multiply.c"],
    "multiply_pairs(": ["multiply_pairs.c"],
    "transpose_batch(": ["transpose.c"],
    "\ngrouped_": ["groups.c", "multiply.c", "transpose.c"],
    "\npaired_grouped_": ["groups_pairs.c", "multiply_pairs.c", "transpose.c"],
    "\nattention": ["attention.c", "multiply.c", "transpose.c"],
    "\npaired_attention": ["attention_pairs.c", "multiply_pairs.c", "transpose.c"],
}
"""What shows that a loop nest calls a routine, and the hand-written files that it then needs."""
_NESTS_PER_FILE = 8
"""Each file costs a compiler start, which fewer loop nests would not repay."""
_SIGNATURE = "void nest{}(char *const *p, int t, long n, const int64_t *s, JobQueue *queue)"


class SizeTable:
    """The symbolic sizes that a library's kernels read from their last input."""

    def __init__(self, variables: Variables | None) -> None:
        self._variables = variables
        self._positions: dict[int, int] = {}

    @property
    def is_needed(self) -> bool:
        return self._variables is not None

    def entries(self) -> tuple[int, ...]:
        """Every variable, and then the sizes that `encode` has been given."""
        assert self._variables is not None
        count = len(self._variables.hints)
        return (*map(self._variables.variable, range(count)), *self._positions)

    def encode(self, *sizes: int) -> str:
        """These numbers as they stand in a table of `kernels.h`."""
        return ", ".join(self._encoded(size) if varies(size) else str(size) for size in sizes)

    def _encoded(self, size: int) -> str:
        return f"SIZE({self._positions.setdefault(size, len(self._positions))})"

    def definition(self) -> str:
        """The C macro that `encode` uses. Printing a loop nest may still add a variable."""
        count = len(self._variables.hints) if self._variables else 0
        return f"#define SIZE(i) (FIRST_SIZE + {count} + i)"


class Library:
    """Kernel i of those that are added becomes the op `Kernel` with `number=i`."""

    def __init__(self, threads: int, sizes: SizeTable, uses_openmp: bool) -> None:
        self._threads, self._sizes, self._uses_openmp = threads, sizes, uses_openmp
        self._printer = NestPrinter()
        self._functions: dict[str, int] = {}
        self._tables: list[str] = []
        self._sources: list[str] = []
        """The files whose compilation has begun."""
        self._waiting: list[str] = []
        """The functions that are in none of them."""
        self.kernels: list[Kernel] = []

    def build_ahead(self) -> None:
        """Have the kernels so far compiled, while the next program is optimized."""
        self._print_new_kernels()
        if len(self._waiting) >= _NESTS_PER_FILE:
            sources, self._waiting = self._files(), []
            self._sources += sources
            toolchain.build_ahead((), sources)

    def build(self, dump: Dump | None) -> bytes:
        self._print_new_kernels()
        *sources, last = *self._sources, *self._files()
        sources.append(last + self._index())
        if dump:
            dump.text("kernels.c", "\n".join(sources))
        calls = (call for call in _ROUTINES if any(call in text for text in self._functions))
        called = dict.fromkeys(name for call in calls for name in _ROUTINES[call])
        return toolchain.build(sources, ["driver.c", *called])

    def _print_new_kernels(self) -> None:
        functions, known = self._functions, len(self._functions)
        self._tables += [
            _table(kernel, self._printer, functions, self._sizes, self._uses_openmp)
            for kernel in self.kernels[len(self._tables) :]
        ]
        self._waiting += [
            f"{_SIGNATURE.format(i)} {{\n{_with_variables(source)}\n}}\n"
            for source, i in list(functions.items())[known:]
        ]

    def _files(self) -> list[str]:
        count = max(min(self._threads, len(self._waiting) // _NESTS_PER_FILE), 1)
        return ['#include "kernels.h"\n' + "".join(self._waiting[i::count]) for i in range(count)]

    def _index(self) -> str:
        names = {table: f"kernel{i}" for i, table in enumerate(dict.fromkeys(self._tables))}
        listed = ", ".join(f"&{names[table]}" for table in self._tables)
        lines = [
            self._sizes.definition(),
            *(f"{_SIGNATURE.format(number)};" for number in self._functions.values()),
            *(f"static const Kernel {name} = {table};" for table, name in names.items()),
            f"const Kernel *const kernels[] = {{{listed}}};\n",
        ]
        return "\n".join(lines)


def _with_variables(source: str) -> str:
    numbers = sorted(set(map(int, re.findall(r"\bs(\d+)\b", source))))
    return "".join(f"const long s{i} = s[{i}];\n" for i in numbers) + source


def _table(
    kernel: Kernel,
    printer: NestPrinter,
    functions: dict[str, int],
    sizes: SizeTable,
    uses_openmp: bool,
) -> str:
    """The fields of a `Kernel` in `kernels.h`. The kernels of equal layers share them."""
    inputs = len(kernel.inputs) + (not kernel.allocates) + sizes.is_needed
    buffers = {value: i for i, value in enumerate(kernel.inputs)}
    buffers |= {value: i for i, value in enumerate(kernel.outputs, start=inputs)}
    buffers |= {value: buffers[old] for value, old in kernel.written_to.items()}
    nests, pointers = [], []
    for nest in kernel.nests:
        parts = kernel.parts_of(nest)
        # A part is addressed as if it were a task.
        function = printer.function(kernel, nest, kernel.tasks * parts)
        name = f"nest{functions.setdefault(function.source, len(functions))}"
        counts = sizes.encode(len(function.pointers), function.length, parts)
        nests.append(f"{{{name}, {counts}}}")
        for buffer, start, per_task in function.pointers:
            size = buffer.dtype.itemsize
            if buffer in kernel.scratch:
                # Each task has scratch of its own, but the parts of a task have it in common.
                at, step = kernel.scratch[buffer] + start * size, per_task * size * (parts != 1)
                pointers.append(f"{{-1, {sizes.encode(at, step)}}}")
            else:
                pointers.append(
                    f"{{{buffers[buffer]}, {sizes.encode(start * size, per_task * size)}}}"
                )
    if kernel.routine:
        own, used = functions.setdefault(kernel.routine, len(functions)), len(kernel.inputs)
        results = range(inputs, inputs + len(kernel.outputs))
        pointers = [f"{{{i}, 0, 0}}" for i in (*range(used), *results, -1)]
        nests = [f"{{nest{own}, {len(pointers)}, 0, 1}}"]
    shapes = [tensor_type.shape for tensor_type in kernel.result_types]
    scratch = inputs + len(shapes) - 1 if kernel.allocates else len(kernel.inputs)
    dims = sizes.encode(*(size for shape in shapes for size in (len(shape), *shape)))
    header = (
        inputs,
        len(shapes),
        scratch,
        len(nests),
        kernel.workers,
        kernel.tasks,
        kernel.scratch_bytes,
    )
    loop = _loop_fields(Scan.of(kernel.loop), buffers, sizes) if kernel.loop else "1"
    return (
        f"{{{sizes.encode(*header)},\n"
        f"(const LoopNest[]){{{', '.join(nests)}}},\n"
        f"(const Pointer[]){{{', '.join(pointers)}}},\n"
        f"(const int64_t[]){{{dims}}}, {loop}, .uses_openmp = {uses_openmp:d}}}"
    )


def _loop_fields(scan: Scan, buffers: Mapping[Value, int], sizes: SizeTable) -> str:
    """The last fields of a `Kernel` in `kernels.h`."""
    read = {port: value for port, value in scan.body.inputs.items() if value in buffers}
    results, count = list(scan.body.outputs.values()), len(scan.carried)
    entries = [*(value for port, value in read.items() if port.startswith(SLICE)), *results[count:]]
    sequences = [f"{{{buffers[value]}, {sizes.encode(value.nbytes)}}}" for value in entries]
    carried = [
        f"{{{buffers[read[port]]}, {buffers[value]}, {buffers[value] + len(results)}}}"
        for i, value in enumerate(results[:count])
        if (port := f"{CARRIED}{i}") in read
    ]
    tables = (
        f"{len(rows)}, (const {row_type}[]){{{', '.join(rows) or '{0}'}}}"
        for row_type, rows in (("Sequence", sequences), ("Carried", carried))
    )
    return f"{sizes.encode(scan.steps)}, {int(scan.reverse)}, {', '.join(tables)}"
