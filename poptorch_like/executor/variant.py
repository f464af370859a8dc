"""One compiled form of a wrapped model: for one shape of call and one layout of state."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from poptorch_like.compiler.capture.nest import Nest
from poptorch_like.compiler.capture.weights import Outside
from poptorch_like.compiler.executable import Executable, Tuned
from poptorch_like.executor import arguments
from poptorch_like.executor.state import LiveState, Survey
from poptorch_like.executor.watch import ItemWatch, MemoryWatch
from poptorch_like.runtime.devices import Device
from poptorch_like.runtime.runner import Runner


@dataclass
class Variant:
    shape: arguments.CallShape
    portable: Executable
    """Before it was placed on `devices`: what is saved and exported."""
    executable: Executable
    programs: dict[str, Tuned]
    result: Nest
    devices: Sequence[Device]
    seconds: float
    """How long it took to compile."""
    outside: Outside
    watches: list[ItemWatch | MemoryWatch]
    """Over the weights of `outside`, which no survey covers."""
    provenance: str
    """What the cache did, or which file it was loaded from."""
    runner: Runner | None = None
    bound_to: Survey | None = field(default=None, repr=False)

    def is_stale(self) -> bool:
        """Whether what forward reaches outside the model has been replaced or switched mode."""
        return bool(self.watches) and not (
            all(watch.holds() for watch in self.watches)
            and all(module.training == mode for module, mode in self.outside.modes)
        )

    def with_outside(self, survey: Survey) -> Survey:
        return survey._replace(weights=survey.weights | self.outside.weights)

    def attach(self, state: LiveState, survey: Survey) -> Runner:
        """The runner, started if need be, and bound to the state of `survey`."""
        if self.runner is None:
            self.runner, self.bound_to = (
                Runner(self.executable, self.programs, self.devices),
                None,
            )
        if self.bound_to is not survey:
            self.runner.bind(state.tensors(self.with_outside(survey), self.executable))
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
