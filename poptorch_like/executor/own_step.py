"""Calls an optimizer's own `step()`, and the parameters' hooks, on the compiled gradients."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.lower.update import OptimizerPlan, keeps_running_mean
from poptorch_like.executor import leftover_step
from poptorch_like.ops.registry import as_reals
from poptorch_like.optim.eager import gradients_of, max_grad_norm_of, step_by_rule
from poptorch_like.optim.masters import MasterWeights, unrounded
from poptorch_like.optim.recipes import (
    has_rule,
    innermost,
    parameters_of,
    plain_step,
    reader_for,
    steps_by_rule,
)
from poptorch_like.optim.several import OptimizerList, members_of
from poptorch_like.options.enums import ReductionType
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import failures
from poptorch_like.runtime.state import store

_NO_STEP = torch.optim.Optimizer.step


def why_not_compiled(given: Any) -> str | None:
    """Why a compiled update would not do what `given.step()` does, or None if it would."""
    if not isinstance(given, OptimizerList):
        return _why_not_alone(given)
    for member in given.members:
        if reason := _why_not_alone(member) or _why_not_with_others(member):
            return reason
    return "two optimizers share a parameter" if _has_duplicates(given) else None


def _why_not_alone(given: Any) -> str | None:
    optimizer = innermost(given)
    name = type(optimizer).__name__
    if not has_rule(given):
        return f"{name} has no update rule"
    if not (steps_by_rule(given) and steps_by_rule(optimizer)):
        return f"{name} has its own step()"
    if any(map(_is_users, _torch.optimizer_step_hooks(optimizer))):
        return f"{name} has step hooks"
    return f"{name} lists a parameter twice" if _has_duplicates(optimizer) else None


def _why_not_with_others(given: Any) -> str | None:
    """A compiled update has one joint norm, which covers the gradients of all the optimizers."""
    optimizer, read = innermost(given), reader_for(given)[1]
    shared = (key for group in optimizer.param_groups for key in read(given, group).shared)
    if max_grad_norm_of(optimizer) < math.inf or "grads_norm" in shared:
        return f"{type(optimizer).__name__} takes the norm of its own gradients, in a list"
    return None


def _has_duplicates(optimizer: Any) -> bool:
    listed = [*map(id, parameters_of(optimizer))]
    return len(set(listed)) < len(listed)


def accumulation_hooks(weight: Tensor) -> list[Any]:
    """The hooks that the user gave to `register_post_accumulate_grad_hook`."""
    return list(filter(_is_users, _torch.post_accumulate_grad_hooks(weight)))


def _is_users(hook: Any) -> bool:
    """Our own hooks serve eager loops alone."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return not module.startswith("poptorch_like.")


