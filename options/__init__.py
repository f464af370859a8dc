"""What a user can ask for, as data. This layer imports nothing else of ours."""

from poptorch_like.options.errors import ConfigFileError
from poptorch_like.options.hints import TensorLocationSettings
from poptorch_like.options.options import Options
from poptorch_like.options.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)

__all__ = [
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]
