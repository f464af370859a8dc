"""A compiled entry: a model's programs for one shape of call, and what it takes to run them.

The host has a part in a run too. It prints tensors, and fetches those that are anchored.
"""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.effects import HostFunction
from poptorch_like.compiler.capture.outline import Outline
from poptorch_like.compiler.capture.python.pytree import TreeSpec
from poptorch_like.compiler.executable import Executable, OptimizedProgram, Result
from poptorch_like.executor import arguments, counts
from poptorch_like.executor.printing import laid_out
from poptorch_like.executor.rebound import Buffer
from poptorch_like.executor.sizes import Pattern
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings
from poptorch_like.reports.profile import Profile
from poptorch_like.runtime import failures
from poptorch_like.runtime.devices import transfer
from poptorch_like.runtime.devices.device import Device
from poptorch_like.runtime.runner import Runner


class SavedTrace(NamedTuple):
    """What a file says about the trace that its programs were compiled from."""

    digest: str | None
    """Of the outline, if that is known."""
    explain_compiling: Callable[[], str]
    """The provenance of an entry that had to be compiled in place of the file's."""


@dataclass
class CompiledEntry:
    shape: arguments.CallShape
    """That of the latest call that it has served, as are `result` and `external`."""
    portable: Executable
    """Before it was placed on `devices`: what is saved and exported."""
    executable: Executable
    programs: dict[str, OptimizedProgram]
    result: TreeSpec
    devices: Sequence[Device]
    seconds: float
    """How long it took to compile."""
    provenance: str
    """What the cache did, or which file it was loaded from."""
    runner: Runner | None = None
    bound_to: StateSnapshot | None = field(default=None, repr=False)
    key: tuple[int, int] | None = None
    """The layout of the state and the number of micro-batches that it was compiled for."""
    outline: Outline | None = None
    """Of its graph, unless the programs came from a file or the cache without a whole trace."""
    saved: SavedTrace | None = None
    """Set if it comes from a file, until a trace has confirmed that it is the model's."""
    lifted: frozenset[int] = frozenset()
    """The leaves of the outline that are inputs."""
    external: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that forward reaches outside the model."""
    host_functions: dict[str, HostFunction] = field(default_factory=dict)
    rebound: Sequence[Buffer] = ()
    """The buffers that forward assigns."""
    pattern: Pattern | None = None
    """Which numbers of the latest call are symbols."""
    symbols: tuple[int, ...] = ()
    """The values of the executable's symbols in the latest call."""
    profile: Profile | None = None
    settings: Settings = field(default_factory=lambda: Settings(training=False))
    is_fed: bool = True
    """False with synthetic data."""
    times: tuple[float, ...] = ()
    """When the latest call began, had fed its inputs, had run, and had fetched its outputs."""
    anchored: Mapping[str, Tensor] = field(default_factory=dict)
    """The latest call's anchored tensors."""

    def follow(self, settings: Settings) -> None:
        """Take the settings that act at run time."""
        self.settings, self.is_fed = settings, not settings.synthetic_data
        if settings.profile_dir is not None:
            self.profile = Profile(settings.profile_dir, settings.model_name)

    @property
    def stamps(self) -> tuple[float, ...]:
        """The `times`, for the performance counters: none if nothing was transferred."""
        return self.times if self.is_fed else ()

    @property
    def is_plain(self) -> bool:
        """Whether a call is nothing but the runner's."""
        has_extras = self._hidden or self.external or self.profile or self._repeats_scalars
        return self.is_fed and not has_extras

    @property
    def may_repeat(self) -> bool:
        """Whether a call may have to run again, because it has assumed a wrong count."""
        return names.COUNTS in self.executable.slots

    @functools.cached_property
    def _repeats_scalars(self) -> bool:
        inputs = (self.executable.slots[slot] for slot in self.executable.inputs)
        return any(slot.rows > 1 and not slot.type.shape for slot in inputs)

    def serve(
        self,
        shape: arguments.CallShape,
        symbols: tuple[int, ...],
        result: TreeSpec,
        external: Mapping[str, Tensor],
        host_functions: Mapping[str, HostFunction],
    ) -> None:
        """Take what may differ between the traces that share this entry."""
        if external and external is not self.external:
            self.bound_to = None
        self.shape, self.symbols, self.result, self.external = shape, symbols, result, external
        self.host_functions.update(host_functions)

    @functools.cached_property
    def admits(self) -> Callable[..., bool]:
        """Whether the programs are right for these values of their symbols."""
        assert self.executable.variables is not None
        return self.executable.variables.admitter()

    def with_external(self, snapshot: StateSnapshot) -> StateSnapshot:
        return snapshot._replace(weights={**snapshot.weights, **self.external})

    def attach(self, state: LiveState, snapshot: StateSnapshot) -> Runner:
        """The runner, started if need be, and bound to the state of `snapshot`."""
        if self.runner is None or (self.profile and not self.profile.is_recording):
            self.runner, self.bound_to = self._new_runner(state), None
        if self.bound_to is not snapshot:
            self.bound_to = None  # In case of an interrupt.
            self.runner.bind(state.tensors(self.with_external(snapshot), self.executable))
            self.bound_to = snapshot
        return self.runner

    def _new_runner(self, state: LiveState) -> Runner:
        executable = self.executable
        results = [*executable.results, *self._hidden]
        executable = dataclasses.replace(executable, results=results)
        if not self.is_fed:
            executable = dataclasses.replace(executable, inputs=(), written_inputs={})
        programs = self.profile.started(self.programs) if self.profile else self.programs
        calls = state.optimizer_calls(self.settings)
        functions, may_repeat = self.host_functions, self.may_repeat
        for step in functions:
            calls[step] = functools.partial(state.host_calls.run, functions, step, may_repeat)
        return Runner(
            executable,
            programs,
            self.devices,
            calls,
            state.prepack_cache,
            state.shared,
            state.zeros,
        )

    @functools.cached_property
    def _hidden(self) -> list[Result]:
        return _hidden_results(self.executable)

    def read_profile(self) -> None:
        """A session cannot record again once it is read, so the next call starts new ones."""
        if self.runner and self.profile and self.profile.is_recording:
            self.profile.read(self.runner.end_profiles())

    def detach(self) -> None:
        self.read_profile()
        self.runner = self.bound_to = None

    def run(
        self, state: LiveState, snapshot: StateSnapshot, tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        runner = self.runner
        if runner is None or self.bound_to is not snapshot or self.profile:
            with failures.translating("starting the model"):
                runner = self.attach(state, snapshot)
        if self.executable.written_inputs:
            arguments.refuse_shared_memory(
                self.shape, tensors[: len(self.shape.tensors)], list(self.executable.written_inputs)
            )
        if self._repeats_scalars:
            tensors = arguments.with_repeated_scalars(self.shape, tensors, self.executable)
        if self.symbols:
            runner.resize(self.symbols)
        runner.set_hyperparameters(state.hyperparameters)
        state.before_run(draws=names.RANDOM in self.executable.slots)
        self.anchored, start = {}, time.perf_counter()
        try:
            outputs = runner.run(tensors if self.is_fed else ())
        except Error as fault:
            # A check has failed after a whole run, and the counts or the prints may show why.
            if self._hidden and runner.ran_at > start:
                values = self._take_hidden(runner.results())
                counts.raise_if_broken(self.executable, self.settings, values, fault)
                _print_all(self.executable, self.symbols, values)
            raise
        finally:
            state.note_run()
        self.times = (start, runner.fed_at, runner.ran_at, time.perf_counter())
        if self._hidden:
            values = self._take_hidden(outputs)
            counts.cut_to_size(self.executable, outputs, values)
            self.anchored = _anchored(self.executable, values)
            _print_all(self.executable, self.symbols, values)
        return outputs

    def _take_hidden(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        """Afterwards `outputs` has the model's alone."""
        return {result.slot: outputs.pop().cpu() for result in reversed(self._hidden)}


def _hidden_results(executable: Executable) -> list[Result]:
    """What a call must fetch beside the model's outputs, for anchors, prints and counts."""
    anchors = executable.anchors.values()
    return [
        *(Result(each.result.slot, 1) if each.updates else each.result for each in anchors),
        *(Result(slot, executable.slots[slot].rows) for slot in _printed_slots(executable)),
        *counts.hidden_results(executable),
    ]


def _printed_slots(executable: Executable) -> list[str]:
    return [slot for each in executable.prints for slot in (each.slot, *each.conditions)]


def _anchored(executable: Executable, fetched: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The anchored tensors by short name, given the hidden results by slot."""
    found = {}
    for name, (result, updates) in executable.anchors.items():
        value = fetched[result.slot]
        found[name] = transfer.collector(value[list(updates)], result)() if updates else value
    return found


def _print_all(
    executable: Executable, symbols: Sequence[int], fetched: Mapping[str, Tensor]
) -> None:
    """Print one micro-batch after the other."""
    slots = {name: executable.slots[name] for name in _printed_slots(executable)}
    values = executable.variables.values(symbols) if executable.variables else ()
    rows = {k: fetched[k].reshape(x.rows, *x.type.at(values).shape) for k, x in slots.items()}
    for row in range(max(map(len, rows.values()), default=0)):
        for each in executable.prints:
            if all(rows[slot][row] for slot in each.conditions):
                print(laid_out(rows[each.slot][row], each.title, each.layout), file=sys.stderr)
