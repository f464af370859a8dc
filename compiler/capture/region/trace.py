"""Traces a region with the tracer of whole steps: forward, and backward from all its results."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from poptorch_like import _torch
from poptorch_like.compiler.capture.calls import Calls
from poptorch_like.compiler.capture.devices import Devices
from poptorch_like.compiler.capture.fingerprint import Fingerprint, fingerprint
from poptorch_like.compiler.capture.model import autocast_as, present_autocast, tracing_modes
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.python.trace import Changing, PythonTrace
from poptorch_like.compiler.capture.region.boundary import Boundary, Uncrossable
from poptorch_like.compiler.capture.region.interface import Interface, TensorSpec
from poptorch_like.compiler.capture.region.nodes import Uncompilable, is_mode_switch, line_of
from poptorch_like.compiler.capture.tracer.graph import as_module
from poptorch_like.compiler.capture.tracer.origins import Origins
from poptorch_like.compiler.capture.tracer.recorder import Recorder, clean_slate
from poptorch_like.ops.ir import Origin, TensorType
from poptorch_like.ops.ir.graph import inverse
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.loops import MustUnroll
from poptorch_like.options import background
from poptorch_like.options.errors import MissingOp, SourceLine
from poptorch_like.options.settings import Settings


@dataclass(frozen=True)
class RegionRequest:
    """What is to be traced."""

    module: fx.GraphModule
    arguments: Sequence[TensorSpec | Any]
    """One for each placeholder. Those that are no tensors stand for themselves."""
    tensors: Sequence[Tensor]
    """The real ones, of which only the devices matter."""
    variables: Variables | None
    targets_cuda: bool


class RegionCapture:
    """A finished trace of a region."""

    def __init__(self, recorder: Recorder, boundary: Boundary, variables: Variables | None) -> None:
        self.interface: Interface
        self.interface, outputs = boundary.finish()
        self.variables, self._origins = variables, recorder.origins
        specs = self.interface.specs
        self.inputs = [TensorType(*spec[:2]) for spec in specs.values()]
        self.weight_types: Mapping[str, TensorType] = {}
        self.module = as_module(recorder.graph, outputs)
        """It returns a dict by slot name: the outputs, the written arguments and the gradients."""

    def fingerprint(self) -> Fingerprint:
        """Equal for regions that compile to the same programs."""
        strides = tuple((slot, spec.strides) for slot, spec in self.interface.specs.items())
        quotients = self.variables and list(self.variables.quotients)
        return fingerprint(self.module.graph, (strides, quotients))

    def refusal(self, missing: Sequence[MissingOp]) -> Uncompilable:
        """Names the nodes from which these operators come."""
        assert isinstance(self._origins, _NodeOrigins)
        return self._origins.refusal(missing)


def trace_region(request: RegionRequest, settings: Settings) -> RegionCapture:
    """Trace under the caller's grad mode and autocast, but under nothing else of the caller's.

    A region's first call may come under any of torch's modes, under the saved-tensor hooks of a
    checkpoint, or inside a backward pass. All of those belong to a thread, so a new one has none.
    """
    job = functools.partial(_trace, request, settings, _modes())
    (tracing,) = background.start([job], 1, "poptorch-trace")
    try:
        return tracing.result()
    finally:
        tracing.exception()  # After Ctrl-C it waits too, since a trace sets global switches.


def _modes() -> tuple[bool, dict[str, torch.dtype]]:
    return torch.is_grad_enabled(), present_autocast()


def _trace(request: RegionRequest, settings: Settings, modes: tuple[bool, Any]) -> RegionCapture:
    origins, graph = _NodeOrigins(settings), request.module.graph
    recorder = Recorder(origins, request.variables)
    boundary = Boundary(recorder)
    with clean_slate(), contextlib.ExitStack() as undo:
        undo.enter_context(torch.autograd.set_detect_anomaly(False))  # It would read values.
        # Dynamo has made each weight an argument, and has dealt with Python's state.
        root, python = nn.Module(), PythonTrace(recorder, [], Changing())
        weights = Weights(recorder, undo, root, {}, {root: True}, python, ())
        devices = Devices(request.tensors, request.targets_cuda, undo)
        with tracing_modes(Calls(recorder, weights, devices, settings)):
            arguments = boundary.enter(request.arguments)
            interpreter = _Interpreter(request.module, recorder, origins, boundary)
            with torch.set_grad_enabled(modes[0]), autocast_as(modes[1]):
                results = interpreter.run(*arguments)
                if _modes() != modes:
                    raise Uncompilable(dict.fromkeys(filter(is_mode_switch, graph.nodes), ""))
            try:
                boundary.leave(results)
            except Uncrossable as refusal:
                returned: Any = graph.output_node().args[0]
                raise Uncompilable({returned[refusal.index]: refusal.reason}) from None
            with interpreter.refusing():
                boundary.trace_backward()
            if written := boundary.written_in_backward():
                nodes = (origins.node_at(each.meta["origin"].source) for each in written)
                raise Uncompilable(dict.fromkeys(nodes, "its backward pass writes to a buffer"))
    return RegionCapture(recorder, boundary, request.variables)


class _NodeOrigins(Origins):
    """Takes an operator's line from its node of the region, since the user's code does not run.

    Each node has a line object of its own, which leads back to it.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__({}, settings)
        self.latest: SourceLine | None = None
        self._nodes: dict[int, tuple[SourceLine, fx.Node]] = {}

    def begin(self, node: fx.Node) -> None:
        self.latest = line = line_of(node)
        self._nodes[id(line)] = line, node

    def here(self) -> Origin:
        if (number := _torch.backward_number()) in self._forward:
            self.latest = self._forward[number].source or self.latest
        return super().here()._replace(source=self.latest)

    def node_at(self, line: SourceLine | None) -> fx.Node:
        return self._nodes[id(line)][1]

    def refusal(self, missing: Sequence[MissingOp]) -> Uncompilable:
        reasons = ((op.source, f"it needs {op.name}, and {op.reason}") for op in missing)
        return Uncompilable({self.node_at(line): reason for line, reason in reasons})

    def _from_stack(self) -> tuple[SourceLine | None, str | None]:
        return self.latest, None


