"""The executor's methods that look into its latest call: anchors, counters and latencies."""

from torch import Tensor

from poptorch_like.executor.variant import Variant
from poptorch_like.options.group import require

Latency = tuple[float, float, float]
"""The least, the greatest and the mean time over a call's micro-batches, in seconds."""

_EVENTS = ("input", "input_complete", "output", "output_complete")


class Inspection:
    """A base of `PoplarExecutor`."""

    _latest: Variant | None

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` accepts for the latest executable."""
        return list(self._inspected("getTensorNames").executable.tensor_names)

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        """The latest call's value of a tensor that `Options.anchorTensor` named."""
        variant = self._inspected("getAnchoredTensor")
        known = list(variant.executable.anchors)
        require(
            short_name in known, f"No anchored tensor {short_name!r}; the options name {known}."
        )
        require(
            short_name in variant.anchored,
            "The model has not run yet, or its latest call failed or had a short last batch.",
        )
        return variant.anchored[short_name]

    def _inspected(self, method: str) -> Variant:
        if self._latest is None:
            raise AssertionError(f"Model needs to be compiled before calling {method}.")
        return self._latest

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each tensor and micro-batch, when its transfer began and ended, in seconds.

        A call moves all its micro-batches at once, so they share their times.
        """
        if (variant := self._latest) is None:
            return {event: [[]] for event in _EVENTS}
        executable, stamps = variant.executable, variant.stamps
        inputs = [executable.slots[slot].rows for slot in executable.inputs]
        outputs = [result.pieces for result in executable.results]
        if not stamps:
            inputs, outputs, stamps = [0] * len(inputs), [0] * len(outputs), (0.0,) * len(_EVENTS)
        pieces = (inputs, inputs, outputs, outputs)
        return {
            event: [[stamp] * count for count in counts]
            for event, stamp, counts in zip(_EVENTS, stamps, pieces, strict=True)
        }

    def getHostIpuLatency(self) -> Latency:
        """The time that the inputs took to reach the device."""
        return self._between("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        """The time from the inputs' arrival until the outputs were ready."""
        return self._between("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        """The time that the outputs took to reach the host."""
        return self._between("output", "output_complete")

    def getLatency(self) -> Latency:
        """The time of the whole round trip."""
        return self._between("input", "output_complete")

    def _between(self, start: str, end: str) -> Latency:
        stamps = self._latest.stamps if self._latest else ()
        seconds = stamps[_EVENTS.index(end)] - stamps[_EVENTS.index(start)] if stamps else 0.0
        return seconds, seconds, seconds
