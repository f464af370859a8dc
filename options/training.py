"""`Options.Training`."""

from typing import ClassVar, Self

from poptorch_like.options.enums import MeanReductionStrategy, ReductionType
from poptorch_like.options.group import OptionGroup, checked, hint, positive


class TrainingOptions(OptionGroup):
    """Options that concern only training."""

    _SETTERS: ClassVar = {
        "accumulation_and_replication_reduction_type": "accumulationAndReplicationReductionType",
        "gradient_accumulation": "gradientAccumulation",
    }

    def __init__(self) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
            convolution_dithering=False,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """Combine the gradients of this many micro-batches in each update."""
        count = positive("gradientAccumulation", gradient_accumulation)
        return self._store(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Average (the default) or sum the gradients of micro-batches and replicas."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "reduction_type must be set to poptorch.ReductionType.Mean or "
                f"poptorch.ReductionType.Sum, got {reduction_type!r}"
            )
        return self._store(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        """Keep a running mean of the gradients, or divide their sum. Only rounding differs."""
        checked("mean_reduction_strategy", mean_reduction_strategy, MeanReductionStrategy)
        return self._store(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        """Scale the loss by a factor that adapts, and skip each update that overflows."""
        return self._store(automatic_loss_scaling=checked("setAutomaticLossScaling", enabled, bool))

    def recordGradientNorm(self, enabled: bool = True) -> Self:
        """Compute the joint norm of each update's gradients, for `PoplarExecutor.gradientNorm`."""
        return self._store(record_gradient_norm=checked("recordGradientNorm", enabled, bool))

    @hint
    def setConvolutionDithering(self, enabled: bool) -> Self:
        """A hint about the IPU's tiles, which changes nothing here."""
        return self._store(convolution_dithering=checked("setConvolutionDithering", enabled, bool))
