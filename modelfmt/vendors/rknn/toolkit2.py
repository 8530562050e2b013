"""Toolkit 2, for the RK356x, RK3576, RK3588 and RV110x.

The body is a FlatBuffer with a graph for each shape that the model was compiled for. For the
smallest chips the body is opaque, and only the JSON describes the tensors.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelfmt.errors import at_json_path
from modelfmt.model import dtypes
from modelfmt.model.contents import Submodel, Weight, blob_weight
from modelfmt.model.memory import MemUsage, memory_with_basis
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import unique_names
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.model.tensor import (
    CHANNELS_LAST,
    PIXEL_CHANNELS,
    Tensor,
    dense_bytes,
    with_packed_stride,
)
from modelfmt.model.values import python_literal
from modelfmt.vendors.rknn import normalization, schema
from modelfmt.vendors.rknn.manifest import (
    Manifest,
    json_object,
    numbers_member,
    object_member,
    text_member,
)
from modelfmt.wire.flatbuffer import TENSOR_COST, FlatBuffer, RawTable
from modelfmt.wire.source import Extent, Source

_IDENTIFIER = b"RKNN"

# An opaque body starts with the bytes of its graph, tasks, commands, activations and weights.
_OPAQUE_HEADER = struct.Struct("<II4xIII40x")


def submodels(source: Source, body: Extent, manifest: Manifest) -> list[Submodel]:
    head = source.read(body.offset, min(body.size, _OPAQUE_HEADER.size))
    if not head.startswith(_IDENTIFIER, 4):
        return [Submodel(_opaque_model(head, body.size, manifest))]
    return _Body(FlatBuffer(source.data(), body), manifest).submodels()


class _Body:
    def __init__(self, flatbuffer: FlatBuffer, manifest: Manifest) -> None:
        self._flatbuffer = flatbuffer
        self._warnings = manifest.warnings
        self._root = root = flatbuffer.root()
        is_recent = root.has(schema.Model.BUFFERS)
        self._buffers = root.tables(schema.Model.BUFFERS if is_recent else schema.Model.OLD_BUFFERS)
        self._layouts = {
            schema.Graph.INPUTS: json_object(root.text(schema.Model.INPUT_LAYOUTS) or ""),
            schema.Graph.OUTPUTS: json_object(root.text(schema.Model.OUTPUT_LAYOUTS) or ""),
        }
        settings = python_literal(root.text(schema.Model.ATTRIBUTES) or "")
        self._attributes = object_member(settings, "attrs")
        self._info = self._with_own_facts(manifest.info())
        self._stored_weights: dict[str, Weight] = {}

    def submodels(self) -> list[Submodel]:
        name, graphs = self._info["name"] or DEFAULT_NAME, self._root.tables(schema.Model.GRAPHS)
        self._flatbuffer.charge(len(repr(self._info)) * len(graphs))  # each model repeats it
        return [self._submodel(f"{name}#{i}" if i else name, g) for i, g in enumerate(graphs)]

    def _with_own_facts(self, info: Mapping[str, Any]) -> dict[str, Any]:
        stamp = self._root.text(schema.Model.COMPILER) or ""
        compiler = re.search(r"compiler version: ([^\s()]+)", stamp)
        version = compiler[1] if compiler else None
        batch = self._root.text(schema.Model.BATCH) or "1"
        if not re.fullmatch(r"[0-9]{1,9}", batch):
            self._warnings.append(f"its batch size, {batch!r:.40}, is not a number; taking 1")
            batch = "1"
        return {
            **info,
            "target": info["target"] or self._root.text(schema.Model.CHIP) or None,
            # The toolkit's number is the one that users know, and nearly always its compiler's.
            "compiler_version": None if version == info["version"] else version,
            # The runtime takes this many samples at a time, each of the stored shape.
            "batch_num": int(batch) if int(batch) > 1 else None,
            "description": self._root.text(schema.Model.CUSTOM_STRING) or None,
        }

    def _submodel(self, name: str, graph: RawTable) -> Submodel:
        pool = graph.tables(schema.Graph.TENSORS)
        io: dict[int, list[Tensor]] = {schema.Graph.INPUTS: [], schema.Graph.OUTPUTS: []}
        ports = [(side, i) for side in io for i in graph.numbers(side, "i")]
        self._flatbuffer.charge(TENSOR_COST * (len(pool) + len(ports)))
        # The inputs and outputs come first, so that a missing name is a position among them.
        indices = [index for _, index in ports]
        tables = [pool[i] for i in (*indices, *sorted(set(range(len(pool))).difference(indices)))]
        names = unique_names([table.text(schema.Tensor.NAME) for table in tables])
        named = list(zip(names, tables, strict=True))
        quants = {name: quant for name, table in named if (quant := _quant(table))}
        if any(quant.scale is None for quant in quants.values()):
            self._warnings.append("it has scales that are not finite; they are shown as unknown")
        for (side, _), (tensor_name, table) in zip(ports, named, strict=False):
            layout = object_member(self._layouts[side], table.text(schema.Tensor.NAME) or "")
            with at_json_path(tensor_name):
                sample = self._io_tensor(tensor_name, table, side, text_member(layout, "layout"))
                io[side].append(_batched(sample, self._info["batch_num"]))
        model = Model(
            name=name,
            info=self._info,
            inputs=io[schema.Graph.INPUTS],
            outputs=io[schema.Graph.OUTPUTS],
            quant_info=quants,
            preprocess=dict(self._preprocessing(io[schema.Graph.INPUTS])),
            mem_usage=self._memory(tables),
        )
        return Submodel(model, list(self._weights(named)))

    def _io_tensor(self, name: str, table: RawTable, side: int, layout: str | None) -> Tensor:
        """`layout` is the runtime's. An output is stored in that order, and an input as NCHW."""
        shape = table.numbers(schema.Tensor.SHAPE, "i")
        native_shape = table.numbers(schema.Tensor.NATIVE_SHAPE, "i")
        is_image = len(shape) == 4 and layout in ("NCHW", "NHWC")
        is_transposed = is_image and layout == "NHWC" and side == schema.Graph.INPUTS
        tensor = Tensor(
            name=name,
            dtype=_dtype(table),
            shape=shape,
            format=f"FMT_{layout}" if is_image else "FMT_ND",
            allocated_size=table.integer(schema.Tensor.PADDED_BYTES, "I") or None,
        )
        if is_transposed:
            tensor = replace(tensor, format="FMT_NCHW", runtime_format="FMT_NHWC")
            return self._image_input(tensor, native_shape)
        if is_image and native_shape == shape:  # it has no other form; see `geometry.native_bytes`
            tensor = replace(tensor, runtime_format=tensor.format)
        return with_packed_stride(tensor) if layout in ("NCHW", "NHWC", "UNDEFINED") else tensor

    def _image_input(self, tensor: Tensor, native_shape: Sequence[int]) -> Tensor:
        """The input with the stride of NHWC, if that explains its padded size.

        The NPU reads pixels of 1, 3 or 4 channels as they are, from rows that are padded to
        `w_stride` pixels. The runtime converts other inputs to NC1HWC2, and their padded size is
        that of the result.
        """
        packed = with_packed_stride(tensor, CHANNELS_LAST)
        size, dense = tensor.allocated_size, dense_bytes(tensor.dtype, tensor.shape)
        if packed.stride is None or size is None or not dense or size == dense:
            return packed
        batch, channels, height, width = tensor.shape or ()
        if native_shape and channels not in PIXEL_CHANNELS and size > dense:
            return packed
        _, element, _, pixel = packed.stride
        w_stride, rest = divmod(size, batch * height * pixel) if pixel else (0, 0)
        has_rows = native_shape in ((), (batch, 1, height, width, channels))
        if has_rows and w_stride > width and not rest:
            row = w_stride * pixel
            return replace(packed, stride=(height * row, element, row, pixel))
        self._warnings.append(
            f"padded rows do not explain the size of input {tensor.name!r}; its stride is unknown"
        )
        return tensor

    def _preprocessing(self, inputs: Sequence[Tensor]) -> Iterator[tuple[str, Preprocess]]:
        for tensor in inputs:
            stated = object_member(self._attributes, tensor.name)
            mean, std = numbers_member(stated, "mean"), numbers_member(stated, "std")
            self._flatbuffer.charge(TENSOR_COST + 2 * (len(mean) + len(std)))
            # The flag swapped only the calibration images: the host has to do the same.
            order = "BGR" if stated.get("rgb2bgr") else "RGB"
            if step := normalization.compiled_in(
                tensor, mean, std, order=order, warnings=self._warnings
            ):
                yield tensor.name, step

    def _weights(self, named: Sequence[tuple[str, RawTable]]) -> Iterator[Weight]:
        """They are padded and reordered for the NPU, so their shapes do not describe the bytes."""
        for name, table in named:
            if table.integer(schema.Tensor.KIND, "B") not in schema.Kind.CONSTANTS:
                continue
            if (data := self._data(table)).size:
                self._stored_weights[name] = blob_weight(name, data.size, data.offset)
            if name in self._stored_weights:  # a graph leaves out what an earlier one stores
                yield self._stored_weights[name]

    def _memory(self, tables: Sequence[RawTable]) -> MemUsage:
        kernel = weights = arena = 0
        for table in tables:
            kind = table.integer(schema.Tensor.KIND, "B")
            size = table.integer(schema.Tensor.PADDED_BYTES, "I")
            if kind in schema.Kind.COMMANDS:
                kernel += self._data(table).size
            elif kind in schema.Kind.CONSTANTS:
                # Its data may be left out, to be shared at run time.
                weights += max(size, self._data(table).size)
            elif kind in schema.Kind.ACTIVATIONS:
                arena = max(arena, table.integer(schema.Tensor.ARENA_OFFSET, "I") + size)
        is_planned = arena > 0 and self._info["batch_num"] is None  # the plan is for one sample
        return memory_with_basis(
            kernel=(kernel or None, "computed"),
            weights=(weights, "computed"),
            inout=(0 if is_planned else None, "computed"),  # they lie in the arena
            workspace=([arena] if is_planned else None, "computed"),
        )

    def _data(self, tensor: RawTable) -> Extent:
        index = tensor.integer(schema.Tensor.BUFFER, "I")
        if index < len(self._buffers):
            return self._buffers[index].extent(schema.Buffer.DATA) or Extent(0, 0)
        if index:
            self._warnings.append("a tensor names a buffer that the file lacks; it counts as empty")
        return Extent(0, 0)


