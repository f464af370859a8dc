"""An NVIDIA GPU as a target: the order of its passes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from poptorch_like.compiler.backends.base import Backend, Programs, ToolchainError
from poptorch_like.compiler.backends.cuda import native, nvrtc, scan, scatter, sort, standard
from poptorch_like.compiler.backends.cuda.cudnn.attention import (
    call_attention,
    expand_float32_attention,
    expand_refused_attention,
)
from poptorch_like.compiler.backends.cuda.cudnn.calls import OfflinePlanner, Planner, Switches
from poptorch_like.compiler.backends.cuda.cudnn.convolution import call_convolutions
from poptorch_like.compiler.backends.cuda.cudnn.operands import prepare_attention
from poptorch_like.compiler.backends.cuda.kernels import DeviceCode, launch_kernels
from poptorch_like.compiler.backends.cuda.loops import align_entries
from poptorch_like.compiler.backends.cuda.materialize import is_generated, materialized_values
from poptorch_like.compiler.backends.cuda.reductions import tile_reductions
from poptorch_like.compiler.backends.cuda.transposes import reorder_rows_last
from poptorch_like.compiler.executable import Executable, Slot, SlotKind
from poptorch_like.compiler.partition.backward import split_joint
from poptorch_like.compiler.passes import in_place, layout, legalize, matmul, reductions, sums
from poptorch_like.compiler.passes.convolution import convolutions_as_matmuls
from poptorch_like.compiler.passes.deferral import Deferral
from poptorch_like.compiler.passes.manager import Passes, PassManager, as_pass, named
from poptorch_like.ops.ir import Graph, Node
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options import progress


@dataclass(frozen=True)
class CudaBackend(Backend):
    """Kernels are generated as CUDA C for all but the work of cuBLAS and cuDNN.

    ONNX Runtime hands matmuls to cuBLAS, and our custom op convolutions and attention to cuDNN.
    Every program can be captured as a CUDA graph, since no node touches the host.
    """

    architecture: str = "sm_90"
    """What NVRTC compiles for."""
    unlike_devices: tuple[int, ...] = ()
    """The devices that have another architecture, and so cannot run these kernels."""
    disabled: tuple[str, ...] = ()
    """The kinds of cuDNN kernel that must not be used: `convolution` or `attention`."""
    cudnn: Planner = field(default_factory=OfflinePlanner)

    provider = legalize.CUDA
    large_softmax = 10**8  # Below that, the launches of a loop cost more than the memory is worth.

    def whole_step_passes(self) -> Passes:
        if not self._uses_cudnn("attention"):
            return {**super().whole_step_passes(), **named(align_entries)}
        expanding = partial(expand_refused_attention, planner=self.cudnn)
        return named(expand_float32_attention, prepare_attention, expanding, align_entries)

    def standard_passes(self) -> Passes:
        """An export is legal on the CPU too, which has no bfloat16 matmul, for example."""
        for_cpu = {"legalize_for_cpu": partial(legalize.legalize, provider=legalize.CPU)}
        return {**standard.legalizing_passes(), **for_cpu, **named(in_place.own_outputs)}

    def unfused_passes(self, slots: Mapping[str, Slot]) -> Passes:
        saving, legalizing = standard.launch_saving_passes(slots), standard.legalizing_passes()
        return {**saving, **legalizing, **named(standard.own_outputs)}

    def kernel_passes(self, casts: Deferral) -> Passes:
        """The passes to the forms that kernels are generated from."""
        calls = {"convolution": call_convolutions, "attention": call_attention}
        return named(
            matmul.round_sums,
            casts.do_deferred_ops,
            casts.defer_last_ops,
            sums.join_sums,
            *(
                partial(f, planner=self.cudnn)
                for kind, f in calls.items()
                if self._uses_cudnn(kind)
            ),
            convolutions_as_matmuls,
            matmul.transpose_matmuls,
            reductions.open_softmax,
            partial(legalize.expand_composites, keep=_has_kernel),
            layout.keep_layouts,
            reorder_rows_last,
            scatter.overlap_and_add,
            scatter.call_scatters,
            sort.call_sorts,
            scan.call_scans,
            as_pass(standard.integer_matmul),
            as_pass(standard.short_concat),
            matmul.fold_transposes,
            as_pass(native.batched_matmul),
            tile_reductions,
            partial(legalize.legalize, provider=self.provider, skip=is_generated),
        )

    def gains_from_kernels(self, programs: Mapping[str, Graph]) -> bool:
        return True

    def emit(self, executable: Executable, training: bool, manager: PassManager) -> Programs:
        if any(task.device in self.unlike_devices for task in executable.schedule):
            raise ToolchainError("the GPUs differ in architecture.\nList like ones in useDevices.")
        if nvrtc.version() is None:
            raise ToolchainError(
                "NVRTC was not found.\nInstall a CUDA build of torch, or nvidia-cuda-nvrtc."
            )
        # Under autocast, a gradient stays in half precision until the update reads it.
        programs, casts = executable.programs, Deferral(_private_gradients(executable), _widens)
        graphs = {k: manager.run(k, x, self.kernel_passes(casts)) for k, x in programs.items()}
        graphs = split_joint(graphs, materialized_values)
        code = {name: DeviceCode() for name in graphs}
        for name, graph in graphs.items():
            owning = partial(in_place.own_outputs, copy_state=True)
            launching = partial(launch_kernels, code=code[name])
            graphs[name] = manager.run(name, graph, named(owning, launching))
        sources = {kernel: text for own in code.values() for kernel, text in own.sources.items()}
        if manager.dump:
            manager.dump.text("kernels.cu", nvrtc.PRELUDE + "".join(sources.values()))
        progress.begin("building kernels")
        cubins = nvrtc.build(sources, self.architecture)
        return {
            name: self.finished(
                name,
                graph,
                manager,
                launches=code[name].launches,
                cubins={kernel: cubins[kernel] for kernel in code[name].sources},
            )
            for name, graph in graphs.items()
        }

    def toolchain_identity(self) -> Hashable:
        if self.fusion == "never":
            return None
        cudnn = self.disabled, self.cudnn.identity(), tuple(Switches.current())
        return self.architecture, self.unlike_devices, nvrtc.version(), cudnn

    def _uses_cudnn(self, kind: str) -> bool:
        return self.fusion != "never" and kind not in self.disabled and Switches.current().enabled


def _private_gradients(executable: Executable) -> set[str]:
    """The gradient slots that only programs use, and only under their own names."""
    if executable.host_steps or executable.processes:
        return set()
    refs = (task.slot_refs.items() for task in executable.schedule)
    renamed = {name for own in refs for port, ref in own for name in (port, ref.slot)}
    return set(executable.slots_of(SlotKind.GRADIENT)) - renamed


def _widens(node: Node) -> bool:
    is_from_half = node.op == "Cast" and node.inputs[0].dtype in HALF_TYPES
    return is_from_half and node.output.dtype == torch.float32


def _has_kernel(node: Node) -> bool:
    return is_generated(node) or node.op in ("Fold", "IndexAdd", "IndexCopy")
