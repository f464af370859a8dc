"""The part of `Options` that concerns stages, replica groups and processes."""

from dataclasses import dataclass

from poptorch_like.options.group import OptionGroup


@dataclass(frozen=True)
class ParallelSettings:
    """The snapshot of all that concerns stages, replica groups and processes."""


class ParallelOptions(OptionGroup):
    """A base of `Options`."""

    def _parallel_settings(self) -> ParallelSettings:
        return ParallelSettings()
