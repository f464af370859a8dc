"""`amp.initialize`, and the checkpoint of its scalers."""

import collections
import types
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any, Literal

import torch
from torch import nn

from poptorch_like._executors import is_compiled
from poptorch_like.apex.amp import levels
from poptorch_like.apex.amp.functions import take_casting
from poptorch_like.apex.fp16_utils.optimizer import FP16_Optimizer
from poptorch_like.apex.half_models import CastingForward, checkpoint_in_float, convert
from poptorch_like.autocasting import Policy
from poptorch_like.executor.executor import PoplarExecutor, is_wrapped
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.optim.masters import MasterWeights
from poptorch_like.optim.mixed import MixedStep, Setup, mixed_step_of
from poptorch_like.optim.recipes import innermost
from poptorch_like.optim.scaler import LossScaler, check_state
from poptorch_like.options.log import warn

latest_scalers: list[LossScaler] = []
"""The scalers of the latest `initialize`, which `state_dict` addresses."""
latest_choices: dict[str, Any] = {}
"""The settings of the latest `initialize`, as `_amp_state` shows it."""
disabled: weakref.WeakSet[Any] = weakref.WeakSet()
"""The optimizers that were initialized with `enabled=False`."""


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | Literal[False] | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | LossScaler | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    *,
    policy: Policy | None = None,
) -> Any:
    """Set models and optimizers up for `opt_level`, in place, and return them as they came.

    `policy` replaces the preset of O1.
    """
    result = models if optimizers is None else (models, optimizers)
    all_optimizers = [] if optimizers is None else listed(optimizers)
    if not enabled:
        latest_scalers.clear()
        latest_choices.clear()
        disabled.update(map(innermost, all_optimizers))
        return result
    chosen = levels.properties(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    if policy is not None and not (isinstance(policy, Policy) and chosen.patch_torch_functions):
        raise RuntimeError("policy takes an autocasting.Policy, and needs opt_level='O1'.")
    if not isinstance(cast_model_outputs, torch.dtype | None):
        raise RuntimeError(f"cast_model_outputs is {cast_model_outputs!r}. Use a torch dtype.")
    if num_losses < 1 or (num_losses > 1 and isinstance(loss_scale, LossScaler)):
        raise RuntimeError("num_losses must be at least 1, and just 1 if a LossScaler is given.")
    for model in listed(models):
        _check_model(model)
    for optimizer in all_optimizers:
        _check_optimizer(optimizer)
    latest_scalers[:] = [
        levels.make_scaler(chosen.loss_scale, min_loss_scale, max_loss_scale)
        for _ in range(num_losses)
    ]
    shown = types.SimpleNamespace(enabled=True, opt_level=opt_level, **chosen._asdict())
    latest_choices.update(opt_properties=shown, verbosity=verbosity)

    casting = take_casting(policy)
    is_verbose = verbosity > 0 and _is_first_process()
    setup = Setup([*latest_scalers], MasterWeights() if chosen.master_weights else None, is_verbose)
    originals = {p: p.detach() for model in listed(models) for p in model.parameters()}
    for model in listed(models):
        own, dtype = vars(model).get("forward"), chosen.cast_model_type
        if dtype:
            convert(model, dtype, spare_batch_norm=bool(chosen.keep_batchnorm_fp32))
        if dtype in HALF_TYPES:
            checkpoint_in_float(model)
        setup.mark(model)
        vars(model)["forward"] = CastingForward(
            model,
            own.own_forward if isinstance(own, CastingForward) else own,
            inputs=dtype,
            outputs=cast_model_outputs or torch.float32,
            casting=casting if chosen.patch_torch_functions else None,
            verbose=verbosity > 1,
        )
    for optimizer in map(innermost, all_optimizers):
        if setup.masters:
            setup.masters.take_over(optimizer, originals)
        MixedStep(optimizer, setup)
    if is_verbose:
        print(f"amp {opt_level}: " + ", ".join(f"{k}={v}" for k, v in chosen._asdict().items()))
    return result


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """The state of the latest `initialize`'s scalers."""
    destination = collections.OrderedDict() if destination is None else destination
    for i, scaler in enumerate(latest_scalers):
        unskipped = int(scaler.state["good_steps"])
        destination[f"loss_scaler{i}"] = {"loss_scale": scaler.scale, "unskipped": unskipped}
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the scalers, in order. Call `initialize` first."""
    if unexpected := [key for key in state_dict if "loss_scaler" not in key]:
        raise RuntimeError(f"Unexpected keys {unexpected}. Pass what amp.state_dict() returned.")
    if len(state_dict) != len(latest_scalers):
        warn(
            f"The state has {len(state_dict)} loss scalers, but amp has {len(latest_scalers)}. "
            "Call amp.initialize first, with the num_losses of the saved run."
        )
    loads = [
        (scaler, {"scale": saved.get("loss_scale"), "good_steps": saved.get("unskipped")})
        for scaler, saved in zip(latest_scalers, state_dict.values(), strict=False)
    ]
    for _, state in loads:
        check_state(state)
    for scaler, state in loads:
        scaler.load_state_dict(state)


def listed(items: Any) -> list[Any]:
    return items if isinstance(items, list) else [items]


def _is_first_process() -> bool:
    group = torch.distributed
    return not (group.is_available() and group.is_initialized()) or group.get_rank() == 0


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module | PoplarExecutor):
        raise TypeError(f"models must be a Module or a list of them, got {type(model).__name__}.")
    if is_wrapped(model):
        raise RuntimeError("The model is already wrapped. Call amp.initialize before wrapping it.")
    if any(cls.__name__.endswith("DataParallel") for cls in type(model).__mro__):
        raise RuntimeError(
            f"The model is inside {type(model).__name__}. Call amp.initialize first, and wrap the "
            "model that it returns."
        )
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if weight.dtype in HALF_TYPES:
            raise RuntimeError(
                f"{name} is {weight.dtype}, but amp needs a float32 model, which it converts "
                "itself. Remove the call to half(), and initialize each model once."
            )


def _check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, FP16_Optimizer):
        raise RuntimeError("amp replaces FP16_Optimizer. Pass the plain optimizer, and use O2.")
    if not isinstance(optimizer, torch.optim.Optimizer):
        name = type(optimizer).__name__
        raise TypeError(f"optimizers must be an Optimizer, a list of them or None, got {name}.")
    if mixed_step_of(innermost(optimizer)) or is_compiled(innermost(optimizer)):
        raise RuntimeError(
            "This optimizer was passed to amp.initialize or trainingModel before. Initialize each "
            "optimizer once, before wrapping."
        )
