"""Compiles a region for the sizes of a call, or finds an earlier compilation that serves them."""

import collections
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.region.interface import TensorSpec, dense_strides
from poptorch_like.compiler.capture.region.nodes import examples_of, first_line
from poptorch_like.compiler.capture.region.trace import RegionRequest, trace_region
from poptorch_like.compiler.executable import Executable
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.compiler.pipeline import Compiled, Pipeline
from poptorch_like.dynamo import refusals
from poptorch_like.dynamo.call import Call
from poptorch_like.dynamo.passes import CompiledRegion
from poptorch_like.dynamo.rewriting import COMPUTED
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.caching import CachedCompilation
from poptorch_like.executor.sizes import Family, Numbers, Pattern
from poptorch_like.executor.targets import pipeline_for
from poptorch_like.ops.ir.size import SizeNeeded
from poptorch_like.ops.ir.symints import SYMBOLIC, TorchSymbols
from poptorch_like.options import Options
from poptorch_like.options.errors import UnsupportedOpError
from poptorch_like.options.garbage import quick_collections
from poptorch_like.options.log import logger
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.devices.device import Device, choose_devices
from poptorch_like.runtime.region import ActivationPool, RegionProgram

_COMPILATIONS_KEPT = 64


class _Entry(NamedTuple):
    common: Hashable
    values_for: Callable[[Numbers], Sequence[int] | None]
    """The values of its variables in a call with these numbers, if it can serve that call."""
    compiled: CompiledRegion


class _Signature:
    """The arguments of a call: the numbers that may become symbols, and all the rest."""

    def __init__(self, args: Sequence[Any], nodes: Sequence[fx.Node], open_: Sequence[int]) -> None:
        self._arguments = [
            _described(x) if n.users else None for x, n in zip(args, nodes, strict=True)
        ]
        self._places: dict[int, slice] = {}
        numbers: list[int] = []
        examples: list[Any] = []
        common: list[Hashable] = []
        for i in open_:
            each, example, start = self._arguments[i], examples_of(nodes[i]), len(numbers)
            if isinstance(each, TensorSpec):
                order, (fake,) = each.dense_order(), example or [args[i]]
                numbers += each.shape + (each.strides if order is None else ())
                examples += fake.shape + (fake.stride() if order is None else ())
                common.append((len(each.shape), order, each.requires_grad))
            elif type(each) is int:
                numbers.append(each)
                examples += example or [each]
            else:
                common.append(repr(each))
                continue
            self._places[i] = slice(start, len(numbers))
        self.common, self.numbers = tuple(common), tuple(numbers)
        self.declared = {i: str(x) for i, x in enumerate(examples) if isinstance(x, torch.SymInt)}
        """The numbers that Dynamo has made symbolic, with its formula for each."""
        self.shape = CallShape(("sizes",), (pytree.flatten(self.numbers, []),), ())

    def arguments(self, pattern: Pattern | None) -> list[Any]:
        """The arguments of a trace."""
        arguments = list(self._arguments)
        for i, place in self._places.items() if pattern else ():
            each, own = arguments[i], pattern.numbers[place]  # type: ignore[union-attr]
            if not isinstance(each, TensorSpec):
                arguments[i] = own[0]
            elif own != self.numbers[place]:
                shape, strides = own[: len(each.shape)], own[len(each.shape) :]
                order = each.dense_order()
                strides = strides if order is None else dense_strides(shape, order)
                arguments[i] = each._replace(shape=shape, strides=strides)
        return arguments


