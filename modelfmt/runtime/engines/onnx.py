"""ONNX and ORT models on onnxruntime. This module is imported only in the child process."""

from __future__ import annotations

import ctypes
import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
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
from modelfmt.vendors import registry

VERSION = onnxruntime.__version__

_LOG_ERRORS, _LOG_FATAL_ONLY = 3, 4
_KERNEL_SUFFIX = "_kernel_time"
_WEBGPU = "webgpu"
# These only move data between devices, or run a nested graph whose nodes have their own placement.
_OPS_WITHOUT_WORK = {"MemcpyFromHost", "MemcpyToHost", "If", "Loop", "Scan"}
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
        layers = [layer for layer in self.layers(1, 0) if layer.op not in _OPS_WITHOUT_WORK]
        cpu_ops = [layer.op or "" for layer in layers if layer.target == CPU]
        adapter = vulkan.software_adapter() if self.settings.backend == _WEBGPU else None
        return Placement(cpu_ops, len(layers) - len(cpu_ops), adapter)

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
    shader_times = _shader_times(events, loops=len(timed), warmup=warmup)
    labels = {
        node: _shader_label(node[0], args, shader_times) for node, args in args_by_node.items()
    }
    label_counts = Counter(labels.values())
    layers = []
    for index, (node, args) in enumerate(args_by_node.items()):
        name, backend, label = node[0], _backend_name(args.get("provider", "")), labels[node]
        time_us = statistics.median(run[node] for run in timed) if timed else None
        if backend == _WEBGPU:  # The node's own time is only that of queuing its shaders.
            time_us = shader_times.get(label) if label_counts[label] == 1 else None
        layer = Layer(
            id=index,
            name=name.encode(errors="surrogateescape").decode(errors="backslashreplace"),
            op=args.get("op_name"),
            time_us=time_us,
            target=backend.upper() or None,
            details={"output_bytes": int(args["output_size"]) if "output_size" in args else None},
        )
        layers.append(layer)
    return layers


def _shader_times(events: Sequence[dict[str, Any]], loops: int, warmup: int) -> dict[str, float]:
    """Return the median time that the GPU spent on each node in a run, by the node's label.

    A trace lists WebGPU's shaders after all the runs, in order, each as `label&program`. It has
    none if the adapter cannot time them.
    """
    calls: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Api":
            calls[event["name"], event["args"].get("cache_key")].append(event["dur"])
    runs: dict[str, list[float]] = defaultdict(lambda: [0.0] * loops)
    for (name, _), durations in calls.items():
        # A shader that only the first run needs, such as one that reorders weights, counts as 0.
        per_run = len(durations) // (warmup + loops)
        for index, duration in enumerate(durations[len(durations) - per_run * loops :]):
            runs[name.rpartition("&")[0]][index // per_run] += duration
    return {label: statistics.median(times) for label, times in runs.items()}


def _shader_label(name: str, args: dict[str, Any], known: Container[str]) -> str:
    """Return the label of a node's shaders, which is `name&op`.

    A trace calls a node without a name `op_index`, except in that label. Exporters also give nodes
    such names, so only the `known` labels can tell the two apart.
    """
    op = args.get("op_name")
    label = f"{name}&{op}"
    is_unnamed = name == f"{op}_{args.get('node_index')}" and label not in known
    return f"&{op}" if is_unnamed else label


open_session = OnnxSession
