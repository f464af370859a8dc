"""Calls a compiled region as one node of the autograd graph, with eager's writes and aliases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.region.interface import Held, View
from poptorch_like.compiler.capture.tracer.functionalize import Layout
from poptorch_like.dynamo.passes import BackwardPass, CompiledRegion, ForwardPass
from poptorch_like.ops.ir.size import value_of
from poptorch_like.options.errors import Error


class Call:
    """Serves the calls of a region in which the variables of its sizes have these `values`."""

    def __init__(self, compiled: CompiledRegion, values: Sequence[int]) -> None:
        interface, outputs = compiled.interface, range(compiled.interface.outputs)
        self.forward, self.backward = ForwardPass(compiled, values), BackwardPass(compiled, values)
        self.constant = [i for i in outputs if not interface.specs[names.output(i)].requires_grad]
        """The outputs that have no gradient."""
        self.written = {write.argument for write in interface.writes}
        self._differentiable = list(interface.gradients)
        self._copies = [x for x in interface.writes if x.output is not None]
        self._counted = [x.argument for x in interface.writes if x.output is None and x.counts]
        self._results = [_at(result, values) for result in interface.results]
        self._returns_outputs = self._results == [Held(i) for i in outputs]

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        if self._differentiable:
            outputs = CompiledGraph.apply(self, args, *[args[i] for i in self._differentiable])
        else:
            outputs, _ = self.forward(args)
        for write in self._copies:
            target = args[write.argument]
            with torch.set_grad_enabled(write.is_differentiable):
                (target if write.counts else target.data).copy_(outputs[write.output])
        if self._counted:
            torch.autograd.graph.increment_version([args[i] for i in self._counted])
        if self._returns_outputs:
            return outputs
        return tuple([_built(result, args, outputs) for result in self._results])


class CompiledGraph(torch.autograd.Function):
    """Users see its name in `grad_fn` and in profiles."""

    @staticmethod
    def forward(context: Any, call: Call, args: Sequence[Any], *_: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = call.forward(args)
        context.call = call
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*[outputs[i] for i in call.constant])
        return outputs

    @staticmethod
    @torch.compiler.disable  # A compiled function may call `backward`.
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise _refusal("be differentiated twice, as create_graph=True asks")
        if any(x is not None and _torch.is_batched(x) for x in given):
            raise _refusal("take a batch of gradients, as vmap and is_grads_batched give it")
        return None, None, *context.call.backward(context.saved_tensors, given)


def _refusal(what: str) -> Error:
    fix = "Make that forward pass under torch.compiler.set_stance('force_eager')."
    return Error(f"A compiled graph cannot {what}.", fix=fix)


def _at(result: Any, values: Sequence[int]) -> Any:
    if not isinstance(result, View):
        return value_of(result, values)
    shape, strides = (tuple(value_of(x, values) for x in each) for each in result.layout[:2])
    return result._replace(layout=Layout(shape, strides, value_of(result.layout.offset, values)))


def _built(result: Any, args: Sequence[Any], outputs: Sequence[Tensor]) -> Any:
    if isinstance(result, Held):
        return (args if result.is_argument else outputs)[result.position]
    if not isinstance(result, View):
        return result
    base, (shape, strides, offset) = _built(result.base, args, outputs), result.layout
    base = base.detach() if result.is_detached else base
    return base.as_strided(shape, strides, base.storage_offset() + offset)
