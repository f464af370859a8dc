"""The parts of an optimizer's state that this process holds, and the way back to the whole.

Scripts save a checkpoint in one process, while the others wait at a barrier, start their next
step or end. So no collective could gather the state: threads in each process serve its parts.
"""

import contextlib
import datetime
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from poptorch_like.options.errors import Error

_REQUEST, _REPLY = 0, 1
"""The tags of the messages."""
_FAREWELL = -1
_FOREVER = datetime.timedelta(days=3650)


@dataclass(eq=False)
class Shard:
    """What is known of a tensor that is one process's rows of a larger one."""

    like: Tensor
    """The whole tensor, on the meta device."""
    device: torch.device
    whole: Tensor | None
    """Its values, until an update has changed the shard."""
    number: int = 0
    """The same in every process, and another one after each update."""


_shards: WeakIdKeyDictionary = WeakIdKeyDictionary()
_server: "_Server | None" = None
agreed: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""The state that all processes have had the same values of."""


def shard_of(tensor: object) -> Shard | None:
    return _shards.get(tensor) if isinstance(tensor, Tensor) else None


def new_shard(whole: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Room for this process's rows. `fill` copies them once the processes agree on `whole`."""
    with torch.inference_mode(False):
        tensor = torch.zeros(shape, dtype=dtype, device=whole.device)
        _shards[tensor] = Shard(torch.empty_like(whole, device="meta"), whole.device, whole)
    return tensor


def fill(tensor: Tensor, whole: Tensor, process: int) -> None:
    rows = _flat(whole).view(-1, tensor.shape[1])
    indices = torch.arange(len(tensor), device=rows.device) + process * len(tensor)
    tensor.copy_(rows[indices.clamp(max=len(rows) - 1)])


def whole_of(tensor: Tensor) -> Tensor:
    """`tensor`, or if it is a shard the whole, for which the other processes are asked."""
    if (shard := shard_of(tensor)) is None:
        return tensor
    if shard.whole is not None:
        return shard.whole
    assert _server is not None
    with torch.inference_mode(False):
        whole = torch.empty_like(shard.like, device=shard.device)
        reals = torch.view_as_real(whole) if whole.is_complex() else whole
        reals.copy_(_server.fetch(shard.number).flatten()[: reals.numel()].view(reals.shape))
    agreed[whole] = True
    return whole


def note_update(updated: Iterable[tuple[Shard, Tensor]], timeout: datetime.timedelta) -> None:
    """Serve these shards from the tensors that an update has written. All processes must call."""
    global _server
    _server = _server or _Server(timeout)
    _server.hold(updated)


def needing_all() -> contextlib.AbstractContextManager[None]:
    """Inside, this process waits for all others, so one that has ended must not wait for it."""
    return _server.releasing() if _server else contextlib.nullcontext()


def _flat(whole: Tensor) -> Tensor:
    return (torch.view_as_real(whole) if whole.is_complex() else whole).detach().flatten()


class _Server:
    """Has a thread for each other process, and a group that outlasts the default one."""

    def __init__(self, timeout: datetime.timedelta) -> None:
        assert dist.group.WORLD is not None
        self._rank, self._size, self._timeout = dist.get_rank(), dist.get_world_size(), timeout
        store = dist.PrefixStore("poptorch_like.shards", dist.group.WORLD.get_group_store())
        self._group: Any = dist.ProcessGroupGloo(store, self._rank, self._size, timeout)
        self._held: dict[int, tuple[weakref.ref[Shard], Tensor]] = {}
        self._count = 0
        self._needs_all = self._has_left = False
        self._ended: set[int] = set()
        self._threads = {
            peer: threading.Thread(target=self._serve, args=[peer], daemon=True)
            for peer in range(self._size)
            if peer != self._rank
        }
        for thread in (
            *self._threads.values(),
            threading.Thread(target=self._linger, daemon=False),
        ):
            thread.start()

    def hold(self, updated: Iterable[tuple[Shard, Tensor]]) -> None:
        held = dict(self._held)
        for shard, tensor in updated:
            held.pop(shard.number, None)
            self._count += 1
            shard.number, shard.whole = self._count, None
            held[shard.number] = weakref.ref(shard), tensor
        # A process that is slower than this one has asked by now for what has been replaced here.
        self._held = {number: entry for number, entry in held.items() if entry[0]()}

    def fetch(self, number: int) -> Tensor:
        """All processes' parts of this shard, stacked."""
        own = self._held[number][1]
        parts = torch.empty((self._size, *own.shape), dtype=own.dtype, device="cpu")
        parts[self._rank] = own
        try:
            if self._has_left:
                raise RuntimeError("the processes have ended their training")
            for peer in self._threads:
                self._send(_message(number), peer, _REQUEST)
                if not self._receive(_message(), peer, _REPLY, self._timeout):
                    raise RuntimeError(f"process {peer} has dropped or replaced its own")
                self._receive(parts[peer].view(torch.uint8), peer, _REPLY, self._timeout)
        except RuntimeError as error:
            raise Error(
                f"The optimizer's state is sharded, and a part is out of reach: {error}",
                fix="Go on from the last checkpoint. The weights in this process are whole.",
            ) from error
        return parts

    @contextlib.contextmanager
    def releasing(self) -> Iterator[None]:
        self._needs_all = True
        try:
            if self._ended:
                self._leave()
            yield
        finally:
            self._needs_all = False

    def _serve(self, peer: int) -> None:
        with contextlib.suppress(RuntimeError):  # The peer has died.
            while (number := int(self._receive(_message(), peer, _REQUEST, _FOREVER))) != _FAREWELL:
                entry = self._held.get(number)
                self._send(_message(entry is not None), peer, _REPLY)
                if entry:
                    self._send(entry[1].cpu().view(torch.uint8), peer, _REPLY)
        self._ended.add(peer)
        if self._needs_all:
            self._leave()

    def _linger(self) -> None:
        """Keep a process whose script has ended until the others can need it no longer."""
        threading.main_thread().join()
        self._leave()
        has_failed = hasattr(sys, "last_value")
        deadline = time.monotonic() + (0 if has_failed else self._timeout.total_seconds())
        for thread in self._threads.values():
            thread.join(deadline - time.monotonic())

    def _leave(self) -> None:
        """Tell the others that this process will ask for nothing more."""
        has_left, self._has_left = self._has_left, True
        for peer in () if has_left else self._threads:
            with contextlib.suppress(RuntimeError):
                self._send(_message(_FAREWELL), peer, _REQUEST)

    def _send(self, tensor: Tensor, peer: int, tag: int) -> None:
        self._group.send([tensor], peer, tag).wait(self._timeout)

    def _receive(self, tensor: Tensor, peer: int, tag: int, limit: datetime.timedelta) -> Tensor:
        self._group.recv([tensor], peer, tag).wait(limit)
        return tensor


def _message(number: int = 0) -> Tensor:
    return torch.tensor([number], dtype=torch.int64, device="cpu")
