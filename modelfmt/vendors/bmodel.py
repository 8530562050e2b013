"""Sophgo's bmodel: a header, a FlatBuffer of nets, and then the payload that it points into.

A net has a *stage* for each shape that it was compiled for, and each stage is one model. A stage
is divided into *subnets*, which run on the TPU or on the host. The payload holds their commands and
their weights, which the vendor calls coefficients. The schema is at the end of this module.

The operators that run on the TPU are compiled away, so a whole subnet stands for them in the graph.
Those that fell back to the host are listed one by one.
"""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import PureWindowsPath
from typing import Any

from modelfmt.errors import (
    WRAP_ADVICE,
    DamagedFileError,
    TruncatedFileError,
    UnknownFormatError,
    UnsupportedFileError,
    at_json_path,
)
from modelfmt.limits import MAX_INT64, MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.computation import CPU, NPU
from modelfmt.model.contents import Digest, ReadResult, Repairs, Submodel, Weight, blob_weight
from modelfmt.model.graph import Graph, Node, Value
from modelfmt.model.memory import MemUsage, memory_with_basis
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, Source

# The header has the magic, the lengths of itself, of the FlatBuffer and of the payload, then zeros.
_HEADER = struct.Struct("<4xIIQ44s")
_LENGTH_MODULUS = 1 << 32  # older compilers keep only the low half of the payload's length
_STAGING_BYTES_PER_ELEMENT = 4
_SHA256_BYTES = 32


def read(bundle: Bundle) -> ReadResult:
    flatbuffer, payload = _read_header(bundle.entry)
    return _Reader(fb.FlatBuffer(bundle.data, flatbuffer), payload).read(bundle.entry.size)


def _read_header(source: Source) -> tuple[Extent, Extent]:
    """Return where the FlatBuffer and the payload lie."""
    header_size, flatbuffer_size, payload_size, zeros = _HEADER.unpack(source.read(0, _HEADER.size))
    if zeros.count(0) < len(zeros) // 2:  # encryption starts right after the header's length
        raise UnknownFormatError(
            "this bmodel file is encrypted; decrypt it with `model_tool --decrypt`, "
            f"or {WRAP_ADVICE}"
        )
    if header_size < _HEADER.size:
        raise DamagedFileError(f"its header claims to be {header_size} bytes long")
    payload = Extent(header_size + flatbuffer_size, payload_size)
    if source.size < payload.offset:
        raise TruncatedFileError(source.size, payload.end)
    return Extent(header_size, flatbuffer_size), payload


