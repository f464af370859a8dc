"""Host tensors whose newest content is on a device. The first read of one fetches it.

While a tensor is stale, its class is a subclass of its own, through which torch tells us of its
use. Reading it gives its class back. Some readers, such as `torch.tensor(x)`, go straight to C++,
where only a tensor that was created as a subclass is reported. So the Python object also holds
such a view of itself in the meantime.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like._writes import TrackedStorage

without_sync = _torch.no_subclass_functions
"""Inside, reading a tensor's address, layout or version fetches nothing."""

_NEED_NO_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.element_size),
    *(Tensor.is_contiguous, Tensor.is_floating_point, Tensor.is_inference, Tensor.__len__),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad", "is_leaf")
    ),
}


class _Fetch(NamedTuple):
    tensor: weakref.ref[Tensor]
    original: Tensor
    """Holds the C++ tensor, with its gradient and its hooks, until `tensor` gets it back."""
    download: Callable[[], None]


_fetches: dict[int, _Fetch] = {}
"""By the tensor's id."""


class _Stale(Tensor):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`deepcopy` asks a parameter for its class before it reads it."""
        return _PLAIN[cls](*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES and id(args[0]) in _fetches:
            return func(_fetches[id(args[0])].original, *args[1:], **kwargs or {})
        # If none is found, it lies in a container that only torch looks into.
        if not fetch(_torch.tree_leaves((args, kwargs))) and not fetch_all():
            with without_sync():
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The caller still uses the view, so the class is given back only by a later read.
        for value in _torch.tree_leaves((args, kwargs)):
            _download(value)
        with without_sync(), _torch.no_dispatch():
            return op(*args, **kwargs or {})


class _StaleParameter(_Stale, nn.Parameter):
    pass


_STALE: dict[type, type] = {Tensor: _Stale, nn.Parameter: _StaleParameter}
_PLAIN = {subclass: plain for plain, subclass in _STALE.items()}


def mark_stale(tensor: Tensor, alias: Tensor, download: Callable[[], None]) -> bool:
    """Put off `download` until `tensor` is read. False if a read of it might go unseen.

    That is so if its memory has other users: a view, an earlier `state_dict()`, a NumPy array or
    another process. `alias` is our own view of it. `download` may be called more than once.
    """
    fetch([tensor])
    plain, storage = type(tensor), TrackedStorage.of(alias)
    if plain not in _STALE or storage.user_count(alias) > 1 or not storage.mark(alias):
        return False
    _torch.call_on_data_assignment(_download)
    with torch.inference_mode(False), torch.enable_grad():
        other: Tensor = tensor.as_subclass(_STALE[plain])
    storage.add_alias(other)
    key = id(tensor)
    entry = _Fetch(weakref.ref(tensor, lambda _: _fetches.pop(key, None)), other, download)
    try:
        _torch.swap_implementations(tensor, other)
    except RuntimeError:  # Some C++ code holds a weak reference to the tensor.
        return False
    _fetches[key], tensor.__class__, other.__class__ = entry, _STALE[plain], plain
    return True


def fetch(tensors: Iterable[object]) -> bool:
    """Bring these up to date. True if any was stale."""
    if not _fetches:
        return False
    waiting = [tensor for tensor in tensors if isinstance(tensor, _Stale)]
    for tensor in waiting:
        _download(tensor)  # First, so that after an interrupt the next read tries again.
        if entry := _fetches.pop(id(tensor), None):
            _torch.swap_implementations(tensor, entry.original)
        tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
    return bool(waiting)


def fetch_all() -> bool:
    return fetch([entry.tensor() for entry in list(_fetches.values())])


def _download(value: object) -> None:
    if entry := _fetches.get(id(value)):
        # A read may come in the middle of anything, a trace included.
        with _torch.no_function_modes(), _torch.no_dispatch():
            entry.download()
