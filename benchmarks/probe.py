"""Trains for a few steps in a process of its own, and prints what that cost as JSON."""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.contestants import LOOPS, TRAINERS, adam
from benchmarks.workloads import named


def _memory(field: str) -> int | None:
    """Bytes, on Linux. `getrusage` will not do: its peak starts at that of the parent process."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def _gpu_memory() -> int:
    """In use on the whole GPU. Both allocators keep what they once needed, so this is a peak."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def used_memory(device: str) -> int | None:
    return _memory("VmRSS") if device == "cpu" else _gpu_memory()


def peak_memory(device: str) -> int | None:
    return _memory("VmHWM") if device == "cpu" else _gpu_memory()


def main(name: str, device: str, contestant: str, scale: str, steps: str) -> None:
    adam(nn.Linear(1, 1))  # The first optimizer imports more of torch.
    if int(steps) > 1:
        # Memory is counted above the imports. The first step's time includes the deferred ones.
        importlib.import_module("poptorch_like.executor.executor")
    imports = used_memory(device)
    workload = named(name, device)
    model, batch = workload.model(), workload.batch(int(scale))
    optimizer = adam(model)
    start = time.perf_counter()
    step = (TRAINERS | LOOPS)[contestant](model, optimizer, batch)
    step()
    seconds = time.perf_counter() - start
    for _ in range(int(steps) - 1):
        step()
    peak = peak_memory(device)
    print(json.dumps({"seconds": seconds, "bytes": peak - imports if peak and imports else None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
