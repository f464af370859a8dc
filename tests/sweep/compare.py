"""Compiles one call of a torch function and judges it against eager PyTorch."""

import enum
import math
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import poptorch_like as poptorch
from poptorch_like.ops.registry import as_reals
from tests.sweep import symbolic

# (rtol, atol). Other dtypes must be equal.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 2e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
DRAWS = 300
RESIZED = "also at other sizes"


class Status(enum.IntEnum):
    """From best to worst, so that `max` sums up several."""

    SKIPPED = 0
    PASS = 1
    REFUSED = 2
    CRASH = 3
    WRONG = 4


class Outcome(NamedTuple):
    status: Status
    detail: str = ""


class Call(torch.nn.Module):
    """`function` on fixed arguments, whose tensors become the module's inputs.

    It returns the tensors of the result, then with `backward` the gradients of the float inputs.
    """

    def __init__(self, function, args, kwargs, backward):
        super().__init__()
        leaves, spec = pytree.tree_flatten((args, kwargs), is_leaf=_is_size)
        self.tensors = [x for x in leaves if torch.is_tensor(x)]
        self.backward = backward

        def call(tensors):
            given = iter(tensors)
            filled = [next(given) if torch.is_tensor(x) else x for x in leaves]
            positional, keywords = pytree.tree_unflatten(filled, spec)
            return function(*positional, **keywords)

        self.call = call
        self.wanted = [x.requires_grad for x in leaves if torch.is_tensor(x)]

    def inputs(self):
        return [x.detach().clone() for x in self.tensors]

    def forward(self, *tensors):
        wanted = [self.backward and wants for wants in self.wanted]
        tensors = [
            x.detach().requires_grad_() if wants else x
            for x, wants in zip(tensors, wanted, strict=True)
        ]
        results = [x for x in pytree.tree_leaves(self.call(tensors)) if x is not None]
        results = [x if torch.is_tensor(x) else torch.tensor(x) for x in results]
        ends = [x for x in results if x.requires_grad]
        if self.backward and ends:
            starts = [x for x, wants in zip(tensors, wanted, strict=True) if wants]
            grads = torch.autograd.grad(ends, starts, list(map(_seed, ends)), allow_unused=True)
            results += [grad for grad in grads if grad is not None]
        return [x.detach() for x in results]


def _is_size(value):
    return isinstance(value, torch.Size | slice)


def _seed(result):
    """An uneven gradient, so that one which lands in the wrong place shows."""
    steps = (torch.arange(result.numel()) * 7 + 3) % 11
    seed = ((steps - 4.5) / 4).reshape(result.shape).to(result.dtype)
    return seed + 1j * seed * seed if result.is_complex() else seed


def compare(function, args, kwargs=None, *, backward=False, values=True, varying=False):
    """Judge `function(*args, **kwargs)`, and with `backward` the gradients that it is asked for.

    A random function is judged by its distribution. Without `values`, only shapes and dtypes count.
    With `varying`, its sizes are symbols, and a pass says whether other sizes were judged too.
    """
    model = Call(function, args, kwargs or {}, backward)
    compiled = poptorch.inferenceModel(model, symbolic.options() if varying else None)
    outcome = _judge(compiled, model, values)
    if not varying or outcome.status != Status.PASS:
        return outcome
    outcome = Outcome(Status.PASS, symbolic.why_fixed(compiled))
    for tensors in symbolic.other_inputs(compiled, model.inputs()):
        model.tensors[:] = tensors
        status, detail = _judge(compiled, model, values)
        if status > Status.PASS:
            return Outcome(status, f"at sizes {[list(x.shape) for x in tensors]}: {detail}")
        if status == Status.PASS:
            outcome = Outcome(status, RESIZED)
    return outcome


def _judge(compiled, model, values):
    before = torch.get_rng_state()
    try:
        expected = model(*model.inputs())
    except Exception as error:
        return Outcome(Status.SKIPPED, f"eager raises {error!r}")
    is_random = not torch.equal(before, torch.get_rng_state())
    try:
        actual = compiled(*model.inputs())
    except poptorch.Error as error:
        return Outcome(Status.REFUSED, str(error).splitlines()[0])
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(
            Status.CRASH, f"{error!r:.400} at {Path(frame.filename).name}:{frame.lineno}"
        )
    try:
        types = [[(x.dtype, tuple(x.shape)) for x in side] for side in (actual, expected)]
        assert types[0] == types[1], f"got {types[0]}, expected {types[1]}"
        if values and is_random:
            _assert_same_distribution(compiled, model)
        elif values:
            _assert_same_values(actual, expected, model)
    except AssertionError as error:
        return Outcome(Status.WRONG, " ".join(str(error).split()))
    return Outcome(Status.PASS)


def _assert_same_values(actual, expected, model):
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = as_reals(ours), as_reals(theirs)
        rtol, atol = TOLERANCES.get(theirs.dtype, (0, 0))
        if theirs.dtype == torch.float32 and not torch.allclose(ours, theirs, rtol, atol, True):
            atol += 4 * _rounding_error(model, i, theirs)
        label = f"result {i}: {{}}".format
        assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True, msg=label)


def _rounding_error(model, i, result):
    """How far eager's float32 result lies from its float64 one, where sums cancel."""
    try:
        exact = as_reals(model(*[x.to(_WIDER.get(x.dtype, x.dtype)) for x in model.inputs()])[i])
    except RuntimeError:
        return 0
    return (result - exact).abs().nan_to_num(0, 0, 0).max().item()


def _assert_same_distribution(compiled, model):
    """Two-sample Kolmogorov-Smirnov tests, each of which fails by chance once in a million."""
    ours, theirs = (
        torch.stack([_features(run(*model.inputs())) for _ in range(DRAWS)]).T.sort().values
        for run in (compiled, model)
    )
    for a, b in ((ours, theirs), (theirs, ours)):
        # The slack keeps rounding from parting values that are tied.
        reach = (a + a.abs() * 1e-4 + 2e-5).contiguous()
        lead = torch.arange(1, DRAWS + 1) - torch.searchsorted(b.contiguous(), reach, right=True)
        gap = lead.max().item() / DRAWS if lead.numel() else 0
        assert gap < 2.7 * math.sqrt(2 / DRAWS), f"distributions differ by {gap:.2f}"


def _features(results):
    """A few elements of each result, its mean and its mean square."""
    features = [torch.zeros(0, dtype=torch.float64)]
    for x in (as_reals(result).double().flatten() for result in results if result.numel()):
        features += [x[:4], x[-4:], x.mean()[None], x.square().mean()[None]]
    return torch.cat(features).nan_to_num(1e300, 1e301, -1e301)
