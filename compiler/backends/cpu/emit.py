"""Generates kernels for the work that ONNX Runtime would do one memory pass at a time."""

from collections.abc import Mapping
from pathlib import Path

import torch

from poptorch_like.compiler.backends.cpu.c.library import DOMAIN, build_library
from poptorch_like.compiler.codegen.plan import Kernel, plan
from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value


def fuse(programs: Mapping[str, Graph], threads: int) -> tuple[dict[str, Graph], Path | None]:
    """The programs with `Kernel` nodes for all that is fusible, and the library that they call."""
    plans = {name: plan(graph, threads) for name, graph in programs.items()}
    kernels: list[Kernel] = []
    graphs = {name: _assemble(programs[name], steps, kernels) for name, steps in plans.items()}
    return graphs, build_library(kernels, threads) if kernels else None


def _assemble(graph: Graph, steps: list[Kernel | Node], kernels: list[Kernel]) -> Graph:
    g = Builder()
    new = {value: g.input(name, value.dtype, value.shape) for name, value in graph.inputs.items()}

    def find(value: Value) -> Value:
        home = memory_of(value)
        if home not in new:
            assert home.node is not None and home.node.op == "Constant"
            new[home] = g.copy(home.node, [])[0]
        return g.reshape(new[home], value.shape)

    scratch: list[Value] = []
    for step in steps:
        g.origin = step.origin
        inputs = [find(value) for value in step.inputs]
        result_types = [TensorType.of(value) for value in step.outputs]
        if isinstance(step, Kernel):
            result_types += [TensorType(torch.uint8, (step.allocates,))] if step.allocates else []
            attrs = {"number": len(kernels), "work": step.op}
            results = g.emit(f"{DOMAIN}::Kernel", inputs + scratch, result_types, **attrs)
            scratch = scratch or [results[-1]]
            kernels.append(step)
        else:
            results = g.emit(step.op, inputs, result_types, **step.attrs)
        new.update(zip(step.outputs, results, strict=False))
    return g.finish({port: new[value] for port, value in graph.outputs.items()})
