"""TFLite models on LiteRT. This module is imported only in the child process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib.metadata import version

import ml_dtypes  # noqa: F401  (LiteRT looks up numpy's bfloat16 by its name)
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from modelfmt.buffers.elements import Array, dtype_name, numpy_dtype
from modelfmt.model import dtypes
from modelfmt.model.model import Model
from modelfmt.runtime.engines import Settings
from modelfmt.runtime.engines.worker import Session, no_such_backend

VERSION = version("ai-edge-litert")

_RESOLVER_BY_BACKEND = {
    "cpu": OpResolverType.AUTO,  # This uses XNNPACK wherever it applies.
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


def open_session(path: str, model: Model, settings: Settings) -> Session:
    session_class = CompiledSession if model.info.get("external_weights") else InterpreterSession
    return session_class(path, model, settings)


class InterpreterSession(Session):
    """A session that calls a subgraph through the interpreter's native object.

    The public way to call a signature also resizes, allocates and copies every tensor on each
    call, and that would be timed with it.
    """

    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        super().__init__(path, model, settings)
        if settings.backend not in _RESOLVER_BY_BACKEND:
            raise no_such_backend("LiteRT", settings.backend, _RESOLVER_BY_BACKEND)
        interpreter = Interpreter(
            model_path=path,
            num_threads=settings.threads,
            experimental_op_resolver_type=_RESOLVER_BY_BACKEND[settings.backend],
        )
        self._native, self._subgraph = interpreter._interpreter, 0
        self._inputs = interpreter.get_input_details()
        self._outputs = interpreter.get_output_details()
        if model.entry:
            signature = interpreter.get_signature_runner(model.entry)
            inputs, outputs = signature.get_input_details(), signature.get_output_details()
            self._subgraph = self._native.GetSubgraphIndexFromSignature(model.entry)
            self._inputs = [inputs[tensor.alias or tensor.name] for tensor in model.inputs]
            self._outputs = [outputs.get(tensor.alias or tensor.name) for tensor in model.outputs]

    def feed(self, arrays: Sequence[Array]) -> None:
        inputs = list(zip(self._inputs, arrays, strict=True))
        for details, array in inputs:
            shape = np.array(array.shape, np.int32)
            self._native.ResizeInputTensor(details["index"], shape, False, self._subgraph)
        self._native.AllocateTensors(self._subgraph)
        for details, array in inputs:
            # LiteRT holds an 8-bit float, and an integer of less than a byte, in an 8-bit integer.
            if _is_float8(dtype_name(array.dtype)):
                array = array.view(details["dtype"])
            elif dtypes.is_integer(dtype_name(array.dtype)):
                array = array.astype(details["dtype"], copy=False)
            self._native.SetTensor(details["index"], array, self._subgraph)

    def call(self) -> None:
        self._native.Invoke(self._subgraph)

    def outputs(self) -> list[Array | None]:
        arrays = []
        for tensor, details in zip(self.model.outputs, self._outputs, strict=True):
            array = self._native.GetTensor(details["index"], self._subgraph) if details else None
            if array is not None and _is_float8(tensor.dtype):
                array = array.view(numpy_dtype(tensor.dtype))
            arrays.append(array)
        return arrays


class CompiledSession(Session):
    """A session for a model with data files, which only LiteRT's `CompiledModel` loads."""

    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.options import CpuOptions, Options

        super().__init__(path, model, settings)
        if settings.backend != "cpu":
            raise no_such_backend("LiteRT with a data file", settings.backend, ["cpu"])
        options = Options(cpu_options=CpuOptions(num_threads=settings.threads))
        self._compiled = CompiledModel.from_file(path, options=options)
        self._key = model.entry or self._compiled.get_signature_by_index(0)["key"]

    def feed(self, arrays: Sequence[Array]) -> None:
        compiled, key = self._compiled, self._key
        feeds = {t.alias or t.name: a for t, a in zip(self.model.inputs, arrays, strict=True)}
        for name, array in feeds.items():
            compiled.resize_input_tensor_by_name(key, name, array.shape, strict=False)
        self._inputs = {name: compiled.create_input_buffer_by_name(key, name) for name in feeds}
        for name, array in feeds.items():
            self._inputs[name].write(array)
        names = [tensor.alias or tensor.name for tensor in self.model.outputs]
        self._outputs = {name: compiled.create_output_buffer_by_name(key, name) for name in names}

    def call(self) -> None:
        self._compiled.run_by_name(self._key, self._inputs, self._outputs)

    def outputs(self) -> list[Array | None]:
        arrays = []
        for buffer in self._outputs.values():
            details = buffer.get_tensor_details()
            elements = buffer.read(math.prod(details["shape"]), np.dtype(details["dtype"]))
            arrays.append(elements.reshape(details["shape"]))
        return arrays


def _is_float8(dtype: str | None) -> bool:
    return dtypes.is_float(dtype) and dtypes.bits(dtype) == 8
