"""Runs the programs of a region on memory that the caller owns, and that may move between runs."""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.executable import NEXT, OptimizedProgram
from poptorch_like.ops.ir.size import value_of
from poptorch_like.runtime import failures
from poptorch_like.runtime.devices.device import Device

_SMALL = 1 << 17
"""Below this many bytes, the C library keeps freed memory for the next allocation."""


class RegionProgram:
    """One program in a session."""

    @failures.translating("starting the model")
    def __init__(self, program: OptimizedProgram, device: Device) -> None:
        self.program, self.engine = program, device.engine
        self.loaded = self.engine.load(program, device.threads, replayed=True)
        self.ports = {**program.inputs, **program.outputs}
        self.types = {port.removeprefix(NEXT): each for port, each in self.ports.items()}
        """By slot."""
        self.lock = threading.Lock()


class SizedProgram:
    """A program for the calls in which the variables of its sizes have these `values`."""

    def __init__(self, owner: RegionProgram, values: Sequence[int]) -> None:
        self._lock, self._engine = owner.lock, owner.engine
        self.slots = [port.removeprefix(NEXT) for port in owner.ports]
        """A run takes the address of each."""
        shapes = {port: each.at(values).shape for port, each in owner.ports.items()}
        sizes = {
            port: [value_of(size, values) for size in (x if isinstance(x, tuple) else [x])]
            for port, x in owner.program.size_inputs.items()
        }
        self._run = owner.loaded.by_address(shapes, sizes, tuple(values))
        self._engine.pool.reserve(owner.loaded, value_of(owner.program.activation_bytes, values))

    def run(self, addresses: list[int]) -> None:
        try:
            with self._lock:
                if not self._engine.is_queued:
                    return self._run(addresses)
                with self._engine.working():
                    return self._run(addresses)
        except (RuntimeError, MemoryError) as error:
            raise failures.translated(error) from error


class ActivationPool:
    """Lends the blocks in which forward passes save their activations. All regions share one.

    The C library returns a large block to the system when it is freed, and the next step would
    then take a fault on each of its pages. torch's allocator for a GPU keeps blocks itself.
    """

    _shared: "weakref.ref[ActivationPool] | None" = None

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        """From the smallest to the largest."""
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "ActivationPool":
        """It lasts as long as any region holds it."""
        pool = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(pool)
        return pool

    def take(self, nbytes: int, device: torch.device) -> Tensor:
        """A block, which is the caller's for as long as any tensor lies in it."""
        if nbytes < _SMALL or device.type != "cpu":
            return torch.empty(nbytes, dtype=torch.uint8, device=device)
        with self._lock:
            for block in self._blocks:
                if len(block) >= nbytes and _torch.storage_users(block) == 1:
                    return block[:nbytes]
            lent = [block for block in self._blocks if _torch.storage_users(block) > 1]
            self._blocks = lent  # The free ones are too small, and go before a new one comes.
            block = torch.empty(nbytes, dtype=torch.uint8, device=device)
            self._blocks = sorted([*lent, block], key=len)
            return block[:]
