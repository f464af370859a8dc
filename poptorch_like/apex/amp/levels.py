"""The four optimization levels, and the arguments that override them."""

from typing import Any, NamedTuple

import torch

from poptorch_like.ops.optim.scaling import ScaleRule
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.optim.scaler import LossScaler


class Properties(NamedTuple):
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None
    loss_scale: float | str | LossScaler


_LEVELS = {
    "O0": Properties(torch.float32, False, None, False, 1.0),
    "O1": Properties(None, True, None, None, "dynamic"),
    "O2": Properties(torch.float16, False, True, True, "dynamic"),
    "O3": Properties(torch.float16, False, False, False, 1.0),
}


def properties(level: str, **overrides: Any) -> Properties:
    """The level's properties, with each override that is not None."""
    if level not in _LEVELS:
        raise RuntimeError(
            f"Unexpected optimization level {level!r}. Use 'O0', 'O1', 'O2' or 'O3', which begin "
            "with the letter O, not with a zero."
        )
    given = {name: value for name, value in overrides.items() if value is not None}
    if "keep_batchnorm_fp32" in given:
        keep = given["keep_batchnorm_fp32"]
        if str(keep) not in ("True", "False"):
            raise RuntimeError(f"keep_batchnorm_fp32 is {keep!r}. Use True, False or None.")
        given["keep_batchnorm_fp32"] = str(keep) == "True"
    if given.get("cast_model_type") is False:
        given["cast_model_type"] = None
    if given.get("cast_model_type") not in (None, torch.float32, *HALF_TYPES):
        raise RuntimeError(
            f"cast_model_type is {given['cast_model_type']!r}. Use torch.float16, torch.bfloat16 "
            "or torch.float32, or False to leave the model as it is."
        )
    if level == "O1":
        if given.get("cast_model_type") not in HALF_TYPES:
            given.pop("cast_model_type", None)
        if name := min(given.keys() - {"loss_scale", "patch_torch_functions"}, default=None):
            raise RuntimeError(
                f"O1 casts each operation and keeps float32 weights, so {name} makes no sense "
                f"there. Leave {name} at None, or use O2."
            )
    elif given.get("patch_torch_functions"):
        raise RuntimeError("patch_torch_functions=True is for O1 alone. Use opt_level='O1'.")
    return _LEVELS[level]._replace(**given)


def make_scaler(
    loss_scale: float | str | LossScaler,
    min_scale: float | None = None,
    max_scale: float = ScaleRule().max_scale,
) -> LossScaler:
    if isinstance(loss_scale, LossScaler):
        return loss_scale
    if loss_scale == "dynamic":
        return LossScaler(min_scale=min_scale or ScaleRule().min_scale, max_scale=max_scale)
    try:
        scale = float(loss_scale)
    except (TypeError, ValueError):
        raise ValueError(f"loss_scale is {loss_scale!r}. Use a number or 'dynamic'.") from None
    return LossScaler(scale, dynamic=False)
