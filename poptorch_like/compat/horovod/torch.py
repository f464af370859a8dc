"""Horovod's collectives, on `torch.distributed`. Names and compression are hints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from poptorch_like.compat import instances
from poptorch_like.options.errors import Error

Average, Sum, Min, Max, Product = "Average", "Sum", "Min", "Max", "Product"
_REDUCTIONS = {
    Average: dist.ReduceOp.SUM,
    Sum: dist.ReduceOp.SUM,
    Min: dist.ReduceOp.MIN,
    Max: dist.ReduceOp.MAX,
    Product: dist.ReduceOp.PRODUCT,
}

rank, size, barrier = instances.index, instances.count, instances.barrier
local_rank, local_size = instances.local_index, instances.local_count
_is_initialized = False


def init() -> None:
    global _is_initialized
    instances.connect()
    _is_initialized = True


def is_initialized() -> bool:
    return _is_initialized


def shutdown() -> None:
    """The group stays, since executors train in it."""
    global _is_initialized
    _is_initialized = False


def cross_rank() -> int:
    """The number of this host."""
    return rank() // local_size()


def cross_size() -> int:
    """The number of hosts."""
    return size() // local_size()


class _Collective(torch.autograd.Function):
    """Runs `exchange` on a contiguous copy of a tensor on the host."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, exchange: Callable[[Tensor], Tensor]) -> Tensor:
        copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return exchange(copy).to(tensor.device)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise Error(
            "A gradient cannot pass through a collective of horovod.torch.",
            fix="Detach its input. An executor reduces the gradients itself.",
        )


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: object = None,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """The reduction over all processes, by default the average. That of integers rounds down."""
    if op is not None and average is not None:
        raise ValueError("op supersedes average: pass only one of them.")
    op = op or (Average if average is None or average else Sum)
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, got {op!r}.")

    def exchange(x: Tensor) -> Tensor:
        # A half sum could overflow where the average does not.
        total = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
        total = _scaled(total, prescale_factor)
        if group := instances.connect():
            dist.all_reduce(total, _REDUCTIONS[op], group)
        if op == Average:
            total = total / size() if x.is_floating_point() or x.is_complex() else total // size()
        return _scaled(total, postscale_factor).to(x.dtype)

    return _Collective.apply(tensor, exchange)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else (x * factor).to(x.dtype)


def allreduce_(
    tensor: Tensor, average: bool | None = None, name: str | None = None, **how: Any
) -> Tensor:
    """`allreduce` in place."""
    tensor.detach().copy_(allreduce(tensor.detach(), average, name, **how))
    return tensor


def grouped_allreduce(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """`allreduce` of each tensor."""
    return [allreduce(tensor, *args, **kwargs) for tensor in tensors]


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """The tensors of all processes, concatenated. Their lengths may differ."""
    return _Collective.apply(tensor, lambda x: torch.cat(allgather_object(torch.atleast_1d(x))))


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """The object of each process."""
    objects = [obj] * size()
    if group := instances.connect():
        dist.all_gather_object(objects, obj, group)
    return objects


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """The tensor of process `root_rank`."""

    def exchange(x: Tensor) -> Tensor:
        if group := _connect_to(root_rank):
            # gloo lacks some dtypes.
            dist.broadcast(x.view(-1).view(torch.uint8), root_rank, group)
        return x

    return _Collective.apply(tensor, exchange)


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """`broadcast` in place."""
    tensor.detach().copy_(broadcast(tensor.detach(), root_rank))
    return tensor


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """The object of process `root_rank`."""
    objects = [obj]
    if group := _connect_to(root_rank):
        dist.broadcast_object_list(objects, root_rank, group)
    return objects[0]


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], root_rank: int
) -> None:
    """Give a state dict, or named parameters, the values that they have in process `root_rank`."""
    named = dict(params)
    for name in sorted(named):
        broadcast_(named[name], root_rank)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    """Give the optimizer the state and the hyperparameters of that of process `root_rank`."""
    state = broadcast_object(optimizer.state_dict(), root_rank)
    if rank() != root_rank:
        optimizer.load_state_dict(state)


def _connect_to(root_rank: int) -> dist.ProcessGroup | None:
    if root_rank not in range(size()):
        raise ValueError(f"root_rank must lie in [0, {size()}), got {root_rank!r}.")
    return instances.connect()


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"horovod.torch.{name} is not available: poptorch_like has only the ranks and the blocking "
        "collectives. To train in several processes, use poptorch.trainingModel."
    )
