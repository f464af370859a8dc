"""The interface through which the runtime uses a device, and its implementation for the CPU."""

import contextlib
import ctypes
import datetime
import functools
import os
import tempfile
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch
from onnx import TensorProto
from torch import Tensor

from poptorch_like import _onnxruntime
from poptorch_like.compiler.executable import OptimizedProgram
from poptorch_like.ops.ir.size import hint
from poptorch_like.options.errors import Error
from poptorch_like.options.libraries import LIBRARIES
from poptorch_like.runtime.devices.pool import Pool, join_pool

Run = Callable[[], None]
Move = Callable[[int], None]
"""Points a port of a run at an address."""
Shapes = Mapping[str, Sequence[int]]

_PROVIDER = "CPUExecutionProvider"
_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()


def _keep_sessions_forever() -> None:
    """Freeing a session waits for its threads, which a forked process does not have."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_onnxruntime.native(session)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_forever)


def session_options(program: OptimizedProgram, threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    # The compiler has optimized the graph, and writing in place relies on its order of nodes.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    # The memory pattern doubles the peak and saves no time.
    options.enable_mem_pattern = False
    # An arena keeps its memory for the next run, and weights are seldom prepacked again.
    options.enable_cpu_mem_arena = not program.runs_seldom
    if not program.owns_memory:
        join_pool(options)
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if program.spins:
        options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
    else:
        # Left spinning, one session's threads would slow the next session's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if program.profile:
        options.enable_profiling, options.profile_file_prefix = True, program.profile
    for library in LIBRARIES:
        options.register_custom_ops_library(str(library))
    if program.library:
        _register_kernels(options, program.library)
    return options


def _register_kernels(options: ort.SessionOptions, library: bytes) -> None:
    """The loader needs a file for a moment, in a folder that is not mounted noexec."""
    problems = []
    for parent in (None, os.environ.get("XDG_CACHE_HOME"), os.path.expanduser("~"), "/dev/shm"):
        try:
            with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
                path = Path(folder, "kernels.so")
                path.write_bytes(library)
                options.register_custom_ops_library(str(path))
                return
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            problems.append(error)
    raise Error(
        f"The generated kernels cannot be loaded from any temporary folder: {problems[0]}",
        fix="Set TMPDIR to a folder that is not mounted noexec, or set POPTORCH_FUSION=never.",
    )


class Loaded:
    """A program that is loaded into an ONNX Runtime session."""

    note = ""
    """What a summary should say about how it runs."""

    def __init__(self, session: ort.InferenceSession, device: tuple[str, int] = ("cpu", 0)) -> None:
        self.session, self._device = session, device
        self.sizes: Mapping[str, Tensor] = {}
        """The inputs that hold symbolic sizes. All runs share them."""
        self._shapes: dict[str, Sequence[int]] = {}
        """The present shape of each port whose shape varies."""
        self._values: tuple[int, ...] = ()
        self._bindings: weakref.WeakSet[Any] = weakref.WeakSet()
        _sessions.add(session)

    def resize(self, shapes: dict[str, Sequence[int]], values: tuple[int, ...]) -> None:
        """Give these ports of every run a new shape. Their tensors must have been resized.

        `values` are those of the executable's variables.
        """
        self._shapes, self._values = shapes, values
        for binding in self._bindings:
            self._bind(binding, shapes.keys() - binding.redirected)

    def bind(self, tensors: Mapping[str, Tensor], streamed: Container[str] = ()) -> Run:
        """A run on these contiguous tensors, by port. Other runs differ in the `streamed` ports."""
        return functools.partial(self.session.run_with_iobinding, self._binding(tensors))

    def redirect(self, run: Run, port: str, is_output: bool) -> Move:
        """A function that points one port of `run`, which `bind` made, at another address.

        It has to be called before each run, and gives the port its present shape.
        """
        assert isinstance(run, functools.partial)
        _, dtype, fixed = self._ports[port]
        run.args[0].redirected.add(port)
        native, device = _onnxruntime.native(run.args[0]), _onnxruntime.device(*self._device)
        bind = native.bind_output if is_output else native.bind_input
        bound = None

        def move(address: int) -> None:
            nonlocal bound
            if (place := (self._shapes.get(port, fixed), address)) != bound:
                bound = None  # In case of an interrupt.
                bind(port, device, dtype, *place)
                bound = place

        return move

    def by_address(
        self, shapes: Shapes, sizes: Shapes, values: tuple[int, ...]
    ) -> Callable[[list[int]], None]:
        """A run that takes an address for each port in `shapes`.

        `sizes` fill the size inputs. They follow from these `values` of the variables.
        """
        binding = AddressBinding(self, shapes, sizes)
        run = _onnxruntime.native(self.session).run_with_iobinding
        native = _onnxruntime.native(binding.binding)

        def run_at(addresses: list[int]) -> None:
            binding.move(addresses)
            run(native, None)

        return run_at

    def _binding(self, tensors: Mapping[str, Tensor]) -> Any:
        binding = self.session.io_binding()
        assert all(tensor.is_contiguous() for tensor in tensors.values())
        binding.tensors = {**tensors}  # It holds addresses alone.
        binding.redirected = set()
        self._bind(binding, (port for port in self._ports if port not in self.sizes))
        for port, sizes in self.sizes.items():
            self.bind_sizes(binding, port, sizes)
        self._bindings.add(binding)
        return binding

    def bind_sizes(self, binding: Any, port: str, sizes: Tensor) -> Tensor:
        """Bind an input of symbolic sizes where it is read. The result must be kept alive."""
        binding.bind_input(port, "cpu", 0, *self._ports[port][1:], sizes.data_ptr())
        return sizes

    def _bind(self, binding: Any, ports: Iterable[str]) -> None:
        for port in ports:
            is_output, dtype, shape = self._ports[port]
            bind = binding.bind_output if is_output else binding.bind_input
            address = binding.tensors[port].data_ptr()
            bind(port, *self._device, dtype, self._shapes.get(port, shape), address)

    @functools.cached_property
    def _ports(self) -> dict[str, tuple[bool, int, Sequence[int]]]:
        """For each port, whether it is an output, its element type and its shape."""
        sides = {False: self.session.get_inputs(), True: self.session.get_outputs()}
        return {
            port.name: (is_output, TensorProto.DataType.Value(dtype.upper()), port.shape)
            for is_output, ports in sides.items()
            for port in ports
            for dtype in [port.type.removeprefix("tensor(").removesuffix(")")]
        }


class AddressBinding:
    """A binding that holds no tensors. Only the ports that have moved are bound again."""

    def __init__(self, loaded: Loaded, shapes: Shapes, sizes: Shapes) -> None:
        self.binding = binding = loaded.session.io_binding()
        self._sizes = [
            loaded.bind_sizes(binding, port, torch.tensor(each, dtype=torch.int64, device="cpu"))
            for port, each in sizes.items()
        ]
        native, device = _onnxruntime.native(binding), _onnxruntime.device(*loaded._device)
        self._moves = [
            functools.partial(bind, port, device, dtype, list(shape))
            for port, shape in shapes.items()
            for is_output, dtype, _ in [loaded._ports[port]]
            for bind in [native.bind_output if is_output else native.bind_input]
        ]
        self.forget()

    def forget(self) -> None:
        """The next move binds each port."""
        self._bound = [-1] * len(self._moves)

    def move(self, addresses: list[int]) -> None:
        if addresses != self._bound:
            bound = self._bound
            self.forget()  # In case of an interrupt.
            for move, before, address in zip(self._moves, bound, addresses, strict=True):
                if address != before:
                    move(address)
            self._bound = addresses


def unwrapped(run: Run) -> Run:
    """`run` without the microsecond of ONNX Runtime's Python wrapper. It must be kept alive."""
    if not (isinstance(run, functools.partial) and isinstance(run.func, types.MethodType)):
        return run
    session: Any = run.func.__self__
    return functools.partial(
        _onnxruntime.native(session).run_with_iobinding, _onnxruntime.native(run.args[0]), None
    )


