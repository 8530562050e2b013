"""A bmodel's nets. Each has a stage for each shape that it was compiled for, which is a model."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from modelfmt.errors import DamagedFileError, TruncatedFileError, UnsupportedFileError, at_json_path
from modelfmt.limits import MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.contents import Digest, Program, Repairs, Submodel, Weight, blob_weight
from modelfmt.model.memory import MemUsage, memory_with_basis
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.vendors.bmodel import schema
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.flatbuffer import TENSOR_COST, FlatBuffer, RawTable
from modelfmt.wire.source import Extent, Source

# The magic; the lengths of the header, the FlatBuffer and the payload; zeros.
_HEADER = struct.Struct("<4xIIQ44s")
_WRAP = 1 << 32  # older compilers keep only the low half of the payload's length
_STAGING_BYTES_PER_ELEMENT = 4
_SHA256_BYTES = 32


def read(bundle: Bundle) -> Program:
    return _File(bundle.entry).program()


class _File:
    def __init__(self, source: Source) -> None:
        self._size = source.size
        start, length, payload_size, reserved = _HEADER.unpack(source.read(0, _HEADER.size))
        if reserved.count(0) < len(reserved) // 2:  # all after the header's length is ciphertext
            raise UnsupportedFileError(
                "this bmodel file is encrypted; decrypt it with `model_tool --decrypt`, "
                "or wrap it with `modelfmt pack --spec`"
            )
        if start < _HEADER.size:
            raise DamagedFileError(f"its header claims to be {start} bytes long")
        self._payload = Extent(start + length, payload_size)
        if source.size < self._payload.offset:
            raise TruncatedFileError(source.size, self._payload.end)
        self._reached = self._payload.offset
        self._flatbuffer = FlatBuffer(source.data(), Extent(start, length))
        self._root = self._flatbuffer.root()
        self._digests: list[Digest] = []
        self._repairs = Repairs()

    def program(self) -> Program:
        stages = []
        for net in self._root.tables(schema.Model.NETS):
            is_old = net.has(schema.Net.OLD_STATIC) or net.has(schema.Net.OLD_DYNAMIC)
            if is_old and not net.has(schema.Net.STAGES):
                raise UnsupportedFileError(
                    "this bmodel file has the retired layout without stages; compile it again"
                )
            for index, stage in enumerate(net.tables(schema.Net.STAGES)):
                name = net.text(schema.Net.NAME) or DEFAULT_NAME
                stages.append((f"{name}#{index}" if index else name, net, stage))
        names = self._unique([name for name, _, _ in stages])
        submodels = [
            self._submodel(name, net, stage)
            for name, (_, net, stage) in zip(names, stages, strict=True)
        ]
        if module := self._root.table(schema.Model.KERNEL_MODULE):
            self._extents([module.struct(schema.KernelModule.PAYLOAD, "QQ")])
        self._require_whole_payload()
        return Program(submodels, warnings=self._repairs.warnings(), digests=self._digests)

    def _unique(self, names: Sequence[str | None]) -> list[str]:
        unique = unique_names(names)
        for name, stated in zip(unique, names, strict=True):
            if name != stated:
                self._repairs.add("the name is missing or repeated, so a number was added", name)
        return unique

    def _submodel(self, name: str, net: RawTable, stage: RawTable) -> Submodel:
        input_count = len(stage.tables(schema.Stage.INPUTS))
        tables = [*stage.tables(schema.Stage.INPUTS), *stage.tables(schema.Stage.OUTPUTS)]
        self._flatbuffer.charge(TENSOR_COST * (1 + len(tables)))
        names = self._unique([table.text(schema.Tensor.NAME) for table in tables])
        tensors = [
            _tensor(tensor_name, table, stage, self._repairs, is_input=index < input_count)
            for index, (tensor_name, table) in enumerate(zip(names, tables, strict=True))
        ]
        weights, weight_bytes = self._weights(name, stage)
        self._add_cpu_digests(stage)
        cascade = net.table(schema.Net.CASCADE)
        model = Model(
            name=name,
            info=self._info(stage, cascade),
            inputs=tensors[:input_count],
            outputs=tensors[input_count:],
            mem_usage=self._memory(stage, tensors, weight_bytes),
            device=cascade.integer(schema.Cascade.DEVICE, "I") if cascade else None,
            entry=net.text(schema.Net.NAME),
        )
        return Submodel(model, weights)

    def _weights(self, name: str, stage: RawTable) -> tuple[list[Weight], int]:
        """The stage's one blob, if it has any, and the bytes that it takes once loaded."""
        table = stage.table(schema.Stage.COEFFICIENTS)
        extents = self._extents([table.struct(schema.Coefficients.PAYLOAD, "QQ")]) if table else []
        if not (table and extents):
            return [], 0
        [(offset, size)] = extents
        if not table.integer(schema.Coefficients.ENCRYPTION, "i"):
            sha256 = table.blob(schema.Coefficients.SHA256)
            self._add_digest("weights of", name, sha256, Extent(offset, size))
            return [blob_weight("coefficients", size, offset)], size
        # Encrypting leaves the digest as it was, that of the plain bytes, so it cannot be checked.
        decrypted = table.integer(schema.Coefficients.DECRYPTED_BYTES, "Q")
        if not decrypted:
            self._repairs.add("the weights are assumed to keep their size when decrypted", name)
        return [blob_weight("coefficients", size, None)], decrypted or size

    def _add_cpu_digests(self, stage: RawTable) -> None:
        """The constants of layers that run on the host lie apart from the stage's weights."""
        subnets = stage.tables(schema.Stage.SUBNETS)
        for layer in (layer for s in subnets for layer in s.tables(schema.Subnet.CPU_LAYERS)):
            for table in layer.tables(schema.CpuLayer.CONSTANTS):
                name = table.text(schema.CpuConstant.NAME) or ""
                sha256 = table.blob(schema.CpuConstant.SHA256)
                for extent in self._extents([table.struct(schema.CpuConstant.PAYLOAD, "QQ")]):
                    self._add_digest("CPU constant", name, sha256, extent)

    def _add_digest(self, kind: str, name: str, sha256: bytes, extent: Extent) -> None:
        if not any(sha256):  # absent, or never filled in
            return
        if len(sha256) == _SHA256_BYTES:
            self._digests.append(Digest(f"the {kind} {name!r}", "SHA-256", sha256, *extent))
        else:
            self._repairs.add("the check code is not a SHA-256, and is ignored", name)

    def _info(self, stage: RawTable, cascade: RawTable | None) -> dict[str, Any]:
        version = self._root.text(schema.Model.VERSION) or ""
        format_version, _, compiler_version = version.partition("+")
        module = self._root.table(schema.Model.KERNEL_MODULE)
        return {
            "format": "bmodel",
            "format_version": format_version or None,
            "producer": "TPU-MLIR" if compiler_version else None,
            "version": compiler_version or None,
            "target": self._root.text(schema.Model.CHIP) or None,
            # The vendor's tool reads a 0 as 1.
            "core_num": stage.integer(schema.Stage.CORE_COUNT, "I") or 1,
            "device_num": self._root.integer(schema.Model.DEVICE_COUNT, "I") or None,
            "build_time": (self._root.text(schema.Model.TIME) or "").strip() or None,
            "kernel_module": (module and module.text(schema.KernelModule.NAME)) or None,
            "cascade": (cascade and cascade.text(schema.Cascade.NAME)) or None,
            "cascade_step": cascade and cascade.integer(schema.Cascade.STEP, "I"),
        }

    def _memory(self, stage: RawTable, tensors: Sequence[Tensor], weight_bytes: int) -> MemUsage:
        counts = (math.prod(tensor.upper_bound or tensor.shape or ()) for tensor in tensors)
        staging = _STAGING_BYTES_PER_ELEMENT * max(counts, default=0)
        activations = stage.integer(schema.Stage.ACTIVATION_BYTES, "Q")
        arenas = stage.numbers(schema.Stage.ACTIVATION_SIZES, "Q") or [activations]
        return memory_with_basis(
            kernel=(self._kernel_bytes(stage), "computed"),
            weights=(weight_bytes, "declared"),
            # IO lies among the activations, unless the stage sets bytes aside for it.
            inout=(staging + stage.integer(schema.Stage.IO_BYTES, "Q"), "computed"),
            workspace=(arenas, "declared"),
        )

    def _kernel_bytes(self, stage: RawTable) -> int:
        """The commands, and the code that a dynamic subnet interprets.

        A stage repeats its subnets' commands, and a subnet its first core's. But two subnets or
        cores with equal commands share a payload, and each of them loads it.
        """
        commands: Counter[Extent] = Counter()
        interpreted = 0
        for subnet in stage.tables(schema.Stage.SUBNETS):
            of_cores: Counter[Extent] = Counter()
            for core in subnet.tables(schema.Subnet.CORES):
                of_cores.update(self._commands(core, schema.Core.GROUPS))
                for slot in schema.Core.PAYLOAD_LISTS:
                    of_cores.update(self._extents(core.structs(slot, "QQ")))
            commands.update(of_cores | self._commands(subnet, schema.Subnet.GROUPS))
            if subnet.integer(schema.Subnet.IS_DYNAMIC, "i"):
                interpreted += 4 * subnet.integer(schema.Subnet.INTERPRETED_WORDS, "I")
        commands |= self._commands(stage, schema.Stage.GROUPS)
        return interpreted + sum(extent.size * count for extent, count in commands.items())

    def _commands(self, owner: RawTable, slot: int) -> Counter[Extent]:
        groups = owner.tables(slot)
        references = (group.struct(s, "QQ") for group in groups for s in schema.Group.PAYLOADS)
        return Counter(self._extents(references))

    def _extents(self, references: Iterable[Sequence[int] | None]) -> list[Extent]:
        """Where the payloads that are not empty lie in the file."""
        pairs = filter(None, references)
        extents = [Extent(self._payload.offset + start, size) for start, size in pairs if size]
        self._reached = max([self._reached, *(extent.end for extent in extents)])
        return extents

    def _require_whole_payload(self) -> None:
        beyond = max(self._reached - self._payload.end, 0)
        expected = self._payload.end + -(-beyond // _WRAP) * _WRAP
        if self._size >= expected:
            return
        if beyond and self._size == self._payload.end:
            raise TruncatedFileError(self._size, self._reached, at_least=True)
        raise TruncatedFileError(self._size, expected)


def _tensor(
    name: str, table: RawTable, stage: RawTable, repairs: Repairs, *, is_input: bool
) -> Tensor:
    dtype = schema.dtype_name(table.integer(schema.Tensor.DTYPE, "I"))
    shapes = [
        shape.numbers(schema.Tensor.DIMENSIONS, "Q") for shape in table.tables(schema.Tensor.SHAPES)
    ]
    if any(len(shape) != len(shapes[0]) or len(shape) > MAX_RANK for shape in shapes):
        raise DamagedFileError(f"{name!r} has no plausible rank")
    largest = [max(lengths) for lengths in zip(*shapes, strict=True)]
    varying = _varying_axes(stage, len(largest), is_input=is_input)
    quant = _quant(table, dtype, is_input=is_input)
    if quant and quant.scale is None:
        repairs.add("the scale is zero or not finite, and is left out", name)
    with at_json_path(name):
        tensor = Tensor(
            name=name,
            dtype=dtype,
            shape=[-1 if i in varying else n for i, n in enumerate(largest)] if shapes else None,
            upper_bound=largest if varying else None,
            format=schema.format_name(table.integer(schema.Tensor.STORE_MODE, "i")),
            allocated_size=table.integer(schema.Tensor.ALLOCATED_BYTES, "Q") or None,
            quant=quant,
        )
        return with_packed_stride(tensor)


def _varying_axes(stage: RawTable, rank: int, *, is_input: bool) -> set[int]:
    """A dynamic stage says whether batch and image size vary; what follows for outputs, not."""
    if not stage.integer(schema.Stage.IS_DYNAMIC, "i"):
        return set()
    batch = stage.integer(schema.Stage.BATCH_VARIES, "i")
    size = stage.integer(schema.Stage.SIZE_VARIES, "i")
    if not is_input or not (batch or size):
        return set(range(rank))
    image_axes = range(2 if rank == 4 else 1, rank)
    return {axis for axis in range(rank) if (batch and axis == 0) or (size and axis in image_axes)}


def _quant(table: RawTable, dtype: str, *, is_input: bool) -> Quant | None:
    scale = table.scalar(schema.Tensor.SCALE, "f", 1.0)
    zero_point = table.integer(schema.Tensor.ZERO_POINT, "i")
    if not dtypes.is_integer(dtype):  # a float keeps the scale of the tensor that it was made from
        return None
    if dtypes.BITS[dtype] > 8 and (scale, zero_point) == (1, 0):  # indices, such as tokens
        return None
    if scale == 0 or not math.isfinite(scale):
        return Quant(zero_point=[zero_point])
    # An input's is the multiplier that quantizes it.
    return Quant(scale=[1 / scale if is_input else scale], zero_point=[zero_point])
