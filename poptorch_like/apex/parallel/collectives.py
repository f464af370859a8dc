"""Copies and sums of many tensors between processes, in few messages."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from poptorch_like.optim.masters import master_for

BUCKET_SIZE = 10_000_000
"""Elements in one message."""


def _is_started() -> bool:
    """Whether this process has joined a process group."""
    return distributed.is_available() and distributed.is_initialized()


def world_size(group: Any = None) -> int:
    """The number of processes in `group`, which is 1 without `torch.distributed`."""
    return distributed.get_world_size(group) if _is_started() else 1


def require_process_group(user: str) -> None:
    if not _is_started():
        raise RuntimeError(
            f"{user} needs a process group. Call torch.distributed.init_process_group first, and "
            "start the program with torchrun."
        )


@torch.no_grad()
def in_buckets(
    tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor], size: int = BUCKET_SIZE
) -> None:
    """Overwrite the tensors with `collective` of their concatenation, about `size` at a time."""
    for bucket in _buckets(tensors, size):
        flat = collective(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Iterable[Tensor], size: int) -> Iterator[list[Tensor]]:
    by_type: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for alike in by_type.values():
        starts = itertools.accumulate((tensor.numel() for tensor in alike), initial=0)
        for _, run in itertools.groupby(zip(alike, starts, strict=False), lambda x: x[1] // size):
            yield [tensor for tensor, _ in run]


def _from_first(flat: Tensor) -> Tensor:
    distributed.broadcast(flat, 0)
    return flat


def share_parameters(module: nn.Module) -> None:
    """Give every process rank 0's parameters, and amp's masters of them. Buffers stay."""
    shapes = [(name, tuple(p.shape), p.dtype) for name, p in module.named_parameters()]
    all_shapes: list[Any] = [None] * world_size()
    distributed.all_gather_object(all_shapes, shapes)
    if others := [rank for rank, theirs in enumerate(all_shapes) if theirs != all_shapes[0]]:
        raise RuntimeError(
            f"The parameters of rank {others[0]} differ from rank 0's in name, shape or dtype. "
            "Build the same model in every process."
        )
    with_masters = (x for weight in module.parameters() for x in (weight, master_for(weight)))
    in_buckets(dict.fromkeys(with_masters), _from_first)


def gradients_of(module: nn.Module) -> list[Tensor]:
    """The gradients that any process has. One that only others have starts here as zeros."""
    parameters = list(module.parameters())
    if not parameters:
        return []
    grads = [parameter.grad for parameter in parameters]
    if any(grad is not None and grad.layout != torch.strided for grad in grads):
        raise RuntimeError("Sparse gradients cannot be reduced. Use sparse=False embeddings.")
    owners = torch.tensor([int(grad is not None) for grad in grads], device=parameters[0].device)
    distributed.all_reduce(owners)
    found = []
    for parameter in itertools.compress(parameters, owners.tolist()):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        found.append(parameter.grad)
    return found
