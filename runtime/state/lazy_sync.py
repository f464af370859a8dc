"""Host tensors whose newest content is on a device. The first read of one fetches it.

While it is stale, a tensor's class is a subclass of its own, through which torch tells us of its
use. Reading it gives its class back.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

without_sync = torch._C.DisableTorchFunctionSubclass
"""Inside, using a tensor fetches nothing. For our own reads of addresses and versions."""

_NEED_NO_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.element_size),
    *(Tensor.is_contiguous, Tensor.is_floating_point, Tensor.is_inference, Tensor.__len__),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad", "is_leaf")
    ),
}

_fetches: dict[int, tuple[weakref.ref[Tensor], Callable[[], None]]] = {}
"""By the tensor's id."""


class _Stale(Tensor):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`deepcopy` asks a parameter for its class before it reads it."""
        return _PLAIN[cls](*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with without_sync():
                return func(*args, **kwargs or {})
        # If none is found, it lies in a container that only torch looks into.
        if not fetch(pytree.tree_leaves((args, kwargs))) and not fetch_all():
            with without_sync():
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


class _StaleParameter(_Stale, nn.Parameter):
    pass


_STALE: dict[type, type] = {Tensor: _Stale, nn.Parameter: _StaleParameter}
_PLAIN = {subclass: plain for plain, subclass in _STALE.items()}


def mark_stale(tensor: Tensor, download: Callable[[], None], aliases: int) -> bool:
    """Put off `download` until `tensor` is read. False if a read of it might go unseen.

    That is so if its memory has other users than itself and our `aliases`: a view, an earlier
    `state_dict()`, or another process.
    """
    if type(tensor) not in _STALE or (tensor.is_cpu and tensor.is_shared()):
        return False
    # The storage's Python object is a user too.
    if torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > aliases + 2:
        return False
    key = id(tensor)
    _fetches[key] = weakref.ref(tensor, lambda _: _fetches.pop(key, None)), download
    tensor.__class__ = _STALE[type(tensor)]
    return True


def fetch(tensors: Iterable[object]) -> bool:
    """Bring these up to date. True if any was stale."""
    if not _fetches:
        return False
    waiting = [tensor for tensor in tensors if isinstance(tensor, _Stale)]
    for tensor in waiting:
        # Forgotten last, so that after an interrupt the next read tries again.
        if entry := _fetches.get(id(tensor)):
            # A read may come in the middle of anything, a trace included.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                entry[1]()
        tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
        _fetches.pop(id(tensor), None)
    return bool(waiting)


def fetch_all() -> bool:
    return fetch([reference() for reference, _ in list(_fetches.values())])
