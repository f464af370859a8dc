"""`x[mask]` for a mask that no input and no parameter leads to, so that its count is known."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poptorch_like.compiler.capture import internals
from poptorch_like.compiler.capture.recorder import Recorder
from poptorch_like.compiler.capture.weights import Weights


class FixedMasks:
    def __init__(self, recorder: Recorder, weights: Weights) -> None:
        self._recorder, self._weights = recorder, weights

    def places(self, mask: Any, sizes: torch.Size) -> tuple[Tensor, ...] | None:
        """What a fixed mask over leading axes of `sizes` selects: indices for each of its axes."""
        if isinstance(mask, np.ndarray) and mask.dtype == bool:
            mask = torch.tensor(mask)
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or internals.is_wrapper(mask):
            return None
        if not mask.ndim or mask.shape != sizes[: mask.ndim]:
            return None
        if (value := self._weights.value_from_buffers(mask)) is None:
            return None
        is_constant = not self._recorder.node(mask).meta["varies"]
        with internals.real_tensors():
            count = int(value.sum())
            if is_constant:
                return tuple(places.clone() for places in value.nonzero(as_tuple=True))
        message = f"A mask from a buffer selected {count} places when the model was compiled, and "
        torch._assert_async(mask.sum() == count, message + "the compiled shapes need just as many")
        return mask.nonzero_static(size=count, fill_value=0).unbind(1)

    def masked_select(self, function: Callable[..., Any], input: Tensor, mask: Tensor) -> Any:
        x, wide = torch.broadcast_tensors(input, mask)
        places = self.places(wide, x.shape)
        return function(input, mask) if places is None else x[places]
