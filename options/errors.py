"""The errors that users catch, and the source lines that they point at."""

import linecache
from collections.abc import Sequence
from typing import NamedTuple


class SourceLine(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}"

    def quoted(self) -> str:
        """The location and the line's text, indented as in a traceback."""
        text = linecache.getline(self.file, self.line).strip()
        return f"  {self}\n    {text}" if text else f"  {self}"


class Error(Exception):
    """Base of this library's errors. The message says what, where and what to try."""

    def __init__(self, message: str = "", source: SourceLine | None = None, fix: str = "") -> None:
        parts = (message, source.quoted() if source else "", fix)
        self.message = "\n".join(part for part in parts if part)
        self.type = "poptorch_py_error"
        self.location = str(source) if source else ""
        super().__init__(self.message)


class UnrecoverableError(Error):
    """The device cannot be used again in this process."""


class RecoverableError(Error):
    """The call failed for lack of a resource, and may be tried again."""

    recovery_action = "IPU_RESET"


class ConfigFileError(Error):
    """A config file could not be read."""


class IndexOutOfRangeError(Error, IndexError):
    """An index or a label in the data is out of range. Eager PyTorch raises `IndexError`."""


class MissingOp(NamedTuple):
    """An operator that cannot be compiled, and its first use."""

    name: str
    reason: str
    source: SourceLine | None


class UnsupportedOpError(Error):
    """The model uses operators that cannot be compiled. `ops` lists all of them."""

    def __init__(self, ops: Sequence[MissingOp]) -> None:
        self.ops = tuple(ops)
        lines = []
        for op in self.ops:
            lines.append(f"Cannot compile {op.name}: {op.reason}.")
            if op.source:
                lines.append(op.source.quoted())
        super().__init__(
            "\n".join(lines),
            fix="Try other operators, move the work out of forward, or teach the operator with "
            "poptorch.register_decomposition.",
        )
        self.location = str(self.ops[0].source or "")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.ops,)
