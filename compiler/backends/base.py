"""`Backend`: what the pipeline needs of a target, and the steps that all targets share."""

import abc
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from poptorch_like.compiler.backends.memory import peak_bytes, require_room
from poptorch_like.compiler.executable import JOINT, Executable, OptimizedProgram, Slot
from poptorch_like.compiler.partition.backward import all_but_views, split_joint
from poptorch_like.compiler.passes.attention import expand_attention
from poptorch_like.compiler.passes.blocks import softmax_in_blocks
from poptorch_like.compiler.passes.legalize import Provider
from poptorch_like.compiler.passes.manager import Passes, PassManager, named
from poptorch_like.ops.ir import Graph, TensorType
from poptorch_like.ops.ir.onnx import Writer
from poptorch_like.options.errors import Error
from poptorch_like.options.log import logger, warn

Programs = dict[str, OptimizedProgram]
_REPORT = "Please report it, with the error that POPTORCH_VERIFY=1 raises."


class ToolchainError(Exception):
    """Kernels cannot be built here. The message names the tool, the cause and the fix."""


def _fusion_setting() -> str:
    choice = os.environ.get("POPTORCH_FUSION") or "auto"
    if choice not in ("auto", "always", "never"):
        raise Error(f"POPTORCH_FUSION is {choice!r}.", fix="Set it to auto, always or never.")
    return choice


@dataclass(frozen=True)
class Backend(abc.ABC):
    """A target of the compiler: its legal dtypes, its named passes and its kernel emitter."""

    threads: int = 1
    """The host's threads that one program may use."""
    fusion: str = field(default_factory=_fusion_setting)
    """Whether kernels are generated: `always`, `never`, or `auto` to leave it to the back end."""
    capacity: int = 0
    """The bytes of memory that a device has, or 0 if that is not known."""

    provider: ClassVar[Provider]
    """The execution provider of ONNX Runtime that runs what is not generated."""

    large_softmax: ClassVar[int]
    """The elements from which a softmax is computed in blocks."""

    def prepare(self, weights: Collection[Tensor]) -> None:  # noqa: B027
        """Start what needs no graph, while a model with these weights is traced."""

    def whole_step_passes(self) -> Passes:
        """The passes before partitioning, when forward and backward still share one program."""
        return named(expand_attention)

    @abc.abstractmethod
    def standard_passes(self) -> Passes:
        """The passes to standard ONNX operators that the provider has, as an export needs them."""

    def unfused_passes(self, slots: Mapping[str, Slot]) -> Passes:
        """The passes for a program that runs without generated kernels."""
        return self.standard_passes()

    @abc.abstractmethod
    def gains_from_kernels(self, programs: Mapping[str, Graph]) -> bool:
        """Whether generated kernels are worth the time that it takes to build them."""

    @abc.abstractmethod
    def emit(self, executable: Executable, training: bool, manager: PassManager) -> Programs:
        """The programs with generated kernels. It raises `ToolchainError` if none can be built."""

    @abc.abstractmethod
    def toolchain_identity(self) -> Hashable:
        """For the cache key: all about this machine that changes the generated kernels."""

    def optimize(self, executable: Executable, training: bool, manager: PassManager) -> Programs:
        """The executable's programs, ready to run on this target."""
        executable = self._in_blocks(executable, manager)
        programs, has_failed = executable.programs, False
        is_worthwhile = self.fusion == "auto" and self.gains_from_kernels(programs)
        if is_worthwhile or self.fusion == "always":
            try:
                return self.emit(executable, training, manager)
            except ToolchainError as error:
                _warn_once(str(error))
            except Exception as error:
                if manager.verifies or isinstance(error, Error | MemoryError):
                    raise
                logger.info("Generating kernels failed.", exc_info=True)
                _warn_once(f"of a fault in their generator ({type(error).__name__}). {_REPORT}")
            has_failed = True
        passes = self.unfused_passes(executable.slots)
        return {
            name: self.finished(
                name, manager.run(name, graph, passes), manager, is_fallback=has_failed
            )
            for name, graph in split_joint(programs, all_but_views).items()
        }

    def _in_blocks(self, executable: Executable, manager: PassManager) -> Executable:
        programs = {}
        for name, graph in executable.programs.items():
            blocking = functools.partial(
                softmax_in_blocks, least_elements=self.large_softmax, joins_passes=name != JOINT
            )
            programs[name] = manager.apply(name, "softmax_in_blocks", blocking, graph)
        return dataclasses.replace(executable, programs=programs)

    def finished(
        self, name: str, graph: Graph, manager: PassManager, **fields: Any
    ) -> OptimizedProgram:
        """As `serialized`, for a program that a device has room for."""
        if self.capacity:
            require_room(graph, self.capacity)
        return serialized(name, graph, manager, **fields)


@functools.cache
def _warn_once(problem: str) -> None:
    warn(
        f"Running without fused kernels, which is slower, because {problem} "
        "POPTORCH_FUSION=never silences this."
    )


def serialized(name: str, graph: Graph, manager: PassManager, **fields: Any) -> OptimizedProgram:
    """The program that the runtime gets for a finished graph, with these further fields."""
    if manager.dump:
        manager.dump.final(name, graph)
    ops = {n: n.op.rpartition("::")[2] for n in graph.all_nodes() if n.op != "Constant"}
    writer = Writer(graph, name)
    return OptimizedProgram(
        model=writer.model.SerializeToString(),
        size_inputs=writer.size_inputs,
        inputs={port: TensorType.of(value) for port, value in graph.inputs.items()},
        outputs={port: TensorType.of(value) for port, value in graph.outputs.items()},
        op_counts=dict(Counter(ops.values()).most_common()),
        float32_ops=frozenset(op for n, op in ops.items() if n.output.dtype == torch.float32),
        activation_bytes=peak_bytes(graph),
        **fields,
    )
