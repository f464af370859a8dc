"""Runs the compiler's steps, from a captured graph to programs that are ready to run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from poptorch_like import _torch
from poptorch_like.compiler.backends.base import Backend, Programs
from poptorch_like.compiler.backends.reuse import with_earlier_update
from poptorch_like.compiler.capture.model import Capture
from poptorch_like.compiler.capture.region.trace import RegionCapture
from poptorch_like.compiler.dump import Dump
from poptorch_like.compiler.executable import Executable
from poptorch_like.compiler.lower.region import build_region
from poptorch_like.compiler.lower.step import build_executable
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.compiler.partition.placement import place
from poptorch_like.compiler.passes.manager import PassManager
from poptorch_like.options import progress
from poptorch_like.options.errors import UnsupportedOpError
from poptorch_like.options.garbage import quick_collections
from poptorch_like.options.settings import Settings


class Compiled(NamedTuple):
    """What the steps of the pipeline have made."""

    portable: Executable
    """As it was lowered, for any machine. Saved files and exports hold this."""
    placed: Executable
    """As it is spread over stages, devices and processes."""
    programs: Programs


class Pipeline:
    """One compilation for some devices of one back end: lower, partition, optimize and emit."""

    def __init__(self, settings: Settings, backend: Backend, devices: int) -> None:
        self.settings, self.backend, self.devices = settings, backend, devices
        self._manager = PassManager(Dump.if_wanted(settings.model_name))
        self.earlier: Sequence[tuple[Executable, Programs]] = ()
        """Placed executables for the same devices, whose update programs may serve again."""
        self.on_placed: Callable[[Executable], None] | None = None
        """It gets the executable as soon as its slots are final, before it is optimized."""

    @_torch.host_by_default()
    def compile(self, captured: Capture, plan: OptimizerPlan) -> Compiled:
        """Take a captured graph through all steps."""
        if self._manager.dump:
            self._manager.dump.captured(captured.module)
        progress.begin("lowering")
        portable = self._lower(captured, plan)
        progress.begin("optimizing")
        return self.compile_lowered(portable)

    @_torch.host_by_default()
    def compile_region(self, captured: RegionCapture) -> Compiled:
        """Take a region of `torch.compile` through all steps. It stays on its one device."""
        if self._manager.dump:
            self._manager.dump.captured(captured.module)
        portable = build_region(captured)
        self._record("lower", portable)
        whole = self._after_whole_step_passes(portable)
        return Compiled(whole, whole, self.optimize(whole))

    @quick_collections()
    @_torch.host_by_default()
    def compile_lowered(self, portable: Executable) -> Compiled:
        """Take an executable, such as a saved one, through the steps that follow lowering."""
        self._record("lower", portable)
        whole = self._after_whole_step_passes(portable)
        placed = place(whole, self.settings, self.devices)
        if placed.programs is not whole.programs:
            self._record("partition", placed)
        if self.on_placed:
            self.on_placed(placed)
        return Compiled(portable, placed, self.optimize(placed))

    def optimize(self, placed: Executable) -> Programs:
        optimize = functools.partial(
            self.backend.optimize, training=self.settings.training, manager=self._manager
        )
        reusable = () if self._manager.dump else self.earlier
        with self._manager.freeing_graphs():
            return with_earlier_update(placed, reusable, optimize)

    def _lower(self, captured: Capture, plan: OptimizerPlan) -> Executable:
        """The executable, or one error with the ops that tracing and lowering each lacked."""
        missing = {op.name: op for op in captured.missing}
        try:
            executable = build_executable(captured, plan, self.settings)
        except UnsupportedOpError as error:
            missing = {op.name: op for op in error.ops} | missing
        if missing:
            raise UnsupportedOpError(list(missing.values()))
        return executable

    def _after_whole_step_passes(self, portable: Executable) -> Executable:
        passes, before = self.backend.whole_step_passes(), dict(portable.programs)
        after = {name: self._manager.run(name, graph, passes) for name, graph in before.items()}
        is_same = all(after[name] is graph for name, graph in before.items())
        return portable if is_same else dataclasses.replace(portable, programs=after)

    def _record(self, step: str, executable: Executable) -> None:
        for name, graph in executable.programs.items():
            self._manager.record(name, step, graph)
