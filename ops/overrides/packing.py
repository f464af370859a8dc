"""Packed sequences. Their shapes follow from the lengths, so the lengths must be constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.registry import overrides
from poptorch_like.options.errors import Error


def known_lengths(lengths: Tensor) -> list[int]:
    trace = context.running()
    with trace.looking_at(lengths) as value:
        if value is not None:
            return value.tolist()
    raise Error(
        "The lengths of a packed sequence come from the data, and its shape would follow them.",
        trace.source(),
        "Run the layer on the padded batch and pick each row's last step with gather, or pass "
        "the lengths as a Python list, which compiles once for each list.",
    )


def _longer_than(counts: list[int]) -> list[int]:
    """Turns lengths into rows per step, and rows per step into lengths."""
    return [sum(count > i for count in counts) for i in range(counts[0])]


@overrides(_torch.pack_padded_sequence)
def pack(_function: Callable[..., Any], x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x, counts = x.transpose(0, 1) if batch_first else x, known_lengths(lengths)
    ordered = counts == sorted(counts, reverse=True)
    if not (ordered and len(counts) == x.shape[1] and 0 < counts[-1] <= counts[0] <= len(x)):
        raise Error(
            f"Cannot pack {x.shape[1]} sequences of {len(x)} steps by the lengths {counts}.",
            context.running().source(),
            "Give each a length from 1 to the number of steps, and pass enforce_sorted=False "
            "unless the longest come first.",
        )
    sizes = _longer_than(counts)
    steps = [step[:rows] for step, rows in zip(x.unbind(), sizes, strict=False)]
    return torch.cat(steps), torch.tensor(sizes)


@overrides(_torch.pad_packed_sequence)
def unpack(
    _function: Callable[..., Any],
    x: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding: float,
    total_length: int,
) -> Any:
    sizes = known_lengths(batch_sizes)
    steps = x.split(sizes + [0] * (total_length - len(sizes)))
    filler = x.new_full((sizes[0], *x.shape[1:]), padding)
    padded = torch.stack([torch.cat([step, filler[len(step) :]]) for step in steps])
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(_longer_than(sizes))
