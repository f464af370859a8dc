"""Checks that an executable from a file stays inside its memory: ports are bound by address."""

from collections.abc import Mapping

import torch

from poptorch_like.compiler.executable import FAULT, NEXT, POSITION, Executable, Role, SlotRef
from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir import TensorType

_COUNTERS = {FAULT: TensorType(torch.int32, ()), POSITION: TensorType(torch.int64, ())}


def check_executable(executable: Executable) -> None:
    """For one that is not yet placed on devices."""
    slots, schedule = executable.slots, executable.schedule
    for name, slot in slots.items():
        if not 0 < slot.rows <= len(schedule):
            raise FormatError(f"{name:.200} has {slot.rows} rows, which its schedule cannot use")
        if any(size < 0 for size in slot.type.shape):  # `min` would guard which one is least.
            raise FormatError(f"{name:.200} has a negative size")
    for name, tensor_type in _COUNTERS.items():
        if name not in slots or (slots[name].role, slots[name].type) != (Role.SCRATCH, tensor_type):
            raise FormatError(f"it lacks the slot {name}")
    for result in executable.results:
        if result.slot not in slots or not 0 < result.micro_batches <= slots[result.slot].rows:
            raise FormatError(f"the result {result.slot:.200} does not fit its slot")
    for task in schedule:
        if task.device or task.after or task.commit:
            raise FormatError("its schedule is tied to devices")
        program = executable.programs[task.program]
        for port, value in (*program.inputs.items(), *program.outputs.items()):
            name = port.removeprefix(NEXT)
            slot_ref = task.slot_refs.get(name) or SlotRef(name)
            slot = slots[slot_ref.slot]
            if slot.type.nbytes != value.nbytes or not 0 <= slot_ref.row < slot.rows:
                raise FormatError(f"{port:.200} does not fit its slot")


def check_inputs(executable: Executable, given: Mapping[str, TensorType]) -> None:
    """A batch is copied into its slot byte for byte."""
    for name, (path, tensor_type) in zip(executable.inputs, given.items(), strict=True):
        slot = executable.slots[name]
        nbytes = slot.rows * slot.type.nbytes
        if tensor_type.dtype != slot.type.dtype or tensor_type.nbytes != nbytes:
            raise FormatError(f"the input {path:.200} does not fit its slot")
