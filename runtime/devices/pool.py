"""The one pool of memory from which all programs on a device take their activations.

It is an arena of ONNX Runtime's environment. Left alone, an arena adds a block whenever a tensor
fits none, and so grows with every new size. This one is kept as a single block, as large as the
program that needs most.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import onnx.parser
import onnxruntime as ort

from poptorch_like._huge_pages import prefer_huge_pages

_SAME_AS_REQUESTED = 1
_SMALLEST_BLOCK = 1 << 20
_IDLE = """<ir_version: 10, opset_import: ["": 21]>
idle (float[0] x) => (float[0] y) {y = Identity(x)}"""


def join_pool(options: ort.SessionOptions) -> None:
    options.add_session_config_entry("session.use_env_allocators", "1")
    # A constant would pin its block, or lie where another program's CUDA graph writes.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")


class Pool:
    def __init__(
        self,
        provider: str,
        ordinal: int,
        start: Callable[[bytes, ort.SessionOptions], ort.InferenceSession],
        current: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """`start` makes a session on the device. Inside `current`, it is this thread's device."""
        self._is_on_the_host = provider == "CPUExecutionProvider"
        name, device = ("Cpu", "cpu") if self._is_on_the_host else ("Cuda", "gpu")
        kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        self._memory = ort.OrtMemoryInfo(name, kind, ordinal, ort.OrtMemType.DEFAULT)
        arena = {"arena_extend_strategy": _SAME_AS_REQUESTED, "max_dead_bytes_per_chunk": 1024}
        ort.create_and_register_allocator_v2(provider, self._memory, {}, ort.OrtArenaCfg(arena))
        # An arena frees its blocks only at the end of a run that asks for it.
        self._start, self._shrinking = start, ort.RunOptions()
        self._shrinking.add_run_config_entry(
            "memory.enable_memory_arena_shrinkage", f"{device}:{ordinal}"
        )
        self._current = current
        self._idle: ort.InferenceSession | None = None
        self._needs: dict[int, int] = {}
        """The most bytes that each user has asked for, by its id."""
        self._lock, self._holds, self._process = threading.RLock(), 0, os.getpid()
        self.capacity = 0
        self.generation = 0
        """Counts the times that the block was replaced. Addresses hold for one generation."""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Inside, neither another thread nor the garbage collector changes the blocks."""
        with self._lock:
            self._holds += 1
            try:
                yield
            finally:
                self._holds -= 1

    def reserve(self, user: object, nbytes: int) -> None:
        """Have room for this many bytes for as long as `user` lives, if the device has it."""
        if (key := id(user)) not in self._needs:
            self._needs[key] = 0
            weakref.finalize(user, self._forget, key).atexit = False
        if nbytes > self.capacity:
            with self.held():
                self._replace_block(nbytes)
        if nbytes <= self.capacity:
            self._needs[key] = max(self._needs[key], nbytes)

    def _forget(self, key: int) -> None:
        """The collector may call this anywhere, so it never waits. A later call makes up for it."""
        del self._needs[key]
        needed = max(self._needs.copy().values(), default=0)
        is_loose = self.capacity > 2 * _block_for(needed) or not self._needs
        if is_loose and os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                if not self._holds:
                    with self.held():
                        self._replace_block(needed)
            finally:
                self._lock.release()

    def _replace_block(self, nbytes: int) -> None:
        # Without a block, a run allocates tensor by tensor, and reports any lack of memory itself.
        with contextlib.suppress(Exception), self._current():
            self.capacity, self.generation = 0, self.generation + 1
            if self.generation > 1:
                self._free_blocks()
            if self._needs:
                size = _block_for(nbytes)
                block = ort.OrtValue.ortvalue_from_shape_and_type(
                    [size], np.uint8, memory_info=self._memory
                )
                if self._is_on_the_host:
                    prefer_huge_pages(block.data_ptr(), size)
                self.capacity = size

    def _free_blocks(self) -> None:
        if self._idle is None:
            join_pool(options := ort.SessionOptions())
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            self._idle = self._start(onnx.parser.parse_model(_IDLE).SerializeToString(), options)
        self._idle.run(None, {"x": np.zeros(0, np.float32)}, self._shrinking)


def _block_for(nbytes: int) -> int:
    """The eighth covers the gaps between tensors, and sizes that are only a little larger."""
    return max(nbytes + nbytes // 8, _SMALLEST_BLOCK)
