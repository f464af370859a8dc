"""Shows which step a compilation is in: as a bar on a terminal, and elsewhere as lines."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

STEPS = ("tracing", "lowering", "optimizing", "building kernels")
QUIET_SECONDS = 10.0
"""A log or a notebook gets no line from a compilation that is quicker than this."""
_TITLE = "Graph compilation"

_display: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("progress")


def begin(step: str) -> None:
    """Say that this thread's compilation has come to one of the `STEPS`."""
    if display := _display.get(None):
        display(step)


@contextlib.contextmanager
def showing() -> Iterator[None]:
    """Inside, the steps of a compilation are shown on standard error."""
    # A program that copies its output to a log may have put any object with `write` there.
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    with _bar() if is_terminal else _lines() as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[str], None]]:
    layout = _TITLE + ": {bar:20} {desc} [{elapsed}]"
    with tqdm(desc=STEPS[0], total=len(STEPS), leave=False, bar_format=layout) as bar:

        def display(step: str) -> None:
            bar.n = STEPS.index(step)
            bar.set_description_str(step)

        yield display


@contextlib.contextmanager
def _lines() -> Iterator[Callable[[str], None]]:
    current, is_slow = STEPS[0], False

    def display(step: str) -> None:
        nonlocal current
        current = step
        if is_slow and sys.stderr:
            print(f"{_TITLE}: {step}", file=sys.stderr, flush=True)

    def on_timeout() -> None:
        nonlocal is_slow
        is_slow = True
        display(current)

    timer = threading.Timer(QUIET_SECONDS, on_timeout)
    timer.start()
    try:
        yield display
    finally:
        timer.cancel()
        timer.join()
