"""The engines: the vendors' libraries that run and quantize models.

An engine may print, abort or leave files behind, so it is only ever imported in a child process.

- The parent uses `catalog`, which describes each engine, and `process`, which starts a child.
- The child runs `worker`. That imports one of `litert`, `mnn` and `onnx` to run a model, one of
  `mnn_quantizer` and `onnx_quantizer` to quantize it, or one of `mnn_shapes` and `onnx_shapes` to
  infer its shapes. `onnx_layers` measures the error of each quantized layer, and shares
  `onnx_folding` with the quantizer.
- The values that pass between the two are defined here and in `calibration`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelfmt.model.graph import Value
from modelfmt.model.tensor import element_count

DEFAULT_BACKEND = "cpu"
# Indices and masks may be as long as a sequence. Other numbers only scale or bound a few axes.
_MAX_STEERING_INDICES, _MAX_STEERING_NUMBERS = 4096, 16


class Settings(NamedTuple):
    """How an engine is to run a model. `fusion` lets it optimize the graph."""

    threads: int = 1
    backend: str = DEFAULT_BACKEND
    fusion: bool = True


class Placement(NamedTuple):
    """Where a model really runs, as far as its engine can tell.

    Attributes:
        cpu_ops: The operator of each layer that the backend left to the CPU.
        backend_layers: The number of layers that the backend runs, or None if that is unknown.
        software_adapter: The name of the backend's GPU, if it is known to be emulated on the CPU.
    """

    cpu_ops: Sequence[str] = ()
    backend_layers: int | None = None
    software_adapter: str | None = None


class Failure(NamedTuple):
    """An exception in the child. It is sent as text, since its class may be the engine's own."""

    class_name: str
    message: str


class TensorType(NamedTuple):
    """What inference found out about a tensor. As in a `Value`, None and -1 mean unknown."""

    dtype: str | None = None
    shape: Sequence[int] | None = None
    format: str | None = None


class InferredNode(NamedTuple):
    """What inference found out about a node.

    Attributes:
        outputs: The type of each of its outputs.
        scratch: The most bytes that the tensors of its nested graphs take, or None if unknown.
        problem: The reason why it cannot take its inputs, if it cannot.
    """

    outputs: Sequence[TensorType]
    scratch: int | None = 0
    problem: str | None = None

    def scratch_value(self) -> Value:
        return Value("scratch", "UINT8", None if self.scratch is None else [self.scratch])


@dataclass(frozen=True)
class LayerError:
    """The error that one layer of a quantized model adds. An SNR is infinite if there is none.

    Attributes:
        name: Its name in the float model, or that of its first output if it has none.
        op: Its type in the quantized model.
        skip: The names to put in `skip_quant_op_names` to remove this error. Those after its own
            are of the layers that share a rounded tensor with it.
        snr_db: The SNR of the model's worst output if only this layer is quantized.
        weight_snr_db: The SNR of its own worst weight. It is None if the layer rounds none, or if
            they were rescaled, so that the float model's cannot be compared with them.
        activation_snr_db: The SNR of its own worst activation, or None if it rounds none.
        problem: The reason why it could not be measured, in which case it has no SNR.
    """

    name: str
    op: str
    skip: tuple[str, ...]
    snr_db: float | None = None
    weight_snr_db: float | None = None
    activation_snr_db: float | None = None
    problem: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return strict JSON, in which an infinite SNR is null and `identical` tells why."""
        finite = {key: None if value == math.inf else value for key, value in vars(self).items()}
        return {**finite, "skip": list(self.skip), "identical": self.snr_db == math.inf}


def may_steer_shapes(dtype: str | None, shape: Sequence[int] | None) -> bool:
    """Whether a tensor is so small that another's shape may be computed from its values."""
    count = element_count(shape)
    if dtype is None or count is None:
        return False
    is_index = dtype in ("BOOL", "INT32", "INT64")
    return count <= (_MAX_STEERING_INDICES if is_index else _MAX_STEERING_NUMBERS)
