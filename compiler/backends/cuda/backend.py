"""An NVIDIA GPU as a target: the order of its passes."""

from collections.abc import Hashable, Mapping

from poptorch_like.compiler.backends.base import Backend, Programs, serialized
from poptorch_like.compiler.backends.cuda import standard
from poptorch_like.compiler.executable import Executable, Slot
from poptorch_like.compiler.passes import in_place, legalize
from poptorch_like.compiler.passes.manager import Passes, PassManager, named
from poptorch_like.ops.ir import Graph


class CudaBackend(Backend):
    """Every program can be captured as a CUDA graph, since no node touches the host."""

    provider = legalize.CUDA

    def standard_passes(self) -> Passes:
        return {**standard.legalizing_passes(), **named(in_place.own_outputs)}

    def unfused_passes(self, slots: Mapping[str, Slot]) -> Passes:
        saving, legalizing = standard.launch_saving_passes(slots), standard.legalizing_passes()
        return {**saving, **legalizing, **named(standard.own_outputs)}

    def gains_from_kernels(self, programs: Mapping[str, Graph]) -> bool:
        return True

    def emit(self, executable: Executable, training: bool, manager: PassManager) -> Programs:
        passes = self.unfused_passes(executable.slots)
        graphs = {k: manager.run(k, graph, passes) for k, graph in executable.programs.items()}
        return {name: serialized(name, graph, manager) for name, graph in graphs.items()}

    def toolchain_identity(self) -> Hashable:
        return None
