"""`trainingModel`, `inferenceModel`, and the `PoplarExecutor` that both return."""

import abc
import datetime
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from poptorch_like import _executors
from poptorch_like._executors import trainers_of
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.stand_ins import ValuesNeeded
from poptorch_like.executor import model
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.dispatch import Dispatcher
from poptorch_like.executor.model import module_repr
from poptorch_like.executor.state import StateSnapshot
from poptorch_like.executor.traces import Request
from poptorch_like.files import export, saving
from poptorch_like.files.arguments import without_unstorable
from poptorch_like.files.export import PathLike
from poptorch_like.ops.ir.size import SizeNeeded
from poptorch_like.optim.several import Optimizers
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType
from poptorch_like.options.errors import Error
from poptorch_like.options.group import require
from poptorch_like.reports.summary import Report, summarize
from poptorch_like.runtime.state import lazy_sync, store

Latency = tuple[float, float, float]
"""The least, the greatest and the mean time over a call's micro-batches, in seconds."""

_EVENTS = ("input", "input_complete", "output", "output_complete")


class Inspection:
    """The methods of `PoplarExecutor` that report on its latest call: anchors and latencies."""

    @property
    @abc.abstractmethod
    def _latest(self) -> CompiledEntry | None: ...

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` accepts for the latest executable."""
        return list(self._inspected("getTensorNames").executable.tensor_names)

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        """The latest call's value of a tensor that `Options.anchorTensor` named."""
        entry = self._inspected("getAnchoredTensor")
        known = list(entry.executable.anchors)
        require(
            short_name in known, f"No anchored tensor {short_name!r}; the options name {known}."
        )
        require(
            short_name in entry.anchored,
            "The model has not run yet, or its latest call failed or had a short last batch.",
        )
        return entry.anchored[short_name]

    def _inspected(self, method: str) -> CompiledEntry:
        if self._latest is None:
            raise AssertionError(f"Model needs to be compiled before calling {method}.")
        return self._latest

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each tensor and micro-batch, when its transfer began and ended, in seconds.

        A call moves all its micro-batches at once, so they share their times.
        """
        if (entry := self._latest) is None:
            return {event: [[]] for event in _EVENTS}
        executable, stamps = entry.executable, entry.stamps
        inputs = [executable.slots[slot].rows for slot in executable.inputs]
        outputs = [result.micro_batches for result in executable.results]
        if not stamps:
            inputs, outputs, stamps = [0] * len(inputs), [0] * len(outputs), (0.0,) * len(_EVENTS)
        micro_batches = (inputs, inputs, outputs, outputs)
        return {
            event: [[stamp] * count for count in counts]
            for event, stamp, counts in zip(_EVENTS, stamps, micro_batches, strict=True)
        }

    def getHostIpuLatency(self) -> Latency:
        """The time that the inputs took to reach the device."""
        return self._between("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        """The time from the inputs' arrival until the outputs were ready."""
        return self._between("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        """The time that the outputs took to reach the host."""
        return self._between("output", "output_complete")

    def getLatency(self) -> Latency:
        """The time of the whole round trip."""
        return self._between("input", "output_complete")

    def _between(self, start: str, end: str) -> Latency:
        stamps = self._latest.stamps if self._latest else ()
        seconds = stamps[_EVENTS.index(end)] - stamps[_EVENTS.index(start)] if stamps else 0.0
        return seconds, seconds, seconds


class PoplarExecutor(Dispatcher, Inspection):
    """A wrapped model. Call it like the model; unknown attributes are read from the model.

    Make one with `trainingModel` or `inferenceModel`.
    """

    # The model

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        if name in ("state_dict", "parameters", "named_parameters") and self._trains_a_function:
            return lambda *args, **kwargs: _refuse_for_a_function(f"has no {name}()")
        if name == "training":
            self._fast_path = None
            return self._model.modes()[self._model.root]
        _executors.note_asked(self)
        value = getattr(self._model.root, name)
        is_loop = name == "generate" and inspect.isroutine(value) and not self._training
        return self._generate if is_loop else value

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute that the model has is set there."""
        is_own = name[0] == "_" or name in vars(self) or hasattr(type(self), name)
        if is_own or not hasattr(self._model.root, name):
            super().__setattr__(name, value)
        else:
            setattr(self._model.root, name, value)

    @property
    def _trains_a_function(self) -> bool:
        return self._training and self._model.is_function

    def __repr__(self) -> str:
        return module_repr(self._model.root)

    @property
    def model(self) -> nn.Module:
        """The user's model for training; a shallow copy of it for inference."""
        self._fast_path = None
        _executors.note_asked(self)
        return self._model.hand_out()

    def train(self, mode: bool = True) -> Self:
        """Set this executor's mode. The next call recompiles if it has to."""
        with self._lock:
            self._fast_path = None
            self._model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def setOptimizer(self, optimizer: Optimizers) -> None:
        """Train with `optimizer` from now on. Hyperparameters are read at each call anyway."""
        if self._state.optimizer is None:
            raise Error("An inference executor has no optimizer.", fix="Use trainingModel.")
        with self._lock:
            self._state.optimizer.replace(optimizer)

    def gradientNorm(self) -> float:
        """The joint norm of the last update's gradients: averaged and unscaled, before clipping.

        It needs `Options.Training.recordGradientNorm(True)`, unless the update clips by that norm.
        """
        with self._lock:
            if names.GRADIENT_NORM not in self._compiled().executable.slots:
                raise Error(
                    "This executor does not compute the norm of its gradients.",
                    fix="Train with options.Training.recordGradientNorm(True).",
                )
            if (norm := self._state.gradient_norm.item()) < 0:
                raise Error("There has been no update yet.", fix="Call the model first.")
            return norm

    # Weights

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load the model's weights. The next call uses them."""
        if self._trains_a_function:
            _refuse_for_a_function("has no load_state_dict()")
        with self._lock:
            return self._model.root.load_state_dict(state_dict, *args, **kwargs)

    def copyWeightsToHost(self) -> None:
        """Fetch the weights from a GPU now. Otherwise each is fetched when it is read."""
        self._compiled()
        self.copyWeightsToHostIfNeeded()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Whether anything had to be copied."""
        with self._lock:
            root = self._model.root
            return lazy_sync.fetch(itertools.chain(root.parameters(), root.buffers()))

    def copyWeightsToDevice(self) -> None:
        """Upload the host's weights now. A call would do so for those that were written."""
        with self._lock:
            self._compiled()
            self._state.broadcast(always=True)
            for entry in self._traces.entries:
                if entry.runner:
                    entry.runner.upload()

    def copyNamedBuffersToDevice(self) -> None:
        """Upload the buffers named in `Options.updatableNamedBuffers`."""
        self._compiled()
        if not self.options.exists("updatable_named_buffers"):
            raise Error("No buffers were named.", fix="Name them with updatableNamedBuffers.")
        with self._lock:
            known = dict(self._model.root.named_buffers(remove_duplicate=False))
            store.note_writes([known[name] for name in self.options.updatable_named_buffers])

    @property
    def rng_state(self) -> list[int]:
        """The seed and the number of steps that have drawn. Restoring it replays the draws."""
        self._compiled()
        with self._lock:
            return self._state.random.state()

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        self._compiled()
        if len(state) != 2 or not all(isinstance(number, int) for number in state):
            raise Error(f"rng_state needs the two ints that reading it gave, got {state!r}.")
        with self._lock:
            self._state.random.restore(state)

    # Life cycle

    def isCompiled(self) -> bool:
        return self._latest is not None

    def isAttachedToDevice(self) -> bool:
        return any(entry.runner for entry in self._traces.entries)

    def attachToDevice(self) -> None:
        """Start the sessions again after `detachFromDevice`. A call does so too."""
        with self._lock:
            self._compiled()
            if self.isAttachedToDevice():
                raise Error("Device is already attached.")
            require(not self._offline, "Cannot attach an offline device (ConnectionType.Never).")
            request = self._current()
            self._entry(request).attach(self._state, request.snapshot)

    def detachFromDevice(self) -> None:
        """Free the sessions and their memory. Weights, moments and the random state stay."""
        with self._lock:
            self._compiled()
            if not self.isAttachedToDevice():
                raise Error("Device is not attached.")
            self._fast_path = None
            for entry in self._traces.entries:
                entry.detach()

    def destroy(self) -> None:
        """Drop the executables. The executor stays usable: its next call compiles again."""
        with self._lock:
            self._traces.clear()
            self._frozen_options = self._fast_path = None
            self._shapes_seen = set()
            self._is_trainer = False
            model.unmark(self._model.root)

    # Files

    def compileAndExport(
        self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`compile`, then `save`. It works on an offline target too."""
        with self._lock:
            (shape, tensors), snapshot = self._binder.bind(args, kwargs), self._prepare()
            shape = self._with_sources(shape, tensors, snapshot)
            with self._state.serving(tensors):
                self._entry(Request(shape, snapshot, self._settings))
                self.save(filename, export_model)

    def save(
        self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write the latest executable and the state to one file, for `poptorch.load`.

        Without `export_model` nothing is pickled, and the file is for `loadExecutable`.
        """
        if export_model and self._trains_a_function:
            _refuse_for_a_function("can be saved only with export_model=False")
        with self._lock:
            request = self._request_to_write("save the executable")
            request = request._replace(shape=without_unstorable(request.shape))
            try:
                self._traces.compile(request)
            except ValuesNeeded as needed:
                name = request.shape.names[min(needed.paths)[0]]
                raise Error(
                    f"Cannot save the executable: forward reads a value in its argument {name} "
                    "that a file cannot hold.",
                    fix="Pass that value as a tensor, a number, a string or a container of those.",
                ) from None
            write = functools.partial(
                saving.save,
                filename,
                pickled_options=self.options if export_model else None,
                with_random=save_rng_state,
            )
            self._write_out(request, write)

    def loadExecutable(self, filename: PathLike) -> None:
        """Compile for the inputs of a saved executable, with its programs if they are this model's.

        `forward` is traced to find that out. The weights stay the model's.
        """
        saved = saving.SavedFile(filename)
        with self._lock:
            snapshot = self._prepare()
            self._require_compiled_update("load an executable")
            saved.require_compatible(self._state, snapshot, self._settings)
            loaded = self._add_loaded(saved, snapshot)
            request = Request(loaded.shape, snapshot, self._settings)
            try:
                with saved.tracing():
                    entry = self._traces.compile(request).entry
            finally:
                if loaded.saved:
                    self._traces.drop(loaded)
            if self.options.connection_type == ConnectionType.Always:
                entry.attach(self._state, snapshot)

    def _add_loaded(self, saved: saving.SavedFile, snapshot: StateSnapshot) -> CompiledEntry:
        entry = saved.entry(self._settings, self._offline)
        if entry.saved and snapshot.plan.own_step:  # The file's programs have another update.
            entry.saved = entry.saved._replace(digest=None)
        self._traces.add_loaded(Request(entry.shape, snapshot, self._settings), entry)
        self._unread.leave_out_as_in(entry.shape)
        return entry

    def _adopt(self, saved: saving.SavedFile) -> None:
        """Take the executable of the file that the model came from. The first call traces."""
        snapshot = self._prepare()
        entry = self._add_loaded(saved, snapshot)
        if self.options.connection_type == ConnectionType.Always:
            entry.attach(self._state, snapshot)

    def exportStep(self, folder: PathLike) -> None:
        """Write one optimizer step, or one inference pass, as standard ONNX with its state."""
        with self._lock:
            request = self._request_to_write("export the step")
            self._write_out(request, functools.partial(export.export_step, folder))

    def _request_to_write(self, action: str) -> Request:
        """The latest call's request, if a file can hold its step."""
        request = self._current()
        if request.shape.module is not None:
            raise Error(
                f"Cannot {action}: the latest call is one of those that generate makes.",
                fix="Call the executor itself, or compile(), first.",
            )
        self._require_compiled_update(action)
        # A file does not record which of the arguments shared their memory.
        return request._replace(shape=request.shape._replace(aliases=(), originals=()))

    def _write_out(self, request: Request, write: Callable[..., None]) -> None:
        """Call `write(state, snapshot, entry, settings)` with an entry that a file can hold."""
        entry = self._traces.self_contained(request)
        try:
            write(self._state, request.snapshot, entry, self._settings)
        except SizeNeeded:  # Some standard operator takes a size as an attribute.
            entry = self._traces.self_contained(request, is_static=True)
            write(self._state, request.snapshot, entry, self._settings)

    def _require_compiled_update(self, action: str) -> None:
        if self._state.optimizer:
            self._state.optimizer.require_compiled(action)

    def importState(self, path: PathLike) -> None:
        """Load a state file like that of `exportStep` into the model and the optimizer."""
        with self._lock:
            export.import_state(path, self._state, self._prepare(), self._latest)

    def __reduce__(self) -> NoReturn:
        raise Error(
            "An executor cannot be copied or pickled: it holds running sessions.",
            fix="Copy executor.model and wrap the copy, or use save() and poptorch.load().",
        )

    # Reports

    def summary(self) -> Report:
        """A printable report on the latest executable: devices, memory, ops, and any profile."""
        if self._latest is None:
            return Report("Not compiled yet: call the model, or compile(), first.")
        with self._lock:
            link = self._state.optimizer
            own_step = link.why_own_step() if link else None
            count, sizes = len(self._traces.entries), self._traces.notes()
            return summarize(self._latest, self._settings, count, own_step, sizes)

    def compilationTime(self) -> datetime.timedelta:
        """How long the latest executable took to compile."""
        return datetime.timedelta(seconds=self._compiled().seconds)

    def cycleCount(self) -> int:
        """The last run's duration in nanoseconds. Needs `Options.logCycleCount(True)`."""
        if not self.options.log_cycle_count:
            raise Error("Cycle count logging is disabled.", fix="Set Options.logCycleCount(True).")
        if not (self._latest and (times := self._latest.times)):
            raise Error("Please run the model at least once before obtaining the cycle count.")
        return round((times[-1] - times[0]) * 1e9)


def trainingModel(
    model: nn.Module | Callable[..., Any],
    options: Options | None = None,
    optimizer: Optimizers | None = None,
) -> PoplarExecutor:
    """Wrap `model` so that a call runs forward, backward and the update.

    The loss is computed inside `forward`. The default optimizer is SGD with `lr=0.01`. `model` may
    also be a function that returns a loss, if an optimizer is given.
    """
    return PoplarExecutor(_unwrapped(model), options, training=True, optimizer=optimizer)


def inferenceModel(
    model: nn.Module | Callable[..., Any], options: Options | None = None
) -> PoplarExecutor:
    """Wrap a module or any function of tensors for inference, in the mode that it has now."""
    return PoplarExecutor(_unwrapped(model), options, training=False)


def _refuse_for_a_function(problem: str) -> NoReturn:
    """A checkpoint without the function's modules would lose the training without a word."""
    raise Error(
        f"A trainer of a function {problem}.",
        fix="Save and load the state of the modules that the function uses.",
    )


def _unwrapped(model: Any) -> Any:
    return model._model.root if isinstance(model, PoplarExecutor) else model


def is_wrapped(model: nn.Module | PoplarExecutor) -> bool:
    """Whether this is an executor, or a module that a live `trainingModel` trains."""
    return isinstance(model, PoplarExecutor) or any(map(trainers_of, model.modules()))
