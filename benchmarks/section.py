"""What a part of the benchmark is given, and what it provides."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import WORKLOADS, Workload

Result = dict[str, Any]
"""Plain data, as it goes into the JSON file."""


class Job(NamedTuple):
    """One workload's turn."""

    name: str
    rounds: int
    scratch: Path
    """A folder that starts empty, shared by this workload's sections."""
    device: str = "cpu"

    @property
    def workload(self) -> Workload:
        return replace(WORKLOADS[self.name], device=self.device)

    @property
    def caches(self) -> dict[str, str]:
        """The environment that puts every contestant's cache into `scratch`."""
        variables = ("XDG_CACHE_HOME", "POPTORCH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        return {variable: str(self.scratch / variable.lower()) for variable in variables}


class Section(NamedTuple):
    title: str
    measure: Callable[[Job], Result]
    row: Callable[[Result], dict[str, str]]
    """A result as table cells, by column."""
