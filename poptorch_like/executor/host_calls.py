"""Calls the functions that a model has wrapped in `poptorch.CPU`, in the middle of a run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like._torch import FakeTensor
from poptorch_like.compiler.capture.effects import HostFunction
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.poptorch.arguments import listed
from poptorch_like.options.errors import Error


class _Record(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]


class HostCalls:
    """A function may draw numbers or keep state, so a call that runs again reuses its results."""

    def __init__(self) -> None:
        self._made: list[_Record] = []
        """The function calls of the present run, in order."""
        self._reusable: list[_Record] = []
        """Those of the same call's earlier runs that the present one has not come to yet."""

    def start_again(self) -> None:
        self._made, self._reusable = [], self._made + self._reusable

    def end_call(self) -> None:
        self._made, self._reusable = [], []

    @torch.no_grad()
    def run(
        self,
        functions: Mapping[str, HostFunction],
        step: str,
        may_repeat: bool,
        tensors: Mapping[str, Tensor],
    ) -> None:
        """Do a host step on the tensors of its slots. `may_repeat` if the call may run again."""
        host = functions[step]
        inputs = [tensors[slot] for slot in host.step.inputs]
        results = self._once(host, _copies(inputs)) if may_repeat else _call(host, inputs)
        for slot, value in zip(host.step.outputs, results, strict=True):
            tensors[slot].copy_(value)

    def _once(self, host: HostFunction, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for i, record in enumerate(self._reusable):
            if record.function == host.function and _are_equal(record.inputs, inputs):
                del self._reusable[i]
                break
        else:
            record = _Record(host.function, inputs, _copies(_call(host, inputs)))
        self._made.append(record)
        return record.results


def _call(host: HostFunction, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The function gets copies, which it may keep or change."""
    inputs = _copies(tensors)
    try:
        result = host.function(*inputs)
    except Exception as error:
        raise Error(f"{host.title} raised {error!r}.", host.source) from error
    results = [] if result is None else listed(result)
    if any(isinstance(x, FakeTensor) for x in results):
        raise Error(
            f"{host.title} uses a tensor of the model that is not among its arguments.",
            host.source,
            "Pass it as an argument.",
        )
    found = [TensorType.of(x) if isinstance(x, Tensor) else type(x).__name__ for x in results]
    if tuple(found) != host.results:
        raise Error(
            f"{host.title} returned ({', '.join(map(str, found))}), but it was compiled for "
            f"({', '.join(map(str, host.results))}), which it returns for zeros.",
            host.source,
            "Pad its results to fixed shapes.",
        )
    return results


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def _are_equal(old: Sequence[Tensor], new: Sequence[Tensor]) -> bool:
    if [*map(TensorType.of, old)] != [*map(TensorType.of, new)]:
        return False
    return all(a.allclose(b, rtol=0, atol=0, equal_nan=True) for a, b in zip(old, new, strict=True))
