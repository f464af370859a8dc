"""A program in a session on a GPU: launched node by node, or captured once and then replayed."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import onnxruntime as ort
import torch
from torch import Tensor

from poptorch_like.compiler.executable import NEXT, OptimizedProgram
from poptorch_like.options.errors import Error
from poptorch_like.runtime.devices import driver
from poptorch_like.runtime.devices.engine import AddressBinding, Loaded, Run, Shapes
from poptorch_like.runtime.signals import signals_deferred

if TYPE_CHECKING:
    from poptorch_like.runtime.devices.cuda import CudaEngine

_CAPTURE_ATTEMPTS = 3
"""A capture can fail by chance: the arena had to grow, or another thread waited for the GPU."""
_ADDRESSES_KEPT = 64
"""Each layer that shares a program, and each live forward pass, has addresses of its own."""


class _CudaProgram(Loaded):
    def __init__(self, engine: "CudaEngine", program: OptimizedProgram, *, captured: bool) -> None:
        session = engine.session(program, captured=captured)
        super().__init__(session, (engine.device_type, engine.ordinal))
        self._engine, self._program = engine, program
        self._buffers: dict[str, Tensor] = {}
        infos = zip(self.session.get_inputs(), self.session.get_input_memory_infos(), strict=True)
        self._read_on_the_host = [port.name for port, info in infos if info.name.lower() != "cuda"]
        """ONNX Runtime copies these inputs to the host when they are bound, and not on each run."""

    def by_address(self, shapes: Shapes, sizes: Shapes) -> Callable[[list[int]], None]:
        return functools.partial(self._launch_at, AddressBinding(self, shapes, sizes))

    def _launch_at(self, binding: AddressBinding, addresses: list[int]) -> None:
        if self._read_on_the_host:
            self._engine.wait()
            binding.forget()
        binding.move(addresses)
        with signals_deferred():
            self.session.run_with_iobinding(binding.binding, _QUEUE)

    def _bind_directly(self, tensors: Mapping[str, Tensor]) -> Run:
        raise NotImplementedError

    def _bind_through_buffers(self, tensors: Mapping[str, Tensor], streamed: Container[str]) -> Run:
        """The `streamed` ports, and those that are not aligned, pass through fixed buffers."""
        alignment = self._engine.alignment
        buffered = [x for x in tensors if x in streamed or tensors[x].data_ptr() % alignment]
        fixed, copies_in, copies_out = dict(tensors), [], []
        for port in buffered:
            slot, given = port.removeprefix(NEXT), tensors[port].view(-1)
            if slot not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[slot] = torch.empty_like(given)
            buffer = fixed[port] = self._buffers[slot]
            if port in self._program.inputs:
                copies_in.append((buffer, given))
            else:
                copies_out.append((given, buffer))
        run_directly = self._bind_directly(fixed)

        def run() -> None:
            for target, source in copies_in:
                target.copy_(source)
            run_directly()
            for target, source in copies_out:
                target.copy_(source)

        # State must be written together or not at all.
        writes_state = any(port.startswith(NEXT) and port not in streamed for port in buffered)
        return signals_deferred()(run) if writes_state else run


class Launched(_CudaProgram):
    """A program whose runs launch each kernel, and wait for the stream."""

    def __init__(self, engine: "CudaEngine", program: OptimizedProgram) -> None:
        super().__init__(engine, program, captured=False)

    def bind(self, tensors: Mapping[str, Tensor], streamed: Container[str] = ()) -> Run:
        queue_work = self._bind_through_buffers(tensors, ())

        def run() -> None:
            # The custom op calls Python, where an interrupt would stop an update halfway.
            with signals_deferred(), self._engine.current():
                queue_work()
            self._engine.wait()

        return run

    def _bind_directly(self, tensors: Mapping[str, Tensor]) -> Run:
        def bind_and_run() -> None:
            self._engine.wait()
            self.session.run_with_iobinding(self._binding(tensors))

        if self._read_on_the_host:
            return bind_and_run
        return functools.partial(self.session.run_with_iobinding, self._binding(tensors), _QUEUE)


class Replayed(_CudaProgram):
    """A program that is captured as a CUDA graph after its first run, and replayed from then on.

    A replay keeps the addresses of its capture. So that micro-batches share one capture, their rows
    pass through fixed buffers.
    """

    note = "replayed as a CUDA graph"

    def __init__(self, engine: "CudaEngine", program: OptimizedProgram) -> None:
        super().__init__(engine, program, captured=True)
        if self._read_on_the_host:
            raise Error(f"a kernel reads {', '.join(self._read_on_the_host)} on the host")
        self._captures: weakref.WeakValueDictionary[tuple[int, ...], _Capture]
        self._captures = weakref.WeakValueDictionary()

    def bind(self, tensors: Mapping[str, Tensor], streamed: Container[str] = ()) -> Run:
        return self._bind_through_buffers(tensors, streamed)

    def _bind_directly(self, tensors: Mapping[str, Tensor]) -> Run:
        addresses = tuple(tensors[port].data_ptr() for port in sorted(tensors))
        capture = self._captures.get(addresses) or _Capture(self._binding(tensors))
        self._captures[addresses] = capture
        return functools.partial(self._run, capture)

    def by_address(self, shapes: Shapes, sizes: Shapes) -> Callable[[list[int]], None]:
        """A run is captured when its addresses come again, as they do from torch's allocator."""
        binding = AddressBinding(self, shapes, sizes)
        captures: dict[tuple[int, ...], _Capture] = {}

        def run(addresses: list[int]) -> None:
            known = captures.pop(key := tuple(addresses), None)
            captures[key] = known or _Capture(binding.binding)
            if len(captures) > _ADDRESSES_KEPT:
                del captures[next(iter(captures))]
            if known is None:
                return self._launch_at(binding, addresses)
            if not known.graph:
                binding.move(addresses)
            self._run(known)

        return run

    def _run(self, capture: "_Capture") -> None:
        if capture.graph:
            return capture.graph.replay()
        queue_work = functools.partial(self.session.run_with_iobinding, capture.binding, _QUEUE)
        # The custom op calls Python, where an interrupt would stop an update halfway.
        with signals_deferred():
            queue_work()  # It also allocates and loads all that a capture needs.
            if capture.attempts == _CAPTURE_ATTEMPTS:
                return
            capture.attempts += 1
            try:
                with _collector_paused():
                    engine = self._engine
                    capture.graph = driver.Graph(engine.ordinal, engine.stream_handle, queue_work)
                self.note = Replayed.note
            except Exception as error:
                self.note = f"not {Replayed.note}: capture failed with {error}"


class _Capture:
    """One binding of a program, and its graph once there is one."""

    def __init__(self, binding: Any) -> None:
        self.binding, self.attempts = binding, 0
        self.graph: driver.Graph | None = None


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting garbage can free device memory, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_QUEUE = ort.RunOptions()
"""With these options a run only queues its work: ONNX Runtime neither waits nor captures it."""
_QUEUE.add_run_config_entry("disable_synchronize_execution_providers", "1")
_QUEUE.add_run_config_entry("gpu_graph_id", "-1")
