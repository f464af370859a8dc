"""The one test for whether a host tensor has been written.

A tensor's version misses writes through `.data` or NumPy, and those of batch norm and of fused
optimizers. So the storage is marked as copy-on-write, with nothing to share it: torch clears that
mark, without copying, whenever anything asks for a writable pointer. If such a pointer may exist
already, as in a NumPy array or another process, the whole tensor is compared with a copy instead.

`Tensor.data_ptr` asks for a writable pointer, so code that runs on each call uses
`_torch.address` on weights.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from poptorch_like import _torch
from poptorch_like._torch import is_copy_on_write

Mappings = list[tuple[range, str]]
"""The addresses and the path of each file that is mapped privately."""
_COMPARED_BYTES = 1 << 16
"""A buffer of up to this size is compared, not marked. Such buffers are the ones that users resize,
and torch 2.13 cannot write to a storage that has grown while it was marked."""
_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_marking = threading.RLock()
_storages: WeakIdKeyDictionary = WeakIdKeyDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_marking.acquire, after_in_parent=_marking.release, after_in_child=_marking.release
    )


class TrackedStorage:
    """What all the counters of one storage share."""

    def __init__(self) -> None:
        self.writes = 0
        """Counts the lost marks. Add one for a write by address, such as a program's."""
        self._users: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._is_marked = False
        self._foreign_address: int | None = None
        self._left_memory: object = None
        """Memory that the storage has moved out of, which a running program may still read."""

    @classmethod
    def of(cls, tensor: Tensor) -> "TrackedStorage":
        with _torch.no_function_modes():
            storage: TrackedStorage = _storages.setdefault(tensor.untyped_storage(), cls())
        return storage

    def alias(self, tensor: Tensor) -> Tensor:
        """A detached view of the user's `tensor`, from which no writable pointer will be kept."""
        with torch.inference_mode(False):
            alias = tensor.detach()
        with _torch.no_function_modes():
            users = [tensor, _torch.base_of(tensor)]
        self._users.update({id(user): user for user in users})
        self.add_alias(alias)
        return alias

    def add_alias(self, alias: Tensor) -> None:
        self._aliases[id(alias)] = alias

    def user_count(self, tensor: Tensor) -> int:
        """How many tensors, views and arrays lie in this storage, apart from our own aliases."""
        return self._other_users(tensor, [*self._aliases.values()])

    def mark(self, alias: Tensor) -> bool:
        """Set the mark if it is missing. False if a write might leave it in place."""
        with _marking:
            if not (self._is_marked and is_copy_on_write(alias)):
                self.writes += self._is_marked
                self._is_marked = self._set_mark(alias)
            return self._is_marked

    def leave_checkpoint_file(self, alias: Tensor, files: Callable[[], Mappings]) -> None:
        """Move a weight that lies in a mapped checkpoint to torch's memory, which can be marked."""
        storage = alias.untyped_storage()
        if storage.resizable() or self.mark(alias) or self._foreign_address is None:
            return
        if any(self._foreign_address in span and _is_checkpoint(path) for span, path in files()):
            self._left_memory = _torch.move_to_own_memory(storage)

    def _set_mark(self, alias: Tensor) -> bool:
        address = _torch.storage_address(alias)
        known = [*self._users.values(), *self._aliases.values()]
        if address == self._foreign_address or self._other_users(alias, known):
            return False
        try:
            clone = _torch.lazy_clone(alias)
        except RuntimeError:  # The memory is not torch's own: it is NumPy's or a file's, or shared.
            self._foreign_address = address
            return False
        if _torch.storage_address(alias) != address:  # Another thread wrote while the clone lived.
            self._left_memory = clone
        return True

    def _other_users(self, alias: Tensor, known: list[Tensor]) -> int:
        with _torch.no_function_modes():
            storage = _torch.storage_id(alias)
            own = {id(x) for x in known if _torch.storage_id(x) == storage}
            return _torch.storage_users(alias) - len(own)


class WriteCounter:
    """Counts the writes to the memory that a tensor has now, whichever way they are made."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = TrackedStorage.of(tensor)
        self.tensor = self.storage.alias(tensor)
        """Shares the memory and the version, and does not keep the user's object alive."""
        self._count = 0
        is_small = self.tensor.is_cpu and self.tensor.nbytes <= _COMPARED_BYTES
        self._may_mark = isinstance(tensor, torch.nn.Parameter) or not is_small
        self._writes: int | None = None
        self._copy: Tensor | None = None

    def count(self) -> int:
        """A number that has grown if there was a write. It may also grow after `numpy()`, say."""
        storage, tensor = self.storage, self.tensor
        if self._writes == storage.writes and self._copy is None and is_copy_on_write(tensor):
            return self._count
        is_marked, writes = self._may_mark and storage.mark(tensor), storage.writes
        if self._writes != writes or self._copy is None or not same_bytes(self._copy, tensor):
            self._count += 1
            self._copy = None if is_marked else tensor.clone()
        elif is_marked:
            self._copy = None
        self._writes = writes
        return self._count

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Leave no mark behind. At exit the module's globals may be gone already."""
        if not is_finalizing() and "tensor" in vars(self) and is_copy_on_write(self.tensor):
            with _torch.no_function_modes():
                self.tensor.data_ptr()


def same_bytes(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one dtype and shape are equal bit for bit, so that NaN equals NaN."""
    if a.is_complex():
        a, b = (torch.view_as_real(x.resolve_conj()) for x in (a, b))
    if a.is_cpu and b.is_cpu and a.is_contiguous() and b.is_contiguous():
        return not _memcmp(_torch.address(a), _torch.address(b), a.nbytes)
    bits = getattr(torch, f"int{8 * a.itemsize}")
    return torch.equal(a.resolve_neg().view(bits), b.resolve_neg().view(bits))


def leave_checkpoint_files(aliases: Iterable[Tensor]) -> None:
    """`leave_checkpoint_file` for each. Listing the mappings is slow, so it is done once."""
    files = functools.cache(_private_files)
    for alias in aliases:
        TrackedStorage.of(alias).leave_checkpoint_file(alias, files)


def _private_files() -> Mappings:
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, access, *_, path = line.split(maxsplit=5)
            if access.endswith("p") and path.startswith("/"):
                found.append((range(*(int(bound, 16) for bound in span.split("-"))), path))
    return found


def _is_checkpoint(path: str) -> bool:
    """Whether this is a file of safetensors or of `torch.save`."""
    try:
        with open(path, "rb") as file:
            head = file.read(9)
    except OSError:
        return False
    return head.startswith(b"PK") or head.endswith(b"{")
