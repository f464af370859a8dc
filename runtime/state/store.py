"""Owns the device memory of weights and optimizer state, and keeps it in step with the host."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterable, Mapping, Set

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from poptorch_like.options.errors import Error
from poptorch_like.runtime.state import lazy_sync

_COMPARED_BYTES = 1 << 14


class DeviceBuffer:
    """A host tensor on a device: its own memory if programs can use that, or else a copy."""

    def __init__(self, host: torch.Tensor, device: torch.device) -> None:
        self.host = host.detach()
        """Shares the memory and the version counter, and does not keep the user's object alive."""
        self._owner = weakref.ref(host)
        self._is_far = host.device != device or device_copies_forced()
        self.is_device_copy = self._is_far or not host.is_contiguous()
        self.tensor = self.host
        if self.is_device_copy:
            self.tensor = torch.empty(host.shape, dtype=host.dtype, device=device)
        self._seen: object = None
        """The host's version stamp when the two last agreed."""
        is_small = host.is_cpu and host.is_contiguous() and 0 < host.nbytes <= _COMPARED_BYTES
        self._is_compared = is_small and not isinstance(host, torch.nn.Parameter)
        self._is_dirty = False
        """Whether the device copy has writes that the host will get when it is read."""
        self.writes = 0
        """Counts the writes to the device copy."""

    def upload(self) -> None:
        if not self._is_dirty:
            lazy_sync.fetch([self._owner()])  # Another device may have newer values.
            self.writes += 1
            self.tensor.copy_(self.host)
            self._seen = self._stamp()

    def upload_if_changed(self) -> None:
        if self._is_dirty:
            return
        if self._seen != self._stamp() or self.host.is_inference():
            self.upload()

    def _stamp(self) -> object:
        """Batch norm does not count its writes to its statistics, so small buffers are compared."""
        host = self.host
        content = ctypes.string_at(host.data_ptr(), host.nbytes) if self._is_compared else None
        return version_of(host), content

    def download(self) -> None:
        self.host.copy_(self.tensor)
        self._seen, self._is_dirty = self._stamp(), False

    def note_write(self) -> None:
        """A program wrote the device copy. The host gets that now, or else when it is read."""
        self.writes += 1
        if self._is_dirty:
            return
        owner = self._owner()
        if owner is None or not self._is_far or owner.is_inference():
            return self.download()
        note_writes([self.host])
        self._is_dirty = lazy_sync.mark_stale(owner, self.download, len(_device_buffers[owner]))
        if not self._is_dirty:
            self.download()


class Replica:
    """Another replica's copy of a buffer. It goes its own way until the host writes the buffer."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source.detach()
        with torch.inference_mode(False):
            self.tensor = self._source.clone(memory_format=torch.contiguous_format)
        self.note_run()

    def follows(self, source: torch.Tensor) -> bool:
        return _same_memory(self._source, source)

    def refresh(self, *, always: bool) -> None:
        if always or self._version != version_of(self._source):
            self.tensor.copy_(self._source)

    def note_run(self) -> None:
        """The writes to the buffer so far were a run's, which gave this copy its own."""
        self._version = version_of(self._source)


def _same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    with lazy_sync.without_sync():
        return a.device == b.device and a.dtype == b.dtype and a.is_set_to(b)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor, except those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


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


def note_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Tell autograd of a program's writes, so that it refuses a graph saved before them."""
    torch.autograd.graph.increment_version(tensors)


def _note_fused_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """torch's fused optimizers, unlike its others, do not count their writes."""
    groups = (group for group in optimizer.param_groups if group.get("fused"))
    note_writes([x for group in groups for x in group["params"] if x in _device_buffers])


register_optimizer_step_post_hook(_note_fused_step)


def refuse_shared_memory(written: Mapping[str, Tensor]) -> None:
    """Programs write each slot on its own, so two that overlap would lose each other's updates."""
    with lazy_sync.without_sync():
        spans = sorted(
            (x.data_ptr(), x.nbytes if x.is_contiguous() else 1, name)
            for name, x in written.items()
            if x.numel()
        )
    for (start, size, first), (later, _, second) in itertools.pairwise(spans):
        if later < start + size:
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
        self.tensors = {
            name: self.device_buffers[name].tensor if name in homes else host.detach()
            for name, host in hosts.items()
        }
        """What the programs read and write."""
        self._copies = {
            name: item for name, item in self.device_buffers.items() if item.is_device_copy
        }
        self._uncopied = [hosts[name] for name in hosts.keys() - self._copies.keys()]
        self._written_copies: list[DeviceBuffer] = []
        self._written_hosts: list[Tensor] = []

    @property
    def needs_no_care(self) -> bool:
        """Whether the programs only read the host's own memory."""
        return not (self._copies or self._written_hosts)

    def expect_writes(self, slots: Set[str]) -> list[Tensor]:
        """Record the slots that a call writes. Return the host tensors that it makes stale."""
        written = {name: host for name, host in self._hosts.items() if name in slots}
        refuse_shared_memory(written)
        copied = [name for name in written if name in self._copies]
        self._written_copies = [self._copies[name] for name in copied]
        self._written_hosts = [self.tensors[name] for name in written.keys() - copied]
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
            note_writes(self._written_hosts)
        for item in self._written_copies:
            item.note_write()
