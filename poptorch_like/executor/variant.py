"""One compiled form of a wrapped model: for one shape of call and one layout of state."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from poptorch_like.compiler.capture.effects import HostFunction
from poptorch_like.compiler.capture.frozen import Frozen
from poptorch_like.compiler.capture.nest import Nest
from poptorch_like.compiler.capture.weights import Outside
from poptorch_like.compiler.executable import Executable, Result, Tuned
from poptorch_like.executor import arguments, host
from poptorch_like.executor.profile import Profile
from poptorch_like.executor.state import LiveState, Survey
from poptorch_like.executor.watch import ItemWatch, MemoryWatch
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.devices import Device
from poptorch_like.runtime.preparation import Shelf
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
    host_functions: Mapping[str, HostFunction] = field(default_factory=dict)
    frozen: Frozen = field(default_factory=Frozen)
    profile: Profile | None = None
    is_fed: bool = True
    """False with synthetic data."""
    times: tuple[float, ...] = ()
    """When the latest call began, had fed its inputs, had run, and had fetched its outputs."""
    anchored: Mapping[str, Tensor] = field(default_factory=dict)
    """The latest call's anchored tensors."""

    def follow(self, settings: Settings) -> None:
        """Take the settings that act at run time."""
        self.is_fed = not settings.synthetic_data
        if settings.profile_dir is not None:
            self.profile = Profile(settings.profile_dir, settings.model_name)

    @property
    def stamps(self) -> tuple[float, ...]:
        """The `times`, for the performance counters: none if nothing was transferred."""
        return self.times if self.is_fed else ()

    @property
    def is_plain(self) -> bool:
        """Whether a call is nothing but the runner's."""
        return self.is_fed and not (self._hidden or self.watches or self.profile)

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
        if self.runner is None or (self.profile and not self.profile.is_recording):
            self.runner, self.bound_to = self._new_runner(state.shelf), None
        if self.bound_to is not survey:
            self.bound_to = None  # In case of an interrupt.
            self.runner.bind(state.tensors(self.with_outside(survey), self.executable))
            self.bound_to = survey
        return self.runner

    def _new_runner(self, shelf: Shelf) -> Runner:
        executable = self.executable
        results = [*executable.results, *self._hidden]
        executable = dataclasses.replace(executable, results=results)
        if not self.is_fed:
            executable = dataclasses.replace(executable, inputs=(), written_inputs={})
        programs = self.profile.started(self.programs) if self.profile else self.programs
        calls = {k: functools.partial(host.call, each) for k, each in self.host_functions.items()}
        return Runner(executable, programs, self.devices, calls, shelf)

    @functools.cached_property
    def _hidden(self) -> list[Result]:
        return host.hidden_results(self.executable)

    def read_profile(self) -> None:
        """A session cannot record again once it is read, so the next call starts new ones."""
        if self.runner and self.profile and self.profile.is_recording:
            self.profile.read(self.runner.end_profiles())

    def detach(self) -> None:
        self.read_profile()
        self.runner = self.bound_to = None

    def run(self, state: LiveState, survey: Survey, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.frozen.check()
        runner = self.attach(state, survey)
        if self.executable.written_inputs:
            arguments.refuse_shared_memory(
                self.shape, tensors, list(self.executable.written_inputs)
            )
        runner.set_numbers(state.numbers)
        state.broadcast()
        self.anchored, start = {}, time.perf_counter()
        try:
            outputs = runner.run(tensors if self.is_fed else ())
        except Error:
            # A check has failed after a whole run, and the prints may show why.
            if self.executable.prints and runner.ran_at > start:
                host.print_all(self.executable, self._take_hidden(runner.results()))
            raise
        finally:
            state.note_run()
        self.times = (start, runner.fed_at, runner.ran_at, time.perf_counter())
        if self._hidden:
            values = self._take_hidden(outputs)
            self.anchored = host.anchored(self.executable, values)
            host.print_all(self.executable, values)
        return outputs

    def _take_hidden(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        """Afterwards `outputs` has the model's alone."""
        return {result.slot: outputs.pop() for result in reversed(self._hidden)}
