"""MNN. Never import `MNN.tools` here: it installs packages and uploads usage data."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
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
from modelfmt.runtime.engines.session import DEFAULT_BACKEND, Session, Settings, no_such_backend

VERSION = MNN.version()

_FORWARD_TYPES = {"cpu": 0, "metal": 1, "cuda": 2, "opencl": 3, "opengl": 6, "vulkan": 7}


class MnnSession(Session):
    """Runs a module, since an `Interpreter` gives wrong values for some quantized models."""

    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        super().__init__(path, model, settings)
        if not _is_available(settings.backend):  # MNN would take the CPU in its place
            raise no_such_backend("MNN", settings.backend, filter(_is_available, _FORWARD_TYPES))
        self._on_cpu = settings.backend == DEFAULT_BACKEND
        self._config = {"backend": _FORWARD_TYPES[settings.backend]}
        if self._on_cpu:  # to the others, this number is a set of flags
            self._config["numThread"] = settings.threads
        self._runtime = MNN.nn.create_runtime_manager((self._config,))
        self._module = MNN.nn.load_module_from_file(
            path,
            [tensor.name for tensor in model.inputs],
            [tensor.name for tensor in model.outputs],
            runtime_manager=self._runtime,
        )
        self._inputs: list[Any] = []
        self._results: list[Any] = []

    def feed(self, arrays: Sequence[Array]) -> None:
        self._inputs = [self._variable(*p) for p in zip(self.model.inputs, arrays, strict=True)]

    def call(self) -> None:
        self._results = self._module.forward(self._inputs)
        if not self._results:  # its errors are printed, not raised
            raise RuntimeError("it gave no outputs")
        if not self._on_cpu:
            self.outputs()  # waits for the device

    def outputs(self) -> list[Array | None]:
        return [_array(result) for result in self._results]

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        """Only an `Interpreter` calls back around each operator."""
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
            runs.append(_timed_operators(interpreter, session))
        return [
            Layer(id=index, name=name, op=op, time_us=statistics.median(time for *_, time in calls))
            for index, calls in enumerate(zip(*runs[warmup:], strict=False))
            for name, op, _ in calls[:1]
        ]

    def _variable(self, tensor: Tensor, array: Array) -> Any:
        # The description gives only a tensor of rank four a format; the rest have their net's.
        from_tensorflow = self.model.info.get("source_framework") in ("tensorflow", "tflite")
        is_nhwc = tensor.format == "FMT_NHWC" or (tensor.format == "FMT_ND" and from_tensorflow)
        # MNN computes in 32 bits, whatever width the file declares.
        stored, type_ = "int32", expr.int
        if dtypes.is_float(tensor.dtype):
            stored, type_ = "float32", expr.float
        elif tensor.dtype == "UINT8":
            stored, type_ = "uint8", expr.uint8
        if stored == "int32" and (array.astype(stored) != array).any():
            raise ValueError(f"it computes in 32 bits, too few for the values of {tensor.name!r}")
        order = expr.NHWC if is_nhwc else expr.NCHW
        variable = expr.const(array.astype(stored, order="C"), list(array.shape), order, type_)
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


def _array(variable: Any) -> Array:
    if variable.data_format == expr.NC4HW4:
        variable = expr.convert(variable, expr.NCHW)
    if 0 in variable.shape:  # such as no detections, which MNN refuses to read
        return np.empty(variable.shape, np.float32 if variable.dtype == expr.float else np.int32)
    return np.array(variable.read())  # a copy: what is read dies with the variable


def _timed_operators(interpreter: Any, session: Any) -> list[tuple[str, str, float]]:
    """The name, type and microseconds of each, in one run."""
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
    return operators


open_session = MnnSession
