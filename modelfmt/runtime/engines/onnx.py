"""ONNX and ORT models on onnxruntime. This module is imported only in the child process."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from modelfmt.buffers.elements import Array, dtype_name, numpy_dtype, pack_bits, unpack_bits
from modelfmt.model.computation import CPU
from modelfmt.model.dtypes import BITS, ONNX_DTYPES
from modelfmt.model.measurements import Layer
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import DEFAULT_BACKEND, Placement, Settings, vulkan
from modelfmt.runtime.engines.worker import Session, no_such_backend
from modelfmt.runtime.profiles.ort_trace import Trace
from modelfmt.vendors import registry

VERSION = onnxruntime.__version__

_LOG_ERRORS, _LOG_FATAL_ONLY = 3, 4
_WEBGPU = "webgpu"
# These only move data between devices, or run a nested graph whose nodes have their own placement.
_OPS_WITHOUT_WORK = {"MemcpyFromHost", "MemcpyToHost", "If", "Loop", "Scan"}
# A name in a trace may not be UTF-8. Each bad byte becomes JSON that reads as text such as `\xff`.
_BYTE_ESCAPES = {0xDC00 + byte: rf"\\x{byte:02x}" for byte in range(0x80, 0x100)}
_CODE_BY_DTYPE = {dtype: code for code, dtype in ONNX_DTYPES.items()}
# onnxruntime names a type as in `tensor(float8e4m3fn)`.
_DTYPE_BY_TYPE = {f"tensor({dtype.lower().replace('_', '')})": dtype for dtype in _CODE_BY_DTYPE}
_DTYPE_BY_TYPE |= {"tensor(float)": "FLOAT32", "tensor(double)": "FLOAT64"}

# Builds for Windows do not read the variable that turns telemetry off elsewhere.
onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(_LOG_ERRORS)  # These say why a backend did not start.


class OnnxSession(Session):
    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        super().__init__(path, model, settings)
        with open(path, "rb") as file:
            self._format = "ORT" if registry.by_name("ort").has_magic_of(file.read(8)) else "ONNX"
        self._session = self._load(profiling=False)
        self._feeds: dict[str, Any] = {}
        self._results: list[Any] = []
        # `run` refuses most outputs of a type that numpy lacks, and gives the rest as bytes.
        types = (_DTYPE_BY_TYPE.get(output.type) for output in self._session.get_outputs())
        self._has_raw_outputs = any(map(_numpy_lacks, types))

    def optional_inputs(self) -> list[Tensor]:
        return [
            Tensor(
                name=value.name,
                dtype=_DTYPE_BY_TYPE.get(value.type),
                shape=[length if isinstance(length, int) else -1 for length in value.shape],
            )
            for value in self._session.get_overridable_initializers()
        ]

    def feed(self, arrays: Sequence[Array]) -> None:
        feeds = {t.name: array for t, array in zip(self.model.inputs, arrays, strict=True)}
        self._feeds = {
            name: _to_ort_value(array)
            if self._has_raw_outputs or _numpy_lacks(dtype_name(array.dtype))
            else array
            for name, array in {**feeds, **self.overrides}.items()
        }

    def call(self) -> None:
        self._results = self._run(self._session)

    def outputs(self) -> list[Array | None]:
        if self._has_raw_outputs:
            return [_from_ort_value(v) if v.is_tensor() else None for v in self._results]
        return [result if isinstance(result, np.ndarray) else None for result in self._results]

    def placement(self) -> Placement:
        """onnxruntime silently gives the CPU each node that a backend lacks. A trace shows that."""
        if self.settings.backend == DEFAULT_BACKEND:
            return Placement()
        ran = self._trace(runs=1).nodes
        nodes = {(node.key, node.target): node for node in ran if node.op not in _OPS_WITHOUT_WORK}
        cpu_ops = [node.op for node in nodes.values() if node.target == CPU]
        adapter = vulkan.software_adapter() if self.settings.backend == _WEBGPU else None
        return Placement(cpu_ops, len(nodes) - len(cpu_ops), adapter)

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        layers = self._trace(runs=warmup + loops).layers(warmup)
        return [replace(layer, id=index) for index, layer in enumerate(layers)]

    def _trace(self, runs: int) -> Trace:
        session = self._load(profiling=True)
        for _ in range(runs):
            self._run(session)
        text = Path(session.end_profiling()).read_text("utf-8", "surrogateescape")
        return Trace(text.translate(_BYTE_ESCAPES))

    def _run(self, session: Any) -> list[Any]:
        run = session.run_with_ort_values if self._has_raw_outputs else session.run
        results: list[Any] = run(None, self._feeds)
        return results

    def _load(self, *, profiling: bool) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        options.intra_op_num_threads = self.settings.threads
        options.enable_profiling = profiling
        if not self.settings.fusion:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # By default, the suffix picks the format, and idle threads spin during other models' turns.
        options.add_session_config_entry("session.load_model_format", self._format)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        backend, providers = self.settings.backend, _providers()
        if backend not in providers:
            raise no_such_backend("onnxruntime", backend, providers)
        session = onnxruntime.InferenceSession(
            self.path, options, providers=[providers[backend]], enable_fallback=False
        )
        session.disable_fallback()  # Older releases ignore `enable_fallback`.
        if providers[backend] not in session.get_providers():
            raise RuntimeError(f"its {backend} backend did not start")
        return session


def _numpy_lacks(dtype: str | None) -> bool:
    """Return True for bfloat16, the 8-bit floats and the types of less than a byte."""
    return dtype in BITS and not hasattr(np, dtype.lower())


def _to_ort_value(array: Array) -> Any:
    dtype = dtype_name(array.dtype) or "STRING"
    if not _numpy_lacks(dtype):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, _CODE_BY_DTYPE[dtype])
    data = (pack_bits(array, BITS[dtype]) if BITS[dtype] < 8 else array).tobytes()
    ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _from_ort_value(value: Any) -> Array:
    dtype, shape = ONNX_DTYPES[value.element_type()], value.shape()
    if not _numpy_lacks(dtype):
        return np.array(value.numpy())
    count, bits = math.prod(shape), BITS[dtype]
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), math.ceil(count * bits / 8)), np.uint8)
    elements = unpack_bits(data, bits, count) if bits < 8 else data
    return elements.view(numpy_dtype(dtype)).reshape(shape)


def _providers() -> dict[str, str]:
    """Return the execution providers that are available, by our names for them."""
    available = onnxruntime.get_available_providers()
    providers = {name.removesuffix("ExecutionProvider").lower(): name for name in available}
    providers.pop("azure", None)  # It calls a service on the network.
    return providers


open_session = OnnxSession
