"""The schedule of a call: which program runs on which micro-batch, as a list of tasks."""

from collections.abc import Container, Iterable, Mapping, Sequence

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import (
    FORWARD,
    GRADIENT_HOOKS,
    OPTIMIZER_STEP,
    Result,
    SlotRef,
    Task,
    TaskKind,
)
from poptorch_like.options.enums import OutputMode
from poptorch_like.options.settings import Settings

GRADIENT, UPDATE = "gradient", "update"


def output_layout(
    slot: str, mode: OutputMode, period: int, settings: Settings
) -> tuple[list[int], Result]:
    """The row that each micro-batch writes, and how the rows are returned."""
    indices, replicas = range(settings.micro_batches_per_call), settings.replication_factor
    if mode == OutputMode.Final:
        return [index % replicas for index in indices], Result(slot, replicas)
    if mode == OutputMode.Sum:
        return list(indices), Result(slot, replicas, summed=True)
    # An iteration that is not returned writes the rows of the next one that is.
    period, step = period if mode == OutputMode.EveryN else 1, settings.micro_batches
    rows = [index // (step * period) * step + index % step for index in indices]
    return rows, Result(slot, settings.micro_batches_per_call // period)


def sequential(
    settings: Settings,
    rows: Mapping[str, list[int]],
    per_replica: Iterable[str],
    work: Container[str],
    per_micro_batch: Sequence[str] = (),
) -> list[Task]:
    """Each micro-batch after the other on one device, and an update after each step's last.

    `rows` gives the row of each micro-batch in the slots that have several, and `work` has the
    names of the executable's programs and host steps.
    """
    tasks = []
    for index in range(settings.micro_batches_per_call):
        position = index % settings.micro_batches
        replica = index % settings.replication_factor
        slot_refs = {slot: SlotRef(names.of_replica(slot, replica)) for slot in per_replica}
        slot_refs |= {k: SlotRef(names.of_micro_batch(k, position)) for k in per_micro_batch}
        slot_refs |= {slot: SlotRef(slot, row[index]) for slot, row in rows.items()}
        slot_refs[names.POSITION] = SlotRef(names.POSITION, position)
        tasks.append(Task(GRADIENT if settings.training else FORWARD, 0, slot_refs))
        if GRADIENT_HOOKS in work:
            at = {names.POSITION: slot_refs[names.POSITION]}
            tasks.append(Task(GRADIENT_HOOKS, 0, at, kind=TaskKind.HOST_STEP))
        if position == settings.micro_batches - 1:
            closing = ((UPDATE, TaskKind.UPDATE), (OPTIMIZER_STEP, TaskKind.HOST_STEP))
            tasks += [Task(name, 0, {}, kind=kind) for name, kind in closing if name in work]
    return tasks
