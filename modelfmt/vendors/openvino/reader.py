"""Describes an IR as a `Model`: its inputs and outputs, its state, its weights and its memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from xml.etree.ElementTree import Element

from modelfmt.errors import DamagedFileError, in_file
from modelfmt.limits import WorkBudget
from modelfmt.model import dtypes
from modelfmt.model.contents import ReadResult, Repairs, Submodel, Weight
from modelfmt.model.graph import make_names_unique
from modelfmt.model.model import PREPROCESS_FROM, Model
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, dense_bytes, with_packed_stride
from modelfmt.vendors.openvino import document, operators
from modelfmt.vendors.openvino.graph import Port, Shape, parse_shape, read_body, split_names
from modelfmt.vendors.openvino.metadata import Metadata
from modelfmt.vendors.openvino.quantization import decode_quants, find_quantized
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import HEAD_BYTES, Extent, Source

_IMAGE_FORMATS = {("N", "C", "H", "W"): "FMT_NCHW", ("N", "H", "W", "C"): "FMT_NHWC"}


class Reader:
    """Creating one reads the graph, gives its tensors their names, and finds the `.bin`."""

    def __init__(self, bundle: Bundle) -> None:
        self._repairs = Repairs()
        self._document = document.load(bundle)
        self._metadata = Metadata(self._document.root)
        self._main = main = read_body(self._document.root, WorkBudget(self._document.size))
        if not main.outputs and not any(layer.op == "Assign" for layer in main.nodes):
            raise DamagedFileError("it has no Result layer")
        self._name_inputs_and_outputs()
        ports = [port for body in main.all_graphs() for port in body.values]
        make_names_unique(ports, first=[*main.inputs, *main.outputs])
        self._constants = {
            port: self._used_extent(port, port.extent) for port in ports if port.extent
        }
        self._quantized = find_quantized(main)
        self._bin_name, self._bin = _find_bin(bundle)
        self._bin_size = max((port.extent.end for port in ports if port.extent), default=0)
        if self._bin and self._bin.size != self._bin_size:
            self._check_bin(self._bin)

    def read(self) -> ReadResult:
        memory = self._main.mem_usage(
            kernel=self._document.size, weights=_covered_bytes(self._constants.values())
        )
        model = self._model(self._quants(self._quantized), mem_usage=memory)
        weights = [
            Weight(_tensor(port), extent.size, extent.offset, self._bin_name)
            for port, extent in self._constants.items()
        ]
        graph = cache(lambda: operators.describe(self._main, self._quantized))
        return self._result(Submodel(model, weights, graph))

    def read_outline(self) -> ReadResult:
        """Skip the memory, the weights and the scales of inner tensors."""
        quantized_io = [port for port in self._main.io() if port in self._quantized]
        return self._result(Submodel(self._model(self._quants(quantized_io))))

    def _result(self, submodel: Submodel) -> ReadResult:
        has_bin = self._bin or self._constants  # The runtime needs none if there is no constant.
        data_files = {self._bin_name: self._bin_size} if has_bin else {}
        warnings = self._repairs.warnings()
        return ReadResult([submodel], data_files, warnings, data_files_cover_weights=True)

    def _model(self, quants: Mapping[str, Quant], **fields: Any) -> Model:
        inputs = [_io_tensor(port) for port in self._main.inputs]
        outputs = [
            _io_tensor(port, result.element.findall("input/port"))
            for port, result in zip(self._main.outputs, self._main.results, strict=True)
        ]
        preprocess = self._metadata.preprocess(inputs, self._repairs)
        is_for_host = any(not step.compiled_in for step in preprocess.values())
        lower_bounds = {
            port.name: bounds.lower_bound for port in self._main.inputs if (bounds := _bounds(port))
        }
        info = {
            "format": "openvino",
            "format_version": self._document.version,
            **self._metadata.info(),
            PREPROCESS_FROM: "metadata" if is_for_host else None,
            "lower_bounds": lower_bounds or None,
            "state": self._state() or None,
        }
        return Model(
            name=self._document.root.get("name") or None,
            info=info,
            build_options=self._metadata.build_options() or None,
            inputs=inputs,
            outputs=outputs,
            quant_info=quants,
            preprocess=preprocess,
            **fields,
        )

    # Inputs, outputs and state

    def _name_inputs_and_outputs(self) -> None:
        """Give them the names and the types under which the runtime offers them."""
        main, is_legacy = self._main, self._document.version == 10
        if is_legacy:
            for port in main.inputs:
                port.name = port.default_name
                port.dtype = "FLOAT32" if port.dtype == "FLOAT16" else port.dtype
        inputs = set(main.inputs)
        outputs: dict[Port, None] = {}  # a set that keeps its order
        for index, (port, result) in enumerate(zip(main.outputs, main.results, strict=True)):
            names = split_names(result.element.get("output_names")) or port.names
            if is_legacy:
                name, dtype = port.default_name, _legacy_output_dtype(port.dtype)
            else:
                name, dtype = min(names, default=f"#{index}"), port.dtype
            differs_from_input = port in inputs and (name, dtype) != (port.name, port.dtype)
            is_stored = port.is_constant or port.is_state or port.layer.op == "Assign"
            if port in outputs or is_stored or differs_from_input:
                # The tensor has another use, so the Result makes a copy.
                port = replace(port, layer=result, is_constant=False, is_state=False, extent=None)
                result.outputs = [port]
                main.values.append(port)
            port.name, port.names, port.dtype = name, names, dtype
            outputs[port] = None
        main.outputs = list(outputs)

    def _state(self) -> list[dict[str, Any]]:
        """Return the variables that keep their values from one run to the next."""
        variables = {
            port.layer.data.get("variable_id", port.name): port
            for body in self._main.all_graphs()
            for port in body.values
            if port.is_state
        }
        return [
            {"name": name, "dtype": port.dtype, "shape": port.shape}
            for name, port in variables.items()
        ]

    # Weights

    def _used_extent(self, port: Port, stated: Extent) -> Extent:
        """Return the bytes that a constant's elements take. The runtime ignores any others."""
        size = dense_bytes(port.dtype, port.shape)
        if size is None or size == stated.size:
            return stated
        if size > stated.size:
            raise port.layer.fault(f"has {stated.size} bytes, but its shape needs {size}")
        self._repairs.add("it has more bytes than its shape needs; the rest are ignored", port.name)
        return Extent(stated.offset, size)

    def _check_bin(self, source: Source) -> None:
        """Look into a `.bin` of the wrong size. The store reports one that is merely too short."""
        with in_file(source.name):
            text.refuse_failed_download(source.head(HEAD_BYTES))
        if source.size > self._bin_size:
            problem = f"the weights end after {self._bin_size} of its {source.size} bytes"
            self._repairs.add(f"{problem}, so it may be another model's", self._bin_name)

    def _quants(self, ports: Iterable[Port]) -> dict[str, Quant]:
        is_whole = self._bin is not None and self._bin.size >= self._bin_size
        rules = {port: self._quantized[port] for port in ports}
        return decode_quants(rules, self._bin if is_whole else None, self._repairs)


