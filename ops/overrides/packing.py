"""Packed sequences. Recurrent layers run on the padded batch, and skip the steps beyond a length.

If the lengths come from the data, so would the shapes of a `PackedSequence`. Its tensors then only
stand for the padded batch, and nothing but recurrent layers and unpacking can use them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.aten.markers import PACKED
from poptorch_like.ops.registry import overrides
from poptorch_like.options.errors import Error

_READERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, _torch.pad_packed_sequence)
_QUERIES = ("dim", "dtype", "device", "is_cuda", "requires_grad")
_LONGEST = -1
"""What `pad_packed_sequence` is told of the longest length, and passes on unless it has a total."""


class _Placeholder(Tensor):
    """The `data` or the `batch_sizes` of a sequence whose lengths come from the data."""

    padded: Tensor
    is_valid: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        own, given = args[0], args[1:]
        is_sizes = isinstance(own, _Placeholder) and own.padded is own.is_valid
        if is_sizes and name == "__getitem__" and type(given[0]) is int and given == (0,):
            return own.is_valid.shape[1]
        if is_sizes and name == "size" and _torch.is_unpacking():
            return _LONGEST
        if name == "to" and isinstance(own, _Placeholder) and not is_sizes:
            padded = own.padded.to(*given, **kwargs or {})
            return _placeholder(padded.flatten(0, 1), padded, own.is_valid)
        is_width = name == "size" and given == (-1,) and own.padded.ndim > 2
        if function in _READERS or name in _QUERIES or is_width:
            with _torch.no_subclass_functions():
                return function(*args, **kwargs or {})
        raise Error(
            "The lengths of this packed sequence come from the data, so only recurrent layers and "
            "pad_packed_sequence can read it.",
            context.running().source(),
            "Compute on the padded batch, or pass the lengths as a Python list.",
        )


def _placeholder(like: Tensor, padded: Tensor, is_valid: Tensor) -> Tensor:
    """For `batch_sizes`, what is `padded` is the mask itself."""
    tensor = PACKED(like.detach()).as_subclass(_Placeholder)
    tensor.padded, tensor.is_valid = padded, is_valid
    return tensor


def _known(tensor: Tensor) -> list[int] | None:
    with context.running().known_value(tensor) as value:
        return None if value is None else value.tolist()


def _rows_per_step(batch_sizes: Tensor) -> list[int]:
    if (sizes := _known(batch_sizes)) is None:
        raise Error(
            "The batch_sizes of a packed sequence come from the data, and so would its shapes.",
            context.running().source(),
            "Pass the padded batch and its lengths, and call pack_padded_sequence in forward.",
        )
    return sizes


def unpacked(data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """A batch `[steps, batch, ...]` with padding that means nothing, and where it is valid."""
    if isinstance(data, _Placeholder):
        return data.padded, data.is_valid
    sizes = _rows_per_step(batch_sizes)
    rows, counts = torch.arange(sizes[0]), torch.tensor(sizes)[:, None]
    return data[counts.cumsum(0) - counts + rows.minimum(counts - 1)], rows < counts


def packed(padded: Tensor, batch_sizes: Tensor) -> Tensor:
    """The `data` of a packed sequence."""
    rows = padded.flatten(0, 1)
    if isinstance(batch_sizes, _Placeholder):
        return _placeholder(rows, padded, batch_sizes.is_valid)
    steps = enumerate(_rows_per_step(batch_sizes))
    return rows[torch.tensor([t * padded.shape[1] + i for t, n in steps for i in range(n)])]


def filled(padded: Tensor, is_valid: Tensor, padding: float) -> Tensor:
    return padded.where(is_valid.reshape(*is_valid.shape, *[1] * (padded.ndim - 2)), padding)


@overrides(_torch.pack_padded_sequence)
def pack(_function: Callable[..., Any], x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x, counts = x.transpose(0, 1) if batch_first else x, _known(lengths)
    (steps, batch), fits = x.shape[:2], lengths.shape == x.shape[1:2]
    fix = (
        "Give each a length from 1 to the number of steps, and pass enforce_sorted=False unless "
        "the longest come first."
    )
    if fits and counts:
        fits = counts == sorted(counts, reverse=True) and 0 < counts[-1] <= counts[0] <= steps
    if not fits:
        shown = counts or f"of the shape {list(lengths.shape)}"
        problem = f"Cannot pack {batch} sequences of {steps} steps by the lengths {shown}."
        raise Error(problem, context.running().source(), fix)
    if counts:
        sizes = torch.tensor([sum(count > t for count in counts) for t in range(counts[0])])
    else:
        holds = (lengths == lengths.cummin(0).values) & (lengths > 0) & (lengths <= steps)
        _torch.assert_async(holds.all(), f"The sequences cannot be packed. {fix.rstrip('.')}")
        is_valid = torch.arange(steps)[:, None] < lengths
        sizes = _placeholder(is_valid.sum(1), is_valid, is_valid)
    return packed(x, sizes), sizes


@overrides(_torch.pad_packed_sequence)
def unpack(
    _function: Callable[..., Any],
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding: float,
    total_length: int,
) -> Any:
    padded, is_valid = unpacked(data, batch_sizes)
    padded, steps = filled(padded, is_valid, padding), padded.shape[0]
    if isinstance(data, _Placeholder) and total_length < 0:
        message = "pad_packed_sequence needs total_length, since no sequence fills all the steps"
        _torch.assert_async(is_valid[-1].any(), message)
    elif total_length > steps:
        filler = padded.new_full((total_length - steps, *padded.shape[1:]), padding)
        padded = torch.cat([padded, filler])
    elif 0 <= total_length < steps:
        message = "The total_length of pad_packed_sequence is less than the longest length"
        _torch.assert_async(~is_valid[total_length].any(), message)
        padded = padded[:total_length]
    return padded.transpose(0, 1) if batch_first else padded, is_valid.sum(0)
