"""Summing and formatting a profile's times. The inspector's views use these functions too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from modelfmt.model.measurements import Layer, Profile


def layers_us(layers: Iterable[Layer]) -> float | None:
    """Return the sum of the layers' times, or None if no layer has a time."""
    times = [layer.time_us for layer in layers if layer.time_us is not None]
    return sum(times) if times else None


def run_us(profile: Profile) -> float | None:
    """Return the run's total time, or the sum of its layers if it states no total."""
    return layers_us(profile.layers) if profile.total_us is None else profile.total_us


def format_us(time: float, *, signed: bool = False) -> str:
    """Format a time with thousands separators and at most two decimals, without its unit."""
    return f"{time:{'+' if signed else ''},.2f}".rstrip("0").rstrip(".")


def format_fact(value: Any) -> str:
    """Format a value from a profile's context or statistics."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1000 else f"{value:,.0f}"
    if isinstance(value, list):
        return "/".join(map(format_fact, value))
    return "unknown" if value is None else str(value)
