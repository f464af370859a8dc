"""The self-check's own process: it trains a small model for each kind of kernel, beside eager."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from poptorch_like.compiler.executable import KernelLaunch, LibraryCall
from poptorch_like.executor.executor import trainingModel
from poptorch_like.executor.self_check import GENERATED, VARIABLE, Outcome, Status, report
from poptorch_like.options import Options
from poptorch_like.options.errors import RecoverableError
from poptorch_like.runtime.devices import cuda, driver
from poptorch_like.runtime.devices.cudnn import plans

_STEPS = 3
"""The first is captured, and the others are replays."""
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
"""The largest error in a parameter, as a fraction of its largest change in eager float32."""
_BATCH, _TOKENS, _CLASSES = 3, 40, 50


def _embedding_network() -> nn.Module:
    """Its kernels gather, scatter, and reduce over rows and columns, with and without vectors."""
    layers = (nn.Embedding(_CLASSES, 72), nn.LayerNorm(72), nn.Linear(72, 35), nn.GELU())
    return nn.Sequential(*layers, nn.Linear(35, _CLASSES))


class _Convolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.first = nn.Embedding(_CLASSES, 8), nn.Conv2d(8, 16, 3, padding=1)
        self.second = nn.Conv2d(16, 16, (3, 1), stride=(2, 1), padding=(1, 0))

    def forward(self, tokens: Tensor) -> Tensor:
        images = self.embedding(tokens).unflatten(1, (8, 5)).movedim(-1, 1)
        return self.second(self.first(images).tanh()).movedim(1, -1)


class _Attention(nn.Module):
    """It attends causally with grouped heads, with a padding mask, and with dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.gain = nn.Embedding(_CLASSES, 6 * 32), nn.Parameter(torch.ones(32))

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.embedding(tokens).unflatten(-1, (6, 32)).transpose(1, 2).chunk(3, 1)
        attend, starts = functional.scaled_dot_product_attention, torch.arange(_BATCH) * 20
        mask = torch.arange(_TOKENS) >= starts.view(-1, 1, 1, 1)  # The last is all padding.
        causal = attend(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)
        dropped = attend(q.detach(), k.detach(), v.detach() * self.gain, dropout_p=0.5)
        # This is zero, and so is its gradient if both passes drop the same weights.
        residue = dropped - dropped.detach() * self.gain / self.gain.detach()
        return (causal + attend(q, k, v, mask)) * self.gain + residue


_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    GENERATED: _embedding_network,
    "convolution": _Convolutions,
    "attention": _Attention,
}


class _InEachDtype(nn.Module):
    """Has one copy of a network for each dtype, so that one compilation covers them all."""

    def __init__(self, network: nn.Module, dtypes: Sequence[torch.dtype]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(copy.deepcopy(network) for _ in dtypes)
        self.dtypes = dtypes

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        losses = []
        for network, dtype in zip(self.networks, self.dtypes, strict=True):
            with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
                scores = network(tokens)
            losses.append(_loss(scores.float(), targets))
        return torch.stack(losses).sum()


def _loss(scores: Tensor, targets: Tensor) -> Tensor:
    return -(scores.log_softmax(-1) * targets).sum() / _TOKENS


def compare(kind: str, ordinal: int) -> Outcome:
    """Train with this kind of kernel on the GPU, and in eager float32 on the CPU."""
    if kind != GENERATED and (problem := plans.problem()):
        return Outcome(Status.FAILED, problem)
    os.environ[VARIABLE] = f"{GENERATED},{kind}"
    has_bfloat16 = int(driver.describe(ordinal).architecture.removeprefix("sm_")) >= 80
    dtypes = [dtype for dtype in _TOLERANCES if has_bfloat16 or dtype is not torch.bfloat16]
    torch.manual_seed(0)
    initial, tokens = _NETWORKS[kind](), torch.randint(_CLASSES, (_BATCH, _TOKENS))
    model, reference = _InEachDtype(initial, dtypes), copy.deepcopy(initial)
    targets = torch.randn_like(initial(tokens)).mul(3).softmax(-1)
    ours, theirs = (torch.optim.SGD(x.parameters(), 0.02, 0.5) for x in (model, reference))
    options = Options().useDevices([f"cuda:{ordinal}"])
    options.Distributed.disable()
    trainer = trainingModel(model, options, ours)
    with warnings.catch_warnings(record=True) as warned:
        trainer.compile(tokens, targets)
    assert trainer._latest is not None
    used = {type(x) for program in trainer._latest.programs.values() for x in program.launches}
    if KernelLaunch not in used:
        return Outcome(Status.FAILED, " ".join(str(each.message) for each in warned))
    if kind != GENERATED and LibraryCall not in used:
        return Outcome(Status.UNSUPPORTED, f"cuDNN {plans.version()} has none for this GPU")
    for _ in range(_STEPS):
        trainer(tokens, targets)
        theirs.zero_grad()
        _loss(reference(tokens), targets).backward()
        theirs.step()
    networks = zip(dtypes, model.networks, strict=True)
    errors = {dtype: _error(network, reference, initial) for dtype, network in networks}
    passed = all(error < _TOLERANCES[dtype] for dtype, error in errors.items())
    listed = ", ".join(f"{x:.0e} in {dtype}".replace("torch.", "") for dtype, x in errors.items())
    return Outcome(Status.PASSED if passed else Status.FAILED, f"relative errors of {listed}")


@torch.no_grad()
def _error(trained: nn.Module, reference: nn.Module, initial: nn.Module) -> float:
    triples = zip(trained.parameters(), reference.parameters(), initial.parameters(), strict=True)
    errors = [(x - exact).abs().max() / (exact - start).abs().max() for x, exact, start in triples]
    return torch.stack(errors).max().item()


def main(ordinal: int, kinds: Sequence[str]) -> None:
    """Print each kind's outcome, up to the first failure, after which CUDA may be unusable."""
    if problem := cuda.problem(ordinal):
        return print(report(kinds[0], Outcome(Status.NOT_RUN, problem)))
    for kind in kinds:
        print(report(kind, Outcome(Status.FAILED, "")), flush=True)  # In case the process dies.
        try:
            outcome = compare(kind, ordinal)
        except Exception as error:
            status = Status.NOT_RUN if isinstance(error, RecoverableError) else Status.FAILED
            outcome = Outcome(status, str(error)[:500] or repr(error))
        print(report(kind, outcome), flush=True)
        if outcome.is_fault:
            return


if __name__ == "__main__":
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    main(int(sys.argv[1]), sys.argv[2:])
