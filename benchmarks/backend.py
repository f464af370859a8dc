"""The section that times our backend of `torch.compile` and Inductor in one and the same loop."""

import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks import fresh, speed
from benchmarks.contestants import BACKEND, COMPILE, EAGER, LOOPS
from benchmarks.section import Job, Result, Section
from benchmarks.timing import race, speedup, speedup_cell


def _measure(job: Job) -> Result:
    is_cold = not any(job.scratch.iterdir())
    cold = job if is_cold else job._replace(scratch=Path(tempfile.mkdtemp(dir=job.scratch)))
    first = {name: fresh.probe(cold, name)["seconds"] for name in (BACKEND, COMPILE)}
    torch.compiler.reset()
    speed.checked(job, [LOOPS[BACKEND]])
    steps = {name: speed.step_of(job, trainer) for name, trainer in LOOPS.items()}
    times = race(steps, job.rounds)
    return {
        "seconds": {name: statistics.median(each) for name, each in times.items()},
        **speedup(times[COMPILE], times[BACKEND]),
        "first_step_seconds": first,
        "rounds": times,
    }


def _row(result: Result) -> dict[str, str]:
    names = {BACKEND: "Our backend", COMPILE: "Inductor", EAGER: EAGER}
    first = result["first_step_seconds"]
    return {label: f"{1000 * result['seconds'][name]:.3g}" for name, label in names.items()} | {
        "Over Inductor (quartiles)": speedup_cell(result),
        "First step, s": f"{first[BACKEND]:.1f}",
        "Inductor's, s": f"{first[COMPILE]:.1f}",
        "Sooner": f"**{first[COMPILE] / first[BACKEND]:.1f}x**",
    }


BACKENDS = Section("A plain loop under torch.compile, ms per step", _measure, _row)