class _Reader:
    """Describes the stages, and collects their digests and what had to be repaired."""

    def __init__(self, flatbuffer: fb.FlatBuffer, payload: Extent) -> None:
        self._flatbuffer = flatbuffer
        self._root = flatbuffer.root(_Root)
        self._payload = payload
        self._furthest_end = payload.offset  # of all the ranges that have been located
        self._digests: list[Digest] = []
        self._repairs = Repairs()

    def read(self, file_size: int) -> ReadResult:
        names, nets, stages = [], [], []
        for net in self._root.nets:
            if (net.has_old_static or net.has_old_dynamic) and not net.has_stages:
                raise UnsupportedFileError(
                    "this bmodel file has the retired layout without stages; compile it again"
                )
            for index, stage in enumerate(net.stages):
                name = net.name or DEFAULT_NAME
                names.append(f"{name}#{index}" if index else name)
                stages.append(stage)
                nets.append(net)
        submodels = list(map(self._submodel, self._unique(names), nets, stages))
        if module := self._root.kernel_module:
            self._locate([module.data])
        self._require_whole_payload(file_size)
        return ReadResult(submodels, warnings=self._repairs.warnings(), digests=self._digests)

    def _submodel(self, name: str, net: _Net, stage: _Stage) -> Submodel:
        input_count, tables = len(stage.inputs), [*stage.inputs, *stage.outputs]
        self._flatbuffer.budget.charge(fb.TENSOR_COST * (1 + len(tables)))
        names = self._unique([table.name for table in tables])
        tensors = [
            self._tensor(names[index], table, stage, is_input=index < input_count)
            for index, table in enumerate(tables)
        ]
        weights, weight_bytes = self._weights(name, stage.coefficients)
        self._add_cpu_digests(stage)
        cascade = net.cascade
        model = Model(
            name=name,
            info=self._info(stage, cascade),
            build_options={
                "addr_mode": _ADDRESS_MODES.get(net.address_mode, net.address_mode),
                "dynamic": bool(stage.is_dynamic),
            },
            inputs=tensors[:input_count],
            outputs=tensors[input_count:],
            mem_usage=self._memory(stage, tensors, weight_bytes),
            device=cascade.device if cascade else None,
            entry=net.name,
        )
        return Submodel(model, weights, cache(partial(_graph, stage, model)))

    def _unique(self, stored_names: Sequence[str | None]) -> list[str]:
        names = unique_names(stored_names)
        for name, stored_name in zip(names, stored_names, strict=True):
            if name != stored_name:
                self._repairs.add("the name is missing or repeated, so a number was added", name)
        return names

    def _info(self, stage: _Stage, cascade: _Cascade | None) -> dict[str, Any]:
        root, kernels = self._root, self._root.kernel_module
        format_version, _, compiler_version = (root.version or "").partition("+")
        return {
            "format": "bmodel",
            "format_version": format_version or None,
            "producer": "TPU-MLIR" if compiler_version else None,
            "version": compiler_version or None,
            "target": root.chip or None,
            "core_num": stage.core_count or 1,  # the vendor's tool also reads 0 as 1
            "device_num": root.device_count or None,
            "build_time": (root.time or "").strip() or None,
            "kernel_module": _module_name(kernels),
            "kernel_mode": "rvti" if kernels and kernels.mode == _RVTI else None,
            "cpuop_module": _module_name(root.cpu_module),
            "combined_weights": root.type == _COMBINED_WEIGHTS or None,
            "cascade": (cascade.name or None) if cascade else None,
            "cascade_step": cascade.step if cascade else None,
        }

    def _tensor(self, name: str, table: _Tensor, stage: _Stage, *, is_input: bool) -> Tensor:
        dtype = _DTYPES.get(table.dtype, f"BMODEL_{table.dtype}")
        shapes = [shape.dimensions for shape in table.shapes]
        if any(len(shape) != len(shapes[0]) or len(shape) > MAX_RANK for shape in shapes):
            raise DamagedFileError(f"{name!r} has no plausible rank")
        largest = [max(lengths) for lengths in zip(*shapes, strict=True)]
        dynamic_axes = _dynamic_axes(stage, len(largest), is_input=is_input)
        shape = [-1 if axis in dynamic_axes else length for axis, length in enumerate(largest)]
        quant = _quant(table, dtype, is_input=is_input)
        if quant and quant.scale is None:
            self._repairs.add("the scale is zero or not finite, and is left out", name)
        with at_json_path(name):
            tensor = Tensor(
                name=name,
                dtype=dtype,
                shape=shape if shapes else None,
                upper_bound=largest if dynamic_axes else None,
                format=_STORE_MODES.get(table.store_mode, f"FMT_BMODEL_{table.store_mode}"),
                allocated_size=table.allocated_bytes or None,
                quant=quant,
            )
            return with_packed_stride(tensor)

    def _weights(self, name: str, table: _Coefficients | None) -> tuple[list[Weight], int]:
        """Return the stage's one blob, if it has any, and the bytes that it takes once loaded."""
        if table is None or not (extents := self._locate([table.data])):
            return [], 0
        [extent] = extents
        if not table.encryption:
            self._add_digest("the weights of", name, table.sha256.read_bytes(), extent)
            return [blob_weight("coefficients", extent.size, extent.offset)], extent.size
        # The digest of encrypted weights is that of the plain bytes, so it cannot be checked.
        if not table.decrypted_bytes:
            self._repairs.add("the weights are assumed to keep their size when decrypted", name)
        weight = blob_weight("coefficients", extent.size, None)
        return [weight], table.decrypted_bytes or extent.size

    def _add_cpu_digests(self, stage: _Stage) -> None:
        """The constants of layers that run on the host lie apart from the stage's weights."""
        layers = (layer for subnet in stage.subnets for layer in subnet.cpu_layers)
        for constant in (constant for layer in layers for constant in layer.constants):
            name, sha256 = constant.name or "", constant.sha256.read_bytes()
            for extent in self._locate([constant.data]):
                self._add_digest("the CPU constant", name, sha256, extent)

    def _add_digest(self, noun: str, name: str, sha256: bytes, extent: Extent) -> None:
        if not any(sha256):  # it is absent, or was never filled in
            return
        if len(sha256) == _SHA256_BYTES:
            self._digests.append(Digest(f"{noun} {name!r}", "SHA-256", sha256, *extent))
        else:
            self._repairs.add("the check code is not a SHA-256, and is ignored", name)

    def _memory(self, stage: _Stage, tensors: Sequence[Tensor], weight_bytes: int) -> MemUsage:
        elements = (math.prod(tensor.upper_bound or tensor.shape or ()) for tensor in tensors)
        staging_bytes = _STAGING_BYTES_PER_ELEMENT * max(elements, default=0)
        return memory_with_basis(
            kernel=(self._kernel_bytes(stage), "computed"),
            weights=(weight_bytes, "declared"),
            # Inputs and outputs lie among the activations, unless the stage sets bytes aside.
            inout=(staging_bytes + stage.io_bytes, "computed"),
            workspace=(stage.arena_sizes or [stage.activation_bytes], "declared"),
        )

    def _kernel_bytes(self, stage: _Stage) -> int:
        """Return the bytes of the commands, and of the code that a dynamic subnet interprets.

        A stage repeats its subnets' commands, and a subnet repeats its first core's, so those are
        merged with `|`. Two subnets or cores with equal commands share one range of the payload,
        but each of them loads it, so those are added up.
        """
        commands: Counter[Extent] = Counter()
        interpreted_bytes = 0
        for subnet in stage.subnets:
            core_commands: Counter[Extent] = Counter()
            for core in subnet.cores:
                core_commands.update(self._commands(core.groups))
                core_commands.update(self._locate([*core.sdma, *core.hau, *core.cdma]))
            commands.update(core_commands | self._commands(subnet.groups))
            if subnet.is_dynamic:
                interpreted_bytes += 4 * subnet.interpreted_words
        commands |= self._commands(stage.groups)
        return interpreted_bytes + sum(extent.size * count for extent, count in commands.items())

    def _commands(self, groups: Iterable[_CommandGroup]) -> Counter[Extent]:
        return Counter(self._locate(data for group in groups for data in (group.bdc, group.gdma)))

    def _locate(self, ranges: Iterable[Extent | None]) -> list[Extent]:
        """Return where these ranges of the payload lie in the file, without the empty ones."""
        start = self._payload.offset
        extents = [Extent(start + offset, size) for offset, size in filter(None, ranges) if size]
        self._furthest_end = max([self._furthest_end, *(extent.end for extent in extents)])
        return extents

    def _require_whole_payload(self, file_size: int) -> None:
        """A range that ends after the payload shows that the header's length has overflowed."""
        excess = max(self._furthest_end - self._payload.end, 0)
        expected = self._payload.end + excess + -excess % _LENGTH_MODULUS
        if file_size >= expected:
            return
        if excess and file_size == self._payload.end:
            raise TruncatedFileError(file_size, self._furthest_end, at_least=True)
        raise TruncatedFileError(file_size, expected)


