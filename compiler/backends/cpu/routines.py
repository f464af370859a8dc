"""The form of a kernel that is one call of a hand-written routine."""

from typing import NamedTuple


class RoutineCall(NamedTuple):
    """Each task calls the routine on the kernel's inputs, its outputs, and then its scratch."""

    source: str
    tasks: int
    scratch_bytes: int
