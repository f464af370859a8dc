"""`PoplarExecutor`: the object that both wrappers return."""

import dataclasses
import datetime
import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from poptorch_like.executor import arguments, exchange, marks, saving
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compilation import compile_variant
from poptorch_like.executor.exchange import PathLike
from poptorch_like.executor.inspection import Inspection
from poptorch_like.executor.optimizer import LinkedOptimizer
from poptorch_like.executor.state import LiveState, Survey
from poptorch_like.executor.summary import Report, summarize
from poptorch_like.executor.variant import Variant
from poptorch_like.executor.wrapped import WrappedModel, module_repr
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType, OutputMode
from poptorch_like.options.errors import Error
from poptorch_like.options.group import require
from poptorch_like.options.log import logger, warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import behind

MAX_VARIANTS = 32
"""The executables that one executor keeps. The least recently used one goes first."""
_SHAPES_BEFORE_WARNING = 3


class PoplarExecutor(Inspection):
    """A wrapped model. Call it like the model; unknown attributes are read from the model.

    Make one with `trainingModel` or `inferenceModel`.
    """

    def __init__(
        self,
        model: nn.Module | Callable[..., Any],
        options: Options | None,
        training: bool,
        poptorch_version: str = "",
        optimizer: torch.optim.Optimizer | None = None,
        user_model: nn.Module | None = None,
    ) -> None:
        options = Options() if options is None else options
        if not isinstance(options, Options):
            raise Error(f"Invalid type: options must be a poptorch.Options, got {type(options)}.")
        options._check_wrapper(training)
        self._model = WrappedModel(model, training)
        self._training = training
        self._user_options = options
        self._options: Options | None = None
        self._settings = Settings(training)
        self._offline = False
        self._binder = arguments.Binder(self._model.root.forward)
        link = None
        if training:
            if optimizer is None:
                optimizer = torch.optim.SGD(self._model.root.parameters(), lr=0.01)
            link = LinkedOptimizer(optimizer, options.relax_optimizer_checks)
            link.refuse_second_scaler(options.Training.automatic_loss_scaling)
        self._state = LiveState(self._model, link)
        self._seed: int | None = None
        self._variants: dict[tuple[CallShape, int, int], Variant] = {}
        self._latest: Variant | None = None
        self._shapes_seen: set[CallShape] = set()
        self._nanoseconds = 0
        self._lock = threading.RLock()
        options._mark_used()
        self._mark_model()

    # Running

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on a batch: for training, forward, backward and update."""
        with self._lock:
            shape, tensors = self._binder.bind(args, kwargs)
            survey = self._prepare()
            require(
                not self._offline,
                "Trying to run a model on an offline device (ConnectionType.Never): use compile() "
                "or compileAndExport(), or another connectionType.",
            )
            if not self._training and self._is_short_tail(shape):
                return self._run_short_tail(shape, tensors, survey)
            variant = self._variant(shape, survey, self._settings)
            start = time.perf_counter_ns()
            outputs = variant.run(self._state, survey, tensors)
            self._nanoseconds = time.perf_counter_ns() - start
        for output in outputs if self._training else ():
            # `__getstate__` keeps the attribute out of pickles, which must load without us.
            vars(output).update(backward=_refuse_backward, __getstate__=dict)
        return variant.result.build(iter(outputs))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for these full-size inputs, without running a step."""
        with self._lock:
            shape, _ = self._binder.bind(args, kwargs)
            survey = self._prepare()
            if (shape, survey.layout, self._settings.pieces) in self._variants:
                logger.warning("Call to compile() ignored: the executable is already compiled.")
            variant = self._variant(shape, survey, self._settings)
            if self.options.connection_type == ConnectionType.Always:
                variant.attach(self._state, survey)

    def _prepare(self) -> Survey:
        if self._latest is None:
            self._options = options = self._user_options._resolved(self._training)
            self._settings = options._settings(self._training)
            self._offline = options.connection_type == ConnectionType.Never
            if options.exists("random_seed") and options.random_seed != self._seed:
                self._seed = options.random_seed
                self._set_random_state([options.random_seed, 0])
            self._model.follow_handed_out_mode()
            self._model.follow_frozen_submodules()
            self._state.forget()
            self._check_named_buffers(options)
            self._mark_model()
        return self._state.survey()

    def _variant(self, shape: CallShape, survey: Survey, settings: Settings) -> Variant:
        key = (shape, survey.layout, settings.pieces)
        variant = self._variants.get(key)
        if variant is None or variant.is_stale():
            changes = self._changes(shape) if settings is self._settings else ""
            if changes and self.options.strict:
                raise Error(f"{changes}.", fix="Pass what was compiled, or turn strictMode off.")
            variant = compile_variant(
                self._state, survey, self._binder, shape, settings, self.options
            )
            variant.follow(settings)
            if settings is self._settings and shape not in self._shapes_seen:
                self._note_shape(shape, changes)
        if variant is not self._latest:
            self._variants.pop(key, None)
            self._variants[key] = variant
            if len(self._variants) > MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
        if settings is self._settings:
            self._latest = variant
        return variant

    def _changes(self, shape: CallShape) -> str:
        """How these arguments differ from those of the latest executable."""
        found = arguments.differences(self._latest.shape, shape) if self._latest else ()
        return "; ".join(itertools.islice(found, 3))

    def _note_shape(self, shape: CallShape, changes: str) -> None:
        if len(self._shapes_seen) == _SHAPES_BEFORE_WARNING:
            return
        self._shapes_seen.add(shape)
        if len(self._shapes_seen) == _SHAPES_BEFORE_WARNING:
            warn(
                f"The model keeps recompiling because its arguments change: {changes}. Pad that "
                "dimension to a few sizes, for example F.pad(x, (0, -x.shape[-1] % 64)) or a "
                "tokenizer's pad_to_multiple_of=64, and pass numbers that vary as tensors."
            )

    def _is_short_tail(self, shape: CallShape) -> bool:
        """Whether this is the end of an epoch of inference, with rows that do not divide."""
        settings, latest = self._settings, self._latest
        if latest is None or arguments.divides(shape, settings.pieces):
            return False
        regrouped = settings.output_mode != OutputMode.All or settings.parallel.input_group_size > 1
        if regrouped or shape.nests != latest.shape.nests:
            return False
        pairs = zip(shape.tensors, latest.shape.tensors, strict=True)
        rows = {(tuple(new[:1]), tuple(old[:1])) for (_, new), (_, old) in pairs}
        return len(rows) == 1 and all(() < new < old for new, old in rows)

    def _run_short_tail(self, shape: CallShape, tensors: Sequence[Tensor], survey: Survey) -> Any:
        assert self._latest is not None
        rows = self._latest.shape.tensors[0][1][0] // self._settings.pieces
        single = dataclasses.replace(
            self._settings, device_iterations=1, replication_factor=1, anchors=()
        )
        self._latest.anchored, results = {}, []
        for piece in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            part = shape._replace(tensors=tuple((t.dtype, t.shape) for t in piece))
            variant = self._variant(part, survey, single)
            results.append(variant.run(self._state, survey, piece))
        joined = (
            parts[0] if result.pieces == 1 else torch.cat(torch.atleast_1d(parts))
            for parts, result in zip(
                zip(*results, strict=True), self._latest.executable.results, strict=True
            )
        )
        return variant.result.build(joined)

    # The model

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model.public, name)

    def __repr__(self) -> str:
        return module_repr(self._model.public)

    def _mark_model(self) -> None:
        if self._training:
            marks.mark(self._model.root, self)

    @property
    def model(self) -> nn.Module:
        """The user's model for training; a shallow copy of it for inference."""
        return self._model.hand_out()

    @property
    def options(self) -> Options:
        """The options in force, frozen, with the output mode resolved."""
        if self._options is None:
            return self._user_options._resolved(self._training)
        return self._options

    def train(self, mode: bool = True) -> Self:
        """Set this executor's mode. The next call recompiles if it has to."""
        with self._lock:
            self._model.train(mode)
            self._state.forget()
        return self

    def eval(self) -> Self:
        return self.train(False)

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Train with `optimizer` from now on. Hyperparameters are read at each call anyway."""
        if self._state.optimizer is None:
            raise Error("An inference executor has no optimizer.", fix="Use trainingModel.")
        with self._lock:
            self._state.optimizer.replace(optimizer)

    # Weights

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load the model's weights. The next call uses them."""
        with self._lock:
            return self._model.public.load_state_dict(state_dict, *args, **kwargs)

    def copyWeightsToHost(self) -> None:
        """Fetch the weights from a GPU now. Otherwise each is fetched when it is read."""
        self._compiled()
        self.copyWeightsToHostIfNeeded()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Whether anything had to be copied."""
        with self._lock:
            root = self._model.root
            return behind.fetch(itertools.chain(root.parameters(), root.buffers()))

    def copyWeightsToDevice(self) -> None:
        """Upload the host's weights. Only writes through `.data` go unnoticed without this."""
        with self._lock:
            self._compiled()
            self._state.broadcast(always=True)
            for variant in self._variants.values():
                if variant.runner:
                    variant.runner.upload()

    def copyNamedBuffersToDevice(self) -> None:
        """Upload the buffers named in `Options.updatableNamedBuffers`."""
        self._compiled()
        if not self.options.exists("updatable_named_buffers"):
            raise Error("No buffers were named.", fix="Name them with updatableNamedBuffers.")
        self.copyWeightsToDevice()

    def _check_named_buffers(self, options: Options) -> None:
        if options.exists("updatable_named_buffers"):
            known = dict(self._model.root.named_buffers(remove_duplicate=False))
            if unknown := [name for name in options.updatable_named_buffers if name not in known]:
                raise Error(f"updatableNamedBuffers names {unknown}; the model has {list(known)}.")

    @property
    def rng_state(self) -> list[int]:
        """The seed and the number of steps that have drawn. Restoring it replays the draws."""
        self._compiled()
        return list(self._state.random.tolist())

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        self._compiled()
        if len(state) != 2 or not all(isinstance(number, int) for number in state):
            raise Error(f"rng_state needs the two ints that reading it gave, got {state!r}.")
        self._set_random_state(state)

    def _set_random_state(self, state: Sequence[int]) -> None:
        with self._lock:
            self._state.random.copy_(torch.tensor([(n + 2**63) % 2**64 - 2**63 for n in state]))

    # Life cycle

    def isCompiled(self) -> bool:
        return self._latest is not None

    def isAttachedToDevice(self) -> bool:
        return any(variant.runner for variant in self._variants.values())

    def attachToDevice(self) -> None:
        """Start the sessions again after `detachFromDevice`. A call does so too."""
        with self._lock:
            self._compiled()
            if self.isAttachedToDevice():
                raise Error("Device is already attached.")
            require(not self._offline, "Cannot attach an offline device (ConnectionType.Never).")
            survey, variant = self._current()
            variant.attach(self._state, survey)

    def detachFromDevice(self) -> None:
        """Free the sessions and their memory. Weights, moments and the random state stay."""
        with self._lock:
            self._compiled()
            if not self.isAttachedToDevice():
                raise Error("Device is not attached.")
            for variant in self._variants.values():
                variant.detach()

    def destroy(self) -> None:
        """Drop the executables. The executor stays usable: its next call compiles again."""
        with self._lock:
            self._variants.clear()
            self._latest = self._options = None
            self._shapes_seen, self._nanoseconds = set(), 0
            marks.unmark(self._model.root, self)

    def _compiled(self) -> Variant:
        if self._latest is None:
            raise Error(
                "The model has not been compiled or has been destroyed.",
                fix="Call it, or compile(), first.",
            )
        return self._latest

    # Files

    def compileAndExport(
        self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`compile`, then `save`. It works on an offline target too."""
        with self._lock:
            self._variant(self._binder.bind(args, kwargs)[0], self._prepare(), self._settings)
            self.save(filename, export_model)

    def save(
        self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write the latest executable and the state to one file, for `poptorch.load`.

        Without `export_model` nothing is pickled, and the file is for `loadExecutable`.
        """
        with self._lock:
            survey, variant = self._current()
            options = self.options if export_model else None
            saving.save(
                filename, self._state, survey, variant, self._settings, options, save_rng_state
            )

    def loadExecutable(self, filename: PathLike) -> None:
        """Take the executable from a file, in place of compiling. The weights stay the model's."""
        saved = saving.SavedFile(filename)
        with self._lock:
            survey = self._prepare()
            saved.require_fit(self._state, survey, self._settings)
            self._adopt(saved)

    def _adopt(self, saved: saving.SavedFile) -> None:
        survey = self._prepare()
        variant = saved.variant(self._settings, self._offline)
        variant.follow(self._settings)
        if self.options.connection_type == ConnectionType.Always:
            variant.attach(self._state, survey)
        self._variants[variant.shape, survey.layout, self._settings.pieces] = self._latest = variant

    def exportStep(self, folder: PathLike) -> None:
        """Write one optimizer step, or one inference pass, as standard ONNX with its state."""
        with self._lock:
            exchange.export_step(folder, self._state, *self._current(), self._settings)

    def importState(self, path: PathLike) -> None:
        """Load a state file like that of `exportStep` into the model and the optimizer."""
        with self._lock:
            exchange.import_state(path, self._state, self._prepare(), self._latest)

    def _current(self) -> tuple[Survey, Variant]:
        """The latest executable, compiled again if the model or the optimizer has changed."""
        shape, survey = self._compiled().shape, self._state.survey()
        return survey, self._variant(shape, survey, self._settings)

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
            return summarize(self._latest, self._settings, len(self._variants))

    def compilationTime(self) -> datetime.timedelta:
        """How long the latest executable took to compile."""
        return datetime.timedelta(seconds=self._compiled().seconds)

    def cycleCount(self) -> int:
        """The last run's duration in nanoseconds. Needs `Options.logCycleCount(True)`."""
        if not self.options.log_cycle_count:
            raise Error("Cycle count logging is disabled.", fix="Set Options.logCycleCount(True).")
        if not self._nanoseconds:
            raise Error("Please run the model at least once before obtaining the cycle count.")
        return self._nanoseconds


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "backward() cannot be called explicitly on the outputs of a PopTorch model.",
        fix="Remove the call: the wrapper has already run the backward pass and the update.",
    )
