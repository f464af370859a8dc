"""Runs the short last batch of an epoch, whose rows do not split into a call's micro-batches.

It runs as several calls of one step each. The last of them has the rows that are left, in equal
micro-batches, so that the mean of their gradients is the mean over those rows.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from poptorch_like.executor import arguments
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.options.enums import OutputMode
from poptorch_like.options.settings import Settings


def is_short(shape: CallShape, full: CallShape, settings: Settings) -> bool:
    """Whether a call has fewer rows than one of the shape `full`, and they do not divide."""
    if arguments.divides(shape, settings.micro_batches_per_call) or shape.names != full.names:
        return False
    modes = (OutputMode.All, OutputMode.Final) if settings.training else (OutputMode.All,)
    parallel = settings.parallel
    # PopTorch refuses it. Several processes would have to agree on the number of updates.
    is_refused = settings.training and (parallel.strict or parallel.processes > 1)
    has_groups = parallel.input_group_size > 1 or parallel.replica_groups
    if is_refused or has_groups or settings.output_mode not in modes:
        return False
    if shape.paths() != full.paths():
        return False
    if parallel.strict and arguments.structure_differences(full, shape):
        return False
    pairs = zip(shape.tensors, full.tensors, strict=True)
    rows = {(tuple(new[:1]), tuple(old[:1])) for (_, new), (_, old) in pairs if new or old}
    return len(rows) == 1 and all(() < new < old for new, old in rows)


def steps(
    tensors: Sequence[Tensor], full: CallShape, settings: Settings
) -> Iterator[tuple[Sequence[Tensor], Settings]]:
    """The tensors and the settings of each call that a short batch runs as."""
    micro_batch = (
        next(size[0] for _, size in full.tensors if size) // settings.micro_batches_per_call
    )
    replicas = settings.replication_factor if settings.training else 1
    one = dataclasses.replace(
        settings, device_iterations=1, replication_factor=replicas, anchors=()
    )
    total, whole = next(len(x) for x in tensors if x.ndim), micro_batch * one.micro_batches
    for start in range(0, total, whole):
        parts = [x[start : start + whole] if x.ndim else x for x in tensors]
        if (rows := min(whole, total - start)) % one.micro_batches == 0:
            yield parts, one
        else:
            count = next(n for n in range(1, rows + 1) if rows % n == 0 and rows <= n * micro_batch)
            yield parts, dataclasses.replace(one, gradient_accumulation=count, replication_factor=1)


def joined(results: Sequence[list[Tensor]], full: CompiledEntry) -> list[Tensor]:
    """The outputs of those calls, as one call would return them."""
    if full.settings.output_mode == OutputMode.Final:
        return results[-1]
    is_constant = [result.micro_batches == 1 for result in full.executable.results]
    return [
        parts[0] if any(is_constant[i : i + 1]) else torch.cat(torch.atleast_1d(parts))
        for i, parts in enumerate(zip(*results, strict=True))
    ]
