"""The host's part in a run: calling the model's Python functions, and showing its tensors."""

import sys
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from poptorch_like.compiler.capture.effects import HostFunction
from poptorch_like.compiler.capture.internals import FakeTensor
from poptorch_like.compiler.executable import Executable, PrintFormat, Result
from poptorch_like.ops.arguments import listed
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error
from poptorch_like.runtime import transfer


def call(host: HostFunction, tensors: Mapping[str, Tensor]) -> None:
    """Do a host step. The function gets copies, which it may keep or change."""
    with torch.no_grad():
        inputs = [tensors[slot].to("cpu", copy=True) for slot in host.step.inputs]
        try:
            result = host.function(*inputs)
        except Exception as error:
            raise Error(f"{host.title} raised {error!r}.", host.source) from error
        results = [] if result is None else listed(result)
        if any(isinstance(x, FakeTensor) for x in results):
            raise Error(
                f"{host.title} uses a tensor of the model that is not among its arguments.",
                host.source,
                "Pass it as an argument.",
            )
        found = [TensorType.of(x) if isinstance(x, Tensor) else type(x).__name__ for x in results]
        if tuple(found) != host.results:
            raise Error(
                f"{host.title} returned ({', '.join(map(str, found))}), but it was compiled for "
                f"({', '.join(map(str, host.results))}), which it returns for zeros.",
                host.source,
                "Pad its results to fixed shapes.",
            )
        for slot, value in zip(host.step.outputs, results, strict=True):
            tensors[slot].copy_(value)


def hidden_results(executable: Executable) -> list[Result]:
    """What a call must fetch beside the model's outputs, for anchors and prints."""
    anchors = executable.anchors.values()
    return [
        *(Result(each.result.slot, 1) if each.updates else each.result for each in anchors),
        *(Result(slot, executable.slots[slot].rows) for slot in _printed_slots(executable)),
    ]


def _printed_slots(executable: Executable) -> list[str]:
    return [slot for each in executable.prints for slot in (each.slot, *each.conditions)]


def anchored(executable: Executable, fetched: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The anchored tensors by short name, given the hidden results by slot."""
    found = {}
    for name, (result, updates) in executable.anchors.items():
        value = fetched[result.slot]
        found[name] = transfer.collector(value[list(updates)], result)() if updates else value
    return found


def print_all(executable: Executable, fetched: Mapping[str, Tensor]) -> None:
    """Print one micro-batch after the other."""
    slots = {name: executable.slots[name] for name in _printed_slots(executable)}
    rows = {k: fetched[k].reshape(slot.rows, *slot.type.shape) for k, slot in slots.items()}
    for piece in range(max(map(len, rows.values()), default=0)):
        for each in executable.prints:
            if all(rows[slot][piece] for slot in each.conditions):
                start = f"{each.title}: " if each.title else ""
                print(start + _text(rows[each.slot][piece], each.layout, start), file=sys.stderr)


def _text(tensor: Tensor, layout: PrintFormat, start: str) -> str:
    digits = layout.digits or None
    formats = {
        "fixed": lambda x: np.format_float_positional(x, digits, unique=not digits),
        "scientific": lambda x: np.format_float_scientific(x, digits, unique=not digits),
        "none": str,
    }
    chosen = formats.get(layout.float_format)
    text = np.array2string(
        (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(),
        max_line_width=layout.max_line_width or sys.maxsize,
        precision=digits,
        separator=layout.separator,
        prefix=start,
        formatter={"float_kind": chosen} if chosen else None,
        threshold=layout.summarise_threshold or sys.maxsize,
        edgeitems=layout.edge_items,
    )
    return text.translate({ord("["): layout.open_bracket, ord("]"): layout.close_bracket})
