"""The part of `Options` that concerns stages, replica groups and processes."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

from torch import distributed

from poptorch_like.options.enums import CommGroupType
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.group import OptionGroup, checked, positive, require
from poptorch_like.options.log import logger, warn
from poptorch_like.options.strategies import ExecutionStrategy, PipelinedExecution, Strategy

_TIMEOUT = 600.0
_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
_TORCHRUN_VARIABLES = ("WORLD_SIZE", "RANK")

ReplicaGroups = dict[str, tuple[int, CommGroupType]]
"""For each weight that differs between groups of replicas, their size and their type."""


@dataclass(frozen=True)
class ParallelSettings:
    """The snapshot. The process id is left out: all processes run the same programs."""

    strategy: Strategy = field(default_factory=Strategy)
    input_group_size: int = 1
    input_group_type: CommGroupType = CommGroupType.Consecutive
    processes: int = 1
    strict: bool = False
    """Refuse the annotations that PopTorch would."""
    timeout: float = _TIMEOUT
    replica_groups: tuple[tuple[str, int, int], ...] = ()
    """Each weight's name, rows and stride: replica `r` has its row `r // stride % rows`."""

    def input_groups(self, replicas: int) -> list[int]:
        """For each replica, the group whose micro-batch it gets."""
        size = min(self.input_group_size, replicas)
        if self.input_group_type == CommGroupType.Orthogonal:
            return [replica % (replicas // size) for replica in range(replicas)]
        return [replica // size for replica in range(replicas)]

    def note_portability(self, problem: str, fix: str, source: SourceLine | None = None) -> None:
        """Say that PopTorch would reject what runs here. In strict mode, reject it too."""
        if self.strict:
            raise Error(problem, source, fix)
        logger.warning("PopTorch would reject this: %s %s", problem, fix)


class DistributedOptions(OptionGroup):
    """`Options.Distributed`: this process's rank among those that train together."""

    def __init__(self) -> None:
        super().__init__(
            distributed_process_id=0, num_distributed_processes=1, distributed_timeout=_TIMEOUT
        )
        under_torchrun = all(name in os.environ for name in _TORCHRUN_VARIABLES)
        self.setEnvVarNames(*(_TORCHRUN_VARIABLES if under_torchrun else _MPI_VARIABLES))
        self._is_chosen = False
        """Whether the user has set the rank, so that running alone is meant."""

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """This is process `process_id`, counted from 0, of `num_processes`."""
        positive("The number of processes", num_processes)
        require(
            0 <= checked("The process id", process_id, int) < num_processes,
            f"The process id must lie in [0, {num_processes}), got {process_id}",
        )
        self._store(distributed_process_id=process_id, num_distributed_processes=num_processes)
        self._is_chosen = True
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Read the count and the id from these environment variables. Unset means one process."""
        return self.configureProcessId(
            number_in(var_process_id, 0), number_in(var_num_processes, 1)
        )

    def disable(self) -> Self:
        """Run alone."""
        return self.configureProcessId(0, 1)

    def timeout(self, seconds: float) -> Self:
        """Give up on another process after waiting this long for it."""
        require(checked("timeout", seconds, int, float) > 0, f"timeout must be above 0: {seconds}")
        return self._store(distributed_timeout=float(seconds))

    @property
    def processId(self) -> int:
        return int(self.distributed_process_id)

    @property
    def numProcesses(self) -> int:
        return int(self.num_distributed_processes)

    def _warn_if_left_out(self) -> None:
        """Processes that no launcher started, as by `spawn`, have a group but no variables."""
        is_running = distributed.is_available() and distributed.is_initialized()
        size = distributed.get_world_size() if is_running else 1
        if size > 1 and self.numProcesses == 1 and not self._is_chosen:
            warn(
                f"torch.distributed has {size} processes, but this model trains alone. Call "
                "options.Distributed.configureProcessId(rank, size) to train together, or "
                "disable() to train alone; for poptorch.load, do so in edit_opts_fn."
            )


def number_in(variable: str, default: int) -> int:
    """The number that an environment variable holds, if it is set."""
    text = os.environ.get(variable) or str(default)
    require(text.strip().isdigit(), f"The variable {variable} must be a number, got {text!r}")
    return int(text)


class ParallelOptions(OptionGroup):
    """A base of `Options`."""

    def __init__(self, **defaults: Any) -> None:
        super().__init__(
            **defaults,
            execution_strategy=PipelinedExecution(),
            input_group_size=1,
            input_group_type=CommGroupType.Consecutive,
        )
        self.Distributed = DistributedOptions()

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        """Choose how blocks form stages, and how the stages share a call's micro-batches."""
        checked("setExecutionStrategy", strategy, ExecutionStrategy)
        return self._store(execution_strategy=strategy)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Feed each group of this many replicas the same micro-batch."""
        size = positive("input_group_size", input_group_size)
        if checked("input_group_type", input_group_type, CommGroupType) == CommGroupType.All:
            raise ValueError(
                "input_group_type cannot be All: use Consecutive, with replicationFactor as size."
            )
        size = 1 if input_group_type == CommGroupType.NoGrouping else size
        self._groups_of(size)
        return self._store(input_group_size=size, input_group_type=input_group_type)

    @property
    def _input_replicas(self) -> int:
        """How many groups of replicas get a micro-batch of their own."""
        return self._groups_of(self.input_group_size)

    def _groups_of(self, size: int) -> int:
        if self.replication_factor % size:
            raise ValueError(
                f"The input group size {size} does not divide "
                f"replicationFactor({self.replication_factor}). Set the replication factor first."
            )
        return int(self.replication_factor // size)

    def _replica_groups(self) -> ReplicaGroups:
        """Only an executor's own options have any, so that its saved files keep them."""
        return dict(self._values.get("replica_groups", {}))

    def _rows_and_stride(self, name: str, size: int, kind: CommGroupType) -> tuple[int, int]:
        replicas = self.replication_factor * self.Distributed.numProcesses
        if replicas % size:
            raise Error(
                f"{name} has replica groups of {size}, but there are {replicas} replicas.",
                fix="Pass replicaGrouping a number of shards that divides them.",
            )
        return replicas // size, size if kind == CommGroupType.Consecutive else 1

    def _parallel_settings(self) -> ParallelSettings:
        self._groups_of(self.input_group_size)
        return ParallelSettings(
            strategy=self.execution_strategy._snapshot(),
            input_group_size=self.input_group_size,
            input_group_type=self.input_group_type,
            processes=self.Distributed.numProcesses,
            strict=self.strict,
            timeout=self.Distributed.distributed_timeout,
            replica_groups=tuple(
                (name, *self._rows_and_stride(name, *grouping))
                for name, grouping in sorted(self._replica_groups().items())
            ),
        )
