"""The section that counts a CUDA training step's launches and bytes beside Inductor's.

It needs no GPU and times no kernel. One rule counts both sides: a generated kernel or a library
call is one launch, which reads once the part of each buffer that it uses and writes each result
once. Caches and a library's workspace are ignored.
"""

import tempfile
from typing import NamedTuple

from benchmarks.contestants import OURS
from benchmarks.section import Job, Result, Section, in_fresh_process
from benchmarks.workloads import MIXED

INDUCTOR = "Inductor"
MULTIPROCESSORS = 132
"""Of an H100, which is the GPU that both sides plan for."""
_MEGABYTES = 2_000_000


class Launch(NamedTuple):
    name: str
    bytes: int
    blocks: int | None = None
    """None where a library or an autotuner chooses the grid."""
    origin: str = ""

    @property
    def is_starved(self) -> bool:
        """Whether it moves megabytes on too few blocks to use half of the GPU."""
        few = self.blocks is not None and self.blocks < MULTIPROCESSORS / 2
        return few and self.bytes >= _MEGABYTES


def count(side: str, workload: str) -> Result:
    """The launches of `ours` or `inductor`, in a process of its own with empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        caches = dict.fromkeys(["XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"], scratch)
        return in_fresh_process(
            f"{__name__}.{side}", [workload], caches | {"POPTORCH_CACHE_DIR": ""}
        )


def launches_of(result: Result) -> list[Launch]:
    return [Launch(*fields) for fields in result["launches"]]


def _measure(job: Job) -> Result:
    return {OURS: count("ours", job.name), INDUCTOR: count("inductor", job.name)}


def _row(result: Result) -> dict[str, str]:
    sides = {side: launches_of(each) for side, each in result.items()}
    moved = {side: sum(launch.bytes for launch in each) for side, each in sides.items()}
    return {
        **{f"{side}, launches": str(len(each)) for side, each in sides.items()},
        **{f"{side}, GB": f"{total / 1e9:.3g}" for side, total in moved.items()},
        "Megabytes on few blocks": str(sum(launch.is_starved for launch in sides[OURS])),
        "Cold compile, s": f"{result[OURS]['seconds']:.1f}",
    }


LAUNCHES = Section("A training step for CUDA, counted without a GPU", _measure, _row, list(MIXED))
