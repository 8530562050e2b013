"""ExecuTorch's `.ptd`: a FlatBuffer of keys, and then *segments* that hold their data.

It holds the weights that an export kept out of a `.pte` program, which finds them by their keys.
An entry is a tensor, or a blob that only a delegate understands, and several may share a segment.
Files from before June 2025 have another schema under the same magic and version. Both schemas end
this module.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from modelfmt.errors import WRAP_ADVICE, DamagedFileError, TruncatedFileError, UnknownFormatError
from modelfmt.limits import MAX_RANK
from modelfmt.model.computation import Computation, Compute
from modelfmt.model.contents import ReadResult, Submodel, Weight, blob_weight
from modelfmt.model.memory import memory_with_basis, sum_or_none
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor, dense_bytes, element_count, with_packed_stride
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, Source

_IDENTIFIER, _HEADER_MAGIC = "FT01", b"FH01"
# The header is spliced in after the identifier. After its magic and its own length, it has the
# offset and the length of the FlatBuffer, and then those of the segments.
_HEADER = struct.Struct("<8x4s4xQQQQ")


def read(bundle: Bundle) -> ReadResult:
    contents = Contents(bundle.entry)
    weights = list(contents.weights.values())
    distinct = {(weight.offset, weight.size): weight for weight in weights}.values()
    model = Model(
        info={"format": "ptd", "format_version": _IDENTIFIER},
        mem_usage=memory_with_basis(weights=(sum(weight.size for weight in distinct), "computed")),
    )
    counts = (element_count(w.tensor.shape) for w in distinct if is_learned(w.tensor))
    parameters = None if contents.has_blobs else sum_or_none(counts)
    computation = Computation(compute=Compute(parameters=parameters))
    return ReadResult([Submodel(model, weights, computation=computation)])


def is_ptd(source: Source) -> bool:
    return source.head(8)[4:] == _IDENTIFIER.encode()


def is_learned(tensor: Tensor | TensorLayout) -> bool:
    """Whether a constant is a parameter. The exporter also stores masks, indices and numbers."""
    return bool(tensor.shape) and tensor.dtype not in ("BOOL", "INT64")


class Contents:
    """The `weights` of a file, by their keys. Making one checks that the file is whole."""

    def __init__(self, source: Source) -> None:
        flatbuffer_size, self._data = _read_header(source)
        self._flatbuffer = fb.FlatBuffer(source.data(), Extent(0, flatbuffer_size))
        self.has_blobs = False
        self.weights: dict[str, Weight] = {}
        for weight in self._read_weights():
            self._flatbuffer.budget.charge(fb.TENSOR_COST)
            if self.weights.setdefault(weight.tensor.name, weight) != weight:
                raise DamagedFileError(f"two of its entries have the key {weight.tensor.name!r}")

    def _read_weights(self) -> Iterator[Weight]:
        old_root = self._flatbuffer.root(_OldRoot)
        root = old_root if old_root.has_segments else self._flatbuffer.root(_Root)
        if root.version:
            problem = f"this .ptd file has version {root.version}, and only 0 is known"
            raise UnknownFormatError(f"{problem}; {WRAP_ADVICE}")
        segments = list(map(self._extent, root.segments))
        for old in old_root.tensors if root is old_root else ():
            yield _tensor_weight(old.key or "", old, fb.item_at(segments, old.segment), old.offset)
        for entry in root.named_data:
            key, segment = entry.key or "", fb.item_at(segments, entry.segment)
            if layout := entry.layout:
                yield _tensor_weight(key, layout, segment, 0)
            else:
                self.has_blobs = True
                yield blob_weight(key, segment.size, segment.offset)

    def _extent(self, segment: Segment) -> Extent:
        if not segment.size:  # an empty segment may state any offset
            return Extent(self._data.offset, 0)
        if segment.offset + segment.size > self._data.size:
            raise DamagedFileError("a segment lies outside its data")
        return Extent(self._data.offset + segment.offset, segment.size)


def _read_header(source: Source) -> tuple[int, Extent]:
    """Return where the FlatBuffer ends, and where the segments lie."""
    if source.size < _HEADER.size:
        raise TruncatedFileError(source.size, _HEADER.size, at_least=True)
    magic, offset, size, data_offset, data_size = _HEADER.unpack(source.read(0, _HEADER.size))
    # The stated length includes the first 8 bytes, which lie before the header, not after it.
    flatbuffer_end = min(offset + size, data_offset)
    if magic != _HEADER_MAGIC or flatbuffer_end < _HEADER.size:
        raise DamagedFileError("its header does not say where its segments lie")
    source.require(data_offset, data_size)
    return flatbuffer_end, Extent(data_offset, data_size)


def _tensor_weight(key: str, layout: TensorLayout, segment: Extent, offset: int) -> Weight:
    """Return a tensor that starts at `offset` in a segment."""
    size = dense_bytes(layout.dtype, layout.shape)
    if offset + (size or 0) > segment.size:
        raise DamagedFileError(f"tensor {key!r} is larger than its data")
    if size is not None:
        return Weight(layout.as_weight(key), size, segment.offset + offset)
    if isinstance(layout, _OldTensor):  # its type is unknown, and other tensors may follow it
        return Weight(layout.as_weight(key), 0, None)
    return Weight(layout.as_weight(key), segment.size, segment.offset)


# The schema: extension/flat_tensor/serialize/flat_tensor.fbs and schema/scalar_type.fbs in
# github.com/pytorch/executorch, at release 1.6.0. The old tables are those of commit 320d55556f.

_DTYPES = {
    0: "UINT8", 1: "INT8", 2: "INT16", 3: "INT32", 4: "INT64", 5: "FLOAT16", 6: "FLOAT32",
    7: "FLOAT64", 9: "COMPLEX64", 10: "COMPLEX128", 11: "BOOL", 12: "INT8", 13: "UINT8",
    14: "INT32", 15: "BFLOAT16", 16: "QUINT4X2", 17: "QUINT2X4", 22: "BITS16", 23: "FLOAT8_E5M2",
    24: "FLOAT8_E4M3FN", 25: "FLOAT8_E5M2FNUZ", 26: "FLOAT8_E4M3FNUZ", 27: "UINT16", 28: "UINT32",
    29: "UINT64",
}  # fmt: skip


class TensorLayout(fb.Table):
    """A tensor's type and shape. Its subclasses, here and in a `.pte`, use other slots for them."""

    type_code = fb.u8(0)
    sizes = fb.vector(1, fb.i32)
    dim_order = fb.vector(2, fb.u8)

    @property
    def dtype(self) -> str:
        return _DTYPES.get(self.type_code, f"EXECUTORCH_{self.type_code}")

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.sizes
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise DamagedFileError("a tensor has no plausible shape")
        return shape

    @property
    def axis_order(self) -> tuple[int, ...] | None:
        """The axes from outermost to innermost in memory, or None if they are in order."""
        order, natural = self.dim_order, tuple(range(len(self.shape)))
        if order in ((), natural):
            return None
        if len(order) != len(natural) or tuple(sorted(order)) != natural:
            raise DamagedFileError("a tensor's dimension order does not fit its shape")
        return order

    def as_weight(self, name: str) -> Tensor:
        """Return it as a weight's description, with a stride if its axes are out of order."""
        tensor, order = Tensor(name=name, dtype=self.dtype, shape=self.shape), self.axis_order
        return with_packed_stride(tensor, order) if order else tensor


class Segment(fb.Table):  # DataSegment
    offset = fb.u64(0)
    size = fb.u64(1)


class NamedData(fb.Table):
    key = fb.string(0)
    segment = fb.u32(1)
    layout = fb.table(2, TensorLayout)


class _Root(fb.Table):  # FlatTensor
    version = fb.u32(0)
    segments = fb.tables(1, Segment)
    named_data = fb.tables(2, NamedData)


class _OldTensor(TensorLayout):  # TensorMetadata
    key = fb.string(0)
    type_code = fb.u8(1)
    sizes = fb.vector(2, fb.i32)
    dim_order = fb.vector(3, fb.u8)
    segment = fb.u32(4)
    offset = fb.u64(5)


class _OldRoot(fb.Table):  # FlatTensor
    version = fb.u32(0)
    tensors = fb.tables(2, _OldTensor)
    has_segments = fb.present(3)  # the current root has no such slot
    segments = fb.tables(3, Segment)
    named_data = fb.tables(4, NamedData)
