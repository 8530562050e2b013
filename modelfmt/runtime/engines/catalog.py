"""What we know of each engine without importing it."""

from __future__ import annotations

from importlib.util import find_spec
from typing import NamedTuple

from modelfmt.errors import UnsupportedFileError, missing_extra


class Engine(NamedTuple):
    name: str
    title: str
    extra: str
    """The extra that installs it, and the name of its module in this package."""
    package: str
    can_unfuse: bool = False
    times_layers: bool = False
    resizes_fixed_inputs: bool = False
    threads_need_cpu: bool = False
    may_append_labels: bool = False
    """Its programs may be followed by a ZIP that holds their labels."""

    def require(self) -> None:
        if find_spec(self.package) is None:
            raise self.missing()

    def missing(self) -> UnsupportedFileError:
        return missing_extra(self.extra, f"running it on {self.title}")


ENGINE_BY_FORMAT = {
    "onnx": Engine(
        "onnxruntime", "onnxruntime", "onnx", "onnxruntime", can_unfuse=True, times_layers=True
    ),
    "tflite": Engine("litert", "LiteRT", "litert", "ai_edge_litert", may_append_labels=True),
    "mnn": Engine(
        "mnn",
        "MNN",
        "mnn",
        "MNN",
        times_layers=True,
        resizes_fixed_inputs=True,
        threads_need_cpu=True,
    ),
}
