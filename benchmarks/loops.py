"""The section that trains each kind of loop at two lengths. Run as a module, it measures one."""

import importlib
import json
import statistics
import sys
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

import poptorch_like as poptorch
from benchmarks.contestants import EAGER, OURS, TRAINERS, adam
from benchmarks.probe import peak_memory, used_memory
from benchmarks.section import Job, Result, Section, in_fresh_process
from benchmarks.timing import median_ratio, race

_BATCH, _WIDTH, _CLASSES, _LABELS = 16, 256, 32, 8
_LENGTHS = (20, 200)


class _Recurrent(nn.Module):
    def __init__(self, layer: type[nn.RNNBase]) -> None:
        super().__init__()
        self.layer = layer(_WIDTH, _WIDTH, num_layers=2)

    def forward(self, x: Tensor) -> Tensor:
        return functional.mse_loss(self.layer(x)[0], x)


class _Ctc(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(_WIDTH, _CLASSES)
        self.register_buffer("targets", torch.randint(1, _CLASSES, (_BATCH, _LABELS)))

    def forward(self, x: Tensor) -> Tensor:
        lengths = [len(x)] * _BATCH, [_LABELS] * _BATCH
        return functional.ctc_loss(self.head(x).log_softmax(2), self.targets, *lengths)


class _Iterated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        first = x[0]
        (y,) = poptorch.for_loop(len(x), lambda y: (y + self.layer(y).tanh()) / 2 + first, [first])
        return functional.mse_loss(y, x[1])


_MODELS = {
    "gru-loop": lambda: _Recurrent(nn.GRU),
    "lstm-loop": lambda: _Recurrent(nn.LSTM),
    "ctc-loop": _Ctc,
    "for-loop": _Iterated,
}


def _measure(job: Job) -> Result:
    def at(length: int) -> Result:
        cold = job._replace(scratch=job.scratch / str(length)).caches
        arguments = (job.name, job.device, str(length), str(job.rounds))
        return in_fresh_process(__name__, arguments, cold)

    return {str(length): at(length) for length in _LENGTHS}


def _row(result: Result) -> dict[str, str]:
    def both(key: str, scale: float = 1) -> str:
        short, long = (each[key] for each in result.values())
        if not (short and long):
            return "unknown"
        return f"{short * scale:.3g}, {long * scale:.3g} ({long / short:.1f}x)"

    return {
        "First step, s": both("first_seconds"),
        "Step, ms": both("step_seconds", 1000),
        "Memory, MiB": both("bytes", 2**-20),
        "Speed-up over eager": ", ".join(f"**{x['speedup']:.2f}x**" for x in result.values()),
    }


def main(name: str, device: str, length: str, rounds: str) -> None:
    torch.manual_seed(0)
    models = {contestant: _MODELS[name]().to(device) for contestant in (OURS, EAGER)}
    optimizers = {contestant: adam(model) for contestant, model in models.items()}
    batch = (torch.randn(int(length), _BATCH, _WIDTH, device=device),)
    importlib.import_module("poptorch_like.executor.executor")
    imports, start = used_memory(device), time.perf_counter()
    steps = {OURS: TRAINERS[OURS](models[OURS], optimizers[OURS], batch)}
    steps[OURS]()
    result: Result = {"first_seconds": time.perf_counter() - start}
    steps[OURS]()
    peak = peak_memory(device)
    result["bytes"] = peak - imports if peak and imports else None
    steps[EAGER] = TRAINERS[EAGER](models[EAGER], optimizers[EAGER], batch)
    times = race(steps, int(rounds))
    speedup = median_ratio(times[EAGER], times[OURS])
    result |= {"step_seconds": statistics.median(times[OURS]), "speedup": speedup}
    print(json.dumps(result))


_TITLE = "Training loops of {} and of {} steps".format(*_LENGTHS)
LOOPS = Section(_TITLE, _measure, _row, list(_MODELS), has_own_models=True)

if __name__ == "__main__":
    main(*sys.argv[1:])
