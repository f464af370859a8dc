"""The one owner of each weight's and moment's device memory, found by the host tensor."""

import os
import weakref
from collections.abc import Iterable

import torch
from torch.utils.weak import WeakIdKeyDictionary


class Resident:
    """A host tensor's place on a device: its own memory if programs can use that, else a shadow."""

    def __init__(self, host: torch.Tensor, device: torch.device) -> None:
        self.host = host.detach()
        """Shares the memory and the version counter, and does not keep the user's object alive."""
        usable = host.device == device and host.is_contiguous() and not _shadows_forced()
        self.shadowed = not usable
        self.tensor = self.host
        if self.shadowed:
            self.tensor = torch.empty(host.shape, dtype=host.dtype, device=device)
        self._version: int | None = None
        """The host's version when the two last agreed."""

    def upload(self) -> None:
        self.tensor.copy_(self.host)
        self._version = version_of(self.host)

    def upload_if_changed(self) -> None:
        if self._version != version_of(self.host) or self.host.is_inference():
            self.upload()

    def download(self) -> None:
        self.host.copy_(self.tensor)
        self._version = version_of(self.host)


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
    return a.device == b.device and a.dtype == b.dtype and a.is_set_to(b)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor, except those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def _shadows_forced() -> bool:
    """Lets tests run on the CPU what a GPU does."""
    return os.environ.get("POPTORCH_FORCE_SHADOWS") == "1"


_residents: WeakIdKeyDictionary = WeakIdKeyDictionary()


def resident(host: torch.Tensor, device: torch.device) -> Resident:
    """The place of `host` on `device`. Every executable gets the same one while any holds it."""
    places = _residents.setdefault(host, weakref.WeakValueDictionary())
    found: Resident | None = places.get(device)
    if found is None or not _same_memory(found.host, host):
        with torch.inference_mode(False):
            found = places[device] = Resident(host, device)
    return found


def note_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Tell autograd of a program's writes, so that it refuses a graph saved before them."""
    torch.autograd.graph.increment_version(tensors)
