"""Spreads an executable over devices."""

from poptorch_like.compiler.executable import Executable
from poptorch_like.options.settings import Settings


def place(executable: Executable, settings: Settings, devices: int) -> Executable:
    """All work runs in turn on the first device."""
    return executable
