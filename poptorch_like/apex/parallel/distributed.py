"""Gradient averaging between the processes of an eager loop."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, distributed, nn

from poptorch_like import _torch
from poptorch_like.apex.parallel import collectives
from poptorch_like.ops import context
from poptorch_like.ops.registry import compute_type
from poptorch_like.options.errors import Error


def _summed(flat: Tensor, before: float, after: float, in_fp32: bool = False) -> Tensor:
    flat = (flat.to(compute_type(flat.dtype)) if in_fp32 else flat).div_(before)
    distributed.all_reduce(flat)
    return flat.mul_(after)


class Reducer:
    """Averages a module's gradients, or a list of tensors, over the processes when told to."""

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        collectives.require_process_group("Reducer")
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            collectives.share_parameters(self.module)
        else:
            self.grads = _torch.tree_leaves(list(module_or_grads_list))

    def reduce(self) -> None:
        grads = self.grads if self.module is None else collectives.gradients_of(self.module)
        share = 1 / collectives.world_size()
        collectives.in_buckets(grads, functools.partial(_summed, before=1.0, after=share))


class DistributedDataParallel(nn.Module):
    """Starts from rank 0's parameters, and reduces the gradients when a backward pass ends.

    The arguments that tune how Apex overlaps that with the pass are accepted and have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = collectives.BUCKET_SIZE,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError("shared_param is not supported. Leave it out: tied weights just work.")
        if delay_allreduce and (allreduce_trigger_params is not None or num_allreduce_streams > 1):
            raise ValueError(
                "delay_allreduce=True excludes allreduce_trigger_params and "
                "num_allreduce_streams > 1. Leave out one or the other."
            )
        if not gradient_predivide_factor > 0:
            raise ValueError(
                f"gradient_predivide_factor must be above 0, got {gradient_predivide_factor}."
            )
        collectives.require_process_group("DistributedDataParallel")
        self.module, self.message_size = module, max(1, int(message_size))
        self.allreduce_always_fp32, self.gradient_average = allreduce_always_fp32, gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self._reduces = True
        self._hooked: set[Tensor] = set()
        collectives.share_parameters(module)
        self._watch_parameters()

    def __getstate__(self) -> dict[str, Any]:
        """A copy's parameters have no hooks."""
        return super().__getstate__() | {"_hooked": set()}

    def disable_allreduce(self) -> None:
        """Let later backward passes accumulate locally."""
        self._reduces = False

    def enable_allreduce(self) -> None:
        self._reduces = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if context.current():
            raise Error(
                "DistributedDataParallel is for eager loops, and cannot be compiled.",
                fix="Wrap its .module instead, and set Options.replicationFactor, or start several "
                "processes with torchrun.",
            )
        self._watch_parameters()
        result = self.module(*args, **kwargs)
        # A parameter's hook may fire in a checkpoint's inner pass, which ends too early.
        for output in _torch.tree_leaves(result):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(lambda _: self._await_end_of_pass())
        return result

    def _watch_parameters(self) -> None:
        """Hook those that train by now, and forget a backward pass that failed midway."""
        self._awaits = self._has_new_gradients = False
        for parameter in self.module.parameters():
            if parameter.requires_grad and parameter not in self._hooked:
                hook = functools.partial(_note_gradient, weakref.ref(self))
                parameter.register_post_accumulate_grad_hook(hook)
                self._hooked.add(parameter)

    def _await_end_of_pass(self) -> None:
        if not self._awaits:
            self._awaits = True
            _torch.after_backward(self._reduce)

    def _reduce(self) -> None:
        is_due = self._has_new_gradients and self._reduces
        self._awaits = self._has_new_gradients = False
        if is_due:
            factor = self.gradient_predivide_factor
            after = factor / collectives.world_size() if self.gradient_average else 1.0
            all_reduce = functools.partial(
                _summed, before=factor, after=after, in_fp32=self.allreduce_always_fp32
            )
            grads = collectives.gradients_of(self.module)
            collectives.in_buckets(grads, all_reduce, self.message_size)


def _note_gradient(owner: "weakref.ref[DistributedDataParallel]", _: Tensor) -> None:
    """A wrapper that was dropped no longer reduces its module's gradients."""
    if (wrapper := owner()) is not None and not context.current():
        wrapper._has_new_gradients = True
        wrapper._await_end_of_pass()
