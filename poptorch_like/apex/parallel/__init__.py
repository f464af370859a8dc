"""Apex's data parallelism, on `torch.distributed`."""

from poptorch_like.apex.parallel.distributed import DistributedDataParallel, Reducer
from poptorch_like.apex.parallel.LARC import LARC
from poptorch_like.apex.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]

# The class hides its module, and programs write `parallel.LARC.LARC`.
LARC.LARC = LARC
