"""The sections that time a step in the steady state, against the fastest peer."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Mapping

import torch
from torch.testing import assert_close

from benchmarks import limit
from benchmarks.contestants import (
    EAGER,
    GRAPHED,
    JAX,
    OURS,
    SCORERS,
    TRAINERS,
    Step,
    adam,
    jax_peer,
)
from benchmarks.section import Job, Result, Section
from benchmarks.timing import race, speedup, speedup_cell
from benchmarks.workloads import REAL, Workload

_CHECKED_STEPS = 2
"""Enough to see an update. After more, Adam has amplified the rounding of gradients near zero."""
_NUDGES = 4
"""Rounding decides the side of a few ReLUs, so one run does not show eager's own spread."""
_FIRST_STEPS = 3
"""A contestant compiles in its first step, and may record a CUDA graph in the next ones."""
_TOLERANCES = {torch.float32: (1e-3, 1e-4), torch.bfloat16: (3e-2, 1e-1)}
"""Relative, and absolute for scores. bfloat16 has 8 bits, and contestants round at other places."""


def step_of(job: Job, trainer: Callable[..., Step], **arguments: float) -> Step:
    model = job.workload.model(**arguments)
    return trainer(model, adam(model), job.workload.batch())


def _first_losses(step: Step) -> torch.Tensor:
    return torch.stack([step() for _ in range(_CHECKED_STEPS)]).double()


def _eager_losses(workload: Workload, model: torch.nn.Module) -> torch.Tensor:
    return _first_losses(TRAINERS[EAGER](model, adam(model), workload.batch()))


@torch.no_grad()
def _nudged(workload: Workload, seed: int) -> torch.nn.Module:
    """The model with each weight moved by one unit in the last place."""
    model = workload.model(dropout=0)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.copy_(weight.nextafter(torch.randn_like(weight)))
    return model


def checked(job: Job, trainers: Iterable[Callable[..., Step]]) -> Step:
    """Compare the first steps of these trainers with eager's, and return the eager step."""
    eager = step_of(job, TRAINERS[EAGER], dropout=0)
    losses, rtol = _first_losses(eager), _TOLERANCES[job.workload.matmul_dtype][0]
    for trainer in trainers:
        found = _first_losses(step_of(job, trainer, dropout=0))
        if not found.allclose(losses, rtol=rtol, atol=0):
            # In a deep network eager's own rounding can exceed the tolerance, so float64 decides.
            precise = dataclasses.replace(job.workload, dtype=torch.float64)
            exact = _eager_losses(precise, precise.model(dropout=0))
            nearby = (_eager_losses(job.workload, _nudged(job.workload, i)) for i in range(_NUDGES))
            spread = (torch.stack([losses, *nearby]) - exact).abs().amax(0)
            is_close = (found - exact).abs() <= spread + rtol * exact.abs()
            assert is_close.all(), f"Losses {found}, but {exact} in float64"
    return eager


def _training(job: Job) -> Result:
    trainers, jax = dict(TRAINERS), jax_peer()
    if jax and jax.can_run(job.workload.model().net):
        trainers[JAX] = lambda model, optimizer, batch: jax.trainer(model.net, optimizer, batch)
    eager = checked(job, [trainers[name] for name in trainers.keys() & {OURS, JAX}])
    makers = {name: functools.partial(step_of, job, each) for name, each in trainers.items()}
    return _compare(makers, eager, job)


def _inference(job: Job) -> Result:
    x = job.workload.batch()[0]
    net = job.workload.model().net.eval()

    def scorer(name: str) -> Step:
        step = SCORERS[name](job.workload.model().net.eval(), x)
        rtol, atol = _TOLERANCES[job.workload.matmul_dtype]
        assert_close(step(), net(x).cpu(), rtol=rtol, atol=atol)
        return step

    makers = {name: functools.partial(scorer, name) for name in SCORERS}
    return _compare(makers, lambda: net(x), job)


def _compare(makers: Mapping[str, Callable[[], Step]], eager: Step, job: Job) -> Result:
    """A peer that cannot run the workload is reported, and the others go on."""
    # The workloads share a forward, whose earlier compilations would count towards a limit.
    torch.compiler.reset()
    makers = {
        name: make for name, make in makers.items() if name != GRAPHED or job.device == "cuda"
    }
    steps, failures = {}, {}
    for name, make in makers.items():
        try:
            step = make()
            for _ in range(_FIRST_STEPS):
                step()
            steps[name] = step
        except Exception as error:
            if name in (OURS, EAGER):
                raise
            failures[name] = repr(error)
    times = race(steps, job.rounds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    peer = min(medians.keys() - {OURS}, key=medians.__getitem__)
    flops, rates = limit.flops(eager), limit.matmul_rates(job.device, job.workload.matmul_dtype)
    return {
        "seconds": {name: medians.get(name) for name in makers},
        "failures": failures,
        "fastest_peer": peer,
        **speedup(times[peer], times[OURS]),
        "flops": flops,
        "matmul_flops_per_second": rates,
        "limit_seconds": flops / max(rates.values()),
        "rounds": times,
    }


def _row(result: Result) -> dict[str, str]:
    times = result["seconds"] | {"Matmul limit": result["limit_seconds"]}
    cells = {name: "failed" if t is None else f"{1000 * t:.3g}" for name, t in times.items()}
    cells["Share of the limit"] = f"{result['limit_seconds'] / result['seconds'][OURS]:.0%}"
    return cells | {"Speed-up (quartiles)": speedup_cell(result)}


TRAINING = Section("Training, ms per step; speed-up over the fastest peer", _training, _row)
ARCHITECTURES = TRAINING._replace(
    title="Real architectures, as above", workloads=tuple(REAL), is_quick=False
)
INFERENCE = Section("Inference, ms per call; speed-up over the fastest peer", _inference, _row)
