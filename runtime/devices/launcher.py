"""Turns a program's kernel launches and library calls into nodes of the custom op."""

import functools
from collections.abc import Sequence

from poptorch_like.compiler.executable import KernelLaunch, LibraryCall, OptimizedProgram
from poptorch_like.ops.ir.size import hint, map_sizes, value_of
from poptorch_like.runtime.devices import driver
from poptorch_like.runtime.devices.cudnn import plans
from poptorch_like.runtime.devices.custom_op import Launch, Node


def nodes_of(program: OptimizedProgram, ordinal: int, values: Sequence[int] = ()) -> list[Node]:
    """One node for each of the program's `launches`, ready to run on this GPU.

    Symbolic sizes follow from these `values` of the variables, and else are their hints.
    """
    resolve = functools.cache(functools.partial(value_of, values=values)) if values else hint

    def node(general: KernelLaunch | LibraryCall) -> Node:
        each = map_sizes(resolve, general)
        if isinstance(each, KernelLaunch):
            launch = _kernel_launcher(each, program.cubins[each.kernel])
        else:
            if each is not general:
                each = plans.on(ordinal).with_workspace(each)
            launch = plans.on(ordinal).launcher(each)
        return Node(launch, [x.shape for x in each.outputs])

    return [*map(node, program.launches)]


def _kernel_launcher(each: KernelLaunch, cubin: bytes) -> Launch:
    kernel = driver.Kernel(cubin, each.kernel)

    def launch(stream: int, buffers: Sequence[int]) -> None:
        addresses = [buffers[index] + offset for index, offset in each.pointers]
        kernel.launch(stream, each.blocks, each.threads, [*addresses, *each.sizes])

    return launch
