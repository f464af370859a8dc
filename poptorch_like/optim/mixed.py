"""What `amp.initialize` gives an optimizer: scalers, masters, and a step that can skip."""

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like.ops.autocast.casting import casting_disabled
from poptorch_like.optim.masters import MasterWeights, master_for
from poptorch_like.optim.recipes import parameters_of
from poptorch_like.optim.scaler import LossScaler, until_clean
from poptorch_like.optim.several import members_of
from poptorch_like.options.errors import Error

_ATTRIBUTE = "_poptorch_amp"
_METHODS = ("step", "zero_grad", "add_param_group", "__getstate__")


def mixed_step_of(optimizer: object) -> "MixedStep | None":
    """What amp has given the optimizer, if anything. For a list, that of its first member."""
    return vars(members_of(optimizer)[0]).get(_ATTRIBUTE)


def own_scaler(optimizer: object) -> LossScaler | None:
    """The scaler that the optimizer has from amp, or as its `loss_scaling`."""
    given, mixed = vars(optimizer).get("loss_scaling", 1.0), mixed_step_of(optimizer)
    if mixed is None:
        return given if isinstance(given, LossScaler) else None
    if len(mixed.scalers) > 1:
        raise Error(
            "A compiled step has one total loss, but amp was initialized with num_losses > 1.",
            fix="Leave num_losses at 1, and call amp.initialize once for each wrapped model.",
        )
    if given != 1 and given is not mixed.scalers[0]:
        raise Error(
            f"Two loss scalers on one model: amp's, and the optimizer's loss_scaling={given}.",
            fix="Remove loss_scaling, and pass it as amp.initialize(loss_scale=...).",
        )
    return mixed.scalers[0]


@dataclass(eq=False)
class Setup:
    """What the models and the optimizers of one `amp.initialize` share."""

    scalers: Sequence[LossScaler]
    masters: MasterWeights | None = None
    verbose: bool = False

    def mark(self, model: nn.Module) -> None:
        """Let `follow_amp` find this."""
        vars(model)[_ATTRIBUTE] = self


def follow_amp(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Give an optimizer that amp never saw the scaler and the masters of the model it trains."""
    if mixed_step_of(optimizer):
        return
    held = set(parameters_of(optimizer))
    setups = {
        setup
        for module in model.modules()
        if (setup := vars(module).get(_ATTRIBUTE))
        and any(p in held or master_for(p) in held for p in module.parameters())
    }
    if len(setups) > 1:
        raise Error(
            "Two loss scalers on one model: its parts come from separate calls of amp.initialize.",
            fix="Pass them to one call, as a list, together with the optimizer.",
        )
    if setups:
        MixedStep(optimizer, setups.pop())


class MixedStep:
    """Takes over methods of one optimizer object. Its class is left as it is."""

    def __init__(self, optimizer: torch.optim.Optimizer, setup: Setup) -> None:
        self.optimizer, self.scalers, self.verbose = optimizer, setup.scalers, setup.verbose
        self.keeps_masters, self.masters = bool(setup.masters), setup.masters or MasterWeights()
        self.skips_next = False
        self.aside: dict[Tensor, Tensor | None] | None = None
        """The unscaled gradients of earlier passes, while `.grad` holds scaled ones."""
        self.complete_masters()
        self._install()

    def complete_masters(self) -> None:
        """Give masters to the parameters that were added or unfrozen since the last time."""
        if self.keeps_masters:
            self.masters.take_over(self.optimizer)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each of the model's parameters with its master, or with itself if it has none."""
        return list(self.masters.pairs(self.optimizer))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_plain"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._install()

    def _install(self) -> None:
        self._plain = {name: getattr(self.optimizer, name) for name in _METHODS}
        own: list[Callable[..., Any]]
        own = [self._step, self._zero_grad, self._add_param_group, self._optimizer_state]
        for name, method in zip(_METHODS, own, strict=True):
            vars(self.optimizer)[name] = _bound(self.optimizer, method, self._plain[name])
        vars(self.optimizer)[_ATTRIBUTE] = self

    def _optimizer_state(self) -> dict[str, Any]:
        state = self._plain["__getstate__"]() or vars(self.optimizer)
        return {k: v for k, v in state.items() if k not in _METHODS} | {_ATTRIBUTE: self}

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None and self.keeps_masters:
            raise RuntimeError(
                "step(closure) does not work with master weights. Use opt_level O1, or run the "
                "closure yourself and call step()."
            )
        if self.aside is not None:
            raise RuntimeError(
                "The gradients are still scaled. Call step() after a scale_loss block, the last "
                "one without delay_unscale."
            )
        skips, self.skips_next, result = self.skips_next, False, None
        _torch.note_step(self.optimizer)  # A scheduler may follow a skipped step.
        if not skips and closure is not None:
            result = self._plain["step"](lambda: until_clean(closure, self._discard, self.scalers))
        elif not skips:
            with casting_disabled():
                self.masters.follow_model()
                result = self._plain["step"]()
                self.masters.copy_to_model(self.optimizer)
        for weight, master in self.pairs():
            if weight is not master:
                master.grad = None
        return result

    def _discard(self) -> bool:
        """Drop the gradients if they overflowed, and say whether they did."""
        overflowed, self.skips_next = self.skips_next, False
        if overflowed:
            self._zero_grad()
        return overflowed

    def _zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._plain["zero_grad"](*args, **kwargs)
        self.aside = None
        for weight, master in self.pairs():
            if weight is not master:
                weight.grad = None

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._plain["add_param_group"](param_group)
        self.complete_masters()


def _bound(owner: object, method: Callable[..., Any], like: Any) -> types.MethodType:
    """Schedulers need `optimizer.step` to be a bound method, and to keep the mark they left."""

    @functools.wraps(like)
    def function(_owner: object, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return types.MethodType(function, owner)
