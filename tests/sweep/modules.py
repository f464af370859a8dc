"""Trains and runs the samples of PyTorch's `module_db`: `python -m tests.sweep.modules`."""

import argparse
import collections
import copy
import random
import re
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

import poptorch_like as poptorch
from tests.oracle import eager_step
from tests.sweep.compare import Outcome, Status

MODULES = {info.name: info for info in module_db}
MODES = ("train", "eval")


class Probe(torch.nn.Module):
    """A sample's module. A weight is added to each input that has a gradient, which shows it."""

    def __init__(self, module, call):
        super().__init__()
        self.module = module
        leaves, self.spec = pytree.tree_flatten((call.args, call.kwargs))
        tensors = [x for x in leaves if torch.is_tensor(x)]
        self.leaves = [... if torch.is_tensor(x) else x for x in leaves]
        self.inputs = [x.detach() for x in tensors]
        self.shifts = torch.nn.ParameterDict(
            {str(i): torch.zeros_like(x) for i, x in enumerate(tensors) if x.requires_grad}
        )

    def forward(self, *inputs):
        shifted = (
            x + self.shifts[str(i)] if str(i) in self.shifts else x for i, x in enumerate(inputs)
        )
        filled = [next(shifted) if x is ... else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(filled, self.spec)
        results = [x for x in pytree.tree_leaves(self.module(*args, **kwargs)) if x is not None]
        terms = (
            x.flatten() @ torch.arange(x.numel()).cos() for x in results if x.is_floating_point()
        )
        return *results, poptorch.identity_loss(sum(terms), "none")


def _sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1)


def _build(info, sample, training):
    made = sample.constructor_input
    module = info.module_cls(*made.args, **made.kwargs).float()
    probe = Probe(module, sample.forward_input).train(training)
    if isinstance(probe.module, torch.nn.modules.lazy.LazyModuleMixin):
        probe(*probe.inputs)
    return probe


def _judge(model, training):
    reference, before = copy.deepcopy(model), torch.get_rng_state()
    if training:
        expected = eager_step(reference, _sgd(reference), *model.inputs)
    else:
        expected = reference(*model.inputs)
    is_random = not torch.equal(before, torch.get_rng_state())
    try:
        if training:
            actual = poptorch.trainingModel(model, optimizer=_sgd(model))(*model.inputs)
        else:
            actual = poptorch.inferenceModel(model)(*model.inputs)
    except poptorch.Error as error:
        return Outcome(Status.REFUSED, str(error).splitlines()[0])
    except Exception as error:
        return Outcome(Status.CRASH, repr(error))
    # The loss is left out: it only seeds the gradients, and its terms cancel.
    ours = dict(enumerate(actual[:-1])) | model.state_dict()
    theirs = dict(enumerate(expected[:-1])) | reference.state_dict()
    try:
        for key, wanted in theirs.items():
            if is_random:  # The OpInfo sweep judges the distributions of random operators.
                assert ours[key].shape == wanted.shape, f"{key} has shape {ours[key].shape}"
                continue
            largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
            close = (
                {"rtol": 1e-4, "atol": 2e-5 * max(largest, 1)} if wanted.is_floating_point() else {}
            )
            assert_close(ours[key], wanted, equal_nan=True, msg=f"{key}: {{}}".format, **close)
    except AssertionError as error:
        return Outcome(Status.WRONG, " ".join(str(error).split()))
    return Outcome(Status.PASS)


def run_module(name, mode, limit=None):
    """The first of the worst outcomes among a module's samples, or among `limit` seeded ones."""
    info, training = MODULES[name], mode == "train"
    worst = Outcome(Status.SKIPPED, "no samples")
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=training, training=training
        )
        for i in sorted(random.Random(name).sample(range(len(samples)), len(samples))[:limit]):
            if samples[i].forward_input is None:
                continue
            model = _build(info, samples[i], training)
            outcome = _judge(model, training and any(True for _ in model.parameters()))
            if outcome.status > worst.status:
                worst = Outcome(outcome.status, f"{outcome.detail} [sample {i} {samples[i].desc}]")
    return worst


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep.modules", description=__doc__)
    parser.add_argument("names", nargs="*", help="regular expressions for whole module names")
    parser.add_argument("--samples", type=int, help="at most so many samples of each module")
    args = parser.parse_args()
    poptorch.setLogLevel("OFF")
    totals = collections.Counter()
    for name in filter(re.compile("|".join(args.names) or ".*").fullmatch, MODULES):
        for mode in MODES:
            outcome = run_module(name, mode, args.samples)
            totals[outcome.status] += 1
            if outcome.status != Status.PASS:
                print(outcome.status.name, name, mode, outcome.detail, flush=True)
    print(", ".join(f"{count} {status.name.lower()}" for status, count in sorted(totals.items())))
    return max(totals) > Status.REFUSED


if __name__ == "__main__":
    sys.exit(main())
