"""A program in a session on a GPU: launched node by node, or captured once and then replayed."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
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
_MOST_GRAPHS = 128
"""A binding has a graph for each size that recurs, or in a region each set of addresses."""
_QUEUE = ort.RunOptions()
"""With these options a run only queues its work: ONNX Runtime neither waits nor captures it."""
_QUEUE.add_run_config_entry("disable_synchronize_execution_providers", "1")
_QUEUE.add_run_config_entry("gpu_graph_id", "-1")


class _CudaProgram(Loaded):
    def __init__(self, engine: "CudaEngine", program: OptimizedProgram, *, captured: bool) -> None:
        with engine.pool.held():
            self._nodes = engine.nodes(program)
        self._fitted: tuple[int, ...] = ()
        """The values of the variables for which the nodes were last made."""
        session = engine.session(program, self._nodes, captured=captured)
        super().__init__(session, (engine.device_type, engine.ordinal))
        self._engine, self._program = engine, program
        self._buffers: dict[str, Tensor] = {}
        self._followed: dict[str, Tensor] = {}
        """For each buffer that varies, a tensor whose shape it takes."""
        infos = zip(self.session.get_inputs(), self.session.get_input_memory_infos(), strict=True)
        on_the_host = {port.name for port, info in infos if info.name.lower() != "cuda"}
        self._sizes_for_kernels = program.size_inputs.keys() - on_the_host
        self._size_copies: dict[str, Tensor] = {}
        self._read_on_the_host = sorted(on_the_host - program.size_inputs.keys())
        """ONNX Runtime copies these inputs to the host when they are bound, and not on each run."""

    def by_address(
        self, shapes: Shapes, sizes: Shapes, values: tuple[int, ...]
    ) -> Callable[[list[int]], None]:
        return functools.partial(self._launch_at, AddressBinding(self, shapes, sizes), values)

    def _launch_at(
        self, binding: AddressBinding, values: tuple[int, ...], addresses: list[int]
    ) -> None:
        if self._read_on_the_host:
            self._engine.wait()
            binding.forget()
        binding.move(addresses)
        with signals_deferred():
            self._queue(binding.binding, values)

    def resize(self, shapes: dict[str, Sequence[int]], values: tuple[int, ...]) -> None:
        for slot, tensor in self._followed.items():
            self._buffers[slot].resize_as_(tensor)
        for port, copy in self._size_copies.items():
            copy.copy_(self.sizes[port])
        super().resize(shapes, values)

    def bind_sizes(self, binding: Any, port: str, sizes: Tensor) -> Tensor:
        if port not in self._sizes_for_kernels:
            return super().bind_sizes(binding, port, sizes)
        with torch.inference_mode(False):
            copy = sizes.to(self._engine.memory, copy=True)
        if sizes is self.sizes.get(port):
            copy = self._size_copies.setdefault(port, copy)
        binding.bind_input(port, *self._device, *self._ports[port][1:], copy.data_ptr())
        return copy

    def _queue(self, binding: Any, values: tuple[int, ...], options: Any = _QUEUE) -> None:
        if values != self._fitted:
            self._fitted, fitting = (), self._engine.nodes(self._program, values)
            for node, new in zip(self._nodes, fitting, strict=True):
                node.launch, node.output_shapes = new.launch, new.output_shapes
            self._fitted = values
        self.session.run_with_iobinding(binding, options)

    def _bind_directly(self, tensors: Mapping[str, Tensor]) -> Run:
        raise NotImplementedError

    def _bind_through_buffers(self, tensors: Mapping[str, Tensor], streamed: Container[str]) -> Run:
        """The `streamed` ports, and those that are not aligned, pass through fixed buffers."""
        alignment = self._engine.alignment
        buffered = [x for x in tensors if x in streamed or tensors[x].data_ptr() % alignment]
        fixed, copies_in, copies_out = dict(tensors), [], []
        for port in buffered:
            slot, given = port.removeprefix(NEXT), tensors[port]
            if slot not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[slot] = torch.empty_like(given)
            if port in self._shapes:
                self._followed[slot] = given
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
        # Whether a row is aligned may change with its size.
        queue_work = self._bind_through_buffers(tensors, [x for x in self._shapes if x in streamed])

        def run() -> None:
            # The custom op calls Python, where an interrupt would stop an update halfway.
            with signals_deferred(), self._engine.current():
                queue_work()
            self._engine.wait()

        return run

    def _bind_directly(self, tensors: Mapping[str, Tensor]) -> Run:
        def bind_and_run() -> None:
            self._engine.wait()
            self._queue(self._binding(tensors), self._values, None)

        if self._read_on_the_host:
            return bind_and_run
        binding = self._binding(tensors)
        return lambda: self._queue(binding, self._values)


class Replayed(_CudaProgram):
    """A program that is captured as a CUDA graph after its first run, and replayed from then on.

    A replay keeps the addresses of its capture. So that micro-batches share one capture, their rows
    pass through fixed buffers. With symbolic sizes, each size that recurs gets a graph of its own.
    """

    note = "replayed as a CUDA graph"

    def __init__(self, engine: "CudaEngine", program: OptimizedProgram) -> None:
        super().__init__(engine, program, captured=True)
        if self._read_on_the_host:
            raise Error(f"a kernel reads {', '.join(self._read_on_the_host)} on the host")
        self._runs: weakref.WeakValueDictionary[tuple[int, ...], Run]
        self._runs = weakref.WeakValueDictionary()

    def bind(self, tensors: Mapping[str, Tensor], streamed: Container[str] = ()) -> Run:
        return self._bind_through_buffers(tensors, streamed)

    def _bind_directly(self, tensors: Mapping[str, Tensor]) -> Run:
        # A tensor that varies moves when it grows.
        addresses = tuple(
            id(tensor) if port in self._shapes else tensor.data_ptr()
            for port, tensor in sorted(tensors.items())
        )
        if (run := self._runs.get(addresses)) is None:
            run = functools.partial(self._run, self._binding(tensors), _Graphs())
            self._runs[addresses] = run
        return run

    def by_address(
        self, shapes: Shapes, sizes: Shapes, values: tuple[int, ...]
    ) -> Callable[[list[int]], None]:
        """A run is captured when its addresses come again, as they do from torch's allocator."""
        launch_at, graphs = super().by_address(shapes, sizes, values), _Graphs()

        def run(addresses: list[int]) -> None:
            graphs.keep_for(self._engine.pool.generation)
            self._replay(graphs, tuple(addresses), functools.partial(launch_at, addresses))

        return run

    def _run(self, binding: Any, graphs: "_Graphs") -> None:
        varying = (binding.tensors[port].data_ptr() for port in self._shapes)
        graphs.keep_for(self._engine.pool.generation, *varying)
        self._replay(graphs, self._values, functools.partial(self._queue, binding, self._values))

    def _replay(self, graphs: "_Graphs", key: tuple[int, ...], queue_work: Run) -> None:
        """Work that has a `key` may never come again, so it is captured only the second time."""
        is_worthwhile = not key or key in graphs.by_key
        if graph := graphs.recall(key):
            return graph.replay()
        # The custom op calls Python, where an interrupt would stop an update halfway.
        with signals_deferred():
            queue_work()  # It also allocates and loads all that a capture needs.
            if graphs.failures == _CAPTURE_ATTEMPTS or not is_worthwhile:
                return
            # The nodes get other launchers at the next size, but a replay needs these cuDNN plans.
            engine, launchers = self._engine, [node.launch for node in self._nodes]
            try:
                with _collector_paused():
                    graph = driver.Graph(
                        engine.ordinal, engine.stream_handle, queue_work, launchers
                    )
                graphs.by_key[key], graphs.failures = graph, 0
                self.note = Replayed.note
            except Exception as error:
                graphs.failures += 1
                self.note = f"not {Replayed.note}: capture failed with {error}"


class _Graphs:
    """The graphs of one binding of a program."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[int, ...], driver.Graph | None] = {}
        """By the sizes or addresses of recent runs, the latest last. None if not yet captured."""
        self.failures = 0
        self._memory: tuple[int, ...] = ()

    def keep_for(self, *memory: int) -> None:
        """Drop the graphs if the memory that they were captured on has moved."""
        if memory != self._memory:
            self.by_key, self._memory = {}, memory

    def recall(self, key: tuple[int, ...]) -> driver.Graph | None:
        graph = self.by_key[key] = self.by_key.pop(key, None)
        if len(self.by_key) > _MOST_GRAPHS:
            del self.by_key[next(iter(self.by_key))]
        return graph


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
