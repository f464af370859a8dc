"""Times contestants in interleaved rounds, so that changes in load affect all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

BURST_SECONDS = 0.1


def race(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each contestant's seconds per step in each round, after one round of warming up."""
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds + 1):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            _wait_until_idle()
            times[name].append(_burst(steps[name]))
    return {name: each[1:] for name, each in times.items()}


def median_ratio(top: Sequence[float], bottom: Sequence[float]) -> float:
    """The median over the rounds of one contestant's time divided by another's."""
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))


def speedup(theirs: Sequence[float], ours: Sequence[float]) -> dict[str, Any]:
    """A result's entries for the median and the quartiles of the speed-up over the rounds."""
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return {"speedup": middle, "speedup_quartiles": [low, high]}


def speedup_cell(result: Mapping[str, Any]) -> str:
    """The entries from `speedup`, as a table shows them."""
    low, high = result["speedup_quartiles"]
    return f"**{result['speedup']:.2f}x** ({low:.2f}-{high:.2f})"


def _burst(step: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < end or not times:
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _wait_until_idle(nap: float = 0.01, most_naps: int = 50) -> None:
    """The last contestant's threads spin for a while, and would slow the next."""
    for _ in range(most_naps):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 5:
            return
