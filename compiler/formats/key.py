"""The cache key: a named digest for each thing that changes an executable."""

import dataclasses
import functools
import hashlib
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

import poptorch_like.ops.aten  # noqa: F401
from poptorch_like.compiler.backends.base import Backend
from poptorch_like.compiler.digest import digest
from poptorch_like.compiler.formats.schema import keys_of
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.compiler.records import defaults_of
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.registry import DECOMPOSITIONS, RULES
from poptorch_like.options.log import LAYERS, PACKAGE
from poptorch_like.options.settings import Settings


def program_settings(settings: Settings) -> dict[str, Any]:
    """The settings that shape the programs and are not at their default, by their stored keys."""
    return dict(_chosen(dataclasses.replace(settings, devices=None), ""))


def _chosen(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """A field that is left out of comparisons or of the repr acts only at run time."""
    for field in (field for field in dataclasses.fields(group) if field.compare and field.repr):
        value, default = getattr(group, field.name), defaults_of(group.__class__)[field.name]
        key = prefix + keys_of(group.__class__)[field.name]
        if dataclasses.is_dataclass(value) and type(value) is type(default):
            yield from _chosen(value, f"{key}.")
        elif value != default:
            yield key, value


def cache_key(
    trace: str,
    inputs: Sequence[TensorType],
    weights: Mapping[str, TensorType],
    plan: OptimizerPlan,
    settings: Settings,
    backend: Backend,
    devices: int,
) -> dict[str, str]:
    """The parts of the key by name. `trace` is the digest of the trace's fingerprint."""
    switches = (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled())
    tables = (RULES, DECOMPOSITIONS)
    parts = {
        "input shapes": list(inputs),
        "weight shapes": weights,
        "traced code": (trace, switches),
        "options": program_settings(settings),
        "optimizer": plan,
        "lowerings": [sorted((str(op), digest(f)) for op, f in table.items()) for table in tables],
        "devices and threads": (backend.provider.name, devices, backend.threads),
        "kernel compiler": (backend.fusion, backend.toolchain_identity()),
        "library versions": (versions(), source_digest(), platform.machine()),
    }
    return {name: digest(part) for name, part in parts.items()}


def versions() -> dict[str, str]:
    libraries = {module.__name__: str(module.__version__) for module in (torch, onnx, onnxruntime)}
    return {"python": platform.python_version(), **libraries}


@functools.cache
def source_digest() -> str:
    """A digest of every file of this package."""
    total = hashlib.sha256()
    for root in (PACKAGE, *LAYERS):
        skipped = {"__pycache__", *(layer.name for layer in LAYERS if root == PACKAGE)}
        for folder, folders, files in os.walk(root):
            folders[:] = sorted(set(folders) - skipped)
            for name in sorted(files):
                total.update(name.encode() + Path(folder, name).read_bytes())
    return total.hexdigest()
