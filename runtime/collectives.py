"""Training in several processes: equal weights at the start, and one reduction for each update."""

import contextlib
import datetime
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from poptorch_like.compiler.executable import FAULT, Processes, shard_shape
from poptorch_like.options.errors import Error
from poptorch_like.runtime import shards
from poptorch_like.runtime.devices.device import Device

_BUCKET_BYTES = 32 << 20
_SPIN_SECONDS = 0.1
_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")


class Peers:
    """The default group of `torch.distributed`, with a time limit on every wait."""

    def __init__(self, processes: Processes, device: Device, remote_fault: int) -> None:
        """`remote_fault` is the fault number that stands for one in another process."""
        self._processes, self._device, self._remote_fault = processes, device, remote_fault
        self._timeout = datetime.timedelta(seconds=processes.timeout)
        self._buckets: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._shards: dict[str, shards.Shard] = {}

    def join(self, state: Mapping[str, Tensor]) -> int:
        """Copy process 0's values into the state that is new. Returns this process's number."""
        self._start_group()
        found = {slot: shards.shard_of(state[slot]) for slot in sorted(state)}
        wholes = {slot: shard.whole if shard else state[slot] for slot, shard in found.items()}
        # One process may recompile alone, and must not wait for a broadcast then.
        fresh = [x for x in wholes.values() if x is not None and x not in shards.agreed]
        if fresh:
            self._agree(1 + sum(tensor.nbytes for tensor in fresh), 0)
            # Nothing is written until all has arrived.
            received = [self._from_first(tensor) for tensor in fresh]
            for tensor, value in zip(fresh, received, strict=True):
                if dist.get_rank():
                    tensor.detach().copy_(value)
                shards.agreed[tensor] = True
        self._shards = {slot: shard for slot, shard in found.items() if shard}
        for slot, shard in self._shards.items():
            if shard.whole is not None:
                shards.fill(state[slot], shard.whole, dist.get_rank())
        return dist.get_rank()

    def all_reduce(self, tensors: Mapping[str, Tensor]) -> None:
        """Reduce the gradients in place. A fault in any process stops the update in all."""
        fault = tensors[FAULT]
        if self._agree(0, int(fault)):
            fault.fill_(int(fault) or self._remote_fault)
            return
        if not self._buckets:
            gradients = {slot: tensor for slot, tensor in tensors.items() if slot != FAULT}
            self._buckets = list(_buckets(gradients, self._device.memory))
        pending = []
        with self._waiting():
            for flat, views in self._buckets:
                for slot, view in views.items():
                    view.copy_(tensors[slot])
                pending.append(self._reduce(flat, dist.ReduceOp.SUM))
            for work in pending:
                self._wait(work)
        for flat, views in self._buckets:
            if self._processes.averages:
                flat /= self._processes.size
            for slot, view in views.items():
                tensors[slot].copy_(view)

    def sum_shards(self, tensors: Mapping[str, Tensor]) -> None:
        """Add up each of these numbers over the processes."""
        memory = self._device.memory
        sums = torch.cat([x.flatten().to(memory, torch.float64) for x in tensors.values()])
        with self._waiting():
            self._wait(self._reduce(sums, dist.ReduceOp.SUM))
        for tensor, total in zip(tensors.values(), sums, strict=True):
            tensor.fill_(total)

    def all_gather(self, tensors: Mapping[str, Tensor]) -> None:
        """After an update of shards, give every process the others' parts of the other tensors."""
        size = self._processes.size
        wholes = [tensor for slot, tensor in tensors.items() if slot not in self._shards]
        with self._waiting(stands="The weights may hold a part of the last update."):
            updated = ((shard, tensors[slot]) for slot, shard in self._shards.items())
            shards.note_update(updated, self._timeout)
            for bucket in _runs_of(wholes):
                for process in range(size):
                    self._share([_part(tensor, process, size) for tensor in bucket], process)

    def _share(self, parts: Sequence[Tensor], process: int) -> None:
        """Give these bytes the values that they have in `process`."""
        flat = torch.cat([part.to(self._device.memory) for part in parts])
        self._broadcast(flat, process)
        if process != dist.get_rank():
            for part, value in zip(parts, flat.split([*map(len, parts)]), strict=True):
                part.copy_(value)

    def _start_group(self) -> None:
        size = self._processes.size
        if not dist.is_initialized() and all(name in os.environ for name in _LAUNCH_VARIABLES):
            with self._waiting():
                self._device.engine.start_process_group(self._timeout)
        found = dist.get_world_size() if dist.is_initialized() else None
        if found != size:
            group = f"its group has {found}" if found else "it has no process group"
            raise Error(
                f"Training in {size} processes needs torch.distributed, but {group}.",
                fix="Start the script with torchrun, or call torch.distributed.init_process_group. "
                "To train alone, call options.Distributed.disable().",
            )

    def _agree(self, purpose: int, fault: int) -> bool:
        """Check that all processes have one model and `purpose`, and tell if any has a fault."""
        mine = self._processes.signature + purpose
        header = torch.tensor([mine, -mine, fault], device=self._device.memory)
        with self._waiting(), shards.needing_all():
            self._wait(self._reduce(header, dist.ReduceOp.MAX))
        highest, lowest, any_fault = header.tolist()
        if highest != -lowest:
            raise Error(
                "The processes disagree on the model: its weights' names, shapes or dtypes, the "
                "optimizer, or the accumulation or replica count differ.",
                fix="Build the same in every process. The model stands at its last whole update.",
            )
        return bool(any_fault)

    def _reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType) -> dist.Work:
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp(op), self._timeout
        return _world().allreduce([tensor], options)

    def _from_first(self, tensor: Tensor) -> Tensor:
        value = tensor.detach().to(self._device.memory, copy=True).contiguous()
        with self._waiting():
            self._broadcast(value.view(-1).view(torch.uint8), 0)
        return value

    def _broadcast(self, tensor: Tensor, process: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = process, self._timeout
        self._wait(_world().broadcast([tensor], options))

    def _wait(self, work: dist.Work) -> None:
        """Without a limit, NCCL's `wait` only orders streams, and the host would hang later."""
        if self._device.engine.is_queued:
            # With one, it sleeps a millisecond at a time, which is long for a step.
            deadline = time.perf_counter() + _SPIN_SECONDS
            while not work.is_completed() and time.perf_counter() < deadline:
                pass
        work.wait(self._timeout)

    @contextlib.contextmanager
    def _waiting(
        self, stands: str = "The model stands at its last whole update."
    ) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise Error(
                f"Another process died or gave no answer in {self._processes.timeout:g} s: {error}",
                fix=f"{stands} Every process must make the same number of calls; "
                "options.Distributed.timeout(seconds) sets the limit.",
            ) from error


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _part(tensor: Tensor, process: int, processes: int) -> Tensor:
    """The bytes of a contiguous tensor that this process updates."""
    count, width = shard_shape(tensor.numel(), processes)
    rows = tensor.view(-1, width)[process * count : (process + 1) * count]
    return rows.flatten().view(torch.uint8)


def _runs_of(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors in order, about a bucket's bytes at a time."""
    starts = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=0)
    numbered = zip(starts, tensors, strict=False)
    for _, run in itertools.groupby(numbered, key=lambda item: item[0] // _BUCKET_BYTES):
        yield [tensor for _, tensor in run]


def _buckets(
    tensors: Mapping[str, Tensor], memory: torch.device
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Flat buffers of at least float32, each with its views by slot."""
    groups: dict[tuple[torch.dtype, int], list[str]] = {}
    total = 0
    for slot, tensor in tensors.items():
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        groups.setdefault((dtype, total // _BUCKET_BYTES), []).append(slot)
        total += tensor.nbytes
    for (dtype, _), slots in groups.items():
        sizes = [tensors[slot].numel() for slot in slots]
        flat = torch.empty(sum(sizes), dtype=dtype, device=memory)
        parts = zip(slots, flat.split(sizes), strict=True)
        yield flat, {slot: part.view(tensors[slot].shape) for slot, part in parts}