def _described(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return TensorSpec(x.dtype, tuple(x.shape), x.stride(), x.requires_grad)


class Compilations:
    """The compilations of one region, each of which serves some sizes of its arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._nodes = module, module.graph.find_nodes(op="placeholder")
        self.open_arguments = [i for i, node in enumerate(self._nodes) if _is_open(node)]
        """The positions of the arguments whose sizes or values Dynamo's guards do not fix."""
        self._families: dict[Hashable, Family] = collections.defaultdict(Family)
        self._entries: collections.deque[_Entry] = collections.deque(maxlen=_COMPILATIONS_KEPT)

    def call_for(self, args: Sequence[Any]) -> Call:
        """Raises `Uncompilable` if some of the nodes must be left to torch."""
        signature = _Signature(args, self._nodes, self.open_arguments)
        for common, values_for, compiled in self._entries:
            if common == signature.common and (values := values_for(signature.numbers)) is not None:
                return Call(compiled, values)
        with quick_collections():
            entry = self._compiled(signature, list(filter(torch.is_tensor, args)))
        self._entries.appendleft(entry)
        values = entry.values_for(signature.numbers)
        assert values is not None
        return Call(entry.compiled, values)

    def _compiled(self, signature: _Signature, tensors: Sequence[Tensor]) -> _Entry:
        device = device_for(refusals.device_of(self._module.graph))
        settings = Settings(training=True, cache_dir=Options().cache_dir, model_name="region")
        pipeline, family = pipeline_for([device], settings), self._families[signature.common]
        pattern = family.pattern_for(signature.shape, 1, signature.declared)
        compile_ = functools.partial(self._compile, signature, tensors, device, pipeline)
        while pattern:
            try:
                return compile_(pattern)
            except (SizeNeeded, Exception) as error:
                logger.debug("Compiling with symbolic sizes has failed", exc_info=True)
                pattern = family.narrowed(signature.shape, pattern, error)
        return compile_(None)

    def _compile(
        self,
        signature: _Signature,
        tensors: Sequence[Tensor],
        device: Device,
        pipeline: Pipeline,
        pattern: Pattern | None,
    ) -> _Entry:
        start, variables = time.perf_counter(), pattern.variables if pattern else None
        take_guards = TorchSymbols(variables).take_guards if variables else lambda: None
        arguments, is_cuda = signature.arguments(pattern), device.provider == "cuda"
        request = RegionRequest(self._module, arguments, tensors, variables, is_cuda)
        captured = trace_region(request, pipeline.settings)
        take_guards()

        def build() -> Compiled:
            try:
                compiled = pipeline.compile_region(captured)
            except UnsupportedOpError as error:
                raise captured.refusal(error.ops) from None
            take_guards()  # Lowering traces some operators' decompositions.
            return compiled

        cache = CachedCompilation(pipeline, OptimizerPlan())
        cache.find(captured)
        _, executable, optimized = cache.get(build)
        programs = {name: RegionProgram(program, device) for name, program in optimized.items()}
        line, seconds = first_line(self._module.graph), time.perf_counter() - start
        logger.info(f"Compiled the graph at {line} in {seconds:.2f} s. Cache: {cache.outcome}")
        compiled = CompiledRegion(
            captured.interface,
            programs,
            executable.checks,
            device.engine,
            ActivationPool.shared(),
            {},
        )
        return _Entry(signature.common, _matcher(signature.numbers, pattern, executable), compiled)


def device_for(place: torch.device) -> Device:
    """A region runs where its tensors lie."""
    return choose_devices([str(place)])[0]


def _matcher(
    own: Numbers, pattern: Pattern | None, executable: Executable
) -> Callable[[Numbers], Sequence[int] | None]:
    if pattern is None:
        return lambda numbers: () if numbers == own else None
    # Those of an executable from the cache also have the guards that its passes left.
    variables = executable.variables or pattern.variables
    match, admits = pattern.matcher(), variables.admitter()

    def values_for(numbers: Numbers) -> Sequence[int] | None:
        symbols = match(numbers)
        return variables.values(symbols) if symbols and admits(*symbols) else None

    return values_for


def _is_open(node: fx.Node) -> bool:
    example = node.meta.get(_torch.EXAMPLE)
    if node.meta.get(COMPUTED) or not isinstance(example, Tensor):
        return True
    is_strided = example.layout == torch.strided and not example.is_nested
    return is_strided and any(isinstance(x, SYMBOLIC) for x in (*example.shape, *example.stride()))
