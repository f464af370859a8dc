"""The immutable snapshot of `Options` that the compiler and the runtime see."""

from dataclasses import dataclass, field
from typing import NamedTuple

from poptorch_like.options.enums import MeanReductionStrategy, OutputMode, ReductionType
from poptorch_like.options.parallel import ParallelSettings
from poptorch_like.options.precision import PrecisionSettings


class Anchor(NamedTuple):
    """A tensor that the user wants to read after each call."""

    short_name: str
    long_name: str
    output_mode: OutputMode
    output_period: int


@dataclass(frozen=True)
class Settings:
    """Validated options, with every default resolved. Equal settings give equal programs."""

    training: bool
    device_iterations: int = 1
    gradient_accumulation: int = 1
    replication_factor: int = 1
    output_mode: OutputMode = OutputMode.All
    output_period: int = 1
    reduction: ReductionType = ReductionType.Mean
    mean_strategy: MeanReductionStrategy = MeanReductionStrategy.Post
    devices: tuple[str, ...] | None = None
    """None leaves the choice to the runtime."""
    source_excludes: tuple[str, ...] = field(default=(), compare=False)
    outputs: tuple[str | int, ...] = field(default=(), compare=False)
    """The parts of the result that are wanted, if not all. The traced graph shows which."""
    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    anchors: tuple[Anchor, ...] = ()
    synthetic_data: bool = False
    module_namescope: bool = True
    records_gradient_norm: bool = False
    sharded_from: int | None = None
    """If processes shard the optimizer's state, the fewest elements of a tensor that they shard."""
    cache_dir: str | None = field(default=None, compare=False)
    profile_dir: str | None = field(default=None, compare=False)
    """None turns profiling off."""
    model_name: str = field(default="inference", compare=False)
    hints: tuple[str, ...] = field(default=(), compare=False)
    """The hints that were set, as in "TensorLocations.numIOTiles"."""

    @property
    def micro_batches(self) -> int:
        """How many micro-batches one update sees."""
        return self.gradient_accumulation * self.replication_factor

    @property
    def micro_batches_per_call(self) -> int:
        """How many micro-batches one call runs."""
        return self.device_iterations * self.micro_batches