class _Interpreter(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, recorder: Recorder, origins: _NodeOrigins, boundary: Boundary
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._recorder, self._origins, self._boundary = recorder, origins, boundary

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        if node.target is _torch.choose_attention_kernels:
            return None  # They are torch's own, and a trace needs the math form.
        self._origins.begin(node)
        with self.refusing():
            result = self._as_in_eager(node, super().run_node(node))
        if any(self._boundary.is_altered(self.env[x]) for x in node.all_input_nodes):
            raise Uncompilable({node: ""})
        return result

    def _as_in_eager(self, node: fx.Node, result: Any) -> Any:
        """The math form of attention has other strides, say, and a `view` may need eager's."""
        example = node.meta.get(_torch.EXAMPLE)
        if not (isinstance(result, Tensor) and isinstance(example, Tensor)):
            return result
        with _torch.no_function_modes():
            if result.dtype != example.dtype:
                raise TypeError(f"its result is {result.dtype}, where eager's is {example.dtype}")
            if (order := _other_order(example, result)) is None:
                return result
            operands = _torch.tree_leaves([self.env[x] for x in node.all_input_nodes])
            storages = map(_torch.storage_id, filter(torch.is_tensor, operands))
            if _torch.storage_id(result) in storages:
                return result
            return result.permute(order).contiguous().permute(inverse(order))

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Whatever fails inside is left to torch, which raises the error if it is the user's."""
        missing, origins = self._recorder.missing, self._origins
        try:
            yield
        except (Exception, MustUnroll) as error:
            if not missing:
                reason = (str(error).strip() or type(error).__name__).splitlines()[0]
                node = origins.node_at(origins.latest)
                raise Uncompilable({node: f"tracing it failed: {reason.rstrip('.')}"}) from error
        if missing:
            raise origins.refusal(list(missing.values()))


def _other_order(wanted: Tensor, tensor: Tensor) -> list[int] | None:
    """The axes of `wanted` from slowest to fastest, unless those of `tensor` lie alike."""
    if _torch.is_wrapper(tensor) or wanted.layout != torch.strided or wanted.dim() < 2:
        return None
    shape, theirs, ours = map(_hints, (wanted.shape, wanted.stride(), tensor.stride()))
    if theirs == ours or None in (*shape, *theirs):
        return None
    order = sorted(range(len(shape)), key=lambda axis: -theirs[axis])
    steps = [ours[axis] for axis in order if shape[axis] > 1]
    return None if steps == sorted(steps, reverse=True) else order


def _hints(sizes: Sequence[Any]) -> list[Any]:
    """None stands for a size that follows from the data."""
    return [size if type(size) is int else size.node.hint for size in sizes]
