"""Compiles a workload for CUDA without a GPU, and prints as JSON what a step would launch."""

import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import onnx

import poptorch_like as poptorch
from benchmarks.contestants import adam
from benchmarks.launches import Launch
from benchmarks.workloads import named
from poptorch_like.compiler.executable import (
    LAUNCH_DOMAIN,
    KernelLaunch,
    LibraryCall,
    OptimizedProgram,
)

_VIEWS = {"Reshape", "Constant"}
_READ_WHAT_THEY_WRITE = {"Slice", "Gather", "GatherElements"}


def _sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """The bytes of each value."""

    def size(element: int, shape: list[int]) -> int:
        return onnx.helper.tensor_dtype_to_np_dtype(element).itemsize * math.prod(shape)

    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.output, *graph.value_info)}
    return {x.name: size(x.data_type, list(x.dims)) for x in graph.initializer} | {
        name: size(each.elem_type, [dim.dim_value for dim in each.shape.dim])
        for name, each in types.items()
    }


def _whole_operands(node: onnx.NodeProto, sizes: Mapping[str, int]) -> int:
    reads = [sizes[name] for name in dict.fromkeys(node.input) if name]
    written = sum(sizes[name] for name in node.output)
    if node.op_type in _READ_WHAT_THEY_WRITE:
        reads[0] = min(reads[0], written)
    return sum(reads) + written


def _viewed_bytes(call: LibraryCall) -> int:
    """The parts of its buffers that a library reads and writes, which leaves out its workspace."""
    buffers = (*call.inputs, *call.outputs)
    viewed: Counter[int] = Counter()
    for view in call.views.values():
        axes = zip(view.shape, view.strides, strict=True)
        elements = math.prod(size for size, stride in axes if stride)
        viewed[view.buffer] += elements * buffers[view.buffer].dtype.itemsize
    return sum(min(size, buffers[i].nbytes) for i, size in viewed.items())


def launches(program: OptimizedProgram) -> Iterator[Launch]:
    graph = onnx.shape_inference.infer_shapes(program.model).graph
    sizes = _sizes(graph)
    for node in graph.node:
        if node.op_type in _VIEWS:
            continue
        if node.domain != LAUNCH_DOMAIN:
            yield Launch(node.op_type, _whole_operands(node, sizes), origin=node.name)
            continue
        call = program.launches[onnx.helper.get_node_attr_value(node, "number")]
        if isinstance(call, KernelLaunch):
            yield Launch(call.kernel, call.bytes_moved, call.blocks, node.name)
        else:
            yield Launch(call.op, _viewed_bytes(call), origin=node.name)


def main(name: str) -> None:
    model, batch = named(name).model(), named(name).batch()
    optimizer = adam(model)
    options = poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])
    start, cpu_start = time.perf_counter(), time.process_time()
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer.compile(*batch)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    # Nothing public returns the optimized programs.
    found = [launch for each in trainer._latest.programs.values() for launch in launches(each)]
    print(json.dumps({"launches": found, **times}))


if __name__ == "__main__":
    main(*sys.argv[1:])
