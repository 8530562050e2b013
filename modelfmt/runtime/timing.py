"""`modelfmt.measure`: how long a call takes, and whether two such times really differ.

This module needs only the standard library, so that measuring costs a program no heavy import.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from modelfmt.errors import UsageError

DEFAULT_LOOPS, DEFAULT_WARMUP = 50, 5

_MIN_LOOPS_TO_JUDGE = 5
# Two processes that run one model differ by several per cent, however steady each is: they get
# different cores, and their memory lies differently in the caches.
_MIN_SIGNIFICANT_RATIO = 1.1


def measure(
    fn: Callable[[], object], *, loops: int = DEFAULT_LOOPS, warmup: int = DEFAULT_WARMUP
) -> Timing:
    """Time a function, such as one call of a model on a device.

    Each call is timed on its own by the wall clock. If `fn` only queues work for a device, it must
    also wait for that work. Any exception that it raises is passed on.

    Args:
        fn: The function to time. It is called without arguments, and its result is ignored.
        loops: The number of timed calls.
        warmup: The number of untimed calls that come first.

    Returns:
        The time of each call, with their statistics.

    Raises:
        ValueError: `loops` is less than 1, or `warmup` is negative. `fn` has not been called.
    """
    check_counts(loops, warmup)
    for _ in range(warmup):
        fn()
    samples = []
    for _ in range(loops):
        start = perf_counter_ns()
        fn()
        samples.append((perf_counter_ns() - start) / 1000)
    return Timing(samples_us=tuple(samples), warmup=warmup)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The result of `measure`: the times of a series of calls, in microseconds.

    Attributes:
        samples_us: The time of each timed call, in order.
        warmup: The number of calls that came first, and were not timed.
    """

    samples_us: Sequence[float]
    warmup: int

    @property
    def loops(self) -> int:
        """The number of timed calls."""
        return len(self.samples_us)

    @property
    def mean_us(self) -> float:
        """The mean time of a call."""
        return math.fsum(self.samples_us) / self.loops

    @property
    def min_us(self) -> float:
        """The time of the fastest call."""
        return min(self.samples_us)

    @property
    def max_us(self) -> float:
        """The time of the slowest call."""
        return max(self.samples_us)

    @property
    def median_us(self) -> float:
        """The median time of a call. A busy machine disturbs it less than the mean."""
        return _quantile(self, 0.5)

    @property
    def p95_us(self) -> float:
        """The 95th percentile of the times, interpolated as `numpy.percentile` does."""
        return _quantile(self, 0.95)

    @property
    def fps(self) -> float | None:
        """The calls per second, from the mean, or None if they were too short for the clock."""
        return 1e6 / self.mean_us if self.mean_us else None

    def to_json(self) -> dict[str, Any]:
        """Return the statistics, without the samples.

        Returns:
            A dictionary with the keys `loops`, `warmup`, `mean_us`, `min_us`, `max_us`,
            `median_us`, `p95_us` and `fps`.
        """
        keys = ("loops", "warmup", "mean_us", "min_us", "max_us", "median_us", "p95_us", "fps")
        return {key: getattr(self, key) for key in keys}

    def __repr__(self) -> str:
        fields = (
            f"{key}={value:.6g}" for key, value in self.to_json().items() if value is not None
        )
        return f"Timing({', '.join(fields)})"


def check_counts(loops: int, warmup: int) -> None:
    for name, count, least in (("loops", loops, 1), ("warmup", warmup, 0)):
        if count < least:
            raise UsageError(f"expected {name} to be at least {least}, found {count}")


def speedup(timing: Timing, baseline: Timing) -> float | None:
    """Return how many times as fast as `baseline` the calls were, by the medians."""
    return baseline.median_us / timing.median_us if timing.median_us else None


def exceeds_noise(a: Timing, b: Timing) -> bool | None:
    """Return whether the middle halves of two series lie apart, or None if either is too short.

    A test of the means would find a difference in nearly every pair. It assumes that the samples
    are independent, but a busy machine slows whole stretches of them.
    """
    if min(a.loops, b.loops) < _MIN_LOOPS_TO_JUDGE:
        return None
    fast, slow = sorted((a, b), key=lambda timing: timing.median_us)
    apart = _quantile(fast, 0.75) < _quantile(slow, 0.25)
    return apart and slow.median_us >= _MIN_SIGNIFICANT_RATIO * fast.median_us


def _quantile(timing: Timing, fraction: float) -> float:
    """Interpolate between the two nearest samples, as numpy does."""
    ordered = sorted(timing.samples_us)
    position = fraction * (len(ordered) - 1)
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)
