"""Batch norm whose statistics span processes."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from poptorch_like import _torch
from poptorch_like.apex.parallel.collectives import require_process_group, world_size
from poptorch_like.ops import context
from poptorch_like.ops.registry import compute_type
from poptorch_like.options.errors import Error


class _SumOverGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverGroup.apply(grad, ctx.group), None


class SyncBatchNorm(_torch.BatchNorm):
    """In training, normalises by the statistics of all processes in `process_group`.

    With `channel_last`, the channels are the last dimension.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """The normalised input plus `z`, and then ReLU if `fuse_relu`."""
        x = input.movedim(-1, 1) if self.channel_last and input.ndim > 2 else input
        self._check_input_dim(x)
        y = self._synchronised(x) if self._spans_processes() else super().forward(x)
        y = y.movedim(1, -1) if self.channel_last else y
        y = y if z is None else y + z
        return y.relu() if self.fuse_relu else y

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm needs a batch with {self.num_features} channels in its "
                f"{'last' if self.channel_last else 'second'} dimension. Check channel_last."
            )

    def _spans_processes(self) -> bool:
        if not self.training:
            return False
        processes, trace = world_size(self.process_group), context.current()
        if trace and self.process_group is None:
            processes = max(processes, trace.settings.parallel.processes)
        if trace and (replicas := trace.settings.replication_factor * processes) > 1:
            raise Error(
                f"A compiled SyncBatchNorm cannot share its statistics among {replicas} replicas.",
                trace.source(),
                "Use BatchNorm for statistics per replica, GroupNorm, one replica with a larger "
                "batch, or an eager loop with apex.parallel.DistributedDataParallel.",
            )
        return processes > 1

    def _synchronised(self, x: Tensor) -> Tensor:
        wide = x.to(compute_type(x.dtype)).movedim(1, -1)
        mean, variance, count = self._statistics(wide.flatten(0, -2))
        if count == 1:
            raise ValueError("SyncBatchNorm needs more than 1 value per channel in training.")
        if self.track_running_stats and count:
            self._track(mean.detach(), variance.detach() * count / (count - 1))
        scale = (variance + self.eps).rsqrt().to(wide.dtype)
        y = wide - mean.to(wide.dtype)
        y = y * (scale * self.weight) + self.bias if self.affine else y * scale
        return y.movedim(-1, 1).to(x.dtype)

    def _statistics(self, rows: Tensor) -> tuple[Tensor, Tensor, int]:
        """The group's mean, biased variance and count, from one message. A rank may be empty."""
        own = len(rows)
        centre = rows.detach().sum(0) / max(own, 1)
        centred = rows - centre
        first, second = centred.sum(0).double(), centred.square().sum(0).double()
        # Moved from the local centre to zero in float64, where the cancellation does no harm.
        centre = centre.double()
        sums = first + own * centre, second + centre * (2 * first + own * centre)
        message = torch.stack([*sums, torch.full_like(centre, own)])
        total, squares, counts = _SumOverGroup.apply(message, self.process_group)
        count = int(counts[0].item())
        mean = total / max(count, 1)
        return mean, (squares / max(count, 1) - mean.square()).clamp(min=0), count

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        seen = self.get_buffer("num_batches_tracked").add_(1)
        momentum = 1 / float(seen) if self.momentum is None else self.momentum
        for name, new in (("running_mean", mean), ("running_var", variance)):
            kept = self.get_buffer(name)
            kept.lerp_(new.to(kept.dtype), momentum)


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """`module` with each batch norm replaced. Parameters and buffers stay the same objects."""
    if not isinstance(module, _torch.BatchNorm):
        # Not `named_children`, which names a layer that is used twice only once.
        for name, child in list(_torch.children(module).items()):
            if child is not None:
                module.add_module(name, convert_syncbn_model(child, process_group, channel_last))
        return module
    synced = SyncBatchNorm(
        module.num_features,
        module.eps,
        module.momentum,
        module.affine,
        module.track_running_stats,
        process_group,
        channel_last,
        fuse_relu=isinstance(module, SyncBatchNorm) and module.fuse_relu,
    )
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(synced, name, getattr(module, name))
    return synced.train(module.training)


def create_syncbn_process_group(group_size: int) -> Any:
    """This process's group of `group_size` consecutive ranks. 0 gives None, which means all."""
    if group_size == 0:
        return None
    require_process_group("create_syncbn_process_group")
    if group_size < 0 or world_size() % group_size:
        raise ValueError(f"group_size must divide the {world_size()} processes, got {group_size}.")
    return distributed.new_subgroups(group_size)[0]
