"""What the compiler hands to the runtime: programs, a table of slots, and a schedule."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poptorch_like.compiler.names import FAULT, POSITION
from poptorch_like.ops.ir import Graph, TensorType
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.size import hint, map_sizes
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.registry import Check

__all__ = [
    "FAULT",
    "NEXT",
    "POSITION",
    "Check",
    "Executable",
    "OptimizedProgram",
    "Role",
    "Slot",
    "SlotRef",
    "Task",
]

HOST = -1
"""As a slot's device: it waits in the host's memory, and is copied in for each task."""
ALL_REDUCE = "all_reduce"
"""The host step that reduces the gradients over all processes."""
ALL_GATHER = "all_gather"
"""The host step that gives each process the others' parts of the weights, if state is sharded."""
SUM_SHARDS = "sum_shards"
"""The host step that adds up the processes' sums over their shards."""
OPTIMIZER_STEP = "optimizer_step"
"""The host step that calls the optimizer's own `step()`, after an update that only prepares it."""
GRADIENT_HOOKS = "gradient_hooks"
"""The host step that runs post-accumulate-grad hooks, after each micro-batch."""
PREPACK, PREPACKED = "prepack", "prepacked/"
"""The program that works on weights alone, and how the names of its outputs start."""
JOINT, FORWARD, BACKWARD = "joint", "forward", "backward"
"""The programs of a region of `torch.compile`, whole and split. Inference has `FORWARD` alone."""
PROCESS = "process"
"""The slot that holds this process's number."""


class Role(enum.Enum):
    """Who owns a slot's memory, and how long its content lasts."""

    WEIGHT = "weights"
    """A parameter or a buffer of the model."""
    MOMENT = "optimizer state"
    HYPER = "hyperparameters"
    """A float64 number that the host sets and the programs read."""
    PRIVATE = "executor state"
    """Lasts between calls and belongs to the executor: the random state, a replica's buffers."""
    PREPACKED = "prepacked weights"
    """Follows from weights alone. Only the runtime adds such slots."""
    INPUT = "inputs"
    OUTPUT = "outputs"
    SCRATCH = "scratch"
    """Means nothing between updates: gradients, and the working copies of buffers."""


class SlotKind(enum.Enum):
    """What a slot holds, where a pass has to tell it from others of its role."""

    OTHER = enum.auto()
    GRADIENT = enum.auto()
    """The accumulated gradient of a weight."""
    SPARSE_GRADIENT = enum.auto()
    """The rows of a weight's gradient that one micro-batch has."""
    ACTIVATION = enum.auto()
    """A value that one program of a micro-batch hands to a later one."""
    MASTER = enum.auto()
    """The float32 master of a half weight."""


class TaskKind(enum.Enum):
    COMPUTE = enum.auto()
    """A program that writes no lasting state, such as a micro-batch's."""
    UPDATE = enum.auto()
    """The update program, or a part of it. Under the fault flag it writes the old values."""
    HOST_STEP = enum.auto()


class Slot(NamedTuple):
    """A named tensor that programs read or write."""

    role: Role
    type: TensorType
    rows: int = 1
    """Inputs and outputs have a row of `type` for each micro-batch that is kept apart."""
    copy_of: str | None = None
    """The slot whose value this one starts with."""
    device: int = 0
    """Where it lives. A task on another device works on a copy."""
    kind: SlotKind = SlotKind.OTHER
    weight: str | None = None
    """The name of the weight that this is, or whose gradient or optimizer state it is."""


class SlotRef(NamedTuple):
    slot: str
    row: int = 0


class Task(NamedTuple):
    """One run of one program or host step."""

    program: str
    device: int
    slot_refs: Mapping[str, SlotRef]
    """Where the program's ports are, if not in row 0 of the slot of their own name."""
    after: tuple[int, ...] = ()
    """The earlier tasks, on other devices, that it waits for. Each device runs its own in order."""
    commit: int = 0
    """Tasks with the same number above 0 write one update: once any has begun, all must run."""
    kind: TaskKind = TaskKind.COMPUTE


