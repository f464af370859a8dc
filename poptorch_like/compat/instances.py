"""The processes of a job, which PopDist calls instances, and the group that joins them."""

import os
import weakref

import torch
import torch.distributed as dist

from poptorch_like.options.errors import Error
from poptorch_like.options.parallel import DistributedOptions, number_in

_host_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]"
_host_groups = weakref.WeakKeyDictionary()
"""For a default group that takes no tensors on the host, as NCCL's, one that does."""


def _is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def index() -> int:
    """This process's number among all."""
    return dist.get_rank() if _is_started() else DistributedOptions().processId


def count() -> int:
    """The number of processes."""
    return dist.get_world_size() if _is_started() else DistributedOptions().numProcesses


def local_index() -> int:
    """This process's number among those of its host."""
    return number_in("LOCAL_RANK", index())


def local_count() -> int:
    """The number of processes on this host."""
    return number_in("LOCAL_WORLD_SIZE", count())


def connect() -> "dist.ProcessGroup | None":
    """A group of all processes for tensors on the host, or None if this process is alone.

    It starts the default group, in which executors train too.
    """
    if count() == 1:
        return None
    if not _is_started():
        if "MASTER_ADDR" not in os.environ:
            raise Error(
                f"This is one of {count()} processes, but it has no way to reach the others.",
                fix="Start them with `poptorch-like run --num-instances`, or with torchrun.",
            )
        # By default NCCL's watchdog would end the process before an executor can report the error.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    world = dist.group.WORLD
    assert world is not None
    if "cpu:" in dist.get_backend_config():
        return world
    if world not in _host_groups:
        _host_groups[world] = dist.new_group(backend="gloo")
    return _host_groups[world]


def barrier() -> None:
    """Wait for all processes."""
    if group := connect():
        # `dist.barrier` would choose a GPU.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
