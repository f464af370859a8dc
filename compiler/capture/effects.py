"""What a traced model asks of the host: to print a tensor, and to call a function on real ones.

Each tensor that goes to the host is one more output of the trace, and each that comes back is
one more input.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.monitor import unmonitored
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.tracer.graph import listed
from poptorch_like.compiler.capture.tracer.recorder import Recorder, map_tensors
from poptorch_like.compiler.executable import HostStep, Print, PrintFormat
from poptorch_like.ops.aten.markers import ENTER_BRANCH, LEAVE_BRANCH
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error, SourceLine

_current: contextvars.ContextVar["Effects | None"] = contextvars.ContextVar("effects", default=None)


class HostFunction(NamedTuple):
    """One call of Python in the middle of a micro-batch."""

    title: str
    function: Callable[..., Any]
    source: SourceLine | None
    step: HostStep
    results: tuple[TensorType, ...]


def current() -> "Effects | None":
    """The effects of the trace that this thread is running, if any."""
    return _current.get()


class Effects:
    """Collects the prints and the host calls of one trace."""

    def __init__(self, recorder: Recorder, weights: Weights) -> None:
        self.recorder, self._weights = recorder, weights
        self._outputs: dict[str, fx.Node] = {}
        self.prints: list[Print] = []
        """In running order, once `outputs` has been called."""
        self.functions: dict[str, HostFunction] = {}
        """By the name of their host step, in running order."""
        self._prints: list[tuple[Print, fx.Node]] = []
        self._calls: list[tuple[HostFunction, fx.Node]] = []

    @property
    def requests(self) -> list[object]:
        """The prints and the calls so far."""
        return [*self._prints, *self._calls]

    @contextlib.contextmanager
    def collected(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def print(self, tensor: Tensor, title: str, layout: PrintFormat, gradient: bool) -> None:
        """Print the tensor's present value on each run, and its gradient if it gets one."""
        position = self._latest_node()

        def add(value: Tensor, title: str) -> None:
            slot = names.printed(len(self._prints))
            self._outputs[slot] = self.recorder.node(self._weights.to_fake(value))
            self._prints.append((Print(slot, title, layout), position))

        # A checkpoint repeats its forward pass within the backward one, with gradients on.
        if _torch.backward_number() is None or not torch.is_grad_enabled():
            add(tensor, title)
        if gradient and tensor.requires_grad:
            tensor.register_hook(lambda grad: add(grad, f"{title}_gradient"))

    def call(
        self,
        title: str,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        results: Sequence[TensorType],
    ) -> list[Tensor]:
        """What `function` will return for `inputs` on each run."""
        source, name = self.recorder.origin().source, names.host_step(len(self.functions))
        if _torch.backward_number() is not None:
            raise Error(
                f"{title} cannot run in the backward pass.",
                source,
                "Move it out of the checkpoint.",
            )
        sent = {
            f"{name}/in{i}": self.recorder.node(self._weights.to_fake(x))
            for i, x in enumerate(inputs)
        }
        received = {f"{name}/out{i}": tensor_type for i, tensor_type in enumerate(results)}
        step = HostStep(tuple(sent), tuple(received))
        self._outputs |= sent
        self.functions[name] = HostFunction(title, function, source, step, tuple(results))
        self._calls.append((self.functions[name], self._latest_node()))
        with _torch.real_tensors():
            return [
                self.recorder.placeholder(slot, tensor_type)
                for slot, tensor_type in received.items()
            ]

    @unmonitored
    def try_on_zeros(
        self, title: str, function: Callable[..., Any], inputs: Sequence[Tensor]
    ) -> tuple[list[TensorType], bool]:
        """The types of the results of `function`, and whether a trained weight leads to any.

        The trace does not see the call.
        """
        before, source = self._weights.changed(), self.recorder.origin().source
        with _OnZeros():
            result = function(*(torch.zeros(x.shape, dtype=x.dtype) for x in inputs))
        if self._weights.changed() != before:
            fix = "Return the new value, and assign it in forward."
            raise Error(f"{title} replaces a buffer of the model.", source, fix)
        results = listed(result)
        if not all(isinstance(each, Tensor) for each in results):
            raise Error(f"{title} must return a tensor, a sequence of tensors, or None.", source)
        with _torch.real_tensors():
            return list(map(TensorType.of, results)), any(x.requires_grad for x in results)

    def outputs(self) -> dict[str, fx.Node]:
        """What the host needs, by slot."""
        for function, position in self._calls:
            if self._conditions(position):
                raise Error(
                    f"{function.title} cannot be in a branch of cond, since both branches may run.",
                    function.source,
                    "Call it before the cond, or branch inside the host function.",
                )
        self.prints = []
        for each, position in self._prints:
            found = {
                f"{each.slot}/if{i}": node for i, node in enumerate(self._conditions(position))
            }
            self._outputs |= found
            self.prints.append(each._replace(conditions=tuple(found)))
        return self._outputs

    def _latest_node(self) -> fx.Node:
        return next(iter(reversed(self.recorder.graph.nodes)))

    def _conditions(self, position: fx.Node) -> list[Any]:
        """The condition of each branch that was open just after `position`."""
        found, depth, node = [], 0, position.next
        while node.op != "root":
            depth += (node.target is ENTER_BRANCH) - (node.target is LEAVE_BRANCH)
            if depth < 0:
                found.append(node.args[0])
                depth = 0
            node = node.next
        return found


class _OnZeros(TorchFunctionMode):
    """Computes for real, with zeros for fake tensors such as the weights of the traced model."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        traced: dict[int, Tensor] = {}

        def zeros(fake: Tensor) -> Tensor:
            real = torch.zeros(fake.shape, dtype=fake.dtype, requires_grad=fake.requires_grad)
            traced[id(real)] = fake
            return real

        with _torch.real_tensors():
            args, kwargs = map_tensors(zeros, (args, kwargs or {}), _torch.FakeTensor)
            result = function(*args, **kwargs)
        # A write in place must hand back the tensor that it was given.
        return traced.get(id(result), result)
