"""Trains for a few steps in a process of its own, and prints what that cost as JSON."""

import json
import re
import sys
import time
from pathlib import Path

from torch import nn

from benchmarks.contestants import TRAINERS, adam
from benchmarks.workloads import WORKLOADS


def _memory(field: str) -> int | None:
    """Bytes, on Linux. `getrusage` will not do: its peak starts at that of the parent process."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def main(name: str, contestant: str, scale: str, steps: str) -> None:
    adam(nn.Linear(1, 1))  # The first optimizer imports more of torch.
    imports = _memory("VmRSS")
    model, batch = WORKLOADS[name].model(), WORKLOADS[name].batch(int(scale))
    optimizer = adam(model)
    start = time.perf_counter()
    step = TRAINERS[contestant](model, optimizer, batch)
    step()
    seconds = time.perf_counter() - start
    for _ in range(int(steps) - 1):
        step()
    peak = _memory("VmHWM")
    print(json.dumps({"seconds": seconds, "bytes": peak - imports if peak and imports else None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
