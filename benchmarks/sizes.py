"""The section that trains on batches whose sizes vary. Run as a module, it measures memory."""

import importlib
import json
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from benchmarks.contestants import EAGER, OURS, Batch, adam
from benchmarks.probe import peak_memory, used_memory
from benchmarks.section import Job, Result, Section, in_fresh_process
from benchmarks.timing import median_ratio, race
from benchmarks.workloads import VOCABULARY, Llama, WithLoss, transformer

STATIC, DYNAMIC = "compiled for each size", "torch.compile(dynamic=True)"
_FEATURES, _CLASSES, _EDGES_PER_NODE = 128, 10, 5
Trainer = Callable[..., Tensor]


class _GraphNetwork(nn.Module):
    """Three layers that add to each node the mean of its neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_FEATURES, _FEATURES) for _ in range(3))
        self.head = nn.Linear(_FEATURES, _CLASSES)

    def forward(self, x: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        source, target = edges
        degree = x.new_ones(x.size(0)).index_add(0, target, x.new_ones(target.size(0)))
        for layer in self.layers:
            x = layer(x.index_add(0, target, x[source]) / degree[:, None]).relu()
        return functional.cross_entropy(self.head(x), labels)


def _graph(nodes: int) -> Batch:
    edges = torch.randint(nodes, (2, _EDGES_PER_NODE * nodes + nodes % 7))
    return torch.randn(nodes, _FEATURES), edges, torch.randint(_CLASSES, (nodes,))


def _text(length: int) -> Batch:
    return torch.randint(VOCABULARY, (2, 8, length)).unbind()


class _Varying(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[int], Batch]
    sizes: range

    def batches(self, count: int, device: str) -> list[Batch]:
        sizes = random.Random(0).sample(self.sizes, count)
        return [tuple(x.to(device) for x in self.batch(size)) for size in sizes]

    def trainer(self, contestant: str, device: str) -> Trainer:
        torch.manual_seed(0)
        model = self.model().to(device)
        optimizer = adam(model)
        if contestant == OURS:
            return poptorch.trainingModel(model, poptorch.Options().useDevices([device]), optimizer)
        forward = torch.compile(model, dynamic=True) if contestant == DYNAMIC else model

        def step(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = forward(*batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


_WORKLOADS = {
    "varying-encoder": _Varying(lambda: WithLoss(transformer(4, 256, 0)), _text, range(32, 257)),
    "varying-llama": _Varying(lambda: WithLoss(Llama(4, 256, 8, 2)), _text, range(32, 257)),
    "varying-graph": _Varying(_GraphNetwork, _graph, range(2000, 20001)),
}


def _in_turn(trainers: Sequence[Trainer], batches: Sequence[Batch]) -> Callable[[], Tensor]:
    pairs = list(zip(trainers, batches, strict=True))
    return lambda: torch.stack([trainer(*batch).cpu() for trainer, batch in pairs])


def _measure(job: Job) -> Result:
    """The timed sizes come in turn, and none of them is one that was compiled with."""
    torch.compiler.reset()
    workload = _WORKLOADS[job.name]
    first, second, *timed = workload.batches(5, job.device)
    trainers = {name: workload.trainer(name, job.device) for name in (OURS, EAGER, DYNAMIC)}
    losses = {name: _in_turn([each] * 2, [first, second])() for name, each in trainers.items()}
    assert_close(losses[OURS], losses[EAGER], rtol=1e-3, atol=0)
    steps = {name: _in_turn([each] * len(timed), timed) for name, each in trainers.items()}
    steps[STATIC] = _in_turn([workload.trainer(OURS, job.device) for _ in timed], timed)
    times = race(steps, job.rounds)
    medians = {name: statistics.median(each) / len(timed) for name, each in times.items()}
    peer = min(EAGER, DYNAMIC, key=medians.__getitem__)
    cold = job.caches | {"POPTORCH_CACHE_DIR": "", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return {
        "seconds": medians,
        "over_static": 1 / median_ratio(times[STATIC], times[OURS]),
        "speedup": median_ratio(times[peer], times[OURS]),
        "bytes": {
            name: in_fresh_process(__name__, (job.name, job.device, name), cold)
            for name in (OURS, EAGER)
        },
    }


def _row(result: Result) -> dict[str, str]:
    ours, eager = result["bytes"].values()
    memory = f"{ours / 2**20:.0f}, {eager / 2**20:.0f}" if ours and eager else "unknown"
    return {name: f"{1000 * seconds:.3g}" for name, seconds in result["seconds"].items()} | {
        "Time over static": f"{result['over_static']:.2f}x",
        "Speed-up": f"**{result['speedup']:.2f}x**",
        "Peak MiB over 50 sizes: ours, eager": memory,
    }


def main(name: str, device: str, contestant: str) -> None:
    adam(nn.Linear(1, 1))  # The first optimizer imports more of torch.
    importlib.import_module("poptorch_like.executor.executor")
    workload, imports = _WORKLOADS[name], used_memory(device)
    trainer = workload.trainer(contestant, device)
    for size in random.Random(0).sample(workload.sizes, 50):
        trainer(*(x.to(device) for x in workload.batch(size)))
    peak = peak_memory(device)
    print(json.dumps(peak - imports if peak and imports else None))


_TITLE = "Training on sizes that vary, ms per step; speed-up over the faster peer"
SIZES = Section(_TITLE, _measure, _row, list(_WORKLOADS), has_own_models=True)

if __name__ == "__main__":
    main(*sys.argv[1:])