def _batched(sample: Tensor, batch: int | None) -> Tensor:
    """The file describes one sample. The runtime's buffer holds `batch` of them, end to end."""
    if batch is None or not sample.shape or sample.shape[0] < 0:
        return sample
    size = sample.allocated_size
    # An image's padding belongs to each sample. Where that of other tensors goes is not known.
    is_known = sample.format != "FMT_ND" and sample.runtime_format != sample.format
    return replace(
        sample,
        shape=(batch * sample.shape[0], *sample.shape[1:]),
        allocated_size=batch * size if size and is_known else None,
    )


def _dtype(table: RawTable) -> str | None:
    return schema.dtype_name(table.integer(schema.Tensor.DTYPE, "B"))


def _quant(table: RawTable) -> Quant | None:
    dtype, scales = _dtype(table), table.numbers(schema.Tensor.SCALES, "f")
    if not dtypes.is_integer(dtype) or not scales:
        return None
    zero_points = table.numbers(schema.Tensor.ZERO_POINTS, "i")
    return Quant(
        dtype=dtype,
        scale=finite_or_none(scales),
        zero_point=zero_points or None,
        scheme="rknn_per_channel" if len(scales) > 1 else None,  # the file gives no axis
    )


def _opaque_model(head: bytes, body_size: int, manifest: Manifest) -> Model:
    inputs, memory = [port.tensor for port in manifest.inputs], _opaque_memory(head, body_size)
    if memory is None:
        manifest.warnings.append("its body is of an unknown form, so only its JSON was read")
    return Model(
        info=manifest.info(),
        inputs=[replace(t, format="FMT_NCHW") if len(t.shape or ()) == 4 else t for t in inputs],
        outputs=[port.tensor for port in manifest.outputs],
        mem_usage=memory,
    )


def _opaque_memory(head: bytes, body_size: int) -> MemUsage | None:
    """The header is believed only where its parts add up to the body."""
    if len(head) < _OPAQUE_HEADER.size:
        return None
    graph, tasks, commands, arena, weights = _OPAQUE_HEADER.unpack(head)
    if len(head) + graph + tasks + commands + weights != body_size:
        return None
    return memory_with_basis(
        kernel=(tasks + commands, "computed"),
        weights=(weights, "declared"),
        inout=(0, "computed"),  # they lie in the arena
        workspace=([arena], "declared"),
    )
