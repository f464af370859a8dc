"""Weights that differ between replica groups: forward sees its replica's row of each.

All replicas run one program, so the row is chosen by the micro-batch's position. Autograd then
sends each replica's gradient to its row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.compiler.executable import PROCESS
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings


def select_rows(recorder: Recorder, weights: Weights, settings: Settings) -> Callable[[], None]:
    """Give the model those rows. Returns the check to call after forward."""
    rows: dict[str, Tensor] = {}
    if groups := settings.parallel.replica_groups:
        with _torch.no_function_modes():
            replica = _replica(recorder, settings)
            for name, count, stride in groups:
                _require_rows(name, count, weights)
                group = (replica // stride % count).reshape(1)
                rows[name] = weights.fake(name).index_select(0, group).squeeze(0)
                weights.substitute(name, rows[name])

    def refuse_writes() -> None:
        if written := [name for name, row in rows.items() if recorder.memory.version(row)]:
            raise Error(
                f"forward writes to {written[0]}, which differs between replica groups.",
                fix="Compute a new tensor from it, or write to it between calls.",
            )

    return refuse_writes


def _replica(recorder: Recorder, settings: Settings) -> Tensor:
    """The number of the running replica among those of all processes."""
    number, replicas = TensorType(torch.int64, ()), settings.replication_factor
    local = recorder.placeholder(names.POSITION, number) % replicas
    if settings.parallel.processes == 1:
        return local
    if not settings.training:
        raise Error(
            "In inference, replica groups cannot span several processes.",
            fix="Call options.Distributed.disable(), and run all the groups in this process.",
        )
    return recorder.placeholder(PROCESS, number) * replicas + local


def _require_rows(name: str, count: int, weights: Weights) -> None:
    shape = weights.types[name].shape if name in weights.types else None
    if shape is None:
        raise Error(
            f"The options have replica groups for {name}, but the model has no such weight.",
            fix="Wrap the model with new options, and call replicaGrouping again.",
        )
    if tuple(shape[:1]) != (count,):
        raise Error(
            f"{name} has the shape {list(shape)}, but it needs a row for each of its {count} "
            "replica groups.",
            fix="Stack the groups' values along a new first dimension.",
        )
