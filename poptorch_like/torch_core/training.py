"""Helpers of a training loop: its processes, its metrics and its checkpoints."""

import collections
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from poptorch_like.compat import instances
from poptorch_like.options.parallel import number_in
from poptorch_like.runtime.archive import overwriting


def num_distrib() -> int:
    """The number of processes that `torchrun` has started. Without it, 0."""
    return number_in("WORLD_SIZE", 0)


def rank_distrib() -> int:
    """This process's number among them."""
    return number_in("RANK", 0)


def distrib_barrier() -> None:
    """Wait for the other processes, if there are any."""
    instances.barrier()


def add_metrics(last_metrics: Any, mets: Any) -> dict[str, list[Any]]:
    """What a callback returns to append `mets`. Each argument is one metric, several or None."""
    return {"last_metrics": _listed(last_metrics) + _listed(mets)}


def _listed(metrics: Any) -> list[Any]:
    is_several = isinstance(metrics, Iterable) and getattr(metrics, "ndim", 1) > 0
    if is_several and not isinstance(metrics, str):
        return list(metrics)
    return [] if metrics is None else [metrics]


def remove_module_load(state_dict: Mapping[str, Tensor]) -> collections.OrderedDict[str, Tensor]:
    """The state dict without the `module.` that a data-parallel wrapper puts before each key."""
    return collections.OrderedDict((k.removeprefix("module."), v) for k, v in state_dict.items())


def try_save(
    state: Any,
    path: str | os.PathLike[str] | None = None,
    file: str | os.PathLike[str] | IO[bytes] | None = None,
) -> None:
    """`torch.save` to `file`: a stream, or a name within the folder `path`."""
    if file is None:
        raise ValueError("try_save needs a file: a name within path, or a binary stream.")
    if not isinstance(file, str | os.PathLike):
        torch.save(state, file)
        return
    with overwriting(Path(path or "", file)) as stream:
        torch.save(state, stream)
