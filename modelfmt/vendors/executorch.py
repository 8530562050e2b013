"""ExecuTorch's `.pte`: a FlatBuffer of methods, and then *segments* that hold their data.

Each method is one model. It has a pool of *values*, which are tensors, numbers, text and lists,
and refers to its inputs and outputs by their indices there. It may hand parts of its graph to
*delegates*, which are programs compiled for some backend. Its operators are its calls of kernels
and of delegates. Older files keep all data inside the FlatBuffer, and newer ones may keep weights
in a `.ptd` file, where they are found by their keys. The schema ends this module.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from modelfmt.errors import (
    WRAP_ADVICE,
    DamagedFileError,
    TruncatedFileError,
    UnknownFormatError,
    at_json_path,
    in_file,
)
from modelfmt.model.computation import CPU, NPU
from modelfmt.model.contents import ReadResult, Submodel, Weight, blob_weight
from modelfmt.model.graph import Graph, Node, Product, Value, count_elements, make_names_unique
from modelfmt.model.memory import memory_with_basis, sum_or_none
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import unique_names
from modelfmt.model.tensor import CHANNELS_LAST, Tensor, dense_bytes, with_packed_stride
from modelfmt.vendors import ptd
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, Source
from modelfmt.wording import join_names

_IDENTIFIER = "ET12"
_DEFAULT_METHOD = "forward"
_LONGEST_OPTION = 1024  # a backend may put a whole file in one
# This matches the folders of an absolute path, on Unix or Windows, and leaves the file's name.
_FOLDERS = r"""(?<![\w./:\\-])(?:[A-Za-z]:|~)?[/\\](?:[\w.+@~-]+[/\\])+"""

_XNNPACK, _QNN = "XnnpackBackend", "QnnBackend"
# The other backends, such as Core ML's and Vulkan's, use a GPU or choose a device as they run.
_BACKEND_TARGETS = {_XNNPACK: CPU} | dict.fromkeys(
    ("ArmBackend", "EthosUBackend", "EnnBackend", "NeuropilotBackend", "NeutronBackend"), NPU
)
_BUILT_IN_NAMESPACES = ("aten", "dim_order_ops", "executorch_prim", "quantized_decomposed")
_LEFT_OPERANDS = {"aten::mm": 0, "aten::bmm": 0, "aten::linear": 0, "aten::addmm": 1}
_TRANSPOSED_ARGUMENT = 6  # of aten::convolution
# Kernels with such names may multiply matrices.
_MULTIPLIES = r"[:_](conv(olution|\dd)?|[a-z]*mm|matmul|mv|dot|linear|attention|lstm|gru|rnn)(_|$)"

# An optional header is spliced in after the identifier. It has a magic, its own length, that of
# the FlatBuffer, and the offset of the segments. Newer files add the length of all segments.
_HEADER_OFFSET, _HEADER_MAGIC = 8, b"eh"
_HEADER = struct.Struct("<4xIQQ")
_SEGMENTS_LENGTH = struct.Struct("<Q")
# An XNNPACK program starts with its magic, then the offset and the length of its FlatBuffer.
_XNNPACK_HEADER = struct.Struct("<4x4s2xII")


def read(bundle: Bundle) -> ReadResult:
    reader = _Reader(_Storage(bundle), {})
    submodels = reader.submodels()
    if not reader.external:
        return ReadResult(submodels)
    # The application hands this file to the runtime. By custom it is named after the program.
    name = f"{PurePath(bundle.entry.base_name).stem}.ptd"
    found = _weights_in(bundle.find(name), name)
    problem = "some of its weights lie in a .ptd file that it does not name"
    advice = "is neither checked nor packed, unless it is added with --attach"
    if misfit := _misfit(reader.external, found):
        finding = f"{name!r} is not it, since {misfit}; the right one" if found else "that file"
        return ReadResult(submodels, warnings=[f"{problem}; {finding} {advice}"])
    warning = f"{problem}; {name!r} is assumed to be it"
    if lacking := [repr(key) for key in reader.external if key not in found]:
        warning += f", but lacks {join_names(lacking)}; any other file {advice}"
    submodels = _Reader(_Storage(bundle), found).submodels()
    return ReadResult(submodels, {name: 0}, [warning], data_format="ptd")


def _weights_in(source: Source | None, name: str) -> dict[str, Weight]:
    """Return a `.ptd` file's weights by key. There are none if it is missing or is not one."""
    if source and ptd.is_ptd(source):
        # A file of a later version is not damaged, and must not make the program unreadable.
        with suppress(UnknownFormatError), in_file(source.name):
            return {key: w._replace(file=name) for key, w in ptd.Contents(source).weights.items()}
    return {}


