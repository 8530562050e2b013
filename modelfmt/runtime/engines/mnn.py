"""MNN models on MNN. This module is imported only in the child process.

Never import `MNN.tools` here: it installs packages and uploads usage data.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import MNN
import numpy as np
from MNN import expr

from modelfmt.buffers.elements import Array
from modelfmt.model import dtypes
from modelfmt.model.measurements import Layer
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import DEFAULT_BACKEND, Settings
from modelfmt.runtime.engines.worker import Session, no_such_backend
from modelfmt.vendors.mnn.schema import Net, nhwc_inputs
from modelfmt.wire.flatbuffer import FlatBuffer

VERSION = MNN.version()

_FORWARD_TYPES = {"cpu": 0, "metal": 1, "cuda": 2, "opencl": 3, "opengl": 6, "vulkan": 7}


class MnnSession(Session):
    """A session that runs a `Module`. An `Interpreter` gets some quantized models wrong."""

    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        super().__init__(path, model, settings)
        if not _is_available(settings.backend):  # MNN would silently use the CPU instead.
            raise no_such_backend("MNN", settings.backend, filter(_is_available, _FORWARD_TYPES))
        self._on_cpu = settings.backend == DEFAULT_BACKEND
        self._config = {"backend": _FORWARD_TYPES[settings.backend]}
        if self._on_cpu:  # The other backends read this number as a set of flags.
            self._config["numThread"] = settings.threads
        self._runtime = MNN.nn.create_runtime_manager((self._config,))
        names = [t.name for t in model.inputs], [t.name for t in model.outputs]
        self._module = MNN.nn.load_module_from_file(path, *names, runtime_manager=self._runtime)
        # Our description gives a format only to a tensor of rank four, but MNN needs every input's.
        self._nhwc_inputs = nhwc_inputs(FlatBuffer(Path(path).read_bytes()).root(Net))
        self._inputs: list[Any] = []
        self._results: list[Any] = []

    def feed(self, arrays: Sequence[Array]) -> None:
        inputs = zip(self.model.inputs, arrays, strict=True)
        self._inputs = [self._to_variable(tensor, array) for tensor, array in inputs]

    def call(self) -> None:
        self._results = self._module.forward(self._inputs)
        if not self._results:  # MNN prints its errors, and raises none.
            raise RuntimeError("it gave no outputs")
        if not self._on_cpu:
            self.outputs()  # Reading the outputs waits for the device.

    def outputs(self) -> list[Array | None]:
        return [_to_array(result) for result in self._results]

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        """Time the layers in an `Interpreter`, since only that calls back around each operator."""
        interpreter = MNN.Interpreter(self.path)
        session = interpreter.createSession(self._config)
        tensors = [interpreter.getSessionInput(session, t.name) for t in self.model.inputs]
        for tensor, variable in zip(tensors, self._inputs, strict=True):
            interpreter.resizeTensor(tensor, tuple(variable.shape))
        interpreter.resizeSession(session)
        runs = []
        for _ in range(warmup + loops):
            for tensor, variable in zip(tensors, self._inputs, strict=True):
                tensor.copyFrom(MNN.Tensor(variable))
            runs.append(_time_operators(interpreter, session))
        return [
            replace(calls[0], time_us=statistics.median(call.time_us or 0 for call in calls))
            for calls in zip(*runs[warmup:], strict=False)
        ]

    def _to_variable(self, tensor: Tensor, array: Array) -> Any:
        # MNN computes in 32 bits, whatever width the file declares.
        numpy_type, mnn_type = "int32", expr.int
        if dtypes.is_float(tensor.dtype):
            numpy_type, mnn_type = "float32", expr.float
        elif tensor.dtype == "UINT8":
            numpy_type, mnn_type = "uint8", expr.uint8
        if numpy_type == "int32" and (array.astype(numpy_type) != array).any():
            raise ValueError(f"it computes in 32 bits, too few for the values of {tensor.name!r}")
        order = expr.NHWC if tensor.name in self._nhwc_inputs else expr.NCHW
        array = array.astype(numpy_type, order="C")
        variable = expr.const(array, list(array.shape), order, mnn_type)
        if tensor.dtype == "INT8":
            variable = expr.cast(variable, expr.int8)
        if tensor.format == "FMT_NC4HW4":
            variable = expr.convert(variable, expr.NC4HW4)
        variable.fix_as_const()
        return variable


def _is_available(backend: str) -> bool:
    if backend not in _FORWARD_TYPES:
        return False
    _, (exists,) = MNN.Interpreter.createRuntime(({"backend": _FORWARD_TYPES[backend]},))
    return bool(exists)


def _to_array(variable: Any) -> Array:
    if variable.data_format == expr.NC4HW4:
        variable = expr.convert(variable, expr.NCHW)
    if 0 in variable.shape:  # MNN refuses to read an empty result, such as no detections.
        return np.empty(variable.shape, np.float32 if variable.dtype == expr.float else np.int32)
    return np.array(variable.read())  # This copies, since the buffer dies with the variable.


def _time_operators(interpreter: Any, session: Any) -> list[Layer]:
    """Run the model once, and return each operator with its time."""
    operators, start = [], 0

    def before(tensors: object, operator: Any) -> bool:
        nonlocal start
        start = perf_counter_ns()
        return True

    def after(tensors: object, operator: Any) -> bool:
        elapsed = (perf_counter_ns() - start) / 1000
        operators.append((operator.getName(), operator.getType(), elapsed))
        return True

    if interpreter.runSessionWithCallBackInfo(session, before, after):
        raise RuntimeError("it cannot run this model layer by layer")
    return [Layer(id=i, name=name, op=op, time_us=us) for i, (name, op, us) in enumerate(operators)]


open_session = MnnSession
