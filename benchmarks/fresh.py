"""The sections that need a fresh process for each figure: the first step, and peak memory."""

from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.contestants import COMPILE, EAGER, OURS
from benchmarks.section import Job, Result, Section, in_fresh_process

_SCALES = (1, 10)


def probe(job: Job, contestant: str, scale: int = 1, steps: int = 1) -> Result:
    """Several steps measure memory, which includes the compiler's."""
    caches = job.caches if steps == 1 else job.caches | {"POPTORCH_CACHE_DIR": ""}
    arguments = (job.name, job.device, contestant, str(scale), str(steps))
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return in_fresh_process("benchmarks.probe", arguments, caches | threads)


def _first_step(job: Job) -> Result:
    """Leaves the caches warm, which spares the later sections a compilation each."""
    assert not any(job.scratch.iterdir()), "This section must be a workload's first"
    runs = {"cold": OURS, "warm": OURS, "torch_compile_cold": COMPILE}
    return {key: probe(job, contestant)["seconds"] for key, contestant in runs.items()}


def _first_step_row(result: Result) -> dict[str, str]:
    return {
        f"{OURS}, cold": f"{result['cold']:.2f}",
        f"{OURS}, warm": f"{result['warm']:.2f}",
        f"{COMPILE}, cold": f"{result['torch_compile_cold']:.1f}",
        "Sooner, cold": f"**{result['torch_compile_cold'] / result['cold']:.1f}x**",
    }


def _memory(job: Job) -> Result:
    # Nothing is timed, so two may run at once, except on a GPU, whose memory is counted whole.
    # The second step is the first with moments.
    with ThreadPoolExecutor(2 if job.device == "cpu" else 1) as pool:
        probes = {
            f"{contestant}, {scale}x batch": pool.submit(probe, job, contestant, scale, steps=2)
            for scale in _SCALES
            for contestant in (OURS, EAGER)
        }
    return {key: future.result()["bytes"] for key, future in probes.items()}


def _memory_row(result: Result) -> dict[str, str]:
    return {key: "unknown" if n is None else f"{n / 2**20:.0f}" for key, n in result.items()}


FIRST_STEP = Section("Seconds to the first training step", _first_step, _first_step_row)
MEMORY = Section("Peak memory of training above the imports, MiB", _memory, _memory_row)
