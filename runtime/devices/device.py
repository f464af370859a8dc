"""Where programs run: the choice of devices, and each one's sessions and memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.runtime.devices import cuda
from poptorch_like.runtime.devices.engine import Engine


@dataclass(frozen=True)
class Device:
    name: str
    provider: str
    """`"cpu"` or `"cuda"`."""
    ordinal: int
    threads: int
    is_offline: bool = False
    """Whether it is only compiled for, so that this machine need not have it."""

    @property
    def engine(self) -> Engine:
        return cuda.engine(self.ordinal) if self.provider == "cuda" else Engine()

    @property
    def memory(self) -> torch.device:
        return self.engine.memory


def choose_devices(names: Sequence[str] | None) -> list[Device]:
    """The named devices; by default this process's GPUs if CUDA works, else the CPU."""
    if names is None:
        problem = cuda.problem()
        if problem and cuda.has_gpu():
            warn(f"Running on the CPU although there is a GPU: {problem}.")
        names = ["cpu"] if problem else [f"cuda:{i}" for i in cuda.own_ordinals()]
    threads = max(torch.get_num_threads() // len(names), 1)
    return [_device(name, threads) for name in names]


def _device(name: str, threads: int) -> Device:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", name)
    if not match:
        raise Error(f"Unknown device {name!r}.", fix="Name devices as cpu, cpu:1, cuda or cuda:1.")
    ordinal = cuda.default_ordinal() if name == "cuda" else int(match[2] or 0)
    if match[1] == "cuda" and (problem := cuda.problem(ordinal)):
        raise Error(f"Cannot use {name}: {problem}.", fix="Or run with useDevices(['cpu']).")
    return Device(name, match[1], ordinal, threads)
