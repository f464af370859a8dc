"""Saved executables. `docs/executables.md` gives the format, which later releases must read."""

import contextlib
import dataclasses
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
from poptorch_like.compiler.formats import schema, validation
from poptorch_like.compiler.formats.key import versions
from poptorch_like.compiler.formats.stored_tree import read_spec, write_spec
from poptorch_like.compiler.records import FormatError
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.executor.targets import pipeline_for, target_devices
from poptorch_like.files import compatibility, export, pickling
from poptorch_like.files.export import STATE_FILE, PathLike
from poptorch_like.ops.ir import TensorType
from poptorch_like.options import Options
from poptorch_like.options.errors import Error, SourceLine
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
    tensors |= {names.RANDOM: state.random} if with_random else {}
    with export.writing(path):
        if entry.portable.host_steps:
            raise FormatError("the model runs Python on the host, which a file cannot hold")
        executable, members = schema.store(entry.portable, "programs", _without_folders)
        shape = entry.shape
        manifest = {
            "kind": KIND,
            "format": FORMAT,
            "versions": {"poptorch_like": __version__, **versions()},
            "compiled_for": compatibility.facts(state, snapshot, settings),
            "arguments": dict(zip(shape.names, map(write_spec, shape.specs), strict=True)),
            "inputs": {
                where: schema.encode(TensorType(*tensor_type))
                for where, tensor_type in zip(shape.paths(), shape.tensors, strict=True)
            },
            "result": write_spec(entry.result),
            "executable": executable,
        }
        members[STATE_FILE] = export.as_safetensors(tensors)
        if pickled_options:
            optimizer = state.optimizer._given if state.optimizer else None
            objects = pickling.Objects(state.model.root, optimizer, pickled_options)
            members[_PICKLE] = pickling.dumps(objects, tensors)
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.replacing(path) as file:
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
        self.has_model = _PICKLE in self._members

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

    def state(self) -> dict[str, Tensor]:
        with self.reading():
            tensors = safetensors.torch.load(self._members[STATE_FILE])
        # As read, they are views of buffers, and could not be resized or shared.
        with torch.inference_mode(False):
            return {name: tensors.pop(name).clone() for name in list(tensors)}

    def unpickle(self, tensors: Mapping[str, Tensor]) -> pickling.Objects:
        """This runs whatever code the file names."""
        if not self.has_model:
            raise InvalidFileError(
                f"Invalid file {self.path}: it holds no model.",
                fix="Wrap the model and call loadExecutable, or save with export_model=True.",
            )
        try:
            return pickling.loads(self._members[_PICKLE], tensors)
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
            saved, present = (
                self.manifest["compiled_for"],
                compatibility.facts(state, snapshot, settings),
            )
            mismatches = [
                *compatibility.mismatches(saved, present),
                *compatibility.mismatched_weights(self.executable, snapshot),
            ]
        if mismatches:
            raise Error(
                f"{self.path} was compiled for something else: {'; '.join(mismatches[:3])}.",
                fix="Use the model, mode, optimizer and options that it was saved with.",
            )

    def entry(self, settings: Settings, offline: bool) -> CompiledEntry:
        """The executable, placed and optimized for this machine."""
        start, devices = time.perf_counter(), target_devices(settings, offline)
        with self.reading():
            arguments = self.manifest["arguments"]
            tensors = tuple((dtype, torch.Size(shape)) for dtype, shape in self.inputs.values())
            shape = CallShape(tuple(arguments), tuple(map(read_spec, arguments.values())), tensors)
            result = read_spec(self.manifest["result"])
            counts = len(shape.paths()), len(list(result.paths()))
            if counts != (len(tensors), len(self.executable.results)):
                raise FormatError("its arguments or its result do not fit its programs")
            compiled = pipeline_for(devices, settings).compile_lowered(self.executable)
            validation.check_inputs(compiled.placed, self.inputs)
        seconds, provenance = time.perf_counter() - start, f"Loaded from {self.path}"
        return CompiledEntry(shape, *compiled, result, devices, seconds, provenance)
