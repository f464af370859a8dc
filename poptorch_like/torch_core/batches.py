"""Functions of nested batches. They descend dicts, lists and tuples, which come back as lists."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

_INDEX_TYPES = (torch.int16, torch.int32, torch.int64)


class Defaults:
    """`device` is where `to_device` puts tensors when it is given none."""

    _device: torch.device | None = None

    @property
    def device(self) -> torch.device:
        return self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self._device = torch.device(device)


defaults = Defaults()


class ItemBase:
    """An item of a dataset, whose `data` goes into the batch."""

    def __init__(self, data: Any) -> None:
        self.data = self.obj = data

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r})"


def to_half(b: Any) -> Any:
    """To float16, except for int16, int32 and int64."""
    return _map(b, Tensor, lambda x: x if x.dtype in _INDEX_TYPES else x.half())


def to_float(b: Any) -> Any:
    """To float32, except for int16, int32 and int64."""
    return _map(b, Tensor, lambda x: x if x.dtype in _INDEX_TYPES else x.float())


def batch_to_half(b: Sequence[Any]) -> list[Any]:
    """The inputs in float16, and the targets as they are."""
    return [to_half(b[0]), b[1]]


def to_cpu(b: Any) -> Any:
    return _map(b, Tensor, lambda x: x.cpu())


def to_detach(b: Any, cpu: bool = True) -> Any:
    return _map(b, Tensor, lambda x: x.detach().cpu() if cpu else x.detach())


def to_device(b: Any, device: torch.device | str | None = None) -> Any:
    device = defaults.device if device is None else device
    return _map(b, Tensor, lambda x: x.to(device, non_blocking=True))


def to_data(b: Any) -> Any:
    """Each `ItemBase` becomes its `data`."""
    return _map(b, ItemBase, lambda item: item.data)


def data_collate(batch: Sequence[Any]) -> Any:
    return default_collate(to_data(batch))


def _map(tree: Any, leaf_type: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list | tuple):
        return [_map(part, leaf_type, convert) for part in tree]
    if isinstance(tree, dict):
        return {key: _map(part, leaf_type, convert) for key, part in tree.items()}
    return convert(tree) if isinstance(tree, leaf_type) else tree
