"""The sections that train a sparse embedding and routed experts. As a module, it measures one."""

import importlib
import json
import statistics
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.contestants import EAGER, OURS, TRAINERS, Step, adam
from benchmarks.probe import peak_memory, used_memory
from benchmarks.section import Job, Result, Section, in_fresh_process
from benchmarks.timing import median_ratio, race

_LENGTH, _WIDTH, _BATCH, _FIELDS = 1_000_000, 32, 512, 8
_OPTIMIZERS = {
    "embedding-sgd": torch.optim.SGD,
    "embedding-adagrad": torch.optim.Adagrad,
    "embedding-sparse-adam": torch.optim.SparseAdam,
}
_TOKENS, _FEATURES, _CHOSEN = 2048, 512, 2
_EXPERTS = {"experts-8": 8, "experts-64": 64}


class _Factorization(nn.Module):
    """Scores an example by how well its first field agrees with the others."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(_LENGTH, _WIDTH, sparse=True)

    def forward(self, ids: Tensor, scores: Tensor) -> Tensor:
        rows = self.table(ids)
        return functional.mse_loss((rows[:, :1] * rows[:, 1:]).mean((1, 2)), scores)


class _Mixture(nn.Module):
    """A layer of gated experts, routed as the models of transformers do it."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(_FEATURES, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, 2 * _FEATURES, _FEATURES) / _FEATURES**0.5)
        self.down = nn.Parameter(torch.randn(experts, _FEATURES, _FEATURES) / _FEATURES**0.5)

    def forward(self, x: Tensor) -> Tensor:
        shares, chosen = self.router(x).softmax(1).topk(_CHOSEN)
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True)
        rows = functional.grouped_mm(x[order // _CHOSEN], self.up.mT, offs=ends.int())
        gates, values = rows.chunk(2, 1)
        rows = functional.grouped_mm(functional.silu(gates) * values, self.down.mT, offs=ends.int())
        y = (rows[order.argsort()].view(-1, _CHOSEN, _FEATURES) * shares[..., None]).sum(1)
        return functional.mse_loss(y, x)


def _trainer(name: str, contestant: str, device: str) -> Step:
    torch.manual_seed(0)
    with torch.device(device):
        if name in _EXPERTS:
            mixture = _Mixture(_EXPERTS[name])
            return TRAINERS[contestant](mixture, adam(mixture), (torch.randn(_TOKENS, _FEATURES),))
        model, batch = (
            _Factorization(),
            (torch.randint(_LENGTH, (_BATCH, _FIELDS)), torch.randn(_BATCH)),
        )
    return TRAINERS[contestant](model, _OPTIMIZERS[name](model.parameters(), lr=0.01), batch)


def _measure(job: Job) -> Result:
    arguments = (job.name, job.device, str(job.rounds))
    peaks = {x: in_fresh_process(__name__, (*arguments, x), job.caches) for x in (OURS, EAGER)}
    return {"bytes": peaks, **in_fresh_process(__name__, arguments, job.caches)}


def _row(result: Result) -> dict[str, str]:
    ours, eager = result["bytes"][OURS], result["bytes"][EAGER]
    return {
        "Step, ms": f"{result['step_seconds'] * 1000:.3g}",
        "Speed-up over eager": f"**{result['speedup']:.2f}x**",
        "Memory over eager's": f"{ours / eager:.2f}x" if ours and eager else "unknown",
    }


def _peak(name: str, contestant: str, device: str) -> int | None:
    """The memory that the model, the optimizer and some steps take, beyond that of the imports."""
    importlib.import_module("poptorch_like.executor.executor")
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    imports, step = used_memory(device), _trainer(name, contestant, device)
    for _ in range(3):
        step()
    peak = peak_memory(device)
    return peak - imports if peak and imports else None


def _speed(name: str, device: str, rounds: int) -> Result:
    times = race({x: _trainer(name, x, device) for x in (OURS, EAGER)}, rounds)
    speedup = median_ratio(times[EAGER], times[OURS])
    return {"step_seconds": statistics.median(times[OURS]), "speedup": speedup}


def main(name: str, device: str, rounds: str, alone: str | None = None) -> None:
    print(json.dumps(_peak(name, alone, device) if alone else _speed(name, device, int(rounds))))


_TITLE = f"Training {_BATCH * _FIELDS:,} rows of a sparse embedding of {_LENGTH:,} x {_WIDTH}"
EMBEDDINGS = Section(_TITLE, _measure, _row, list(_OPTIMIZERS), has_own_models=True)
_ROUTING = f"Training experts of width {_FEATURES}, {_CHOSEN} for each of {_TOKENS:,} tokens"
EXPERTS = Section(_ROUTING, _measure, _row, list(_EXPERTS), has_own_models=True)

if __name__ == "__main__":
    main(*sys.argv[1:])
