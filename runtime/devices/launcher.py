"""Turns a program's kernel launches and library calls into nodes of the custom op."""

from collections.abc import Sequence

from poptorch_like.compiler.executable import KernelLaunch, LibraryCall, OptimizedProgram
from poptorch_like.runtime.devices import driver
from poptorch_like.runtime.devices.cudnn import plans
from poptorch_like.runtime.devices.custom_op import Launch, Node


def nodes_of(program: OptimizedProgram, ordinal: int) -> list[Node]:
    """One node for each of the program's `launches`, ready to run on this GPU."""

    def prepared(each: KernelLaunch | LibraryCall) -> Launch:
        if isinstance(each, LibraryCall):
            return plans.on(ordinal).launcher(each)
        kernel = driver.Kernel(program.cubins[each.kernel], each.kernel, each.shared_bytes, ordinal)

        def launch(stream: int, buffers: Sequence[int]) -> None:
            addresses = [buffers[index] + offset for index, offset in each.pointers]
            kernel.launch(stream, each.blocks, each.threads, [*addresses, *each.sizes])

        return launch

    return [Node(prepared(each), [x.shape for x in each.outputs]) for each in program.launches]
