"""Stages, phases and the four execution strategies, and the frozen form that the compiler sees."""

import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from poptorch_like.options.enums import AutoStage, Liveness
from poptorch_like.options.group import checked, require


class Mode(enum.Enum):
    PIPELINED = "pipelined"
    SHARDED = "sharded"
    SERIAL_PHASES = "serial phased"
    PARALLEL_PHASES = "parallel phased"


class ListedStage(NamedTuple):
    blocks: tuple[str, ...]
    ipu: int | None
    phase: int


class Strategy(NamedTuple):
    """The snapshot of an execution strategy."""

    mode: Mode = Mode.PIPELINED
    auto_stage: AutoStage = AutoStage.SameAsIpu
    stages: tuple[ListedStage, ...] = ()
    """If there are none, `auto_stage` numbers the blocks."""
    liveness: Liveness = Liveness.AlwaysLive

    @property
    def is_phased(self) -> bool:
        return self.mode in (Mode.SERIAL_PHASES, Mode.PARALLEL_PHASES)


def checked_ipu(name: str, ipu: int) -> int:
    require(checked(name, ipu, int) >= 0, f"{name} needs an IPU id of at least 0, got {ipu}")
    return ipu


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        self._blocks = [checked("Stage", block, str) for block in block_ids]
        self._ipu: int | None = None

    @property
    def blocks(self) -> list[str]:
        return list(self._blocks)

    def ipu(self, ipu: int) -> Self:
        """Run on this IPU, whatever the blocks ask for."""
        self._ipu = checked_ipu("Stage.ipu", ipu)
        return self

    def __repr__(self) -> str:
        placed = "" if self._ipu is None else f".ipu({self._ipu})"
        return f"Stage({', '.join(map(repr, self._blocks))}){placed}"


class Phase:
    """Stages whose weights are on their devices at the same time. Block ids make one stage."""

    def __init__(self, *args: Stage | str) -> None:
        self._stages = [arg for arg in args if isinstance(arg, Stage)]
        ids = [arg for arg in args if isinstance(arg, str)]
        require(
            len(args) in (len(self._stages), len(ids)),
            f"A Phase needs either Stages or block ids (strings), got {args!r}",
        )
        if ids:
            self._stages = [Stage(*ids)]

    @property
    def stages(self) -> list[Stage]:
        return list(self._stages)

    def stage(self, idx: int) -> Stage:
        return self._stages[idx]

    def ipus(self, *ipus: int) -> None:
        """Give each stage its IPU."""
        count = len(self._stages)
        require(len(ipus) == count, f"The phase has {count} stages, but got {len(ipus)} IPU ids")
        for stage, ipu in zip(self._stages, ipus, strict=True):
            stage.ipu(ipu)

    def __repr__(self) -> str:
        return f"Phase({', '.join(map(repr, self._stages))})"


class ExecutionStrategy:
    """The base of the strategies."""

    _mode: Mode

    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases = list(phases)
        self._auto_stage = AutoStage.SameAsIpu
        self._liveness = Liveness.AlwaysLive
        counts = Counter(block for _, stage in self._listed() for block in set(stage.blocks))
        repeated = [block for block, count in counts.items() if count > 1]
        require(not repeated, f"A block can be in one stage only, but {repeated} are in several")

    def stage(self, block_id: str) -> Stage:
        """The stage that lists this block."""
        stages = {block: stage for _, stage in self._listed() for block in stage.blocks}
        require(block_id in stages, f"Unknown Block {block_id!r}; the stages list {list(stages)}")
        return stages[block_id]

    def _listed(self) -> Iterator[tuple[int, Stage]]:
        return ((i, stage) for i, phase in enumerate(self._phases) for stage in phase.stages)

    def _snapshot(self) -> Strategy:
        stages = (ListedStage(tuple(s.blocks), s._ipu, phase) for phase, s in self._listed())
        return Strategy(self._mode, self._auto_stage, tuple(stages), self._liveness)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExecutionStrategy) and self._snapshot() == other._snapshot()


def _spread(entry: Any) -> Sequence[Any]:
    return entry if isinstance(entry, list | tuple) else [entry]


class PipelinedExecution(ExecutionStrategy):
    """Stages work on different micro-batches at once.

    Give nothing, one `AutoStage`, or for each stage a `Stage`, a block id or a list of ids.
    """

    _mode = Mode.PIPELINED

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        auto = args[0] if len(args) == 1 and isinstance(args[0], AutoStage) else None
        entries = args if auto is None else ()
        super().__init__(
            [Phase(*(e if isinstance(e, Stage) else Stage(*_spread(e)) for e in entries))]
        )
        self._auto_stage = auto or AutoStage.SameAsIpu

    def __repr__(self) -> str:
        listed = ", ".join(map(repr, self._phases[0].stages))
        return f"{type(self).__name__}({listed or f'AutoStage.{self._auto_stage.name}'})"


class ShardedExecution(PipelinedExecution):
    """Stages run one after another. The arguments are those of `PipelinedExecution`."""

    _mode = Mode.SHARDED


class _PhasedExecution(ExecutionStrategy):
    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage | str]) -> None:
        require(phases, f"{type(self).__name__} needs at least one phase")
        super().__init__([p if isinstance(p, Phase) else Phase(*_spread(p)) for p in phases])

    def phase(self, phase: int) -> Phase:
        count = len(self._phases)
        require(0 <= checked("phase", phase, int) < count, f"No phase {phase}: there are {count}")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """A hint: the last phase's weights stay in place for its backward pass either way."""
        checked("useSeparateBackwardPhase", use, bool)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._phases))})"


class SerialPhasedExecution(_PhasedExecution):
    """Phases run one after another, each with only its own weights on the devices."""

    _mode = Mode.SERIAL_PHASES

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        """Choose where activations wait for the phases that read them."""
        self._liveness = checked("setTensorsLiveness", liveness, Liveness)
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Phases alternate between even and odd IPUs, and the stages of one phase run at once."""

    _mode = Mode.PARALLEL_PHASES

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        """Let activations wait for the backward pass in the host's memory."""
        checked("sendTensorsOffChipAfterFwd", off_chip, bool)
        self._liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self
