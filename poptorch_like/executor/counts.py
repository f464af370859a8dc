"""The host's part in sizes that depend on data: it cuts results to size, and reads the report."""

from collections.abc import Mapping

import torch
from torch import Tensor

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import Executable, Result, TaskKind
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings


class BrokenAssumption(Error):
    """A run has found a count to be other than its trace assumed."""

    rows: list[list[list[int]]]
    """The report of each micro-batch that did."""
    can_repeat: bool
    """Whether the call has changed nothing, so that it may run again."""


def hidden_results(executable: Executable) -> list[Result]:
    slots = executable.slots
    shapes = (Result(names.true_shape(x.slot), x.micro_batches) for x in executable.results)
    report = [Result(names.COUNTS, slots[names.COUNTS].rows)] if names.COUNTS in slots else []
    return [*report, *(each for each in shapes if each.slot in slots)]


def raise_if_broken(
    executable: Executable, settings: Settings, fetched: Mapping[str, Tensor], fault: Error
) -> None:
    """After a `fault`. Any check may fail after an assumption has, so the report comes first."""
    if names.COUNTS not in fetched:
        return
    rows = fetched[names.COUNTS].view(executable.slots[names.COUNTS].rows, -1, 3).tolist()
    if indices := [i for i, row in enumerate(rows) if any(broke for _, broke, _ in row)]:
        error = BrokenAssumption(fault.message)
        error.location, error.rows = fault.location, [rows[i] for i in indices]
        commits = any(task.kind is TaskKind.UPDATE for task in executable.schedule)
        is_first = indices[0] < settings.micro_batches or not commits
        error.can_repeat = is_first and not executable.processes
        raise error from None


def cut_to_size(
    executable: Executable, outputs: list[Tensor], fetched: Mapping[str, Tensor]
) -> None:
    """Afterwards each of the `outputs` has its true shape, in place of its capacity."""
    for i, result in enumerate(executable.results):
        if (shapes := fetched.get(names.true_shape(result.slot))) is None:
            continue
        count = result.micro_batches
        rows = outputs[i].unflatten(0, (count, len(outputs[i]) // count))
        pairs = zip(rows, shapes.view(count, -1).tolist(), strict=True)
        parts = [row[tuple(map(slice, shape))].reshape(shape) for row, shape in pairs]
        if len({part.shape[1:] for part in parts}) > 1:
            raise Error(
                f"Result {i} has other sizes in each micro-batch, beyond its first dimension, so "
                "they cannot be joined. The call itself has run.",
                fix="Move the dimension that depends on the data to the front.",
            )
        outputs[i] = torch.cat(parts)
