"""The step and its state in forms that need no torch, and the state's way back."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from poptorch_like.compiler import names
from poptorch_like.compiler.backends.base import Backend
from poptorch_like.compiler.executable import Executable, Role, Slot
from poptorch_like.compiler.formats import export
from poptorch_like.compiler.records import FormatError
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.executor.targets import backend_for
from poptorch_like.files import state_file
from poptorch_like.files.state_file import STATE_FILE
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.onnx import ELEMENT_TYPES
from poptorch_like.ops.registry import as_reals
from poptorch_like.optim.recipes import PAIRS
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import archive

PathLike = str | os.PathLike[str]
_MANIFEST = "manifest.json"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns what can go wrong into one kind of error."""
    try:
        yield
    except (OSError, FormatError) as error:
        raise Error(f"Cannot write {path}: {error}.") from error


def export_step(
    folder: PathLike,
    state: LiveState,
    snapshot: StateSnapshot,
    entry: CompiledEntry,
    settings: Settings,
) -> None:
    folder, backend = Path(folder), backend_for(entry.devices)
    snapshot = entry.with_external(snapshot)
    weights = {names.weight(name): as_reals(weight) for name, weight in snapshot.weights.items()}
    types = {k: TensorType.of(w) for k, w in weights.items() if w.dtype in ELEMENT_TYPES}
    with writing(folder), contextlib.ExitStack() as files:
        traced = entry.pattern.variables if entry.pattern else None
        model, manifest = export.export_step(
            entry.portable, settings.device_iterations, backend, types, traced
        )
        values = weights | present_state(state, snapshot, entry.portable)
        if names.RANDOM in values:
            values[names.RANDOM] = torch.tensor(state.random.state(), device="cpu")
        values[names.FAULT] = torch.zeros((), dtype=torch.int32, device="cpu")
        listed = {name: values[name] for name in manifest["state"]}
        contents = {
            _MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n",
            "step.onnx": model.SerializeToString(),
            STATE_FILE: state_file.serialized(listed, with_checksum=True),
        }
        folder.mkdir(parents=True, exist_ok=True)
        # No older file is replaced until all three are written.
        for name, data in contents.items():
            file = files.enter_context(archive.overwriting(folder / name))
            file.write(data)
            file.flush()


def export_model(path: Path, executable: Executable, settings: Settings, backend: Backend) -> None:
    with writing(path):
        model, _ = export.export_step(executable, settings.device_iterations, backend, {})
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.overwriting(path) as file:
            file.write(model.SerializeToString())


def present_state(
    state: LiveState, snapshot: StateSnapshot, executable: Executable
) -> dict[str, Tensor]:
    """Every slot that lasts between calls, as the next call would find it."""
    values = state.tensors(snapshot, executable)
    state.forget()  # Sharded moments have been made whole, so the programs must bind again.
    state.broadcast()
    used = {
        name: number for name, number in state.hyperparameters.items() if name in executable.slots
    }
    return values | {
        k: torch.tensor(number, dtype=torch.float64, device="cpu") for k, number in used.items()
    }


def import_state(
    path: PathLike, state: LiveState, snapshot: StateSnapshot, entry: CompiledEntry | None
) -> None:
    path = Path(path)
    path = path / STATE_FILE if path.is_dir() else path
    try:
        values = state_file.read(path)
    except Exception as error:  # safetensors raises several kinds on bad bytes.
        raise Error(f"Cannot read the state file {path}: {error}.") from error
    fault = values.pop(names.FAULT, None)
    if state.optimizer is None:
        values = {k: v for k, v in values.items() if not k.startswith(("optimizer/", "hyper/"))}
    slots = entry.portable.slots if entry else {}
    try:
        if not values:
            raise FormatError("it holds no state")
        snapshot = entry.with_external(snapshot) if entry else snapshot
        if entry:
            needed = [name for name, slot in slots.items() if slot.role == Role.WEIGHT]
        else:
            needed = _weights_beside(path) or [names.weight(name) for name in snapshot.weights]
        _require_weights(needed, values, is_compiled=entry is not None)
        assign(values, state, snapshot)
    except FormatError as error:
        fix = "Pass a state file of this model and this kind of optimizer. Nothing was changed."
        raise Error(f"Cannot import {path}: {error}.", fix=fix) from error
    if absent := [k for k, slot in slots.items() if slot.role == Role.MOMENT and k not in values]:
        warn(f"{path} lacks {len(absent)} tensors, such as {absent[0]}. They keep their values.")
    if fault is not None and fault.any():
        warn(f"The run behind {path} met bad data, and its state stands at the update before that.")


