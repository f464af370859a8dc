"""Sequence-length warm-up: training starts on short sequences, and they grow."""

from collections.abc import Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from poptorch_like.functional.checks import check_count

Batch = TypeVar("Batch", bound=MutableMapping[str, Any])


def set_batch_sequence_length(
    batch: Batch, curr_seq_len: int, truncate: bool = True, preserve_end_of_sequence: bool = False
) -> Batch:
    """Shorten the sequences in `batch`, which is changed and returned. Its tensors are not.

    They are cut, or with `truncate=False` folded into more rows. `preserve_end_of_sequence` makes
    a cut row end with its last real token.
    """
    check_count(1, curr_seq_len=curr_seq_len)
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    length = next((tensor.shape[1] for tensor in tensors.values() if tensor.dim() > 1), None)
    if length is None:
        raise ValueError("The batch has no tensor of shape (batch, sequence, ...).")
    if curr_seq_len < length and truncate:
        batch.update(_truncated(tensors, curr_seq_len, preserve_end_of_sequence))
    elif curr_seq_len < length:
        batch.update(_folded(tensors, curr_seq_len))
    return batch


def _truncated(tensors: Mapping[str, Tensor], length: int, keeps_end: bool) -> dict[str, Tensor]:
    if flat := [key for key, tensor in tensors.items() if tensor.dim() < 2]:
        raise ValueError(f"{flat} have no sequence dimension. Add them to the batch afterwards.")
    contiguous = torch.contiguous_format
    short = {key: t[:, :length].clone(memory_format=contiguous) for key, t in tensors.items()}
    if keeps_end:
        mask = _reference(tensors, "attention_mask", "preserve_end_of_sequence", dims=2)
        rows, ends = torch.arange(len(mask)), (mask.long().sum(1) - 1).clamp(min=0)
        for key, tensor in tensors.items():
            short[key][rows, ends.clamp(max=length - 1)] = tensor[rows, ends]
    return short


def _folded(tensors: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
    rows = _reference(tensors, "input_ids", "truncate=False").numel() // length
    return {key: t.flatten()[: rows * length].view(rows, length) for key, t in tensors.items()}


def _reference(
    tensors: Mapping[str, Tensor], name: str, option: str, dims: int | None = None
) -> Tensor:
    """The tensor `name`, whose first `dims` sizes all the others must share."""
    if name not in tensors:
        raise ValueError(f"{option} needs the key {name!r}, but the batch has {list(tensors)}.")
    shape = tensors[name].shape
    if others := [key for key, tensor in tensors.items() if tensor.shape[:dims] != shape[:dims]]:
        raise ValueError(f"{option} needs the shape of {name}, {list(shape)}, in {others} too.")
    return tensors[name]
