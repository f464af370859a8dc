"""What a part of the benchmark is given, and what it provides."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import Workload, named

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
        return named(self.name, self.device)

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
    workloads: Sequence[str] = ()
    """What it runs unless workloads are named, if not the device's defaults."""
    has_own_models: bool = False
    """Whether its `workloads` are all that it can run. It is left out if others are named."""
    is_quick: bool = True
    """Whether it runs unless sections are named."""


def in_fresh_process(module: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Any:
    """Run a module, and return the JSON on the last line that it prints."""
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env={**os.environ, **environment},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{module} {' '.join(arguments)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
