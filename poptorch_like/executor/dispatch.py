"""Takes each call of an executor to the executable for it, which it compiles if need be."""

import dataclasses
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from poptorch_like import _executors, _torch
from poptorch_like.compiler.capture import argument_gradients
from poptorch_like.compiler.capture.python.pytree import TENSOR, IndexPath, TreeSpec, part_at
from poptorch_like.compiler.capture.tracer.recorder import TRACING
from poptorch_like.executor import arguments, generation, model, short_batch
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compilation import TracedCall
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.fast_path import FastPath, fast_path
from poptorch_like.executor.model import WrappedModel
from poptorch_like.executor.optimizer import LinkedOptimizer
from poptorch_like.executor.running import CallRunner, write_to_arguments
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.executor.traces import Request, Traces
from poptorch_like.executor.unread import UnreadValues, with_values
from poptorch_like.optim.several import Optimizers
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType
from poptorch_like.options.errors import Error
from poptorch_like.options.group import require
from poptorch_like.options.log import logger, warn
from poptorch_like.options.settings import Settings

T = TypeVar("T")
_SHAPES_BEFORE_WARNING = 6
_requires_grad = operator.attrgetter("requires_grad")


class Dispatcher:
    """The base of `PoplarExecutor`: it takes each call from its arguments to its results."""

    def __init__(
        self,
        model: nn.Module | Callable[..., Any],
        options: Options | None,
        training: bool,
        poptorch_version: str = "",
        optimizer: Optimizers | None = None,
        user_model: nn.Module | None = None,
    ) -> None:
        options = Options() if options is None else options
        if not isinstance(options, Options):
            raise Error(f"Invalid type: options must be a poptorch.Options, got {type(options)}.")
        options._check_wrapper(training)
        self._model = WrappedModel(model, training)
        self._training = training
        self._user_options = options
        self._frozen_options: Options | None = None
        self._replica_groups = options._replica_groups()
        self._settings = Settings(training)
        self._offline = False
        self._binder = arguments.Binder(self._model.root.forward)
        link = None
        if training:
            if optimizer is None and self._model.is_function:
                raise Error(
                    "trainingModel cannot tell which parameters a function should train.",
                    fix="Pass an optimizer that holds them.",
                )
            if optimizer is None:
                optimizer = torch.optim.SGD(self._model.root.parameters(), lr=0.01)
            link = LinkedOptimizer(self._model.root, optimizer, options.relax_optimizer_checks)
            link.refuse_second_scaler(options.Training.automatic_loss_scaling)
        self._state = LiveState(self._model, link)
        self._seed: int | None = None
        self._traces = Traces(self._state, self._binder, options)
        self._call_runner = CallRunner(self._state, self._traces)
        self._unread = UnreadValues()
        self._fast_path: FastPath | None = None
        """Repeats the latest call, if that was a plain one."""
        self._shapes_seen: set[CallShape] = set()
        self._lock = threading.RLock()
        self._is_trainer = False
        """True for a training executor, except between `destroy` and its next call."""
        _executors.LIVE.add(self)
        _executors.note_asked(self)
        options._mark_used()
        self._mark_model()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on a batch: for training, forward, backward and update."""
        with self._lock:
            entry = self._traces.latest_entry
            outputs = self._fast_path(args) if self._fast_path and not kwargs else None
            if entry is None or outputs is None:
                return self._run(None, args, kwargs)
            return _result(entry.result, outputs, {})

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's `generate`, with each of its calls of the model compiled."""

        def run(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            with self._lock:
                return self._run(module, args, kwargs)

        root: Any = self._model.root
        entry = self._latest
        before = entry.shape if entry else None
        try:
            with generation.detoured(root, run):
                return root.generate(*args, **kwargs)
        finally:
            # For `save`, strict mode and the reports, the latest call stays the user's own.
            if entry and before and before.module is None:
                with self._lock:
                    # No trace fits an entry from a file, or a model that has changed since.
                    if not self._traces.find(Request(before, self._prepare(), self._settings)):
                        self._traces.latest_entry, entry.shape = entry, before

    def _run(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a call without the fast path. `module` is set if `generate` makes the call."""
        binder = self._binder.of(module)
        shape, tensors = binder.bind(args, kwargs)
        snapshot = self._prepare()
        require(
            not self._offline,
            "Trying to run a model on an offline device (ConnectionType.Never): use compile() "
            "or compileAndExport(), or another connectionType.",
        )
        run = functools.partial(self._run_shape, tensors, snapshot, None if kwargs else args)
        traced, outputs = self._without_unread(shape, snapshot, run)
        returned = {}
        if not traced.is_plain:
            given = binder.by_name(args, kwargs)
            values = tuple(given.values())
            returned = {path: part_at(values, path) for path in traced.returned_arguments}
            outputs = write_to_arguments(traced, outputs, given)
        return _result(traced.entry.result, outputs, returned)

    def _run_shape(
        self,
        tensors: Sequence[Tensor],
        snapshot: StateSnapshot,
        positional: Sequence[Any] | None,
        shape: CallShape,
    ) -> tuple[TracedCall, list[Tensor]]:
        """Run a call of this shape. `positional` has its arguments, unless some are keywords."""
        before = self._latest
        is_own = before is not None and before.shape.module is shape.module is None
        if before and is_own and short_batch.is_short(shape, before.shape, self._settings):
            return self._run_short_batch(self._with_sources(shape, tensors, snapshot), tensors)
        with self._state.serving(tensors, will_run=True):
            request = self._request(shape, tensors, snapshot)
            is_repeated = before is not None and is_own and before.shape == shape
            found = self._traces.find(request)
            changes = "" if found else self._changes(request)
            traced, outputs = self._call_runner.run(request, found, tensors)
        if not found:
            self._note_shape(traced.entry, changes)
        is_repeated &= found is not None and traced.entry is before
        if is_repeated and positional is not None and len(positional) == len(tensors):
            self._fast_path = fast_path(traced, self._state, snapshot, positional)
        return traced, outputs

    def _without_unread(
        self, shape: CallShape, snapshot: StateSnapshot, action: Callable[[CallShape], T]
    ) -> T:
        """Do `action` on the shape without its unread values. Strict mode keeps the public ones."""

        def recall(earlier: CallShape) -> None:
            self._traces.recall(Request(earlier, snapshot, self._settings_for(earlier)))

        return self._unread.without(shape, action, recall, only_private=self.options.strict)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for these full-size inputs, without running a step."""

        def compiled(shape: CallShape) -> CompiledEntry:
            if self._traces.find(Request(shape, snapshot, self._settings)):
                logger.warning("Call to compile() ignored: the executable is already compiled.")
            return self._entry(self._request(shape, tensors, snapshot))

        with self._lock:
            (shape, tensors), snapshot = self._binder.bind(args, kwargs), self._prepare()
            attaches = self.options.connection_type == ConnectionType.Always
            with self._state.serving(tensors, will_run=attaches):
                entry = self._without_unread(shape, snapshot, compiled)
                if attaches:
                    entry.attach(self._state, snapshot)

    @property
    def _latest(self) -> CompiledEntry | None:
        return self._traces.latest_entry

    def _prepare(self) -> StateSnapshot:
        self._fast_path = None
        if self._latest is None:
            self._frozen_options = options = self._resolved_options()
            self._settings = options._settings(self._training)
            self._offline = options.connection_type == ConnectionType.Never
            if options.exists("random_seed") and options.random_seed != self._seed:
                self._seed = options.random_seed
                self._state.random.follows_torch = False
                self._state.random.restore([options.random_seed, 0])
            self._state.forget()
            self._check_named_buffers(options)
            if self._training:
                options.Distributed._warn_if_left_out()
            self._mark_model()
        return self._state.snapshot()

    def _resolved_options(self) -> Options:
        link = self._state.optimizer
        running_mean = link is not None and link.forces_running_mean()
        return self._user_options._resolved(self._training, running_mean, self._replica_groups)

    def _request(
        self, shape: CallShape, tensors: Sequence[Tensor], snapshot: StateSnapshot
    ) -> Request:
        """The request for a call, with what its tensors have to do with the weights."""
        settings, weights = self._settings_for(shape), snapshot.weights
        shape = self._with_sources(shape, tensors, snapshot)
        request = Request(shape, snapshot, settings)
        if settings.micro_batches_per_call == 1 and arguments.shares_memory(
            tensors, snapshot.storages
        ):
            # Shared memory matters only if it is written, which the trace without it shows.
            traced = self._traces.find(request) or self._traced(request)
            aliases = arguments.written_aliases(tensors, weights, traced.entry.executable)
            originals = arguments.originals_of(tensors) if traced.python.compares_tensors else ()
            if aliases or originals:
                return request._replace(shape=shape._replace(aliases=aliases, originals=originals))
        return request

    def _with_sources(
        self, shape: CallShape, tensors: Sequence[Tensor], snapshot: StateSnapshot
    ) -> CallShape:
        if not any(map(_requires_grad, tensors)):
            return shape
        trained = {name: snapshot.weights[name] for name in snapshot.plan.trained}
        sources = argument_gradients.find_sources(tensors, trained)
        # In inference, the history of an eager layer's output is no reason to trace again.
        return shape._replace(sources=tuple(x for x in sources if self._training or x.is_leaf))

    def _settings_for(self, shape: CallShape) -> Settings:
        """`generate` chooses its own batches, and needs all of each result."""
        settings = self._settings
        if shape.module is None or (settings.micro_batches_per_call == 1 and not settings.outputs):
            return settings
        return dataclasses.replace(
            settings, device_iterations=1, replication_factor=1, anchors=(), outputs=()
        )

    def _entry(self, request: Request) -> CompiledEntry:
        return self._traced(request).entry

    def _traced(self, request: Request) -> TracedCall:
        changes = self._changes(request)
        traced = self._traces.compile(request)
        self._note_shape(traced.entry, changes)
        return traced

    def _changes(self, request: Request) -> str:
        """How arguments that are new differ from the latest ones. Strict mode refuses them."""
        if self._latest is None or self._traces.has(request):
            return ""
        if self._latest.shape.module is not request.shape.module:
            return ""
        found = arguments.differences(self._latest.shape, request.shape)
        changes = "; ".join(itertools.islice(found, 3))
        if changes and self.options.strict and request.shape.module is None:
            raise Error(f"{changes}.", fix="Pass what was compiled, or turn strictMode off.")
        return changes

    def _note_shape(self, entry: CompiledEntry, changes: str) -> None:
        seen = self._shapes_seen
        if len(seen) == _SHAPES_BEFORE_WARNING or entry.shape in seen or entry.lifted:
            return
        if seen and not changes:  # Only strides or the like differ, and those take few values.
            return
        if entry.pattern and entry.shape.module is not None:  # Generation takes a few of these.
            return
        seen.add(entry.shape)
        if len(seen) == _SHAPES_BEFORE_WARNING:
            warn(
                f"The model keeps recompiling because its arguments change: {changes}. summary() "
                "names the line that needs a fixed size. Pass floats that vary as tensors."
            )

    def _run_short_batch(
        self, shape: CallShape, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        latest, full = self._compiled(), self._compiled().shape
        latest.anchored, results = {}, []
        try:
            for parts, settings in short_batch.steps(tensors, full, self._settings):
                part = shape._replace(tensors=tuple((x.dtype, x.shape) for x in parts))
                request = Request(part, self._state.snapshot(), settings)
                found = self._traces.find(request)
                with self._state.serving(parts, will_run=True):
                    traced, outputs = self._call_runner.run(request, found, parts)
                results.append(outputs)
        finally:
            self._traces.latest_entry, latest.shape = latest, full
        return traced, short_batch.joined(results, latest)

    def _mark_model(self) -> None:
        if self._training:
            self._is_trainer = True
            model.mark(self._model.root)

    def _trains(self, module: nn.Module) -> bool:
        """A shallow copy of the model, which an inference executor hands out, counts too."""
        layers = _torch.children(self._model.root)
        return self._is_trainer and layers is _torch.children(module)

    @property
    def options(self) -> Options:
        """The options in force, frozen, with the output mode resolved."""
        if self._frozen_options is None:
            return self._resolved_options()
        return self._frozen_options

    def _check_named_buffers(self, options: Options) -> None:
        if options.exists("updatable_named_buffers"):
            known = dict(self._model.root.named_buffers(remove_duplicate=False))
            if unknown := [name for name in options.updatable_named_buffers if name not in known]:
                raise Error(f"updatableNamedBuffers names {unknown}; the model has {list(known)}.")

    def _compiled(self) -> CompiledEntry:
        if self._latest is None:
            raise Error(
                "The model has not been compiled or has been destroyed.",
                fix="Call it, or compile(), first.",
            )
        return self._latest

    def _current(self) -> Request:
        """The latest call's request, for the model and the optimizer as they are now."""
        shape = with_values(self._compiled().shape)
        return Request(shape, self._prepare(), self._settings_for(shape))


def _result(spec: TreeSpec, outputs: list[Tensor], arguments: Mapping[IndexPath, Any]) -> Any:
    for output in outputs:
        output.__dict__.update(_OUTPUT_ATTRIBUTES)
    return outputs[0] if spec is TENSOR else spec.build(iter(outputs), arguments)


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "backward() cannot be called explicitly on the outputs of a PopTorch model.",
        fix="Remove the call: trainingModel runs the backward pass and the update itself.",
    )


# `__getstate__` keeps the attributes out of pickles, which must load without us.
_OUTPUT_ATTRIBUTES = {"backward": _refuse_backward, "__getstate__": dict}


def _in_child() -> None:
    """Keep executors usable in a forked process, such as a loader's worker."""
    TRACING.release()
    was_running = False
    for executor in _executors.LIVE:
        if executor._lock.acquire(blocking=False):
            executor._lock.release()
        else:
            executor._lock, was_running = threading.RLock(), True
    # Another thread's sessions are caught in the middle of a run, and so is the pool of them all.
    for executor in _executors.LIVE if was_running else ():
        executor._fast_path = None
        executor._state.shared.clear()
        for entry in executor._traces.entries:
            entry.runner = entry.bound_to = None


if hasattr(os, "register_at_fork"):
    # During a trace the model holds fake tensors for weights, so a fork waits for its end.
    os.register_at_fork(
        before=TRACING.acquire, after_in_parent=TRACING.release, after_in_child=_in_child
    )