class OwnStep:
    """The host steps of an executable whose update is left to the optimizer.

    Each takes the tensors of its slots by name.
    """

    def __init__(
        self,
        optimizer: Any,
        plan: OptimizerPlan,
        weights: Mapping[str, Tensor],
        masters: MasterWeights,
    ) -> None:
        self._optimizer, self.plan, self._weights = optimizer, plan, weights
        self._precise = {k: masters.master_of.get(weight, weight) for k, weight in weights.items()}
        """What the optimizer holds of each weight: its master, or else the weight itself."""
        self._consumed: set[str] = set()
        """The weights whose hook has set `grad` to None, so that the optimizer must skip them."""

    def run_hooks(self, slots: Mapping[str, Tensor], settings: Settings, scale: float) -> None:
        """Show each hook the gradient that an eager loop would have accumulated by now."""
        if slots[names.FAULT]:
            return
        share = 1 / settings.micro_batches if settings.reduction == ReductionType.Mean else 1
        terms = int(slots[names.POSITION]) + 1 if keeps_running_mean(self.plan, settings) else 1
        factor = share * terms / scale
        # A backward pass reaches the last layers first.
        for name in reversed(self.plan.hooked):
            weight, total = self._weights[name], slots.get(names.gradient(name))
            if total is None or not (slots.get(names.uses(name), True) or total.any()):
                continue
            true_size = total.to(torch.promote_types(total.dtype, torch.float32)) * factor
            with _gradients_set({weight: true_size}), _in_place([weight]), torch.no_grad():
                with failures.from_user(f"a hook of {name}"):
                    for hook in accumulation_hooks(weight):
                        hook(weight)
                if weight.grad is None:
                    self._consumed.add(name)
                    total.zero_()
                else:
                    self._consumed.discard(name)
                    total.copy_(as_reals(weight.grad).to(true_size.dtype) / factor)

    def step(self, slots: Mapping[str, Tensor]) -> bool:
        """Update the weights, unless a fault or an overflow skips this update. True if it did."""
        if not slots[names.APPLIES]:
            return False
        grads: dict[Tensor, Tensor | None] = {
            self._precise[name]: self._gradient(name, slots)
            for name in self.plan.trained
            if names.final_gradient(name) in slots and name not in self._consumed
            if slots.get(names.has_gradient(name), True)
        }
        with torch.no_grad():
            for name in self.plan.masters:
                self._precise[name].copy_(unrounded(self._weights[name], self._precise[name]))
        # A gradient that an eager backward pass has left on a weight is not this update's.
        grads = dict.fromkeys(parameters_of(self._optimizer)) | grads
        with (
            leftover_step.expected(),
            _gradients_set(grads),
            _in_place(grads, members_of(self._optimizer)),
            failures.from_user("the optimizer's step(), so this update may be partial"),
        ):
            _call_step(self._optimizer)
        return True

    def _gradient(self, name: str, slots: Mapping[str, Tensor]) -> Tensor:
        grad, indices = slots[names.final_gradient(name)], slots.get(names.final_indices(name))
        if indices is None:
            return grad
        is_used, shape = indices >= 0, self._weights[name].shape
        with torch.inference_mode(False):
            return torch.sparse_coo_tensor(
                indices[is_used][None], grad[is_used], shape, check_invariants=False
            )

    def fill_anchors(self, slots: Mapping[str, Tensor], settings: Settings) -> None:
        """Append each updated weight that an anchor asks for to the history in its slot."""
        for index, anchor in enumerate(settings.anchors):
            if (history := slots.get(names.anchor(index))) is not None:
                plain = (x.removeprefix(names.UPDATED) for x in names.spellings(anchor.long_name))
                weight = next(self._weights[name] for name in plain if name in self._weights)
                history.copy_(history.roll(-1, 0))[-1].copy_(weight.detach())

    def precise(self, name: str) -> Tensor:
        return self._precise[name].detach()


def _call_step(optimizer: Any) -> None:
    if plain_step(optimizer) is not _NO_STEP:
        optimizer.step()
        return
    # A class that has only a rule steps by that, between its hooks.
    hooked = torch.optim.Optimizer.profile_hook_step(lambda o: step_by_rule(o, gradients_of(o)))
    hooked(optimizer)


@contextlib.contextmanager
def _gradients_set(grads: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """Inside, each weight's `grad` is a copy with the weight's dtype and strides, as autograd's."""
    before = {weight: weight.grad for weight in grads}
    with torch.inference_mode(False):
        try:
            for weight, grad in grads.items():
                if grad is None or grad.is_sparse:
                    weight.grad = grad if grad is None else grad.to(weight.device, weight.dtype)
                else:
                    weight.grad = torch.empty_like(weight)
                    as_reals(weight.grad).copy_(grad)
            yield
        finally:
            for weight, grad in before.items():
                weight.grad = grad


@contextlib.contextmanager
def _in_place(weights: Collection[Tensor], optimizers: Sequence[Any] = ()) -> Iterator[None]:
    """Turns `weight.data = new` into a write, since the programs are bound to the old memory."""
    before = [weight.data for weight in weights]
    try:
        yield
    finally:
        store.note_writes(list(weights))  # torch does not count those through `.data`.
        for weight, old in zip(weights, before, strict=True):
            if weight.data_ptr() == old.data_ptr():
                continue
            # An optimizer may have kept the old memory as the weight's earlier value.
            for state in (optimizer.state.get(weight, {}) for optimizer in optimizers):
                kept = (k for k, x in state.items() if isinstance(x, Tensor) and x.is_set_to(old))
                state.update({key: old.clone() for key in kept})
            weight.data = old.copy_(weight.data)
