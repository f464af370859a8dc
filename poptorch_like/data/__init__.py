"""Data loading: batches of the size that one call takes, fetched while the step runs."""

from poptorch_like.data.accessor import AsynchronousDataAccessor
from poptorch_like.data.loader import DataLoader

__all__ = ["AsynchronousDataAccessor", "DataLoader"]
