"""Runs the samples of one OpInfo entry in one mode."""

import functools
import random
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree

from tests.sweep import scope
from tests.sweep.compare import RESIZED, Outcome, Status, compare

ENTRIES = {
    "@".join(filter(None, (op.name, op.variant_test_name))): op
    for op in opinfo.op_db
    if op.supported_dtypes("cpu") and not op.name.startswith(("jiterator", "torch._scaled_mm"))
}
# float32 is judged forward and backward, the others forward.
DTYPES = ("float32", "float64", "int64", "bool")


def applies(name, dtype):
    return getattr(torch, dtype) in ENTRIES[name].supported_dtypes("cpu")


def run_entry(name, dtype, limit=None, varying=False):
    """The first of the worst outcomes among an entry's samples, or among `limit` seeded ones."""
    op, worst = ENTRIES[name], Outcome(Status.SKIPPED, "no samples")
    backward = dtype in ("float32", "complex64")
    backward &= getattr(torch, dtype) in op.supported_backward_dtypes("cpu")
    backward &= op.supports_autograd
    # OpInfo reseeds torch around each random op, which would make every draw the same.
    unseeded = mock.patch.object(opinfo, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k))
    with warnings.catch_warnings(action="ignore"), unseeded:
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", getattr(torch, dtype), requires_grad=backward))
        order = random.Random(name).sample(range(len(samples)), len(samples))
        chosen = [i for i in order if not varying or _can_vary(samples[i])][
            : limit or scope.SAMPLE_LIMITS.get(name)
        ]
        for i in sorted(chosen):
            outcome = _run_sample(name, samples[i], backward, varying)
            if _rank(outcome) > _rank(worst):
                where = f" [sample {i}: {_describe(samples[i])}]" * (outcome.status > Status.PASS)
                worst = Outcome(outcome.status, outcome.detail + where)
    return worst


def _rank(outcome):
    return outcome.status, outcome.detail == RESIZED


def _can_vary(sample):
    leaves = pytree.tree_leaves((sample.input, sample.args))
    return any(torch.is_tensor(x) and x.numel() > 1 for x in leaves)


def _run_sample(name, sample, backward, varying):
    function = ENTRIES[name].op
    has_ties = name in scope.UNSPECIFIED_TIES and not sample.input.is_floating_point()
    if has_ties and not sample.kwargs.get("stable"):
        function = functools.partial(_what_indices_point_at, function, scope.UNSPECIFIED_TIES[name])
    call = (function, (sample.input, *sample.args), sample.kwargs)
    values = not scope.UNINITIALISED.fullmatch(name)
    outcome = compare(*call, backward=backward, values=values, varying=varying)
    if backward and outcome.status == Status.SKIPPED:
        outcome = compare(*call, values=values, varying=varying)
    reason = scope.PARTLY_LEFT_OUT.get(name)
    if outcome.status == Status.REFUSED and reason and reason in outcome.detail:
        return Outcome(Status.SKIPPED, outcome.detail)
    return outcome


def _what_indices_point_at(function, dim_at, x, *args, **kwargs):
    dim = args[dim_at] if len(args) > dim_at else kwargs.get("dim", -1)
    result = function(x, *args, **kwargs)
    *values, indices = [result] if torch.is_tensor(result) else result
    return *values, x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))


def _describe(sample):
    def brief(x):
        if isinstance(x, list | tuple):
            return f"({', '.join(map(brief, x))})"
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else repr(x)

    keywords = (f"{key}={brief(value)}" for key, value in sample.kwargs.items())
    return ", ".join([*map(brief, (sample.input, *sample.args)), *keywords])
