"""Replaces the nodes of a CUDA program with launches, and collects the kernels that those call."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from poptorch_like.compiler.backends.cuda.cudnn import calls
from poptorch_like.compiler.backends.cuda.fusion import Group, fuse
from poptorch_like.compiler.backends.cuda.loop_nest import LoopNest
from poptorch_like.compiler.backends.cuda.materialize import materialized_values
from poptorch_like.compiler.backends.cuda.printer import Section, print_nest
from poptorch_like.compiler.backends.cuda.schedule import schedule
from poptorch_like.compiler.backends.cuda.tiling import THREADS
from poptorch_like.compiler.executable import LAUNCH, KernelLaunch, LibraryCall
from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.size import hint

HAND_WRITTEN = "cuda::Kernel"
"""A node that brings its kernel along, in the attributes `name`, `source`, `blocks`, `threads` and
`sizes`. The kernel's pointers are the node's inputs and then its outputs."""
_MOST_WORDS = 4000
"""A kernel's parameters hold up to 4095 words of 8 bytes."""


@dataclass
class DeviceCode:
    """What one program's `LAUNCH` nodes do."""

    launches: list[KernelLaunch | LibraryCall] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    """By the kernel's name."""


def launch_kernels(graph: Graph, code: DeviceCode) -> Graph:
    """Afterwards all but matmuls and unknown ops are `LAUNCH` nodes, which are added to `code`."""
    materialized = materialized_values(graph)
    groups = fuse(graph, materialized)
    stored = set(graph.outputs.values())
    for group in groups:
        stored.update(group.reads.keys() - group.results)
    assembler = _Assembler(graph, code)
    for batch in schedule(groups, {*graph.inputs.values(), *graph.outputs.values()}):
        if batch[0].members:
            for nests in _within_limit(batch, materialized, stored):
                assembler.add_nests(nests)
        else:
            assembler.add_node(batch[0].node)
    return assembler.finish()


def _within_limit(
    batch: Sequence[Group], materialized: Container[Value], stored: Container[Value]
) -> Iterator[dict[Group, list[Section]]]:
    """The batch's sections, in as few launches as can hold their arguments."""
    launch: dict[Group, list[Section]] = {}
    words = 0
    for group in batch:
        sections = [print_nest(LoopNest(*nest, materialized, stored)) for nest in group.nests]
        own = sum(len(section.pointers) + len(section.sizes) + 1 for section in sections)
        if launch and words + own > _MOST_WORDS:
            yield launch
            launch, words = {}, 0
        launch[group], words = sections, words + own
    yield launch


