"""Lays a tensor out as `ipu_print_tensor` does on an IPU."""

import re
import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from poptorch_like.compiler.executable import PrintFormat

_PARTS = re.compile(r"(?:\[(?P<row>[^\[\]]*)\]|(?P<mark>\[|\]|\.\.\.))(?P<more>\|?)")


def laid_out(tensor: Tensor, title: str, layout: PrintFormat) -> str:
    """Each row has its own line, and so has each bracket around rows."""
    start, text = f"{title}: " if title else "", _formatted(tensor, layout)
    if not tensor.ndim:
        return start + text
    lines: list[str] = []
    depth = 0
    for row, mark, more in (part.groups() for part in _PARTS.finditer(text)):
        depth -= mark == "]"
        indent, end = " " * depth if lines else start, layout.separator.rstrip() if more else ""
        if row is None:
            shown = {"[": layout.open_bracket, "]": layout.close_bracket}.get(mark, mark)
            lines.append(indent + shown + end)
        else:
            lines += _wrapped(indent, row.split("|"), end, layout)
        depth += mark == "["
    return "\n".join(lines)


def _formatted(tensor: Tensor, layout: PrintFormat) -> str:
    """NumPy aligns the numbers and leaves out those of a large tensor."""
    digits = layout.digits or None
    formats = {
        "fixed": lambda x: np.format_float_positional(x, digits, unique=not digits),
        "scientific": lambda x: np.format_float_scientific(x, digits, unique=not digits),
        "none": str,
    }
    chosen = formats.get(layout.float_format)
    return np.array2string(
        (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(),
        max_line_width=sys.maxsize,
        precision=digits,
        separator="|",
        formatter={"float_kind": chosen} if chosen else None,
        threshold=layout.summarise_threshold or sys.maxsize,
        edgeitems=layout.edge_items,
    )


def _wrapped(indent: str, cells: list[str], end: str, layout: PrintFormat) -> Iterator[str]:
    """The lines of one row."""
    words = [
        *(cell + layout.separator for cell in cells[:-1]),
        cells[-1] + layout.close_bracket + end,
    ]
    line = indent + layout.open_bracket
    margin = " " * len(line)
    for i, word in enumerate(words):
        if i and 0 < layout.max_line_width < len(line + word.rstrip()):
            yield line.rstrip()
            line = margin
        line += word
    yield line
