"""The immutable snapshot of `Options` that the compiler and the runtime see."""

from dataclasses import dataclass, field

from poptorch_like.options.enums import MeanReductionStrategy, OutputMode, ReductionType
from poptorch_like.options.parallel import ParallelSettings
from poptorch_like.options.precision import PrecisionSettings


@dataclass(frozen=True)
class Settings:
    """Validated options, with every default resolved."""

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
    source_excludes: tuple[str, ...] = ()
    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    cache_dir: str | None = None

    @property
    def micro_batches(self) -> int:
        """How many micro-batches one update sees."""
        return self.gradient_accumulation * self.replication_factor

    @property
    def pieces(self) -> int:
        """How many micro-batches one call runs."""
        return self.device_iterations * self.micro_batches
