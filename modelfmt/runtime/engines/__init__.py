"""The engines: the vendors' libraries that run and quantize models.

An engine may print, abort or leave files behind, so it is only ever imported in a child process.

- The parent uses `catalog`, which describes each engine, and `process`, which starts a child.
- The child runs `worker`. That imports one of `litert`, `mnn` and `onnx` to run a model, or one of
  `mnn_quantizer` and `onnx_quantizer` to quantize it.
- The values that pass between the two are defined here and in `calibration`.
"""

from typing import NamedTuple

DEFAULT_BACKEND = "cpu"


class Settings(NamedTuple):
    """How an engine is to run a model. `fusion` lets it optimize the graph."""

    threads: int = 1
    backend: str = DEFAULT_BACKEND
    fusion: bool = True


class Failure(NamedTuple):
    """An exception in the child. It is sent as text, since its class may be the engine's own."""

    class_name: str
    message: str
