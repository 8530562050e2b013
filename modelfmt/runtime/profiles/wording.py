"""The path by which `readmodel` imports two functions of `times`."""

from modelfmt.runtime.profiles.times import format_fact, format_us

__all__ = ["format_fact", "format_us"]
