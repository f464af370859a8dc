"""Prints as JSON what `torch.compile` and fused Adam would launch for a workload on an H100.

Dynamo and AOTAutograd trace on the CPU, with the attention and dropout that CUDA would choose and
with channels-last images. Inductor then schedules both graphs on fake CUDA tensors. This patches
private parts of torch for good, so it runs in a process of its own.
"""

import contextlib
import copy
import ctypes
import functools
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from benchmarks.launches import MULTIPROCESSORS, Launch
from benchmarks.workloads import named

_CUDA = torch.device("cuda", 0)
_H100 = {
    "major": 9,
    "multi_processor_count": MULTIPROCESSORS,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
}
_CUDA_TYPE, _META_TYPE = 1, 14
"""Values of `c10::DeviceType`."""
_ADAM_TENSORS, _ADAM_BLOCKS, _ADAM_CHUNK = 36, 320, 65536
"""A launch of torch's fused Adam takes at most so many weights, and so many chunks of elements."""


class _Scheduled(Exception):
    """Ends the step where its forward graph would start to run."""


def _pretend_h100() -> None:
    properties = SimpleNamespace(
        name="H100", gcnArchName="", minor=0, total_memory=80 << 30, **_H100
    )
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.current_device = lambda: 0
    DeviceProperties.create = lambda _: DeviceProperties(type="cuda", index=0, cc=90, **_H100)
    scheduler.has_triton = lambda: True
    # cuDNN keeps channels-last tensors so, and the stand-in that torch picks without it does not.
    torch._C._conv_determine_backend_memory_format = lambda *_: torch.channels_last
    if not torch.backends.cuda.is_built():
        # Indexing a fake tensor asks for its device's guard. That of `meta` does nothing.
        c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
        table = ctypes.c_void_p * (_META_TYPE + 1)
        guards = table.in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
        guards[_CUDA_TYPE] = guards[_META_TYPE]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> Tensor:
    """One fused kernel, as on CUDA: flash attention in half precision."""
    assert attn_mask is None, "No workload has a mask"
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    operands = [x.to(dtype) for x in (query, key, value)]
    if dtype == torch.float32:
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(*operands, None, True, dropout_p, is_causal)[0]
    return torch.ops.aten._scaled_dot_product_flash_attention(*operands, dropout_p, is_causal)[0]


def _dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    return torch.native_dropout(x, p, training)[0] if p else x


def _on_cuda(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: _CUDA if isinstance(x, torch.device) else x
        )
    return fx.GraphModule(module, graph)


def _schedule(module: fx.GraphModule, inputs: Sequence[Tensor], is_backward: bool) -> list[Launch]:
    """Inductor's own steps, from the passes after autograd to just before it prints kernels."""
    module, mode = (
        _on_cuda(module),
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
    )
    with (
        torch._guards.tracing(None),
        unset_fake_temporarily(),
        V.set_fake_mode(mode),
        torch.no_grad(),
    ):
        with mode:
            fakes = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_CUDA)
                for x in inputs
            ]
        compile_fx.view_to_reshape(module)
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*fakes)
        compile_fx.record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=False)
        graph = GraphLowering(
            module, fakes, shape_env=mode.shape_env, is_backward=is_backward, layout_opt=False
        )
        with DebugContext(), V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*fakes)
            graph.init_wrapper_code()
            graph._update_scheduler()
            side = "backward" if is_backward else "forward"
            found = (launch for node in graph.scheduler.nodes for launch in _launches(node))
            return [Launch(name, moved, origin=side) for name, moved in found]


def _launches(node: Any) -> Iterator[tuple[str, int]]:
    """The name and the bytes of each launch that a node of the scheduler makes."""
    if isinstance(node.node, ir.MultiOutput) or isinstance(node, scheduler.NopKernelSchedulerNode):
        return
    if not node.is_extern():
        yield _generated(node)
        return
    call = node.node
    name = str(call.python_kernel_name or call.op_overload).removeprefix("torch.ops.")
    outputs = call.outputs if isinstance(call.layout, ir.MultiOutputLayout) else call
    reads, writes = (
        [_bytes(x) for x in tree_leaves(side) if isinstance(x, ir.IRNode) and x.has_tensor_output()]
        for side in (call.inputs, outputs)
    )
    if call.op_overload is torch.ops.aten.convolution_backward.default:
        # Each gradient is a call of cuDNN, which reads two of the three tensors and writes one.
        yield from [(name, sum(reads))] * len(writes)
    else:
        yield name, sum(reads) + sum(writes)


def _generated(node: Any) -> tuple[str, int]:
    parts = node.get_nodes()
    reads = {access for part in parts for access in part.read_writes.reads}
    writes = {access for part in parts for access in part.read_writes.writes}
    made, buffers = {access.name for access in writes}, node.scheduler.name_to_buf
    internal = {name for name in made if all(user.node in parts for user in buffers[name].users)}
    targets = (origin.target for part in parts for origin in part.node.origins)
    ops = {op.__name__.partition(".")[0] for op in targets if callable(op)}
    return " ".join(sorted(ops)), _accessed(reads, made) + _accessed(writes, internal)


def _bytes(x: Any) -> int:
    return int(math.prod(x.get_size())) * x.get_dtype().itemsize


def _accessed(accesses: set[Any], ignored: set[str]) -> int:
    """The bytes that the accesses touch, and no more of a buffer than it has."""
    touched: Counter[str] = Counter()
    for access in accesses:
        if isinstance(access, MemoryDep) and access.name not in ignored:
            touched[access.name] += access.numbytes_hint()
    return sum(min(size, _bytes(V.graph.get_buffer(name))) for name, size in touched.items())


def _fused_adam(weights: Sequence[Tensor]) -> Iterator[Launch]:
    """It reads each weight, its gradient and two moments, and writes all but the gradient."""
    chunks = sum(math.ceil(weight.numel() / _ADAM_CHUNK) for weight in weights)
    launches = math.ceil(max(len(weights) / _ADAM_TENSORS, chunks / _ADAM_BLOCKS))
    moved = 7 * sum(weight.nbytes for weight in weights)
    yield Launch("step counters", 8 * len(weights), origin="update")
    yield from [Launch("fused Adam", moved // launches, origin="update")] * launches


def main(name: str) -> None:
    _pretend_h100()
    functional.scaled_dot_product_attention, functional.dropout = _attention, _dropout
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._functorch.config.enable_autograd_cache = config.fx_graph_cache = False
    config.compile_threads = 1
    model, (x, labels) = named(name).model(), named(name).batch()
    if x.dim() == 4:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    launches: list[Launch] = []

    def stop(_inputs: list[Tensor]) -> NoReturn:
        raise _Scheduled

    def schedule(module: fx.GraphModule, inputs: Any, is_backward: bool = False, **_: Any) -> Any:
        launches.extend(_schedule(module, inputs, is_backward))
        stop._boxed_call = True
        return stop

    backend = functools.partial(compile_fx.compile_fx, inner_compile=schedule)
    with contextlib.suppress(_Scheduled):
        torch.compile(model, fullgraph=True, dynamic=False, backend=backend)(x, labels)
    print(json.dumps({"launches": [*launches, *_fused_adam(list(model.parameters()))]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
