"""Checks programs that run on the CUDA provider's own kernels, which the stubs cannot compute."""

import contextlib
import functools
from collections import defaultdict

import onnx
import torch

from poptorch_like.compiler.backends.base import serialized
from poptorch_like.compiler.backends.cpu.backend import CpuBackend
from poptorch_like.compiler.backends.cuda import standard as lowering
from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.compiler.passes import legalize
from poptorch_like.compiler.passes.manager import PassManager, named
from poptorch_like.ops.ir import Builder
from poptorch_like.ops.ir.onnx import OPSET
from poptorch_like.ops.ir.size import hint, map_sizes, varies
from poptorch_like.runtime.devices import cuda
from poptorch_like.runtime.devices.cuda_programs import Replayed
from tests.cuda import machine, registry

# These call cuDNN, or ask the driver for more than the stubs know.
NEED_A_GPU = {"Conv", "ConvTranspose", "ReduceMax", "ReduceMin", "ReduceProd", "TopK"}


@functools.cache
def _kernels():
    found = defaultdict(list)
    for domain, op, (first, last), types in registry.kernels():
        if first <= (1 if domain else OPSET) <= last:
            found[domain, op].append(types)
    return found


def without_a_kernel(model):
    """The nodes of a serialized model that the CUDA provider's registry has no kernel for."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), strict_mode=True).graph
    values = (*graph.input, *graph.output, *graph.value_info)
    dtypes = {value.name: value.type.tensor_type.elem_type for value in values}
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    missing = []
    for node in graph.node:
        if node.domain:
            used = [("T", name) for name in node.input]
        else:
            schema = onnx.defs.get_schema(node.op_type, OPSET)
            pairs = *zip(schema.inputs, node.input), *zip(schema.outputs, node.output)  # noqa: B905
            used = [(formal.type_str, name) for formal, name in pairs]
        used = [
            (t, f"tensor({onnx.TensorProto.DataType.Name(dtypes[x]).lower()})") for t, x in used
        ]
        candidates = _kernels()[node.domain, node.op_type]
        if not any(all(dtype in k.get(t, [dtype]) for t, dtype in used) for k in candidates):
            missing.append(f"{node.op_type}{used}")
    return missing


def assert_runs_on_cuda(program):
    """Each node has a kernel, none is placed on the CPU, and a capture never touches the host."""
    assert not (missing := without_a_kernel(program.model)), f"No CUDA kernel: {missing}"
    if not machine.CAN_STUB:
        return
    with machine.on_stubs() as stubs:
        stubs.skips_provider_kernels = True
        loaded = cuda.engine(0).load(program, 1, replayed=True)
        assert isinstance(loaded, Replayed), loaded.note
        if NEED_A_GPU.isdisjoint(program.op_counts):
            ports = map_sizes(hint, {**program.inputs, **program.outputs})
            _size_for_hints(loaded, program)
            tensors = {port: torch.ones(x.shape, dtype=x.dtype) for port, x in ports.items()}
            try:
                run = loaded.bind(tensors)
                run()
                if "Failed to allocate" in loaded.note:  # The arena grows in the next run.
                    run()
            except RuntimeError as error:
                if "cuDNN" not in str(error):
                    raise
            assert (loaded.note, stubs.captured_transfers) == (Replayed.note, 0), loaded.note


def _size_for_hints(loaded, program):
    if program.varies:
        sizes = map_sizes(hint, dict(program.size_inputs))
        loaded.sizes = {port: torch.tensor(each).view(-1) for port, each in sizes.items()}
        ports = {**program.inputs, **program.outputs}.items()
        loaded.resize({k: map_sizes(hint, x.shape) for k, x in ports if varies(x.shape)}, ())


def for_the_cpu(graph):
    """A graph that is legal on CUDA, cast around the nodes whose dtype the CPU provider lacks."""

    def rewrite(g, node, inputs):
        if node.op.endswith("FusedMatMul") and node.output.dtype != torch.float32:
            transposed = (node.attrs["transA"], node.attrs["transB"])
            pairs = zip(inputs, transposed, strict=True)
            return g.matmul(*(g.move_axis(x, x.rank - 1, x.rank - 1 - flag) for x, flag in pairs))

    return lowering.own_outputs(legalize.legalize(Builder().rebuild(graph, rewrite), legalize.CPU))


def optimized(name, graph):
    """A hand-made graph as a program for ONNX Runtime's own CUDA kernels."""
    manager = PassManager()
    return serialized(name, manager.run(name, graph, CudaBackend().unfused_passes({})), manager)


def passes_for_the_cpu(slots, programs):
    """The CUDA passes, with a last one for the CPU. The GPU's programs are added to `programs`."""

    def run_on_the_cpu(legal):
        programs.append(serialized("checked", lowering.own_outputs(legal), PassManager()))
        return for_the_cpu(legal)

    return (
        lowering.launch_saving_passes(slots) | lowering.legalizing_passes() | named(run_on_the_cpu)
    )


@contextlib.contextmanager
def lowered_for_cuda(monkeypatch):
    """Inside, the CPU runs what a GPU would. Yields the GPU's programs, and then checks them."""
    programs = []
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    monkeypatch.setenv("POPTORCH_DEVICES", "cpu")
    monkeypatch.setattr(
        CpuBackend, "unfused_passes", lambda _, slots: passes_for_the_cpu(slots, programs)
    )
    yield programs
    for program in programs:
        if program.outputs:
            assert_runs_on_cuda(program)
