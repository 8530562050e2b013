"""Convert between photos or real values and the bytes that a device takes.

An input goes through `prepare` (for a photo) or `quantize` (for real values), and then through
`to_device`. An output comes back through `from_device` and `dequantize`. All of them work from a
model's description, so they are the same for every format.
"""

from typing import TYPE_CHECKING

from modelfmt.buffers.layout import from_device, to_device
from modelfmt.buffers.quantization import dequantize, quantize

if TYPE_CHECKING:
    from modelfmt.buffers.preparation import prepare

__all__ = ["dequantize", "from_device", "prepare", "quantize", "to_device"]


def __getattr__(name: str) -> object:
    """Import the photo code on first use. Reading a weight imports this package without it."""
    if name != "prepare":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from modelfmt.buffers.preparation import prepare

    return prepare


def __dir__() -> list[str]:
    return __all__
