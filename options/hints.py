"""The groups of `Options` that tune an IPU. They are checked and kept, and change no result.

The only setting here that has any effect is the sharding of the optimizer's state.
"""

from typing import Any, Self

from poptorch_like.options.group import OptionGroup, checked, hint, require
from poptorch_like.options.log import warn


class JitOptions(OptionGroup):
    """`Options.Jit`."""

    def __init__(self) -> None:
        super().__init__(trace_model=True)

    @hint
    def traceModel(self, trace_model: bool) -> Self:
        """Choose between PopTorch's two tracers."""
        return self._store(trace_model=checked("traceModel", trace_model, bool))


class TensorLocationSettings(OptionGroup):
    """Where an IPU would keep one kind of tensor."""

    @hint
    def minElementsForOffChip(self, min_elements: int) -> Self:
        """Keep smaller tensors on the chip."""
        checked("minElementsForOffChip", min_elements, int)
        return self._store(minElementsForOffChip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        """Do not shard smaller tensors."""
        checked("minElementsForReplicatedTensorSharding", min_elements, int)
        return self._store(minElementsForReplicatedTensorSharding=min_elements)

    @hint
    def useOnChipStorage(self, use: bool | None = True) -> Self:
        """Keep the tensors on the chip, or off it. None leaves the choice open."""
        if use is None:
            self._values.pop("onChip", None)
            return self
        return self._store(onChip=checked("useOnChipStorage", use, bool))

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        """Give each process a part of each tensor. Only the optimizer's state is sharded."""
        checked("useReplicatedTensorSharding", use, bool)
        return self._store(useReplicatedTensorSharding=use)

    @hint
    def useIOTilesToLoad(self, use: bool = True) -> Self:
        """Load the tensors through the IO tiles."""
        return self._store(useIOTilesToLoad=checked("useIOTilesToLoad", use, bool))

    @hint
    def useIOTilesToStore(self, use: bool = True) -> Self:
        """Keep the tensors on the IO tiles."""
        return self._store(useIOTilesToStore=checked("useIOTilesToStore", use, bool))


class TensorLocationOptions(OptionGroup):
    """`Options.TensorLocations`."""

    @hint
    def numIOTiles(self, num_tiles: int) -> Self:
        """Set tiles aside for transfers."""
        require(
            checked("numIOTiles", num_tiles, int) in range(32, 193, 2),
            f"numIOTiles must be an even number between 32 and 192, got {num_tiles}",
        )
        return self._store(numIOTiles=num_tiles)

    @hint
    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        """Place the activations."""
        return self._place("activation", location)

    @hint
    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        """Place the weights."""
        return self._place("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        """Place the optimizer's state. Every setting but its sharding is only a hint."""
        return self._place("optimizer", location)

    @hint
    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        """Place the accumulated gradients."""
        return self._place("accumulator", location)

    def _sharded_from(self) -> int | None:
        location = self._values.get("location_optimizer", {})
        fewest: int = location.get("minElementsForReplicatedTensorSharding", 0)
        return fewest if location.get("useReplicatedTensorSharding") else None

    def _place(self, kind: str, location: TensorLocationSettings) -> Self:
        checked(f"The {kind} location", location, TensorLocationSettings)
        return self._store(**{f"location_{kind}": location.toDict()})


class PopartOptions(OptionGroup):
    """`Options._Popart`: settings for PopTorch's backend. Any key is accepted."""

    @property
    def options(self) -> dict[str, Any]:
        """What was set. Programs write to it directly too."""
        return self._values

    def set(self, key: str, value: Any) -> Self:  # type: ignore[override]
        """Record a session option."""
        if key == "groupNormStridedChannelGrouping" and value:
            warn(f"{key} has no effect: GroupNorm groups neighbouring channels, as torch does.")
        return self._store(**{checked("_Popart.set", key, str): value})

    def setEngineOptions(self, engine_options: dict[str, str]) -> Self:
        """Record options for the Poplar engine."""
        return self.set("engineOptions", dict(checked("setEngineOptions", engine_options, dict)))

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        """Record which graph rewrites to use."""
        checked("The pattern level", level, int)
        self.set("patterns", dict(checked("setPatterns", patterns, dict)))
        return self.set("patterns_level", level)

    def _hint_names(self) -> list[str]:
        return list(self._values)
