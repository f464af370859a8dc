"""`doctor`: reports what this machine offers, trains a tiny model on it, and says what to fix."""

import argparse
import copy
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
import onnxruntime as ort
import torch
from torch import Tensor, nn

from poptorch_like._version import __version__
from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.executor import self_check
from poptorch_like.executor.executor import trainingModel
from poptorch_like.options import Options
from poptorch_like.runtime.devices import cuda, driver

_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_STEPS = 3
_TOLERANCE = 1e-3
"""Leaves room for TF32."""


class Finding(NamedTuple):
    topic: str
    text: str
    is_fault: bool = False


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("doctor", help="check the installation and the devices")
    parser.add_argument("--device", help="train on this one (default: as a program would choose)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Status 1 if anything needs fixing."""
    faults = 0
    for finding in _findings(arguments.device):
        faults += finding.is_fault
        text = finding.text.replace("\n", "\n" + " " * 19)
        print(f"{'FIX' if finding.is_fault else 'ok':<4}{finding.topic:<15}{text}", flush=True)
    return min(faults, 1)


def _findings(device: str | None) -> Iterator[Finding]:
    yield Finding("poptorch_like", f"{__version__}, on Python {platform.python_version()}")
    yield Finding("torch", f"{torch.__version__}, {torch.get_num_threads()} threads")
    yield Finding("ONNX", onnx.__version__)
    yield _runtime()
    yield Finding("Providers", f"{', '.join(ort.get_available_providers())} (built in)")
    yield from _self_checks()
    yield _gpus()
    yield _compiler()
    yield _training(device)


def _runtime() -> Finding:
    wheels = [name for name in _WHEELS if any(importlib.metadata.distributions(name=name))]
    text = f"{ort.__version__}, from {' and '.join(wheels) or 'an unknown package'}"
    if len(wheels) > 1:
        text += (
            f", which overwrite each other.\nRun `pip uninstall -y {' '.join(_WHEELS)}` and then "
            "`pip install onnxruntime-gpu`."
        )
    return Finding("ONNX Runtime", text, len(wheels) > 1)


def _gpus() -> Finding:
    if not cuda.has_gpu():
        return Finding("GPUs", "none found, so the CPU is used")
    if problem := cuda.problem():
        return Finding("GPUs", f"There is one, but {problem}.", is_fault=True)
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    lines = (f"cuda:{i} {x.name}, {x.total_memory / 2**30:.0f} GiB" for i, x in enumerate(cards))
    return Finding("GPUs", "\n".join(lines))


def _self_checks() -> Iterator[Finding]:
    """They come first, since a GPU may admit one process at a time and they have their own."""
    if torch.cuda.is_available():
        alike = {driver.describe(i): i for i in reversed(range(torch.cuda.device_count()))}
        for gpu, ordinal in alike.items():
            outcomes = self_check.check(ordinal, again=True)
            text = f"on the {gpu.name}:\n{self_check.described(outcomes)}"
            yield Finding("CUDA kernels", text, any(x.is_fault for x in outcomes.values()))


def _compiler() -> Finding:
    try:
        return Finding("C compiler", toolchain.find().command[0])
    except toolchain.CompilerError as error:
        fix = "Install gcc or clang, or name one in CC: without one, steps on the CPU are slower."
        return Finding("C compiler", f"{error}\n{fix}", is_fault=True)


class _Tiny(nn.Module):
    """On a GPU it needs cuDNN, cuBLAS and ONNX Runtime's own kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(16, 3))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(x), labels)


def _training(device: str | None) -> Finding:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, batch = _Tiny(), (torch.randn(8, 2, 4, 4), torch.randint(3, (8,)))
    reference = copy.deepcopy(model)
    ours, theirs = (
        torch.optim.SGD(x.parameters(), lr=0.1, momentum=0.9) for x in (model, reference)
    )
    try:
        trainer = trainingModel(model, Options().useDevices([device]) if device else None, ours)
        for _ in range(_STEPS):
            trainer(*batch)
            theirs.zero_grad()
            reference(*batch).backward()
            theirs.step()
        pairs = zip(model.parameters(), reference.parameters(), strict=True)
        gap = torch.cat([(a - b).flatten() for a, b in pairs]).abs().max().item()
    except Exception as error:
        return Finding("Training", str(error) or repr(error), is_fault=True)
    where = [x for x in trainer.summary().splitlines() if x.startswith(("Devices", "CUDA"))]
    lines = [f"after {_STEPS} steps the weights lie within {gap:.0e} of eager PyTorch's", *where]
    if is_wrong := not gap < _TOLERANCE:
        lines.append("That is too far. Please report it with this output.")
    return Finding("Training", "\n".join(lines), is_wrong)
