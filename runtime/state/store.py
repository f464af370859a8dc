"""Owns the device memory of weights and optimizer state, and keeps it in step with the host."""

import itertools
import os
import weakref
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from poptorch_like import _torch
from poptorch_like._torch import version_of
from poptorch_like._writes import TrackedStorage, WriteCounter, leave_checkpoint_files, same_bytes
from poptorch_like.options.errors import Error
from poptorch_like.runtime.state import lazy_sync


class DeviceBuffer:
    """A host tensor on a device: its own memory if programs can use that, or else a copy."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        self._host_writes = WriteCounter(host)
        self.host = self._host_writes.tensor
        self._owner = weakref.ref(host)
        self._is_far = host.device != device or device_copies_forced()
        self.is_device_copy = self._is_far or not host.is_contiguous() or host.is_conj()
        self.tensor = self.host
        if self.is_device_copy:
            self.tensor = torch.empty(host.shape, dtype=host.dtype, device=device)
        self._agreed: int | None = None
        """The count of the host's writes when the two last agreed."""
        self._is_dirty = False
        """Whether the device copy has writes that the host will get when it is read."""
        self._copy_writes = 0

    def write_count(self) -> int:
        """A number that grows with each write to the memory that programs use."""
        return self._copy_writes if self.is_device_copy else self._host_writes.count()

    def upload(self) -> None:
        if not self._is_dirty:
            lazy_sync.fetch([self._owner()])  # Another device may have newer values.
            count = self._host_writes.count()
            self._copy_writes += 1
            self.tensor.copy_(self.host)
            self._agreed = count

    def upload_if_changed(self) -> None:
        if not self._is_dirty and self._agreed != self._host_writes.count():
            self.upload()

    def download(self) -> None:
        with torch.inference_mode(self.host.is_inference()):
            self.host.copy_(self.tensor)
        self._agreed, self._is_dirty = self._host_writes.count(), False

    def note_write(self) -> None:
        """A program wrote the device copy. The host gets that now, or else when it is read."""
        self._copy_writes += 1
        if self._is_dirty:
            return
        owner = self._owner()
        if owner is not None and self._is_far and not self.host.is_inference():
            note_writes([self.host])
            self._is_dirty = lazy_sync.mark_stale(owner, self.host, self._download_if_dirty)
        if not self._is_dirty:
            self.download()

    def _download_if_dirty(self) -> None:
        if self._is_dirty:
            self.download()


class Replica:
    """Another replica's copy of a buffer. It goes its own way until the host writes the buffer."""

    def __init__(self, source: Tensor) -> None:
        self._source = source.detach()
        with torch.inference_mode(False):
            self.tensor = self._source.clone(memory_format=torch.contiguous_format)
            self._left_by_run = self._source.clone()
        self._version = version_of(self._source)

    def follows(self, source: Tensor) -> bool:
        return _same_memory(self._source, source)

    def move_to(self, source: Tensor) -> None:
        """Follow a clone that has taken the buffer's place."""
        self.refresh(always=False)
        self._source = source.detach()
        self.note_run()

    def refresh(self, *, always: bool) -> None:
        # A `WriteCounter` may count a read, and that must not end this copy's own history.
        is_written = self._version != version_of(self._source)
        if always or is_written or not same_bytes(self._left_by_run, self._source):
            self.tensor.copy_(self._source)

    def note_run(self) -> None:
        """The writes to the buffer so far were a run's, which gave this copy its own."""
        self._left_by_run.copy_(self._source)
        self._version = version_of(self._source)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    with lazy_sync.without_sync():
        first, second = (
            (_torch.storage_id(x), x.storage_offset(), x.dtype, x.shape, x.stride()) for x in (a, b)
        )
    return first == second


def device_copies_forced() -> bool:
    """Lets tests run on the CPU what a GPU does."""
    return os.environ.get("POPTORCH_FORCE_SHADOWS") == "1"


_device_buffers: WeakIdKeyDictionary = WeakIdKeyDictionary()


def device_buffer(host: torch.Tensor, device: torch.device) -> DeviceBuffer:
    """The buffer of `host` on `device`. Every executable gets the same one while any holds it."""
    by_device = _device_buffers.setdefault(host, weakref.WeakValueDictionary())
    found: DeviceBuffer | None = by_device.get(device)
    if found is None or not _same_memory(found.host, host):
        with torch.inference_mode(False):
            found = by_device[device] = DeviceBuffer(host, device)
    return found


def note_writes(tensors: Sequence[Tensor]) -> None:
    """Report writes by address to the write counters, and to autograd for its saved tensors."""
    torch.autograd.graph.increment_version(tensors)
    for tensor in tensors:
        TrackedStorage.of(tensor).writes += 1


def refuse_shared_memory(written: Mapping[str, Tensor], traced_together: Set[str]) -> None:
    """Programs write each slot on its own, so two that overlap would lose each other's updates.

    Those that are `traced_together` get equal values where they overlap.
    """
    with lazy_sync.without_sync():
        spans = sorted(
            (_torch.address(x), x.nbytes if x.is_contiguous() else 1, name)
            for name, x in written.items()
            if x.numel()
        )
    for (start, size, first), (later, _, second) in itertools.pairwise(spans):
        if later < start + size and not {first, second} <= traced_together:
            raise Error(
                f"{first} and {second} are different tensors that share memory, and both change.",
                fix="Tie them by assigning the parameter (b.weight = a.weight), or clone one.",
            )


class BoundState:
    """The weights, moments and private state that one runner's programs are bound to."""

    def __init__(self, hosts: Mapping[str, Tensor], homes: Mapping[str, torch.device]) -> None:
        """A slot without a home stays on the host."""
        self._hosts = hosts
        self.device_buffers = {
            name: device_buffer(hosts[name], home) for name, home in homes.items()
        }
        leave_checkpoint_files(item.host for item in self.device_buffers.values())
        self.tensors = {
            name: self.device_buffers[name].tensor
            if name in homes
            else TrackedStorage.of(host).alias(host)
            for name, host in hosts.items()
        }
        """What the programs read and write."""
        self._copies = {
            name: item for name, item in self.device_buffers.items() if item.is_device_copy
        }
        self._uncopied = [hosts[name] for name in hosts.keys() - self._copies.keys()]
        self._written_copies: list[DeviceBuffer] = []
        self._written_hosts: list[Tensor] = []
        self._written_storages: list[TrackedStorage] = []

    @property
    def only_reads_host_memory(self) -> bool:
        """Whether the programs have no device copy of any state, and write none."""
        return not (self._copies or self._written_hosts)

    def expect_writes(self, slots: Set[str], traced_together: Set[str]) -> list[Tensor]:
        """Record the slots that a call writes. Return the host tensors that it makes stale."""
        written = {name: host for name, host in self._hosts.items() if name in slots}
        refuse_shared_memory(written, traced_together)
        copied = [name for name in written if name in self._copies]
        self._written_copies = [self._copies[name] for name in copied]
        self._written_hosts = [self.tensors[name] for name in written.keys() - copied]
        self._written_storages = [*map(TrackedStorage.of, self._written_hosts)]
        return [written[name] for name in copied]

    def upload(self) -> None:
        for item in self._copies.values():
            item.upload()

    def before_call(self) -> None:
        lazy_sync.fetch(self._uncopied)
        for item in self._copies.values():
            item.upload_if_changed()

    def after_call(self) -> None:
        if self._written_hosts:
            # This is `note_writes`, without its look-ups.
            torch.autograd.graph.increment_version(self._written_hosts)
            for storage in self._written_storages:
                storage.writes += 1
        for item in self._written_copies:
            item.note_write()