def _module_name(module: _Module | None) -> str | None:
    """Return the name of an embedded library, without any folder on the builder's machine."""
    return (PureWindowsPath(module.file_name or "").name or None) if module else None


def _dynamic_axes(stage: _Stage, rank: int, *, is_input: bool) -> set[int]:
    """A dynamic stage says whether the batch and image size vary, but only for its inputs."""
    if not stage.is_dynamic:
        return set()
    if not is_input or not (stage.batch_varies or stage.size_varies):
        return set(range(rank))
    axes = {0} if stage.batch_varies and rank else set()
    if stage.size_varies:
        axes.update(range(2 if rank == 4 else 1, rank))
    return axes


def _quant(table: _Tensor, dtype: str, *, is_input: bool) -> Quant | None:
    scale, zero_point = table.scale, table.zero_point
    if not dtypes.is_integer(dtype):  # a float keeps the scale of the tensor that it was made from
        return None
    if dtypes.BITS[dtype] > 8 and (scale, zero_point) == (1, 0):  # these are indices or tokens
        return None
    if scale == 0 or not math.isfinite(scale):
        return Quant(zero_point=[zero_point])
    # An input stores the multiplier that quantizes it, which is the inverse of its scale.
    return Quant(scale=[1 / scale if is_input else scale], zero_point=[zero_point])


# The graph


def _graph(stage: _Stage, model: Model) -> Graph:
    """The graph lists no values, since most of the tensors that are live lie inside a subnet."""
    nodes = [node for subnet in stage.subnets for node in _subnet_nodes(subnet)]
    if not nodes:  # the earliest files have no subnets, and run wholly on the TPU
        inputs = [Value(tensor.name, tensor.dtype, tensor.shape) for tensor in model.inputs]
        outputs = [Value(tensor.name, tensor.dtype, tensor.shape) for tensor in model.outputs]
        nodes = [Node(_SUBNETS[_TPU_MODE], inputs, outputs, target=NPU, products=None)]
    return Graph((), nodes)


