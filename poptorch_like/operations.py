"""The `poptorch.*` operations and helpers that the package exports on first use."""

from poptorch_like.control_flow import cond, for_loop
from poptorch_like.data import AsynchronousDataAccessor
from poptorch_like.ops.custom import custom_op, register_custom_op, register_custom_op_library
from poptorch_like.ops.hints import (
    Attribute,
    MultiConv,
    fps,
    nearest,
    nop,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from poptorch_like.ops.pieces import dynamic_slice, dynamic_update, serializedMatMul
from poptorch_like.options.hints import TensorLocationSettings

__all__ = [
    "AsynchronousDataAccessor",
    "Attribute",
    "MultiConv",
    "TensorLocationSettings",
    "cond",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "nearest",
    "nop",
    "register_custom_op",
    "register_custom_op_library",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
