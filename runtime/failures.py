"""Says what a failure of ONNX Runtime or of an allocator means, and what to try."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from poptorch_like.compiler.executable import Check
from poptorch_like.options.errors import (
    Error,
    IndexOutOfRangeError,
    RecoverableError,
    UnrecoverableError,
)

_NO_MEMORY = re.compile(r"allocate|bad_alloc|out of memory", re.IGNORECASE)
_USERS = "A training step got this from "


def translated(error: Exception, doing: str = "running the model") -> Error:
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    if _lacks_memory(error):
        return RecoverableError(
            f"The device ran out of memory while {doing}: {text}",
            fix="Try a smaller micro-batch, with gradientAccumulation to keep the batch size.",
        )
    if re.search(r"CUDA (failure|error)", text):
        return UnrecoverableError(f"The GPU failed: {text}", fix="Start the program again.")
    return Error(f"ONNX Runtime failed while {doing}: {text}")


def of_check(check: Check, values: Sequence[int], outcome: str = "") -> Error:
    """The error for a check that has failed in a call whose variables have these `values`."""
    error_type = IndexOutOfRangeError if check.is_index else Error
    sizes = {f"s{number}": str(value) for number, value in enumerate(values)}
    message = re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), check.message)
    return error_type(message, check.source, f"{check.fix} {outcome}".strip())


@contextlib.contextmanager
def from_user(what: str) -> Iterator[None]:
    """Inside, the user's code runs. Its errors get a note that says so, and stay untranslated."""
    try:
        yield
    except Exception as error:
        error.add_note(f"{_USERS}{what}.")
        raise


def is_from_user(error: Exception) -> bool:
    return any(note.startswith(_USERS) for note in getattr(error, "__notes__", ()))


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


@contextlib.contextmanager
def translating(doing: str) -> Iterator[None]:
    """Translate failures of ONNX Runtime and of allocators. Other errors pass unchanged."""
    try:
        yield
    except Exception as error:
        is_theirs = type(error).__module__.startswith("onnxruntime")
        if is_theirs or (isinstance(error, RuntimeError | MemoryError) and _lacks_memory(error)):
            raise translated(error, doing) from error
        raise
