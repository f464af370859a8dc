"""The `poptorch.*` operations and helpers that the package exports."""

import poptorch_like.replica_groups  # noqa: F401
from poptorch_like.compiler.capture.overlap import set_overlap_for_input, set_overlap_for_output
from poptorch_like.control_flow import cond, for_loop
from poptorch_like.data import AsynchronousDataAccessor
from poptorch_like.host_ops import CPU, NameScope, ctc_beam_search_decoder, ipu_print_tensor
from poptorch_like.ops.custom import custom_op, register_custom_op, register_custom_op_library
from poptorch_like.ops.hints import Attribute, fps, nearest, nop, set_available_memory
from poptorch_like.ops.multi_conv import MultiConv
from poptorch_like.ops.pieces import dynamic_slice, dynamic_update, serializedMatMul
from poptorch_like.options.hints import TensorLocationSettings

__all__ = [
    "CPU",
    "AsynchronousDataAccessor",
    "Attribute",
    "MultiConv",
    "NameScope",
    "TensorLocationSettings",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "register_custom_op",
    "register_custom_op_library",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
