"""Apex's other spelling of `sync_batchnorm`."""

from poptorch_like.apex.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