def _misfit(needed: Mapping[str, Tensor | None], found: Mapping[str, Weight]) -> str | None:
    """Return why these weights are not the program's, or None if they may be."""
    if needed.keys().isdisjoint(found):
        return "it has none of their keys"
    for key, tensor in needed.items():
        if tensor and key in found and found[key].tensor != tensor:
            return f"its {key!r} has another type or shape"
    return None


class _Constants(NamedTuple):
    weights: list[Weight]
    size: int | None
    external_count: int


class _Reader:
    """Describes the methods, with the weights of a `.ptd` file if it is given any.

    `external` then has the keys of the weights that lie outside the program. Each has its tensor,
    unless it is a delegate's.
    """

    def __init__(self, storage: _Storage, in_ptd: Mapping[str, Weight]) -> None:
        self._storage, self._in_ptd = storage, in_ptd
        self._charge = storage.flatbuffer.budget.charge
        self._named_data = storage.named_data()
        self._keys = {weight.tensor.name for weight in self._named_data}
        self._methods = list(storage.root.methods)
        self._delegating_count = sum(1 for method in self._methods if method.delegates)
        self.external: dict[str, Tensor | None] = {}

    def submodels(self) -> list[Submodel]:
        methods = [method for method in self._methods if not _is_getter(method)]
        getters = list(filter(_is_getter, self._methods)) if methods else []
        methods = sorted(methods or self._methods, key=lambda m: m.name != _DEFAULT_METHOD)
        for getter in getters:
            self._constants(getter)  # A getter's constant may be external too.
        names = unique_names([method.name or DEFAULT_NAME for method in methods])
        metadata = {getter.name or "": _getter_result(getter) for getter in getters}
        self._charge(len(repr(metadata)) * len(methods))  # each model repeats it
        return [self._submodel(*pair, metadata) for pair in zip(names, methods, strict=True)]

    def _submodel(self, name: str, method: _Method, metadata: Mapping[str, Any]) -> Submodel:
        input_count, indices = len(method.inputs), method.inputs + method.outputs
        self._charge(fb.TENSOR_COST * (1 + len(indices)))
        tables = {i: body for i in indices if isinstance(body := method.values[i].body, _Tensor)}
        io_names = unique_names([tables[i].name if i in tables else None for i in indices])
        tensors = list(map(_io_tensor, io_names, (method.values[i] for i in indices)))
        # The caller allocates the unplanned inputs and outputs. Planned ones lie in the arenas.
        unplanned = [table for table in tables.values() if not (table.is_planned or table.has_data)]
        constants, delegates = self._constants(method), list(method.delegates)
        named_data = self._named_data if delegates else []
        self._charge(sum(4 + len(weight.tensor.name) // 8 for weight in named_data))
        needed_keys = (key for each in delegates for key in self._storage.keys_needed(each))
        external_keys = dict.fromkeys(key for key in needed_keys if key not in self._keys)
        external_count = constants.external_count + len(external_keys)
        for key in external_keys:
            self.external.setdefault(key, None)
        keyed = named_data + [self._in_ptd[key] for key in external_keys if key in self._in_ptd]
        # A delegate that stores nothing by key has its weights, if any, inside its own program.
        is_hidden = external_keys.keys() - self._in_ptd.keys() or (delegates and not keyed)
        named_sizes = {(w.file, w.offset): w.size for w in keyed if w.size}  # keys may share data
        weight_bytes = None if is_hidden else sum_or_none([constants.size, *named_sizes.values()])
        # The file does not say which method's delegates use which of the named data.
        weight_basis = "estimated" if named_data and self._delegating_count > 1 else "computed"
        model = Model(
            name=name,
            info={
                "format": "executorch",
                "format_version": _IDENTIFIER,
                "delegates": list(dict.fromkeys(d.backend or "" for d in delegates)) or None,
                "external_weights": external_count or None,
                "metadata": metadata or None,
            },
            build_options=_compile_options(delegates) or None,
            inputs=tensors[:input_count],
            outputs=tensors[input_count:],
            mem_usage=memory_with_basis(
                kernel=(self._storage.kernel_bytes(delegates), "computed"),
                weights=(weight_bytes, weight_basis),
                inout=(sum_or_none(map(_largest_size, unplanned)), "computed"),
                workspace=(method.arena_sizes[1:], "declared"),  # the first entry is reserved
            ),
            entry=method.name,
        )
        weights = constants.weights + keyed
        names = unique_names([weight.tensor.name for weight in weights])
        graph = cache(partial(self._graph, method, dict(zip(indices, io_names, strict=True))))
        return Submodel(model, list(map(_renamed, weights, names)), graph)

    def _graph(self, method: _Method, io_names: Mapping[int, str]) -> Graph:
        targets = list(map(self._storage.target, method.delegates))
        return _GraphBuilder(method, io_names).build(targets, shows_split=self._has_accelerator)

    @cached_property
    def _has_accelerator(self) -> bool:
        delegates = (delegate for method in self._methods for delegate in method.delegates)
        return any(delegate.backend != _XNNPACK for delegate in delegates)

    def _constants(self, method: _Method) -> _Constants:
        weights, external_count = [], 0
        sizes: dict[object, int | None] = {}  # by where the data is stored, which may be shared
        for index, value in enumerate(method.values):
            if not (isinstance(table := value.body, _Tensor) and table.has_data):
                continue
            self._charge(fb.TENSOR_COST)
            name, size = table.name or f"constant#{index}", _largest_size(table)
            weight = Weight(table.as_weight(name), size or 0, None)
            if table.is_external:
                external_count += 1
                sizes[name] = size
                self.external[name] = weight.tensor
                weight = self._in_ptd.get(name, weight)
            else:
                sizes[table.initial_list, table.data_index] = size
                if size is not None:
                    weight = weight._replace(offset=self._storage.constant_offset(table, size))
            weights.append(weight)
        return _Constants(weights, sum_or_none(sizes.values()), external_count)


def _is_getter(method: _Method) -> bool:
    """Exporters store facts such as a tokenizer's ids as methods that only return a constant."""
    chains = method.chains  # reading them for every method checks that they lie in the file
    return not method.inputs and not any(chain.instructions for chain in chains)


def _getter_result(getter: _Method) -> Any:
    results = [_as_json(getter.values[index]) for index in getter.outputs]
    return results[0] if len(results) == 1 else results


def _as_json(value: _Value) -> Any:
    """Return what a constant holds. Of a tensor, return only its type and shape."""
    if isinstance(body := value.body, _Tensor):
        return {"dtype": body.dtype, "shape": body.shape}
    field = _LITERAL_FIELDS.get(value.tag)
    literal = field.fget(body) if field and body else None
    return list(map(_jsonable, literal)) if isinstance(literal, tuple) else _jsonable(literal)


def _jsonable(item: object) -> object:
    return repr(item) if isinstance(item, float) and not math.isfinite(item) else item


def _renamed(weight: Weight, name: str) -> Weight:
    if name == weight.tensor.name:
        return weight
    return weight._replace(tensor=replace(weight.tensor, name=name))


def _compile_options(delegates: Sequence[_Delegate]) -> dict[str, dict[str, Any]]:
    """Return each backend's options. One that has several sets of them is listed once for each."""
    distinct = {}
    for delegate in delegates:
        if options := tuple((each.key or "", _option_value(each)) for each in delegate.options):
            distinct[delegate.backend, options] = dict(options)
    names = unique_names([backend for backend, _ in distinct])
    return dict(zip(names, distinct.values(), strict=True))


def _option_value(option: _Option) -> str | bytes:
    """Only the backend knows a value's type, so we take it for text if it is printable.

    The folders of the builder's machine are left out.
    """
    if len(option.value) <= _LONGEST_OPTION:
        data = option.value.read_bytes()
        text = data.decode(errors="surrogateescape")
        if text.isprintable():
            return re.sub(_FOLDERS, "", text)
        if not re.search(_FOLDERS, text):
            return data
    return f"<{len(option.value)} bytes>"


# The graph


class _BoundedValue(Value):
    """A tensor whose shape may vary. Its memory is planned for the largest."""

    largest_size: int | None = None

    @property
    def size(self) -> int | None:
        return self.largest_size


class _GraphBuilder:
    """Turns a method's instructions into nodes. A call passes its results as arguments too."""

    def __init__(self, method: _Method, io_names: Mapping[int, str]) -> None:
        self._method = method
        self._pool = list(method.values)
        self._bodies = [value.body for value in self._pool]
        self._tensors: dict[int, Value] = {}
        self._learned: list[Value] = []
        for index, table in enumerate(self._bodies):
            if isinstance(table, _Tensor):
                self._add_tensor(index, table, io_names.get(index))
        self._inputs = self._operands(method.inputs)
        self._written = {*self._inputs}

    def build(self, delegate_targets: Sequence[str | None], *, shows_split: bool) -> Graph:
        method, nodes, has_branches = self._method, [], False
        for instruction in (each for chain in method.chains for each in chain.instructions):
            match call := instruction.call:
                case _DelegateCall():
                    target = fb.item_at(delegate_targets, call.index)
                    nodes.append(self._delegate_node(call, target if shows_split else None))
                case _KernelCall():
                    nodes.append(self._kernel_node(call, CPU if shows_split else None))
                case _MoveCall():
                    self._written.update(self._operands([call.destination]))
                case _JumpCall():
                    has_branches = True
        if has_branches:  # how often each kernel runs then depends on the data
            for node in (node for node in nodes if node.products):
                node.products = None
        values, outputs = [*self._tensors.values()], self._operands(method.outputs)
        make_names_unique(values, first=self._inputs + outputs)
        parameters = None if delegate_targets else count_elements(self._learned)
        return Graph(values, nodes, self._inputs, outputs, parameters=parameters)

    def _add_tensor(self, index: int, table: _Tensor, io_name: str | None) -> None:
        shape, dtype = table.shape, table.dtype
        self._tensors[index] = value = _BoundedValue(
            io_name or table.name or f"{'constant' if table.has_data else 'tensor'}#{index}",
            dtype,
            shape if table.dynamism == _STATIC else [-1] * len(shape),
            is_constant=table.has_data and not table.is_planned,
            is_state=table.has_data and table.is_planned,
        )
        value.largest_size = _largest_size(table)
        if table.has_data and ptd.is_learned(table):
            self._learned.append(value)

    def _kernel_node(self, call: _KernelCall, target: str | None) -> Node:
        """The last argument is what the kernel returns, which repeats its `out` arguments."""
        operator, arguments = self._method.operators[call.index], call.arguments
        name, outputs = operator.name or "", self._operands(arguments[-1:])
        is_custom = name.partition("::")[0] not in _BUILT_IN_NAMESPACES
        returned = set(outputs)
        self._written |= returned
        return Node(
            ".".join(filter(None, (name, operator.overload))),
            [value for value in self._operands(arguments[:-1]) if value not in returned],
            outputs,
            target=target,
            is_custom=is_custom,
            products=None if is_custom else self._products(name, arguments),
        )

    def _products(self, name: str, arguments: Sequence[int]) -> Sequence[Product] | None:
        tensors = [self._tensors.get(index) for index in arguments]
        if name == "aten::convolution" and len(arguments) > _TRANSPOSED_ARGUMENT:
            is_transposed = _as_json(self._pool[arguments[_TRANSPOSED_ARGUMENT]]) is True
            return [Product(tensors[0 if is_transposed else -1], tensors[1], slice(1, None))]
        if name in _LEFT_OPERANDS and len(arguments) > 2:
            return [Product(tensors[-1], tensors[_LEFT_OPERANDS[name]], slice(-1, None))]
        return None if re.search(_MULTIPLIES, name) else ()

    def _delegate_node(self, call: _DelegateCall, target: str | None) -> Node:
        """A delegate's outputs are the trailing arguments that have no contents yet."""
        inputs = self._operands(call.arguments)
        outputs: list[Value] = []
        while inputs and not self._has_contents(inputs[-1]):
            outputs.append(inputs.pop())
        self._written.update(outputs)
        backend = self._method.delegates[call.index].backend or ""
        return Node(backend, inputs, outputs[::-1], target=target, is_custom=True, products=None)

    def _has_contents(self, value: Value) -> bool:
        return value.is_constant or value.is_state or value in self._written

    def _operands(self, indices: Sequence[int]) -> list[Value]:
        """Return the tensors among these values, and those in lists of tensors."""
        flat: list[int] = []
        for index in indices:
            body = fb.item_at(self._bodies, index)
            flat += body.items if isinstance(body, _TensorList) else [index]
        return [self._tensors[index] for index in flat if index in self._tensors]


# Tensors


def _io_tensor(name: str, argument: _Value) -> Tensor:
    if not isinstance(value := argument.body, _Tensor):  # it keeps its place, and has no layout
        dtype = _SCALAR_DTYPES.get(argument.tag) if value else None
        return Tensor(name=name, dtype=dtype, shape=() if dtype else None)
    shape, order = value.shape, value.axis_order
    with at_json_path(name):
        tensor = Tensor(
            name=name,
            dtype=value.dtype,
            # The file does not say which dimensions of a dynamic tensor vary.
            shape=shape if value.dynamism == _STATIC else [-1] * len(shape),
            upper_bound=shape if value.dynamism == _BOUNDED and shape else None,
            format="FMT_NCHW" if order == CHANNELS_LAST else "FMT_ND",
            runtime_format="FMT_NHWC" if order == CHANNELS_LAST else None,
        )
        return with_packed_stride(tensor, order)


def _largest_size(tensor: _Tensor) -> int | None:
    is_bounded = tensor.dynamism in (_STATIC, _BOUNDED)
    return dense_bytes(tensor.dtype, tensor.shape) if is_bounded else None


# Where the data lies


class _Storage:
    """Finds the bytes of constants and delegates. Making one checks that the file is whole."""

    def __init__(self, bundle: Bundle) -> None:
        self._source = bundle.entry
        flatbuffer_size, start = _read_header(bundle.entry)
        self.flatbuffer = fb.FlatBuffer(bundle.data, Extent(0, flatbuffer_size))
        self.root = root = self.flatbuffer.root(_Root)
        self._inline_constants = [buffer.data.extent for buffer in root.inline_constants]
        self._inline_delegates = [buffer.data.extent for buffer in root.inline_delegates]
        inline = {*self._inline_constants, *self._inline_delegates}
        self._graph_bytes = max(flatbuffer_size - sum(extent.size for extent in inline), 0)
        self._segments = [Extent(start + each.offset, each.size) for each in root.segments]
        if ends := [segment.end for segment in self._segments if segment.size]:
            if start < flatbuffer_size:
                raise DamagedFileError("its header does not say where its segments lie")
            self._source.require(0, max(ends))
        # An empty segment may state any offset, so each offset is capped at the file's size.
        self._segments = [Extent(min(at, self._source.size), size) for at, size in self._segments]
        # Each of these is a segment's index, and the offsets of the tensors in that segment.
        self._constants = (table.segment, table.offsets) if (table := root.constants) else (0, ())
        self._initial_values = [(each.segment, each.offsets) for each in root.initial_values]
        self._xnnpack_keys: dict[Extent, list[str]] = {}

    def constant_offset(self, tensor: _Tensor, size: int) -> int:
        """Return where a constant lies, or the initial value of a mutable tensor."""
        index, (segment, offsets) = tensor.data_index, self._constants
        if tensor.initial_list is not None and self._initial_values:
            segment, offsets = fb.item_at(self._initial_values, tensor.initial_list)
        if offsets:
            data, offset = fb.item_at(self._segments, segment), fb.item_at(offsets, index)
        else:
            data, offset = fb.item_at(self._inline_constants, index), 0
        if offset + size > data.size:
            raise DamagedFileError(f"constant {index} is larger than its data")
        return data.offset + offset

    def named_data(self) -> list[Weight]:
        """Return what delegates store by key, which is mostly their weights."""
        keyed = ((fb.item_at(self._segments, e.segment), e.key or "") for e in self.root.named_data)
        return [blob_weight(key, segment.size, segment.offset) for segment, key in keyed]

    def kernel_bytes(self, delegates: Sequence[_Delegate]) -> int:
        """Return the bytes of the FlatBuffer without its data, and of these delegates' programs."""
        programs = set(map(self._program, delegates))
        return self._graph_bytes + sum(program.size for program in programs)

    def keys_needed(self, delegate: _Delegate) -> list[str]:
        """Return the keys by which a delegate finds its weights. Only XNNPACK's form is known."""
        if delegate.backend != _XNNPACK:
            return []
        start, size = self._program(delegate)
        head = self._source.read(start, min(size, _XNNPACK_HEADER.size))
        magic, offset, length = _XNNPACK_HEADER.unpack(head.ljust(_XNNPACK_HEADER.size))
        if magic != b"XH00":
            return []
        if (extent := Extent(start + offset, length)) not in self._xnnpack_keys:
            graph = fb.FlatBuffer(self.flatbuffer.data, extent).root(_XnnpackGraph)
            self._xnnpack_keys[extent] = [key for each in graph.constants if (key := each.key)]
        self.flatbuffer.budget.charge(sum(4 + len(key) // 8 for key in self._xnnpack_keys[extent]))
        return self._xnnpack_keys[extent]

    def target(self, delegate: _Delegate) -> str | None:
        """Return where a delegate runs. Qualcomm's may use a GPU, so its options must tell."""
        if delegate.backend != _QNN:
            return _BACKEND_TARGETS.get(delegate.backend or "")
        for option in (each for each in delegate.options if each.key == "qnn_compile_spec"):
            with suppress(DamagedFileError):  # only the backend has to understand its options
                options = fb.FlatBuffer(self.flatbuffer.data, option.value.extent).root(_QnnOptions)
                if (backend := options.backend) and backend.type == _QNN_HTP:
                    return NPU
        return None

    def _program(self, delegate: _Delegate) -> Extent:
        if (reference := delegate.program) is None:
            return Extent(0, 0)
        extents = self._segments if reference.is_in_segment else self._inline_delegates
        return fb.item_at(extents, reference.index)


def _read_header(source: Source) -> tuple[int, int]:
    """Return the FlatBuffer's length, and the offset of the segments or 0 if there are none."""
    head = source.read(0, _HEADER_OFFSET + 4)
    identifier = head[4:_HEADER_OFFSET].decode("ascii", "backslashreplace")
    if identifier != _IDENTIFIER:
        raise UnknownFormatError(
            f"this ExecuTorch file has version {identifier!r}, and only {_IDENTIFIER!r} is known; "
            f"{WRAP_ADVICE}"
        )
    if not head.startswith(_HEADER_MAGIC, _HEADER_OFFSET):
        return source.size, 0
    header_size, flatbuffer_size, start = _HEADER.unpack(source.read(_HEADER_OFFSET, _HEADER.size))
    end, is_end_known = max(flatbuffer_size, start), start == 0
    if start and header_size >= _HEADER.size + _SEGMENTS_LENGTH.size:
        field = source.read(_HEADER_OFFSET + _HEADER.size, _SEGMENTS_LENGTH.size)
        end, is_end_known = end + _SEGMENTS_LENGTH.unpack(field)[0], True
    if source.size < end:
        raise TruncatedFileError(source.size, end, at_least=not is_end_known)
    return flatbuffer_size, start


# The schema: schema/program.fbs, backends/xnnpack/serialization/schema.fbs and
# backends/qualcomm/serialization/qc_compiler_spec.fbs in github.com/pytorch/executorch, at release
# 1.6.0. A comment gives a table's name there, if ours differs. `ptd` has the tables that it shares.

_STATIC, _BOUNDED = 0, 1  # TensorShapeDynamism
_QNN_HTP = 2  # QnnExecuTorchBackendType


class _TensorExtra(fb.Table):  # ExtraTensorInfo
    initial_list = fb.u64(0)
    name = fb.string(1)
    is_external = fb.boolean(2)


class _Tensor(ptd.TensorLayout):
    type_code = fb.u8(0)
    sizes = fb.vector(2, fb.i32)
    dim_order = fb.vector(3, fb.u8)
    data_index = fb.u32(5)
    is_planned = fb.present(6)  # it has a place in one of the method's arenas
    dynamism = fb.u8(8)
    extra = fb.table(9, _TensorExtra)

    @property
    def name(self) -> str | None:
        return extra.name if (extra := self.extra) else None

    @property
    def is_external(self) -> bool:
        """Whether its data lies in a `.ptd` file."""
        return extra.is_external if (extra := self.extra) else False

    @property
    def has_data(self) -> bool:
        """Whether it is a constant or, if it is planned, a mutable tensor with an initial value."""
        return self.data_index > 0 or self.is_external

    @property
    def initial_list(self) -> int | None:
        """For a mutable tensor, which list of initial values `data_index` refers to."""
        if not self.is_planned:
            return None
        return extra.initial_list if (extra := self.extra) else 0


# Each other kind of value is a table of one field, which is listed here by its tag in the union.
# Lists of integers are left out: they only hold indices.
_LITERAL_FIELDS: dict[int, fb.Field[Any]] = {
    2: fb.i64(0), 3: fb.boolean(0), 4: fb.f64(0), 6: fb.string(0),
    8: fb.vector(0, fb.f64), 9: fb.vector(0, fb.boolean),
}  # fmt: skip
_SCALAR_DTYPES = {2: "INT64", 3: "BOOL", 4: "FLOAT64", 6: "STRING"}


class _TensorList(fb.Table):  # also OptionalTensorList
    items = fb.vector(0, fb.i32)


class _Value(fb.Table):  # EValue
    tag = fb.u8(0)
    body = fb.union(0, {5: _Tensor, 10: _TensorList, 11: _TensorList})


class _Option(fb.Table):  # CompileSpec
    key = fb.string(0)
    value = fb.lazy_vector(1, fb.u8)


class _ProgramReference(fb.Table):  # BackendDelegateDataReference
    is_in_segment = fb.boolean(0)
    index = fb.u32(1)


class _Delegate(fb.Table):  # BackendDelegate
    backend = fb.string(0)
    program = fb.table(1, _ProgramReference)
    options = fb.tables(2, _Option)


class _Operator(fb.Table):
    name = fb.string(0)
    overload = fb.string(1)


class _KernelCall(fb.Table):
    index = fb.i32(0)
    arguments = fb.vector(1, fb.i32)


class _DelegateCall(fb.Table):
    index = fb.i32(0)
    arguments = fb.vector(1, fb.i32)


class _MoveCall(fb.Table):
    destination = fb.i32(1)


class _JumpCall(fb.Table):
    """JumpFalseCall, of which branches and loops are made."""


class _Instruction(fb.Table):
    call = fb.union(0, {1: _KernelCall, 2: _DelegateCall, 3: _MoveCall, 4: _JumpCall})


class _Chain(fb.Table):
    instructions = fb.tables(2, _Instruction)


class _Method(fb.Table):  # ExecutionPlan
    name = fb.string(0)
    values = fb.tables(2, _Value)
    inputs = fb.vector(3, fb.i32)
    outputs = fb.vector(4, fb.i32)
    chains = fb.tables(5, _Chain)
    operators = fb.tables(6, _Operator)
    delegates = fb.tables(7, _Delegate)
    arena_sizes = fb.vector(8, fb.i64)


class _Buffer(fb.Table):  # Buffer and BackendDelegateInlineData
    data = fb.lazy_vector(0, fb.u8)


class _SubsegmentOffsets(fb.Table):
    segment = fb.u32(0)
    offsets = fb.vector(1, fb.u64)


class _Root(fb.Table):  # Program
    methods = fb.tables(1, _Method)
    inline_constants = fb.tables(2, _Buffer)
    inline_delegates = fb.tables(3, _Buffer)
    segments = fb.tables(4, ptd.Segment)
    constants = fb.table(5, _SubsegmentOffsets)
    initial_values = fb.tables(6, _SubsegmentOffsets)
    named_data = fb.tables(7, ptd.NamedData)


class _XnnpackConstant(fb.Table):  # ConstantDataOffset
    key = fb.string(2)


class _XnnpackGraph(fb.Table):  # XNNGraph
    constants = fb.tables(8, _XnnpackConstant)


class _QnnBackend(fb.Table):  # QnnExecuTorchBackendOptions
    type = fb.i32(0)


class _QnnOptions(fb.Table):  # QnnExecuTorchOptions
    backend = fb.table(1, _QnnBackend)
