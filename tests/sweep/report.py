"""Turns the sweep's outcomes into docs/operators.md."""

import os
import textwrap
from collections import defaultdict

import torch

from tests.sweep import scope
from tests.sweep.compare import Status

_HEAD = """\
# Operators

Any torch function compiles if the ATen operators under it do. One that cannot raises
`poptorch.UnsupportedOpError`, which names the operator, the reason and your line.

`{command}` wrote this page. It runs {samples} of each entry in
PyTorch {version}'s OpInfo database through `inferenceModel` and compares with eager PyTorch:
float32 forward and backward, the other dtypes forward. Random operators are compared in
distribution, and uninitialised tensors by shape. `name@variant` is a variant of an entry.
Of the hundreds of samples of `unique` and `unique_consecutive`, it runs 25 each.
`python -m tests.sweep.modules` does the like for the layers of `torch.nn`, in both modes.

Where results differ from eager on purpose:

- Random operators follow torch's distributions but draw other numbers. `Options.randomSeed` seeds
  them, and a `generator=` argument is refused.
- `empty` and its relatives give zeros.
- `embedding_bag` with `scale_grad_by_freq` divides by each index's own count, as `embedding` does.
  torch's CPU kernel takes the count of another index.
- `signbit` and `copysign` take every NaN for positive. Where -0.0 ties with 0.0, as in `maximum`
  or `relu`, the result may be either.
"""


def page(outcomes, limit):
    """`outcomes` maps (entry, dtype) to an outcome."""
    samples = f"up to {limit} samples" if limit else "every sample"
    command = "python -m tests.sweep" + (f" --samples {limit}" if limit else "")
    if fusion := os.environ.get("POPTORCH_FUSION"):
        command = f"POPTORCH_FUSION={fusion} {command}"
    version = torch.__version__.partition("+")[0]
    inside = {key: o for key, o in sorted(outcomes.items()) if not scope.left_out(key[0])}
    failing = {key: o for key, o in inside.items() if o.status > Status.PASS}
    passing = {name for (name, _), o in inside.items() if o.status == Status.PASS}
    reasons = defaultdict(set)
    for name, _ in outcomes:
        reasons[scope.left_out(name)].add(name)
    del reasons[None]
    head = _HEAD.format(command=command, samples=samples, version=version)
    sections = [head, totals(inside), "\n## Gaps\n"]
    sections += [_gaps(failing), "\n## Left out\n"]
    sections += [f"{_listed(f'- **{why}:** ', names)}" for why, names in sorted(reasons.items())]
    sections += [_listed("- **some arguments, for those reasons:** ", scope.PARTLY_LEFT_OUT)]
    sections += ["\n## Passing\n", _listed("", passing - {name for name, _ in failing})]
    return "\n".join(sections) + "\n"


def totals(outcomes):
    rows = ["| dtype | Entries in scope | Pass | Refused | Crash | Wrong |", "|---" * 6 + "|"]
    for dtype in sorted({dtype for _, dtype in outcomes}):
        seen = [
            outcome.status
            for (name, kind), outcome in outcomes.items()
            if kind == dtype and outcome.status != Status.SKIPPED and not scope.left_out(name)
        ]
        counts = " | ".join(str(seen.count(status)) for status in list(Status)[1:])
        rows.append(f"| {dtype} | {len(seen)} | {counts} |")
    return "\n".join(rows)


def _gaps(failing):
    grouped = defaultdict(list)
    for (name, dtype), (status, detail) in failing.items():
        said = detail.partition(" [sample")[0] if status == Status.REFUSED else status.name.lower()
        grouped[name, said].append(dtype)
    rows = [
        f"| `{name}` | {', '.join(kinds)} | {said} |" for (name, said), kinds in grouped.items()
    ]
    return "\n".join(["| Entry | dtypes | Outcome |", "|---|---|---|", *rows]) if rows else "None."


def _listed(lead, names):
    text = lead + ", ".join(f"`{name}`" for name in sorted(names))
    indent = "  " if lead else ""
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)
