"""One compiled form of a wrapped model: for one shape of call and one layout of state."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from poptorch_like.compiler.capture.model import Capture, Subject, capture
from poptorch_like.compiler.capture.nest import Nest
from poptorch_like.compiler.capture.weights import Outside
from poptorch_like.compiler.executable import Executable, Tuned
from poptorch_like.compiler.placement import place
from poptorch_like.compiler.step import build_executable
from poptorch_like.compiler.tune import tune
from poptorch_like.executor import arguments, hooks
from poptorch_like.executor.state import LiveState, Survey
from poptorch_like.executor.watch import ItemWatch, MemoryWatch
from poptorch_like.options.errors import UnsupportedOpError
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.devices import Device, choose_devices
from poptorch_like.runtime.runner import Runner


@dataclass
class Variant:
    shape: arguments.CallShape
    executable: Executable
    programs: dict[str, Tuned]
    result: Nest
    devices: Sequence[Device]
    seconds: float
    """How long it took to compile."""
    outside: Outside
    watches: list[ItemWatch | MemoryWatch]
    """Over the weights of `outside`, which no survey covers."""
    runner: Runner | None = None
    bound_to: Survey | None = field(default=None, repr=False)

    def is_stale(self) -> bool:
        """Whether what forward reaches outside the model has been replaced or switched mode."""
        return bool(self.watches) and not (
            all(watch.holds() for watch in self.watches)
            and all(module.training == mode for module, mode in self.outside.modes)
        )

    def attach(self, state: LiveState, survey: Survey) -> Runner:
        """The runner, started if need be, and bound to the state of `survey`."""
        if self.runner is None:
            self.runner, self.bound_to = (
                Runner(self.executable, self.programs, self.devices),
                None,
            )
        if self.bound_to is not survey:
            whole = survey._replace(weights=survey.weights | self.outside.weights)
            self.runner.bind(state.tensors(whole, self.executable))
            self.bound_to = survey
        return self.runner

    def detach(self) -> None:
        self.runner = self.bound_to = None

    def run(self, state: LiveState, survey: Survey, tensors: Sequence[Tensor]) -> list[Tensor]:
        runner = self.attach(state, survey)
        if self.executable.written_inputs:
            arguments.refuse_shared_memory(
                self.shape, tensors, list(self.executable.written_inputs)
            )
        runner.set_numbers(state.numbers)
        state.broadcast()
        try:
            return runner.run(tensors)
        finally:
            state.note_run()


def compile_variant(
    state: LiveState,
    survey: Survey,
    binder: arguments.Binder,
    shape: arguments.CallShape,
    settings: Settings,
) -> Variant:
    """The way through the compiler: capture, lower to an executable, tune."""
    start = time.perf_counter()
    inputs = arguments.micro_batch(shape, settings)
    devices = choose_devices(settings.devices)
    root = state.model.root

    def call(tensors: list[Tensor]) -> Any:
        bound = binder.rebuild(shape, tensors)
        return root(*bound.args, **bound.kwargs)

    trained = [name for _, members in survey.plan.groups for name in members]
    subject = Subject(root, call, inputs, survey.weights, trained, state.model.attributes())
    with hooks.around_trace():
        captured = capture(subject, settings)
    executable = place(_build(captured, survey, settings), settings, len(devices))
    programs = tune(executable.programs, devices[0].provider, devices[0].threads)
    seconds, outside = time.perf_counter() - start, captured.outside
    watches: list[ItemWatch | MemoryWatch] = []
    if outside.modes or outside.weights:
        watches += ItemWatch(outside.registries()), MemoryWatch(outside.weights.values(), [])
    return Variant(shape, executable, programs, captured.result, devices, seconds, outside, watches)


def _build(captured: Capture, survey: Survey, settings: Settings) -> Executable:
    """The executable, or one error with the ops that tracing and lowering each found missing."""
    missing = {op.name: op for op in captured.missing}
    try:
        executable = build_executable(captured, survey.plan, settings)
    except UnsupportedOpError as error:
        missing = {op.name: op for op in error.ops} | missing
    if missing:
        raise UnsupportedOpError(list(missing.values()))
    return executable