class HostStep(NamedTuple):
    """Work that Python does, by a callable that gets these slots' tensors by name."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class PlacedStage(NamedTuple):
    """Stages that share their programs: one, or neighbours on the same device."""

    name: str
    blocks: tuple[str, ...]
    ipus: tuple[int, ...]
    programs: tuple[str, ...]


class Processes(NamedTuple):
    """The terms on which processes train together."""

    size: int
    timeout: float
    averages: bool
    signature: int
    """Equal for processes whose weights, optimizer and schedule agree."""


def shard_shape(elements: int, processes: int) -> tuple[int, int]:
    """The number and the width of each process's rows of a sharded tensor.

    The processes take runs of rows, and the last row is repeated if they do not come out even.
    """
    width = math.gcd(elements, 16) if elements % processes else elements // processes
    return math.ceil(elements // width / processes), width


class Result(NamedTuple):
    """How an output slot becomes a returned tensor."""

    slot: str
    micro_batches: int
    """The first `micro_batches` rows are concatenated."""
    summed: bool = False
    """Whether all rows are first added up, row i into row i mod `micro_batches`."""


class Anchored(NamedTuple):
    """How a slot becomes an anchored tensor."""

    result: Result
    updates: tuple[int, ...] = ()
    """If the slot stacks the results of several updates, the one that each row stands for."""


class PrintFormat(NamedTuple):
    """As `ipu_print_tensor` takes them."""

    summarise_threshold: int
    edge_items: int
    max_line_width: int
    digits: int
    float_format: str
    separator: str
    open_bracket: str
    close_bracket: str


class Print(NamedTuple):
    """A slot that is printed for each micro-batch in which all `conditions` slots are true."""

    slot: str
    title: str
    layout: PrintFormat
    conditions: tuple[str, ...] = ()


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
    stages: Sequence[PlacedStage] = ()
    """Empty for a model without blocks."""
    host_steps: Mapping[str, HostStep] = field(default_factory=dict)
    processes: Processes | None = None
    tensor_names: Sequence[str] = ()
    anchors: Mapping[str, Anchored] = field(default_factory=dict)
    """By short name."""
    prints: Sequence[Print] = ()
    variables: Variables | None = None
    """Those of its symbolic sizes, if it has any."""

    def slots_of(self, kind: SlotKind) -> set[str]:
        return {name for name, slot in self.slots.items() if slot.kind is kind}


LAUNCH_DOMAIN = "poptorch_like.cuda"
LAUNCH = f"{LAUNCH_DOMAIN}::Launch"
"""The custom op on CUDA. Its attribute `number` picks one of `OptimizedProgram.launches`."""


class KernelLaunch(NamedTuple):
    """One launch of a CUDA kernel on a one-dimensional grid.

    The kernel has one parameter, a struct of 8-byte words: the `pointers`, and then the `sizes`.
    It relies on each of the node's inputs and outputs starting at a multiple of 16 bytes.
    """

    kernel: str
    blocks: int
    threads: int
    pointers: tuple[tuple[int, int], ...]
    """A buffer, counted through the node's inputs and then its outputs, and bytes to add."""
    sizes: tuple[int, ...]
    outputs: tuple[TensorType, ...]
    bytes_moved: int = 0
    """What it reads from global memory, counting each element once, and what it writes."""


class StridedView(NamedTuple):
    """A tensor within a buffer of a library call. The offset and the strides count elements."""

    buffer: int
    """Counted through the call's inputs and then its outputs."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class LibraryCall(NamedTuple):
    """One call of cuDNN. Its last output is its workspace, which nothing reads."""

    op: str
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    attrs: Mapping[str, bool | int | float | str | tuple[int, ...]]
    views: Mapping[str, StridedView] = {}
    """The tensors that it reads and writes, by name."""


@dataclass(frozen=True)
class OptimizedProgram:
    """One program, made ready for a provider on this machine."""

    model: bytes
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    op_counts: Mapping[str, int]
    activation_bytes: int
    """The most that its own tensors hold at once. With symbolic sizes it is one too."""
    library: bytes | None = None
    """The shared library of the generated kernels that `model` calls."""
    launches: Sequence[KernelLaunch | LibraryCall] = ()
    """What the `LAUNCH` nodes of `model` do."""
    cubins: Mapping[str, bytes] = field(default_factory=dict)
    """For each kernel that `launches` name, device code that holds it."""
    profile: str = ""
    """Where a session writes its profile: the start of the file's path."""
    spins: bool = False
    """Whether its threads stay awake for a moment after a run, since no other session follows."""
    float32_ops: frozenset[str] = frozenset()
    """The ops that have float32 results. TF32 concerns these alone."""
    size_inputs: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    """Further inputs of int64, and the symbolic size or the tuple of them that each must hold."""
    owns_memory: bool = False
    """Whether its activations lie outside the device's pool, where nothing can take their room."""
    runs_seldom: bool = False
    """Whether it runs only when weights change, so that its session should keep no memory."""
    is_fallback: bool = False
    """Whether it was meant to have generated kernels, which could not be built."""

    @property
    def varies(self) -> bool:
        """Whether it depends on symbolic sizes."""
        parts = (*self.inputs.values(), *self.outputs.values(), *self.launches)
        return bool(self.size_inputs) or map_sizes(hint, parts) is not parts