def _subnet_nodes(subnet: _Subnet) -> Iterator[Node]:
    inputs = [_value(table, subnet) for table in subnet.inputs]
    outputs = [_value(table, subnet) for table in subnet.outputs]
    mode, layers = subnet.mode, subnet.cpu_layers
    if mode == _CPU_MODE and layers:
        for index, layer in enumerate(layers):
            op = _CPU_LAYERS.get(layer.type, f"CPU_{layer.type}")
            is_custom = bool(layer.is_custom) or op == "CPU_USER_DEFINED"
            may_multiply = is_custom or layer.type not in _CPU_LAYERS or op.endswith("_CONV")
            yield Node(
                "CPU_CUSTOM" if layer.is_custom else op,
                inputs if index == 0 else (),
                outputs if index == len(layers) - 1 else (),
                target=CPU,
                is_custom=is_custom,
                products=None if may_multiply else (),
            )
    elif mode in _SUBNETS:  # the host also takes the branches
        target = NPU if mode == _TPU_MODE else CPU
        products = None if mode in (_TPU_MODE, _CPU_MODE) else ()
        yield Node(_SUBNETS[mode], inputs, outputs, target=target, products=products)
    else:
        yield Node(f"SUBNET_{mode}", inputs, outputs, products=None)


def _value(table: _Tensor, subnet: _Subnet) -> Value:
    shape = table.shapes[0].dimensions if table.shapes else None
    if shape is None or len(shape) > MAX_RANK or max(shape, default=0) > MAX_INT64:
        return Value(table.name or "")
    return Value(table.name or "", shape=[-1] * len(shape) if subnet.is_dynamic else shape)


# The schema: include/tpu_mlir/Builder/BM168x/bmodel.fbs in github.com/sophgo/tpu-mlir, at release
# 1.30.2. A comment gives a table's name there, if ours differs.

_DTYPES = {
    0: "FLOAT32", 1: "FLOAT16", 2: "INT8", 3: "UINT8", 4: "INT16", 5: "UINT16", 6: "INT32",
    7: "UINT32", 8: "BFLOAT16", 9: "INT4", 10: "UINT4", 12: "FLOAT8_E5M2", 13: "FLOAT8_E4M3FN",
}  # fmt: skip
_STORE_MODES = {0: "FMT_ND", 1: "FMT_2N", 2: "FMT_4N"}
# These are the values of the compiler's flag --addr_mode.
_ADDRESS_MODES = dict(
    enumerate(("basic", "io_alone", "io_tag", "io_tag_fuse", "io_reloc", "in_reuse"))
)
_COMBINED_WEIGHTS = 1  # Model.bmodel_type
_RVTI = 1  # KernelModule.mode
_TPU_MODE, _CPU_MODE = 0, 1
_SUBNETS = {0: "TPU_SUBNET", 1: "CPU_SUBNET", 2: "MERGE_SUBNET", 3: "SWITCH_SUBNET"}
# The enum CPU_LAYER_TYPE_T, of tpu-cpuop/include/bmcpu_common.h in github.com/sophgo/libsophon.
_CPU_LAYER_NAMES = """SSD_DETECTION_OUTPUT ANAKIN_DETECT_OUTPUT RPN USER_DEFINED ROI_POOLING
    ROIALIGN BOXNMS YOLO CROP_AND_RESIZE GATHER NON_MAX_SUPPRESSION ARGSORT GATHERND
    YOLOV3_DETECTION_OUTPUT WHERE ADAPTIVE_AVERAGE_POOL ADAPTIVE_MAX_POOL TOPK RESIZE_INTERPOLATION
    GATHERND_TF SORT_PER_DIM WHERE_SQUEEZE_GATHER MASKED_SELECT UNARY EMBEDDING TOPK_MX INDEX_PUT
    SCATTER_ND RANDOM_UNIFORM GATHER_PT BINARY TENSORFLOW_NMS_V5 GENERATE_PROPOSALS BBOX_TRANSFORM
    BOX_WITH_NMS_LIMIT COLLECT_RPN_PROPOSALS DISTRIBUTE_FPN_PROPOSALS
    DISTRIBUTE_FPN_PROPOSALS_ROI_ALIGN_CONCAT PYTORCH_ROI_ALIGN AFFINE_GRID_GENERATOR GRID_SAMPLER
    AFFINE_GRID_SAMPLER RANDOM_UNIFORM_INT TOPK_ASCENDING PYTORCH_INDEX EMBEDDING_BAG ONNX_NMS
    DEFORM_GATHER DEFORM_PSROIPOOLING PADDLE_YOLO_BOX PADDLE_MULTICLASS_NMS PADDLE_DEFORM_CONV
    PADDLE_MATRIX_NMS REVERSE_SEQUENCE FULL_INDEX ADAPTIVE_AVERAGE_POOL_3D TENSOR_SCATTER_OP
    REPEAT_INTERLEAVE PADDLE_DENSITY_PRIOR_BOX PADDLE_BOX_CODER"""
