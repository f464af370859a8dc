"""PopTorch's private names on which Graphcore's libraries and applications rely.

Importing this adds those of `Options`, `DataLoader` and `torch.ops.poptorch`. The modules here
have the names of PopTorch's own.
"""

from operator import attrgetter

from poptorch_like.compat.private import operators  # noqa: F401
from poptorch_like.data import DataLoader
from poptorch_like.options import Options

MODULES = ("_impl", "_poplar_executor", "_utils")

Options._popart = property(attrgetter("_Popart"))  # type: ignore[attr-defined]
Options._execution_strategy = property(  # type: ignore[attr-defined]
    attrgetter("execution_strategy"), Options.setExecutionStrategy
)
DataLoader._combined_batch_size = DataLoader.combinedBatchSize  # type: ignore[attr-defined]
