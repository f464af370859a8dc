"""The section that times `Async` loading against `Sync`, on a dataset as slow as the step."""

import statistics
import time

import torch

import poptorch_like as poptorch
from benchmarks.contestants import OURS, TRAINERS, Batch, Step, adam
from benchmarks.section import Job, Result, Section
from benchmarks.timing import race, speedup, speedup_cell

_EPOCH_SECONDS = 0.3
_FEWEST_STEPS = 12
_MODES = (poptorch.DataLoaderMode.Sync, poptorch.DataLoaderMode.Async)


class _SlowStorage(torch.utils.data.Dataset):
    """Waits for each batch, as for a disk or a network, and so leaves the cores to the step."""

    def __init__(self, batch: Batch, seconds: float, steps: int) -> None:
        self._batch, self._seconds, self._steps = batch, seconds, steps

    def __len__(self) -> int:
        return self._steps * len(self._batch[0])

    def __getitems__(self, indices: list[int]) -> Batch:
        time.sleep(self._seconds)
        return self._batch


def _measure(job: Job) -> Result:
    model, batch = job.workload.model(), job.workload.batch()
    step = TRAINERS[OURS](model, adam(model), batch)
    seconds = statistics.median(race({OURS: step}, 2)[OURS])
    steps = max(int(_EPOCH_SECONDS / seconds), _FEWEST_STEPS)

    def epoch(mode: poptorch.DataLoaderMode) -> Step:
        loader = poptorch.DataLoader(
            poptorch.Options(),
            _SlowStorage(batch, seconds, steps),
            len(batch[0]),
            collate_fn=tuple,
            mode=mode,
        )
        return lambda: [step() for _ in loader][-1]

    times = race({mode.name: epoch(mode) for mode in _MODES}, job.rounds)
    per_step = {name: statistics.median(each) / steps for name, each in times.items()}
    return {
        "seconds": {"Step alone": seconds} | per_step,
        "steps_per_epoch": steps,
        **speedup(times["Sync"], times["Async"]),
    }


def _row(result: Result) -> dict[str, str]:
    cells = {name: f"{1000 * seconds:.3g}" for name, seconds in result["seconds"].items()}
    return cells | {"Speed-up (quartiles)": speedup_cell(result)}


LOADING = Section("Loading as slow as the step, ms per step; Async over Sync", _measure, _row)
