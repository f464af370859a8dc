"""Float32 master weights: the optimizer updates them, and the model's half parameters follow."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like._writes import WriteCounter
from poptorch_like.ops.registry import HALF_TYPES, compute_type
from poptorch_like.optim.recipes import parameters_of

_live: "weakref.WeakSet[MasterWeights]" = weakref.WeakSet()


def master_for(weight: Tensor) -> Tensor:
    """The float32 master of a model's parameter, or the parameter itself if it has none."""
    return next((each.master_of[weight] for each in _live if weight in each.master_of), weight)


def unrounded(weight: Tensor, master: Tensor | None = None) -> Tensor:
    """A half weight's value in float32, with the bits that only its master has."""
    if weight.dtype not in HALF_TYPES:
        return weight.detach()
    value = weight.detach()
    wide = (master_for(weight) if master is None else master).detach().to(value.device).float()
    # Where the weight was written since the last step, its master is out of date.
    return wide.where(wide.to(value.dtype) == value, value.float())


class _Stamp(NamedTuple):
    """Changes whenever a tensor is written, and at times when it is only read."""

    version: int
    counter: WriteCounter
    writes: int

    @classmethod
    def of(cls, tensor: Tensor, earlier: "_Stamp | None") -> "_Stamp":
        with _torch.no_function_modes():
            version, address = _torch.version_of(tensor), _torch.address(tensor)
        has_moved = earlier is None or _torch.address(earlier.counter.tensor) != address
        counter = earlier.counter if earlier and not has_moved else WriteCounter(tensor)
        return cls(version, counter, counter.count())


class MasterWeights:
    """The masters of some half parameters. Several optimizers may share them."""

    def __init__(self) -> None:
        self.master_of: dict[Tensor, Tensor] = {}
        self.model_of: dict[Tensor, Tensor] = {}
        self._stamps: dict[int, _Stamp] = {}
        """By id, of each weight and master when the two last agreed."""

    def __getstate__(self) -> dict[str, Any]:
        return {"master_of": self.master_of, "model_of": self.model_of}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stamps={})
        _live.add(self)

    def take_over(
        self, optimizer: torch.optim.Optimizer, originals: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """Put masters in the place of the optimizer's trainable half parameters.

        A new master starts from `originals`, the values before they were halved, if it is there.
        """
        _live.add(self)
        for group in optimizer.param_groups:
            for i, weight in enumerate(group["params"]):
                if weight.dtype not in HALF_TYPES or not weight.requires_grad:
                    continue
                if weight not in self.master_of:
                    start = (originals or {}).get(weight, weight).detach()
                    master = nn.Parameter(start.to(torch.float32, copy=True))
                    self.master_of[weight], self.model_of[master] = master, weight
                    self._note_agreement(weight, master)
                group["params"][i] = self.master_of[weight]
                if weight in optimizer.state:
                    state = optimizer.state.pop(weight).items()
                    optimizer.state[group["params"][i]] = {k: _widened(v) for k, v in state}

    def pairs(self, optimizer: torch.optim.Optimizer) -> Iterator[tuple[Tensor, Tensor]]:
        """The model's parameter and the optimizer's, which differ only where there is a master."""
        for weight in parameters_of(optimizer):
            yield self.model_of.get(weight, weight), weight

    @torch.no_grad()
    def copy_to_model(self, optimizer: torch.optim.Optimizer) -> None:
        for weight, master in self.pairs(optimizer):
            if weight is not master:
                weight.copy_(master)
                self._note_agreement(weight, master)

    def follow_model(self) -> None:
        """Before a step: give the masters what has been written to the model's parameters."""
        for weight, master in self.master_of.items():
            before = self._stamps.get(id(weight))
            now = _Stamp.of(weight, before)
            if now == before:
                continue
            # If only the master's version has moved, the weight was read and the master written.
            own = self._stamps.get(id(master))
            if before and own and now[:2] == before[:2] and _Stamp.of(master, own)[:2] != own[:2]:
                continue
            master.detach().copy_(unrounded(weight, master))
            self._note_agreement(weight, master)

    def note_step(self) -> None:
        """A compiled step has written each master and its weight together."""
        for weight, master in self.master_of.items():
            self._note_agreement(weight, master)

    def _note_agreement(self, weight: Tensor, master: Tensor) -> None:
        for tensor in (weight, master):
            self._stamps[id(tensor)] = _Stamp.of(tensor, self._stamps.get(id(tensor)))


def unscaled(grad: Tensor, scale: float) -> Tensor:
    """A scaled gradient divided by `scale`, in float32 or wider."""
    return grad.detach().to(compute_type(grad.dtype)) / scale


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value