class _Assembler:
    """Builds the graph that ONNX Runtime runs."""

    def __init__(self, graph: Graph, code: DeviceCode) -> None:
        self._graph, self._code, self._g = graph, code, Builder()
        self._new = {x: self._g.input(name, x.dtype, x.shape) for name, x in graph.inputs.items()}

    def add_node(self, node: Node) -> None:
        self._g.origin, attrs = node.origin, node.attrs
        types = tuple(map(TensorType.of, node.outputs))
        if node.op == HAND_WRITTEN:
            buffers = (*node.inputs, *node.outputs)
            pointers = tuple((i, 0) for i in range(len(buffers)))
            grid, moved = (attrs["blocks"], attrs["threads"]), sum(hint(x.nbytes) for x in buffers)
            launch = KernelLaunch(attrs["name"], *grid, pointers, attrs["sizes"], types, moved)
            self._code.sources[attrs["name"]] = attrs["source"]
            self._add_launch(launch, attrs["name"], node.inputs, node.outputs)
        elif node.op.startswith(calls.DOMAIN):
            work = node.op.removeprefix(calls.DOMAIN)
            self._add_launch(calls.library_call(node), work, node.inputs, node.outputs)
        else:
            inputs = [self._g.reshape(self._memory(x), x.shape) for x in node.inputs]
            self._new.update(
                zip(node.outputs, self._g.emit(node.op, inputs, types, **attrs), strict=True)
            )

    def add_nests(self, nests: dict[Group, list[Section]]) -> None:
        alike: dict[str, list[Section]] = defaultdict(list)
        for section in itertools.chain(*nests.values()):
            alike[section.code].append(section)
        runs = [alike[code] for code in sorted(alike)]
        sections = [section for run in runs for section in run]
        made = {value for group in nests for value in group.results}
        used = dict.fromkeys(buffer for section in sections for buffer, _ in section.pointers)
        inputs, outputs = [x for x in used if x not in made], [x for x in used if x in made]
        numbers = {buffer: i for i, buffer in enumerate(inputs + outputs)}
        *starts, blocks = itertools.accumulate((section.blocks for section in sections), initial=0)
        name, source = _kernel(runs)
        self._code.sources[name] = source
        launch = KernelLaunch(
            kernel=name,
            blocks=blocks,
            threads=THREADS,
            pointers=tuple(
                (numbers[x], at * x.dtype.itemsize) for s in sections for x, at in s.pointers
            ),
            sizes=(*starts, *(size for section in sections for size in section.sizes)),
            outputs=tuple(map(TensorType.of, outputs)),
            bytes_moved=sum(section.bytes_moved for section in sections),
        )
        heaviest = max(nests, key=lambda group: sum(s.bytes_moved for s in nests[group])).node
        self._g.origin = heaviest.origin
        self._add_launch(launch, heaviest.op, inputs, outputs)

    def finish(self) -> Graph:
        return self._g.finish({port: self._new[x] for port, x in self._graph.outputs.items()})

    def _add_launch(
        self,
        launch: KernelLaunch | LibraryCall,
        work: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        """`work` is the op that profiles show."""
        number, operands = len(self._code.launches), [self._memory(x) for x in inputs]
        self._code.launches.append(launch)
        results = self._g.emit(LAUNCH, operands, launch.outputs, number=number, work=work)
        self._new.update(zip(outputs, results, strict=True))

    def _memory(self, value: Value) -> Value:
        home = memory_of(value)
        if constant := home.made_by("Constant"):
            return self._g.copy(constant, [])[0]
        return self._new[home]


def _kernel(runs: Sequence[Sequence[Section]]) -> tuple[str, str]:
    """The name and source of a kernel whose grid is these sections, one after the other.

    The sections of a run share a function, and a block looks up its arguments in a table. The
    sizes start with the first block of each section.
    """
    functions, branches = [], []
    count = sum(map(len, runs))
    first, pointers, sizes = 0, 0, count
    for number, run in enumerate(runs):
        own_pointers, own_sizes = len(run[0].pointers), len(run[0].sizes)
        functions.append(
            f"INLINE void nest{number}(char *const *pointers, const int64_t *sizes, int block) "
            f"{{\n{run[0].code}\n}}\n"
        )
        test = "" if run is runs[-1] else f"if (block < a.sizes[{first + len(run)}]) "
        branches.append(
            f"{test}{{\n"
            f"        const int i = section_of(block, a.sizes + {first}, {len(run)});\n"
            f"        nest{number}(a.pointers + {pointers} + i * {own_pointers}, "
            f"a.sizes + {sizes} + i * {own_sizes}, block - a.sizes[{first} + i]);\n    }}"
        )
        first += len(run)
        pointers, sizes = pointers + len(run) * own_pointers, sizes + len(run) * own_sizes
    body = f"    const int block = blockIdx.x;\n    {' else '.join(branches)}"
    return kernel_source("".join(functions), body, pointers, sizes)


def kernel_source(definitions: str, body: str, pointers: int, sizes: int) -> tuple[str, str]:
    """A name that follows from the code, and a source that clashes with no other kernel's."""
    parameter = f"const __grid_constant__ Arguments<{pointers}, {sizes}> a"
    name = "kernel_" + hashlib.sha256(f"{definitions}{parameter}{body}".encode()).hexdigest()[:16]
    # Unless told that one block on a multiprocessor will do, ptxas may spill to fit one more.
    return name, (
        f"namespace of_{name} {{\n{definitions}}}\n"
        f'extern "C" __global__ void __launch_bounds__({THREADS}, 1) {name}({parameter}) '
        f"{{\n    using namespace of_{name};\n{body}\n}}\n"
    )