def _find_bin(bundle: Bundle) -> tuple[str, Source | None]:
    """Return the name of the file of weights, which the XML does not state, and that file."""
    entry = bundle.entry.base_name
    stem, suffix = os.path.splitext(entry)
    if suffix.lower() == ".bin":  # The XML is never its own weights.
        stem = entry
    name = f"{stem}.bin"
    if suffix.isupper() and not bundle.find(name) and bundle.find(f"{stem}.BIN"):
        name = f"{stem}.BIN"
    return name, bundle.find(name)


def _covered_bytes(extents: Iterable[Extent]) -> int:
    """Return the bytes that lie in any of these ranges. Equal constants share theirs."""
    total = end = 0
    for extent in sorted(extents):
        total += max(extent.end - max(extent.offset, end), 0)
        end = max(end, extent.end)
    return total


def _legacy_output_dtype(dtype: str | None) -> str | None:
    """Return the type to which the runtime converts an output of a file of version 10."""
    if dtype is None:
        return None
    return "INT32" if dtypes.is_integer(dtype) and dtypes.BITS[dtype] >= 32 else "FLOAT32"


def _tensor(port: Port, **fields: Any) -> Tensor:
    return Tensor(name=port.name, dtype=port.dtype, shape=port.shape, **fields)


def _io_tensor(port: Port, result_ports: Sequence[Element] = ()) -> Tensor:
    """Describe an input or an output. An output's layout may be on the port of its `Result`."""
    fields: dict[str, Any] = {}
    if other_names := [name for name in port.names if name != port.name]:
        # Prefer a real name to the number that PyTorch also gives each tensor.
        fields["alias"] = min(other_names, key=str.isdecimal)
    axes = _layout([*result_ports, port.element], port.shape)
    if axes in _IMAGE_FORMATS:
        fields["format"] = _IMAGE_FORMATS[axes]
    elif any(axes):
        fields["dim_names"] = axes
    if bounds := _bounds(port):
        fields["upper_bound"] = bounds.upper_bound
    return with_packed_stride(_tensor(port, **fields))


def _layout(elements: Iterable[Element], shape: Sequence[int] | None) -> tuple[str, ...]:
    """Return the names of the axes, from a layout such as `[N,C,...]`. Unknown ones are empty."""
    stated = (
        attribute.get("layout", "")
        for element in elements
        for attribute in element.findall("rt_info/attribute[@name='layout']")
    )
    match = re.fullmatch(r"\[(.{1,999})\]", next(stated, ""))
    if match is None or shape is None:
        return ()
    axes = [axis.strip(" ?") for axis in match[1].split(",")]
    if "..." in axes:
        index = axes.index("...")
        axes[index : index + 1] = [""] * (len(shape) - len(axes) + 1)
    return tuple(axes) if len(axes) == len(shape) else ()


def _bounds(port: Port) -> Shape | None:
    """Return the declared shape of an input, if it has a dynamic dimension."""
    if port.layer.op != "Parameter":
        return None
    declared = parse_shape(port.layer.data.get("shape", ""))
    return declared if -1 in (declared.lengths or ()) else None
