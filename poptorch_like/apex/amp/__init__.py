"""Apex's automatic mixed precision, for eager loops and for `trainingModel`."""

from poptorch_like.apex.amp import _amp_state  # noqa: F401
from poptorch_like.apex.amp.frontend import initialize, load_state_dict, state_dict
from poptorch_like.apex.amp.functions import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from poptorch_like.apex.amp.handle import init
from poptorch_like.apex.amp.loop import master_params, scale_loss

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
