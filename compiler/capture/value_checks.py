"""Python that reads a tensor only to raise an error, which compiles to a check on every run."""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.python import bytecode
from poptorch_like.ops.registry import aten
from poptorch_like.options.log import OWN_FOLDERS

_DISPATCHING = (*OWN_FOLDERS, _torch.ops_module.__file__)
_CONDITIONS: dict[Any, Callable[..., Tensor | None]] = {
    aten._local_scalar_dense.default: lambda x: x if x.dtype == torch.bool else None,
    aten.equal.default: lambda a, b: (a == b).all() if a.shape == b.shape else None,
    aten.allclose.default: lambda *arguments: torch.isclose(*arguments).all(),
}
"""For each operator that hands Python a bool, the same as a tensor."""


def checked_answer(op: Any, named: Mapping[str, Any]) -> bool | None:
    """The result of `op` with which the model goes on, if the other one makes it raise."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_DISPATCHING):
        frame = frame.f_back
    answer = bytecode.answer_that_does_not_raise(frame) if op in _CONDITIONS else None
    if answer is None or (condition := _CONDITIONS[op](*named.values())) is None:
        return None
    aten._assert_async.msg(condition == answer, "The model's own check of a tensor's values failed")
    return answer
