"""Telling ONNX from other files. It has no magic, and many things parse as protobuf."""

from __future__ import annotations

from itertools import islice

from modelfmt.vendors.onnx import schema
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.protobuf import DELIMITED, VARINT, Field, leading_fields
from modelfmt.wire.source import Bytes, Extent

_NEWEST_IR_VERSION = 63  # far beyond any there is
_FIELDS_SEEN = 32
_NAME_BYTES_SEEN = 64


def matches(bundle: Bundle) -> bool:
    """A file opens with its IR version, and shows one of three further signs."""
    source = bundle.entry
    head = source.read(0, min(source.size, 2))
    if len(head) < 2 or head[0] != schema.Model.IR_VERSION << 3:
        return False
    if not 1 <= head[1] <= _NEWEST_IR_VERSION:
        return False
    data = bundle.data
    fields = _model_fields(data)
    graph, opset = fields.get(schema.Model.GRAPH), fields.get(schema.Model.OPSETS)
    if graph and (_opens_with_a_node(data, graph) or (opset and _is_opset(data, opset))):
        return True
    producer = fields.get(schema.Model.PRODUCER)
    is_cut = any(value.end > len(data) for value in fields.values())
    return bool(is_cut and producer and producer.end <= len(data) and _is_name(data, producer))


def _model_fields(data: Bytes) -> dict[int, Extent]:
    """The first value of each field, up to the first field that a model would not have."""
    fields: dict[int, Extent] = {}
    for field in islice(leading_fields(data, Extent(0, len(data))), _FIELDS_SEEN):
        is_number = field.number in (schema.Model.IR_VERSION, schema.Model.VERSION)
        expected = VARINT if is_number else DELIMITED
        if field.number > schema.Model.OPSETS or field.wire_type != expected:
            break
        fields.setdefault(field.number, field.value)
    return fields


def _opens_with_a_node(data: Bytes, graph: Extent) -> bool:
    node = _first_field(data, graph, schema.Graph.NODES)
    tensor = node and _first_field(data, node.value, schema.Node.INPUTS, schema.Node.OUTPUTS)
    return bool(tensor and _is_name(data, tensor.value))


def _is_opset(data: Bytes, opset: Extent) -> bool:
    kinds = [field[:2] for field in islice(leading_fields(data, opset), 3)]
    domain, version = (schema.Opset.DOMAIN, DELIMITED), (schema.Opset.VERSION, VARINT)
    return kinds in ([version], [domain, version])


def _first_field(data: Bytes, message: Extent, *numbers: int) -> Field | None:
    field = next(leading_fields(data, message), None)
    return field if field and field.number in numbers and field.wire_type == DELIMITED else None


def _is_name(data: Bytes, extent: Extent) -> bool:
    seen = data[extent.offset : min(extent.end, extent.offset + _NAME_BYTES_SEEN, len(data))]
    name = str(seen, "utf-8", "replace")
    # The last character may be one that was cut in two.
    return bool(name) and name.isprintable() and "\ufffd" not in (name[:-1] or name)