def _weights_beside(path: Path) -> list[str]:
    """The weights of the export in this file's folder, if it left out those that it never reads."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        manifest = json.loads(path.with_name(_MANIFEST).read_bytes())
        if "weights" not in manifest:
            return [name for name in manifest["state"] if name.startswith(names.weight(""))]
    return []


def _require_weights(
    needed: Iterable[str], values: Mapping[str, Tensor], is_compiled: bool
) -> None:
    # A batch norm in eval mode does not read its count, so an export for inference may lack it.
    absent = [k for k in needed if k not in values and not k.endswith("num_batches_tracked")]
    if absent:
        more = f" and {len(absent) - 1} other weights" if absent[1:] else ""
        hint = "" if is_compiled else " (if the step never reads them, call compile() first)"
        raise FormatError(f"it lacks {absent[0]:.200}{more}{hint}")


def assign(values: Mapping[str, Tensor], state: LiveState, snapshot: StateSnapshot) -> None:
    """Give these slots these values, or none of them if one does not fit."""
    values = {name: as_reals(value) for name, value in values.items()}
    weights = {names.weight(name): as_reals(weight) for name, weight in snapshot.weights.items()}
    _require_compatible({k: v for k, v in values.items() if k.startswith("weight/")}, weights)
    slots = {name: _slot(name, value, weights) for name, value in values.items()}
    for name, weight in snapshot.weights.items():
        slots[names.gradient(name)] = Slot(Role.SCRATCH, TensorType.of(weight))
    targets = present_state(state, snapshot, Executable({}, slots, (), (), (), {}, ()))
    _require_compatible(values, {name: as_reals(target) for name, target in targets.items()})
    with torch.inference_mode():
        for name, value in values.items():
            if name == names.RANDOM:
                state.random.restore(value.tolist())
            elif name not in state.hyperparameters:
                target = targets[name]
                target.copy_(torch.complex(*value.unbind(-1)) if target.is_complex() else value)
            elif value.item() != state.hyperparameters[name]:
                _set_hyperparameter(state, name, value.item())
    state.note_run()  # Or the replicas would take replica 0's buffers.


def _slot(name: str, value: Tensor, weights: Mapping[str, Tensor]) -> Slot:
    replica = re.fullmatch(r"replica\d+/(.*)", name)
    source = replica[1] if replica and replica[1] in weights else None
    return Slot(Role.PRIVATE, TensorType.of(value), copy_of=source)


def _require_compatible(values: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        if name not in targets:
            raise FormatError(f"neither the model nor the optimizer has its {name:.200}")
        if (given := TensorType.of(value)) != (needed := TensorType.of(targets[name])):
            raise FormatError(f"its {name} is {given}, but {needed} is needed")


def _set_hyperparameter(state: LiveState, slot: str, number: float) -> None:
    assert state.optimizer is not None
    optimizer = state.optimizer.optimizer
    *index, key = slot.split("/")[1:]
    holder = optimizer.param_groups[int(index[0])] if index else vars(optimizer)
    if key in holder:
        holder[key] = number
    elif pair := next((k for k, parts in PAIRS.items() if key in parts and k in holder), None):
        numbers = dict(zip(PAIRS[pair], holder[pair], strict=True)) | {key: number}
        holder[pair] = tuple(numbers.values())
    else:
        warn(f"The optimizer has no setting named {key}, so the file's {slot} is not taken.")
