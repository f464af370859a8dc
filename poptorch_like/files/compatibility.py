"""Whether a saved executable is one for this executor."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from poptorch_like.compiler import names, records
from poptorch_like.compiler.capture.model import present_autocast
from poptorch_like.compiler.executable import Executable, Role
from poptorch_like.compiler.formats import schema
from poptorch_like.compiler.formats.key import program_settings
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.precision import PrecisionOptions
from poptorch_like.options.settings import Settings
from poptorch_like.options.training import TrainingOptions


def chosen_options(settings: Settings) -> dict[str, Any]:
    """The settings that differ from their defaults, which a later release may change.

    The number of processes and the sharding are left out, since they are applied on loading.
    """
    precision = PrecisionOptions()._settings(TrainingOptions())
    usual = program_settings(Settings(settings.training, precision=precision))
    chosen = {k: value for k, value in program_settings(settings).items() if value != usual.get(k)}
    for key in ("parallel.processes", "sharded_from"):
        chosen.pop(key, None)
    return {"training": settings.training, **chosen}


def facts(state: LiveState, snapshot: StateSnapshot, settings: Settings) -> dict[str, Any]:
    """What an executor must share with the one that saved, beyond the types of its weights."""
    modes = state.model.modes()
    found = {
        "options": chosen_options(settings),
        "optimizer": _optimizer_facts(snapshot.plan),
        "modes": {
            path: "train" if modes[module] else "eval"
            for path, module in state.model.root.named_modules()
        },
    }
    return dict(schema.encode(found, _by_name))


def torch_settings() -> dict[str, str]:
    """The global settings under which the same `forward` gives another trace."""
    regions = [f"{dtype} on {device}" for device, dtype in present_autocast().items()]
    return {
        "torch.autocast": " and ".join(regions) or "off",
        "torch's default dtype": str(torch.get_default_dtype()),
    }


def _optimizer_facts(plan: OptimizerPlan) -> dict[str, Any]:
    found = {key: value for key, value in schema.stored_fields(plan).items() if key != "groups"}
    for index, (update, members) in enumerate(plan.groups):
        found[f"group {index}"] = schema.stored_fields(update) | {
            "parameters": members,
            "state": {key: moment.dtype for key, moment in update.state},
            "numbers": sorted(update.hyperparameters),
            "flags": dict(update.flags),
        }
        del found[f"group {index}"]["sparse"]  # The file's programs are right either way.
    return found | {"group count": len(plan.groups)}


def _by_name(value: Any) -> Any:
    """These facts are only compared, so a function or an unknown object needs no more."""
    plain = (bool, int, float, str, tuple, list, set, frozenset, Mapping, torch.dtype, enum.Enum)
    if records.is_record(type(value)):
        return schema.stored_fields(value)
    if value is None or isinstance(value, plain):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _differences(path: str, saved: Any, present: Any) -> Iterator[str]:
    """A fact that only a later release records is no difference."""
    if isinstance(saved, dict) and isinstance(present, dict):
        for key in saved:
            yield from _differences(f"{path} {key}", saved[key], present.get(key))
    elif saved != present:
        there, here = ("unset" if x is None else f"{x!r:.200}" for x in (saved, present))
        yield f"{path.strip()} is {there} in the file, but {here} here"


def mismatches(saved: Mapping[str, Any], present: Mapping[str, Any]) -> Iterator[str]:
    for part in ("options", "modes"):
        yield from _differences(part, dict.fromkeys(present[part]) | saved[part], present[part])
    yield from _differences("optimizer", saved["optimizer"], present["optimizer"])


def mismatched_torch_settings(saved: Mapping[str, str]) -> Iterator[str]:
    present = torch_settings()
    return _differences("", {name: saved[name] for name in present if name in saved}, present)


def mismatched_weights(executable: Executable, snapshot: StateSnapshot) -> Iterator[str]:
    weights = {names.weight(name): TensorType.of(w) for name, w in snapshot.weights.items()}
    for name, slot in executable.slots.items():
        if slot.role == Role.WEIGHT and (
            name not in weights or weights[name].as_reals != slot.type
        ):
            yield f"{name} is {slot.type} in the file, but {weights.get(name, 'absent')} here"
