"""Entropy calibration: clip each tensor where its 8-bit codes lose the least information.

onnxruntime's own search cannot serve. Its default histogram leaves one candidate, and the first
photo fixes the width of the bins, so a dark one leads to millions of them. Here a first pass over
the photos finds each tensor's range, and a second fills a histogram of a fixed size. Both passes
give the same result in any order, and hold the tensors of one photo at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from modelfmt.buffers.elements import Array

_CODES = 128  # on each side of zero
_BINS = 2048
_BINS_A_STEP = 8
# A value that recurs, as on a flat background, can make the divergence favour clipping the rest.
_MAX_CLIPPED_SHARE = 0.001
_LEAST_COUNT = 1e-4  # stands in for an empty bin, whose logarithm would be infinite


def entropy_ranges(
    activations: Callable[[], Iterable[tuple[str, Array]]],
) -> dict[str, tuple[float, float]]:
    """The range to quantize, for each tensor that has a finite value other than zero.

    Each call of `activations` yields the name and the values of every tensor, for every photo.
    """
    extremes: dict[str, tuple[float, float]] = {}
    for name, array in activations():
        if (values := _informative(array)).size:
            low, high = extremes.get(name, (0.0, 0.0))
            extremes[name] = min(low, float(values.min())), max(high, float(values.max()))
    peaks = {name: max(-low, high) for name, (low, high) in extremes.items()}

    histograms: dict[str, Array] = defaultdict(lambda: np.zeros(_BINS))
    for name, array in activations():
        if name in peaks:
            bins = (np.abs(_informative(array)) / peaks[name] * _BINS).astype(np.intp)
            histograms[name] += np.bincount(bins.clip(max=_BINS - 1), minlength=_BINS)

    ranges = {}
    for name, (low, high) in extremes.items():
        threshold = peaks[name] * _bins_to_keep(histograms[name]) / _BINS
        ranges[name] = max(low, -threshold), min(high, threshold)
    return ranges


def _informative(array: Array) -> Array:
    """Zero is exact in any range, and after a ReLU it would outweigh all the other values."""
    values: Array = array[np.isfinite(array) & (array != 0)]
    return values


def _bins_to_keep(histogram: Array) -> int:
    """Of a histogram of magnitudes. Of two equally good choices, the wider wins."""
    most = histogram.sum() * _MAX_CLIPPED_SHARE
    candidates = [n for n in range(_BINS, _CODES - 1, -_BINS_A_STEP) if histogram[n:].sum() <= most]
    return min(candidates, key=lambda n: _divergence(histogram[:n], histogram[n:].sum()))


def _divergence(kept: Array, clipped_count: float) -> float:
    """The Kullback-Leibler divergence between the clipped values and their quantized form."""
    reference = kept.copy()
    reference[-1] += clipped_count
    # A code stands for a run of bins, and spreads their count evenly over those that have any.
    codes = np.arange(len(kept)) * _CODES // len(kept)
    shares = np.bincount(codes, kept) / np.bincount(codes, kept > 0).clip(1)
    quantized = np.where(kept > 0, shares[codes], _LEAST_COUNT)
    p, q = (counts[reference > 0] for counts in (reference, quantized))
    p, q = p / p.sum(), q / q.sum()
    return float(p @ np.log(p / q))