def _cpu_session(model: bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    return ort.InferenceSession(model, options, [_PROVIDER], enable_fallback=0)


@functools.cache
def _cpu_pool() -> Pool:
    return Pool(_PROVIDER, 0, _cpu_session)


if hasattr(os, "register_at_fork"):
    # Another thread may have held the pool's locks.
    os.register_at_fork(after_in_child=_cpu_pool.cache_clear)


class Engine:
    """A device's sessions, memory and order of work. On the CPU all work is done on return."""

    memory = torch.device("cpu")
    device_type = "cpu"
    """ONNX Runtime's name for the memory."""
    alignment = 1
    """Each port must start at a multiple of this many bytes."""
    is_queued = False
    """Whether work is only queued on return, and inputs and results travel by `pinned` memory."""

    @property
    def capacity(self) -> int:
        """The bytes of memory that the device has, or 0 on Windows, which has no `sysconf`."""
        if not hasattr(os, "sysconf"):
            return 0
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def load(self, program: OptimizedProgram, threads: int, *, replayed: bool) -> Loaded:
        """`replayed` promises that one thread at a time runs it, on memory that stays put."""
        pool = self.pool  # It has to exist before a session can join it.
        loaded = self._load(program, threads, replayed=replayed)
        if not program.owns_memory:
            pool.reserve(loaded, hint(program.activation_bytes))
        return loaded

    def _load(self, program: OptimizedProgram, threads: int, *, replayed: bool) -> Loaded:
        return Loaded(_cpu_session(program.model, session_options(program, threads)))

    @property
    def pool(self) -> Pool:
        return _cpu_pool()

    def working(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds a call. Inside, torch's work on the device is in order with the programs'."""
        return contextlib.nullcontext()

    def start_process_group(self, timeout: datetime.timedelta) -> None:
        """Start the default group of `torch.distributed`, with the back end for such devices."""
        torch.distributed.init_process_group("gloo", timeout=timeout)

    def pinned(self, like: Tensor) -> Tensor:
        """Host memory that the device can copy to and from on its own."""
        return torch.empty(like.shape, dtype=like.dtype)

    def send(self, target: Tensor, pinned: Tensor) -> None:
        """Copy beside the work that is queued, and before any that follows."""
        target.copy_(pinned)

    def wait(self) -> None:
        """Return once the work that was queued while `working` is done."""

    def synchronize(self) -> None:
        """Return once all work on the device is done, whoever queued it."""


@contextlib.contextmanager
def all_working(engines: Sequence[Engine]) -> Iterator[None]:
    """Enter `working` on each engine. Every caller takes them in one order, to avoid deadlock."""
    with contextlib.ExitStack() as stack:
        for engine in sorted(engines, key=lambda engine: str(engine.memory)):
            stack.enter_context(engine.working())
        yield
