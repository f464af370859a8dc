"""Tells the stub driver where each launch's tensors lie, which a real driver is never told.

With that it checks every access of a kernel, and fills its outputs with poison beforehand.
"""

import math
from ctypes import c_size_t

import onnx

from poptorch_like.compiler.executable import LAUNCH_DOMAIN, KernelLaunch


def _sizes_by_launch(model, values):
    """The bytes of each input and output of the custom op's nodes, by their numbers."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).graph
    variables = {f"s{i}": value for i, value in enumerate(values)}
    graphs = [graph]
    for each in graphs:
        graphs += (x.g for node in each.node for x in node.attribute if x.HasField("g"))
    layouts = {x.name: (x.data_type, x.dims) for each in graphs for x in each.initializer}
    for value in (x for each in graphs for x in (*each.input, *each.value_info, *each.output)):
        tensor = value.type.tensor_type
        layouts[value.name] = tensor.elem_type, tensor.shape.dim

    def length(size):
        return (
            size
            if isinstance(size, int)
            else eval(size.dim_param or str(size.dim_value), variables)
        )

    def size_of(name):
        dtype, shape = layouts[name]
        return onnx.helper.tensor_dtype_to_np_dtype(dtype).itemsize * math.prod(map(length, shape))

    return {
        onnx.helper.get_node_attr_value(node, "number"): [
            *map(size_of, (*node.input, *node.output))
        ]
        for each in graphs
        for node in each.node
        if node.domain == LAUNCH_DOMAIN
    }


def with_bounds(nodes_of, driver):
    """Wraps the launcher's `nodes_of`."""

    def bounded(launch, sizes, outputs):
        array = c_size_t * len(sizes)

        def declare_and_launch(stream, addresses):
            driver.stubs_declare_buffers(len(sizes), outputs, array(*addresses), array(*sizes))
            launch(stream, addresses)

        return declare_and_launch

    def wrapped(program, ordinal, values=()):
        nodes = nodes_of(program, ordinal, values)
        # Nodes of symbolic sizes are made again, with values, before they run.
        will_run = nodes and (values or not program.varies)
        for number, sizes in _sizes_by_launch(program.model, values).items() if will_run else ():
            if isinstance(each := program.launches[number], KernelLaunch):
                nodes[number].launch = bounded(nodes[number].launch, sizes, len(each.outputs))
        return nodes

    return wrapped
