"""`Options.Precision`."""

from dataclasses import dataclass

from poptorch_like.options.group import OptionGroup
from poptorch_like.options.training import TrainingOptions


@dataclass(frozen=True)
class PrecisionSettings:
    """The snapshot of all that concerns half precision."""


class PrecisionOptions(OptionGroup):
    """Options that concern half precision."""

    def _settings(self, training: TrainingOptions) -> PrecisionSettings:
        return PrecisionSettings()