_CPU_LAYERS = {code: f"CPU_{name}" for code, name in enumerate(_CPU_LAYER_NAMES.split())}
_payload_range = fb.StructType(Extent, fb.u64, fb.u64)  # Binary


class _Shape(fb.Table):
    dimensions = fb.vector(0, fb.u64)


class _Tensor(fb.Table):
    name = fb.string(0)
    dtype = fb.u32(1)
    store_mode = fb.i32(2)
    allocated_bytes = fb.u64(4)
    shapes = fb.tables(5, _Shape)
    scale = fb.f32(7, default=1.0)
    zero_point = fb.i32(10)


class _CommandGroup(fb.Table):  # CmdGroup
    bdc = _payload_range(2)  # for the engine that computes
    gdma = _payload_range(3)  # for the engine that moves data


class _Core(fb.Table):  # CoreCommands
    groups = fb.tables(0, _CommandGroup)
    sdma = _payload_range.vector(1)
    hau = _payload_range.vector(2)
    cdma = _payload_range.vector(3)


class _CpuConstant(fb.Table):  # CpuConst
    name = fb.string(0)
    data = _payload_range(1)
    sha256 = fb.lazy_vector(2, fb.u8)


class _CpuLayer(fb.Table):  # CpuParam
    type = fb.i32(0)
    constants = fb.tables(2, _CpuConstant)
    is_custom = fb.i32(3)


class _Subnet(fb.Table):
    mode = fb.i32(0)
    groups = fb.tables(1, _CommandGroup)
    cpu_layers = fb.tables(2, _CpuLayer)
    inputs = fb.tables(3, _Tensor)
    outputs = fb.tables(4, _Tensor)
    is_dynamic = fb.i32(5)
    interpreted_words = fb.u32(7)
    cores = fb.tables(14, _Core)


class _Coefficients(fb.Table):  # CoeffMem
    sha256 = fb.lazy_vector(1, fb.u8)
    data = _payload_range(2)
    encryption = fb.i32(4)
    decrypted_bytes = fb.u64(5)


class _Stage(fb.Table):  # NetParameter
    inputs = fb.tables(0, _Tensor)
    outputs = fb.tables(1, _Tensor)
    activation_bytes = fb.u64(3)
    coefficients = fb.table(4, _Coefficients)
    is_dynamic = fb.i32(5)
    batch_varies = fb.i32(6)
    size_varies = fb.i32(7)
    groups = fb.tables(8, _CommandGroup)
    subnets = fb.tables(12, _Subnet)
    arena_sizes = fb.vector(14, fb.u64)
    core_count = fb.u32(16)
    io_bytes = fb.u64(18)


class _Cascade(fb.Table):
    """A net's place in a larger one that runs in several steps, or on several devices."""

    device = fb.u32(0)
    step = fb.u32(1)
    name = fb.string(2)


class _Net(fb.Table):
    name = fb.string(0)
    has_old_static = fb.present(1)
    has_old_dynamic = fb.present(2)
    has_stages = fb.present(3)
    stages = fb.tables(3, _Stage)
    cascade = fb.table(4, _Cascade)
    address_mode = fb.i32(5)


class _Module(fb.Table):  # KernelModule, and CpuopModule, which has no mode
    file_name = fb.string(0)
    data = _payload_range(1)
    mode = fb.i32(2)


class _Root(fb.Table):  # Model
    version = fb.string(1)
    time = fb.string(2)
    chip = fb.string(3)
    nets = fb.tables(4, _Net)
    kernel_module = fb.table(6, _Module)
    device_count = fb.u32(7)
    cpu_module = fb.table(8, _Module)
    type = fb.u32(9)
