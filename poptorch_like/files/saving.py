"""Saved executables. `docs/executables.md` gives the format, which later releases must read."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from poptorch_like._version import __version__
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.pytree import TreeSpec
from poptorch_like.compiler.capture.python.stand_ins import ValuesNeeded
from poptorch_like.compiler.formats import schema, validation
from poptorch_like.compiler.formats.key import versions
from poptorch_like.compiler.formats.stored_sizes import parse_sizes, read_variables, write_variables
from poptorch_like.compiler.formats.stored_tree import read_spec, write_spec
from poptorch_like.compiler.partition.placement import place
from poptorch_like.compiler.records import FormatError
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compiled import CompiledEntry, SavedTrace
from poptorch_like.executor.sizes import Pattern, family_of, with_numbers
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.executor.targets import pipeline_for, target_devices
from poptorch_like.files import arguments, compatibility, export, pickling, state_file
from poptorch_like.files.export import PathLike
from poptorch_like.files.state_file import STATE_FILE
from poptorch_like.files.unpickling import UntrustedError
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.size import value_of
from poptorch_like.options import Options
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.log import warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import archive

KIND, FORMAT = "poptorch_like executable", 1
_DEFAULT_NAME, _PICKLE = "model.poptorch", "model.pickle"


class InvalidFileError(Error, AssertionError):
    """PopTorch raises `AssertionError` from `load`, and `Error` from `loadExecutable`."""


def save(
    filename: PathLike,
    state: LiveState,
    snapshot: StateSnapshot,
    entry: CompiledEntry,
    settings: Settings,
    pickled_options: Options | None,
    with_random: bool,
) -> None:
    """The model and the optimizer are pickled if there are `pickled_options`."""
    path = _file_in(filename)
    if entry.external:
        raise Error(
            f"Cannot write {path}: forward uses weights that are not part of the wrapped model.",
            fix="Make their modules attributes of the model, or use exportStep.",
        )
    tensors = {names.weight(name): weight for name, weight in snapshot.weights.items()}
    tensors |= export.present_state(state, snapshot, entry.portable)
    tensors.pop(names.RANDOM, None)
    if with_random:
        tensors[names.RANDOM] = torch.tensor(state.random.state(), device="cpu")
    with export.writing(path):
        if entry.portable.host_steps:
            raise FormatError("the model runs Python on the host, which a file cannot hold")
        if any(spec.form == "argument" for _, spec in entry.result.walk()):
            raise FormatError("forward returns a value of its arguments that a file cannot hold")
        executable, members = schema.store(entry.portable, "programs", _without_folders)
        shape = entry.shape
        manifest = {
            "kind": KIND,
            "format": FORMAT,
            "versions": {"poptorch_like": __version__, **versions()},
            "compiled_for": compatibility.facts(state, snapshot, settings),
            **arguments.write(shape),
            "inputs": {
                where: schema.encode(TensorType(*tensor_type))
                for where, tensor_type in zip(shape.paths(), shape.tensors, strict=True)
            },
            "result": write_spec(entry.result),
            "executable": executable,
            "trace": entry.outline.digest if entry.outline else None,
            "traced_under": compatibility.torch_settings(),
        }
        if entry.pattern:
            variables = write_variables(entry.pattern.variables, entry.symbols)
            manifest["sizes"] = variables | {"numbers": str(entry.pattern.numbers)}
        members[STATE_FILE] = state_file.serialized(tensors)
        if pickled_options:
            optimizer = state.optimizer.as_given() if state.optimizer else None
            objects = pickling.Objects(state.model.root, optimizer, pickled_options)
            members[_PICKLE] = pickling.dumps(objects, tensors)
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.overwriting(path) as file:
            archive.write(file, manifest, members)


def _file_in(filename: PathLike) -> Path:
    is_folder = os.path.isdir(filename) or os.fspath(filename).endswith(("/", os.sep))
    return Path(filename, _DEFAULT_NAME) if is_folder else Path(filename)


def _without_folders(value: Any) -> Any:
    is_line = isinstance(value, SourceLine)
    return value._replace(file=os.path.basename(value.file)) if is_line else value


class SavedFile:
    """Opening one checks all of it, and neither unpickles nor runs anything."""

    def __init__(self, filename: PathLike) -> None:
        self.path = _file_in(filename)
        with self.reading():
            with self.path.open("rb") as file:
                self.manifest, self._members = archive.read(file)
            if self.manifest.get("kind") != KIND:
                raise FormatError("it is not a saved executable")
            if (version := self.manifest["format"]) != FORMAT:
                raise FormatError(f"it has format {version!r:.20}, which needs a later release")
            executable = schema.restore(self.manifest["executable"], self._members)
            self.executable = dataclasses.replace(executable, programs=dict(executable.programs))
            validation.check_executable(self.executable)
            self.inputs = schema.decode(dict[str, TensorType], self.manifest["inputs"])
            self.versions = schema.decode(dict[str, str], self.manifest["versions"])
            self.training = bool(self.manifest["compiled_for"]["options"]["training"])
            self.modes = schema.decode(dict[str, str], self.manifest["compiled_for"]["modes"])
            self.clipping = self.manifest["compiled_for"]["optimizer"].get("clipping")
            self.pattern: Pattern | None = None
            """Which numbers of a call vary, if the executable has symbolic sizes."""
            if self.executable.variables:
                variables = read_variables(sizes := self.manifest["sizes"])
                self.pattern = Pattern(variables, parse_sizes(sizes["numbers"], variables))
            self.trace = self.manifest.get("trace")
            """The digest of the traced graph that it was compiled from, if that is known."""
            self._traced_under = schema.decode(
                dict[str, str], self.manifest.get("traced_under", {})
            )
        self.has_model = _PICKLE in self._members
        self.is_update_replaced = False
        """Whether the loaded optimizer runs its own `step()` in place of the file's update."""

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Inside, a failure is the file's fault, and the error says so."""
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot read {self.path}: {error}.") from error
        except (FormatError, archive.DamagedError) as error:
            raise InvalidFileError(f"Invalid file {self.path}: {error}.") from error
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise InvalidFileError(f"Invalid file {self.path}: {error!r:.300}.") from error

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Inside, the model is traced on the file's inputs, which its `forward` may not take."""
        try:
            yield
        except (Error, MemoryError):
            raise
        except ValuesNeeded:
            raise Error(
                f"The model reads a value of its arguments that {self.path} does not hold.",
                fix="Use the model that the file was saved with.",
            ) from None
        except Exception as error:
            raise Error(
                f"The model fails on the inputs that {self.path} was compiled for: {error!r:.300}",
                fix="Use the model that the file was saved with.",
            ) from error

    def _explain_compiling(self) -> str:
        """For the summary of a model whose trace is not known to be the file's."""
        if self.trace is None:
            return f"Loaded from {self.path}, and compiled again, since it records no trace"
        if self.is_update_replaced:
            return f"Loaded from {self.path}, and compiled again to run the optimizer's own step()"
        if changes := "; ".join(compatibility.mismatched_torch_settings(self._traced_under)):
            warn(
                f"The model was compiled in place of {self.path}, since {changes}. To skip that, "
                "save, load and call it under the same settings."
            )
            return f"Compiled in place of {self.path}, since {changes}"
        if names.COUNTS in self.executable.slots:  # Other data may give the model another trace.
            return f"Loaded from {self.path}, and compiled again for other data or another forward"
        warn(
            f"{self.path} was saved from another forward, with other values of what forward "
            "reads, or with other versions of the libraries, so this model was compiled in its "
            "place. Save it again to skip that."
        )
        return f"Compiled in place of {self.path}, whose trace differs"

    def state(self) -> dict[str, Tensor]:
        with self.reading():
            tensors = safetensors.torch.load(self._members[STATE_FILE])
        # As read, they are views of buffers, and could not be resized or shared.
        with torch.inference_mode(False):
            return {name: tensors.pop(name).clone() for name in list(tensors)}

    def unpickle(self, tensors: Mapping[str, Tensor], *, trusted: bool) -> pickling.Objects:
        """If the file is `trusted`, this runs whatever code it names."""
        if not self.has_model:
            raise InvalidFileError(
                f"Invalid file {self.path}: it holds no model.",
                fix="Wrap the model and call loadExecutable, or save with export_model=True.",
            )
        try:
            return pickling.loads(self._members[_PICKLE], tensors, trusted=trusted)
        except UntrustedError as error:
            raise Error(
                f"The model in {self.path} {error}, which is more than rebuilding modules, "
                "optimizers, tensors and plain data.",
                fix="If you trust the file to run any code, pass trusted=True. Otherwise build "
                "the model yourself and use loadExecutable.",
            ) from error
        except Exception as error:  # A pickle runs the code of the classes that it names.
            raise Error(
                f"The model in {self.path} cannot be unpickled: {error!r:.300}",
                fix="Make its classes importable under the names that they had when it was saved.",
            ) from error

    def require_compatible(
        self, state: LiveState, snapshot: StateSnapshot, settings: Settings
    ) -> None:
        """Refuse an executor that was not set up like the one that saved."""
        with self.reading():
            saved = self.manifest["compiled_for"]
            present = compatibility.facts(state, snapshot, settings)
            mismatches = [
                *compatibility.mismatches(saved, present),
                *compatibility.mismatched_weights(self.executable, snapshot),
            ]
        if mismatches:
            raise Error(
                f"{self.path} was compiled for something else: {'; '.join(mismatches[:3])}.",
                fix="Use the model, mode, optimizer and options that it was saved with.",
            )

    def _signature(self, settings: Settings, device_count: int) -> tuple[CallShape, TreeSpec]:
        """The arguments that the executable takes, and the structure of its result."""
        with self.reading():
            tensors = tuple((dtype, torch.Size(shape)) for dtype, shape in self.inputs.values())
            shape = arguments.read(self.manifest)._replace(tensors=tensors)
            result = read_spec(self.manifest["result"])
            counts = len(shape.paths()), len(list(result.paths()))
            if counts != (len(tensors), len(self.executable.results)):
                raise FormatError("its arguments or its result do not fit its programs")
            placed = place(self.executable, settings, device_count)
            validation.check_inputs(placed, self._symbolic_inputs(shape))
        return shape, result

    def _symbolic_inputs(self, shape: CallShape) -> Mapping[str, TensorType]:
        """The types of the arguments in every call that the executable will be given."""
        if not (self.pattern and (own := self.executable.variables)):
            return self.inputs
        symbols = self.pattern.matcher()(family_of(shape)[1]) or ()
        if len(symbols) != own.symbol_count or not own.admitter()(*symbols):
            raise FormatError("its inputs do not fit its symbolic sizes")
        values = self.pattern.variables.values([*map(own.variable, range(own.symbol_count))])
        sized = with_numbers(shape, tuple(value_of(n, values) for n in self.pattern.numbers))
        return dict(zip(self.inputs, itertools.starmap(TensorType, sized.tensors), strict=True))

    def entry(self, settings: Settings, offline: bool) -> CompiledEntry:
        """The executable, placed and optimized for this machine."""
        start, devices = time.perf_counter(), target_devices(settings, offline)
        shape, result = self._signature(settings, len(devices))
        with self.reading():
            compiled = pipeline_for(devices, settings).compile_lowered(self.executable)
        seconds, provenance = time.perf_counter() - start, f"Loaded from {self.path}"
        entry = CompiledEntry(shape, *compiled, result, devices, seconds, provenance)
        entry.pattern, entry.saved = self.pattern, SavedTrace(self.trace, self._explain_compiling)
        entry.follow(settings)
        return entry
