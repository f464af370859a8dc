"""What the compiler hands to the runtime: programs, a table of slots, and a schedule."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from poptorch_like.compiler.names import FAULT, POSITION
from poptorch_like.ops.ir import Graph, TensorType
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.registry import Check

__all__ = ["FAULT", "NEXT", "POSITION", "Executable", "Place", "Role", "Slot", "Task", "Tuned"]


class Role(enum.Enum):
    """Who owns a slot's memory, and how long its content lasts."""

    WEIGHT = "weights"
    """A parameter or a buffer of the model."""
    MOMENT = "optimizer state"
    HYPER = "hyperparameters"
    """A float64 number that the host sets and the programs read."""
    PRIVATE = "executor state"
    """Lasts between calls and belongs to the executor: the random state, a replica's buffers."""
    INPUT = "inputs"
    OUTPUT = "outputs"
    SCRATCH = "scratch"
    """Means nothing between updates: gradients, and the working copies of buffers."""


class Slot(NamedTuple):
    """A named tensor that programs read or write."""

    role: Role
    type: TensorType
    rows: int = 1
    """Inputs and outputs have a row of `type` for each micro-batch that is kept apart."""
    copy_of: str | None = None
    """The slot whose value this one starts with."""


class Place(NamedTuple):
    slot: str
    row: int = 0


class Task(NamedTuple):
    """One run of one program."""

    program: str
    device: int
    places: Mapping[str, Place]
    """Where the program's ports are, if not in row 0 of the slot of their own name."""


class Result(NamedTuple):
    """How an output slot becomes a returned tensor."""

    slot: str
    pieces: int
    """The first `pieces` rows are concatenated."""
    summed: bool = False
    """All rows are first added into `pieces` of them, row i into piece i mod `pieces`."""


@dataclass(frozen=True)
class Executable:
    """A compiled call, in standard ONNX for any machine."""

    programs: Mapping[str, Graph]
    slots: Mapping[str, Slot]
    schedule: Sequence[Task]
    inputs: Sequence[str]
    results: Sequence[Result]
    written_inputs: Mapping[int, str]
    """For each input that the model writes, the slot that holds its new rows."""
    checks: Sequence[Check]
    """What fault number i + 1 means."""


@dataclass(frozen=True)
class Tuned:
    """One program, made ready for a provider on this machine."""

    model: bytes
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    op_counts: Mapping[str, int]
    activation_bytes: int
    library: Path | None = None
    """The generated kernels that `model` calls."""
