"""`Options.Precision`."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch

from poptorch_like.options import policy
from poptorch_like.options.enums import HalfFloatCastingBehavior
from poptorch_like.options.group import OptionGroup, checked, hint
from poptorch_like.options.training import TrainingOptions


@dataclass(frozen=True)
class PrecisionSettings:
    """The snapshot of all that concerns half precision."""

    autocast: bool = True
    casting: policy.Casting = field(default_factory=policy.default.frozen)
    mixing: HalfFloatCastingBehavior = HalfFloatCastingBehavior.Default
    float_statistics: bool = True
    stochastic_rounding: bool = False
    exceptions: bool = False
    automatic_loss_scaling: bool = False


def _expect(method: str, value: Any, expected: type) -> Any:
    """Like `checked`, for the setters that raise `ValueError` in PopTorch."""
    if not isinstance(value, expected):
        raise ValueError(f"{method} must be set to a {expected.__name__}, got {value!r}")
    return value


class PrecisionOptions(OptionGroup):
    """Options that concern half precision."""

    def __init__(self) -> None:
        super().__init__(
            autocast_enabled=True,
            autocast_policy=policy.default,
            half_float_casting=HalfFloatCastingBehavior.Default,
            running_statistics_always_float=True,
            partials_type=torch.float32,
            stochastic_rounding=False,
            floating_point_exceptions=False,
        )

    def autocastEnabled(self, autocast_enabled: bool) -> Self:
        """False turns every autocast region off. True enables nothing by itself."""
        return self._store(autocast_enabled=_expect("autocastEnabled", autocast_enabled, bool))

    def autocastPolicy(self, autocast_policy: policy.Policy) -> Self:
        """Replace the policy of the `poptorch.autocast` regions."""
        _expect("autocastPolicy", autocast_policy, policy.Policy)
        return self._store(autocast_policy=autocast_policy)

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        """The dtype of operations that mix half and float32, other than linear and convolution."""
        _expect("halfFloatCasting", half_float_casting, HalfFloatCastingBehavior)
        return self._store(half_float_casting=half_float_casting)

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        """False makes batch norm update its running statistics in the half dtype of its input."""
        _expect("runningStatisticsAlwaysFloat", value, bool)
        return self._store(running_statistics_always_float=value)

    @hint
    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """A hint. Matmuls always accumulate in float32."""
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(f"setPartialsType needs torch.float or torch.half, got {dtype!r}")
        return self._store(partials_type=dtype)

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Let the update round half weights up or down at random, without bias."""
        return self._store(stochastic_rounding=checked("enableStochasticRounding", enabled, bool))

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Raise an `Error` that points at the operation which first yields NaN or infinity."""
        checked("enableFloatingPointExceptions", enabled, bool)
        return self._store(floating_point_exceptions=enabled)

    def _settings(self, training: TrainingOptions) -> PrecisionSettings:
        return PrecisionSettings(
            autocast=self.autocast_enabled,
            casting=self.autocast_policy.frozen(),
            mixing=self.half_float_casting,
            float_statistics=self.running_statistics_always_float,
            stochastic_rounding=self.stochastic_rounding,
            exceptions=self.floating_point_exceptions,
            automatic_loss_scaling=training.automatic_loss_scaling,
        )
