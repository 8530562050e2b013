"""ONNX and ORT models on onnxruntime. This module is imported only in the child process."""

from __future__ import annotations

import ctypes
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from modelfmt.buffers.elements import Array, dtype_name, numpy_dtype, pack_bits, unpack_bits
from modelfmt.model.dtypes import BITS, ONNX_DTYPES
from modelfmt.model.measurements import Layer
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import Settings
from modelfmt.runtime.engines.worker import Session, no_such_backend
from modelfmt.vendors import registry

VERSION = onnxruntime.__version__

_LOG_ERRORS, _LOG_FATAL_ONLY = 3, 4
_KERNEL_SUFFIX = "_kernel_time"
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

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        session = self._load(profiling=True)
        for _ in range(warmup + loops):
            self._run(session)
        trace = Path(session.end_profiling()).read_text("utf-8", "surrogateescape")
        return _layers_in_trace(json.loads(trace), warmup)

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
        session = onnxruntime.InferenceSession(self.path, options, providers=[providers[backend]])
        session.disable_fallback()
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
    providers = {_backend_name(name): name for name in onnxruntime.get_available_providers()}
    providers.pop("azure", None)  # It calls a service on the network.
    return providers


def _backend_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").lower()


def _layers_in_trace(events: Sequence[dict[str, Any]], warmup: int) -> list[Layer]:
    """Return each node with its median time. A trace lists a run after the nodes that it ran."""
    args_by_node: dict[tuple[str, object], dict[str, Any]] = {}
    runs: list[dict[tuple[str, object], float]] = [defaultdict(float)]
    for event in events:
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX):
            node = event["name"].removesuffix(_KERNEL_SUFFIX), event["args"].get("node_index")
            args_by_node[node] = event["args"]
            runs[-1][node] += event["dur"]  # A node in a loop runs many times.
    timed = runs[warmup:-1]
    return [
        Layer(
            id=index,
            name=name.encode(errors="surrogateescape").decode(errors="backslashreplace"),
            op=args.get("op_name"),
            time_us=statistics.median(run[name, number] for run in timed) if timed else None,
            target=_backend_name(args.get("provider", "")).upper() or None,
            details={"output_bytes": int(args["output_size"]) if "output_size" in args else None},
        )
        for index, ((name, number), args) in enumerate(args_by_node.items())
    ]


open_session = OnnxSession
