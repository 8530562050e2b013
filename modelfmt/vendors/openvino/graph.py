"""The layers and edges of an IR, as a `Graph`.

Every layer is a node, including `Parameter`, `Const` and `Result`, and each of its output ports is
a value. IR has no schema. This follows src/core/xml_util/src/xml_deserialize_util.cpp in
github.com/openvinotoolkit/openvino, at revision 00cfd75.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple
from xml.etree.ElementTree import Element

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_RANK, WorkBudget
from modelfmt.model.graph import Graph, Node, Value
from modelfmt.model.tensor import element_count
from modelfmt.model.values import EMPTY
from modelfmt.wire.source import Extent
from modelfmt.wording import shorten

REARRANGING = ("Reshape", "Squeeze", "Transpose", "Unsqueeze")
"""These keep every element of their first input, and change only its shape."""

_LONGEST_SHOWN = 80
_MAX_DIGITS = 18  # Any such number fits in 64 bits, and so does the sum of two.
_BODY_TAGS = ("body", "then_body", "else_body")
# A port's `precision` and a layer's `element_type` spell the same types in two ways.
_DTYPES = {
    **{f"{prefix}{bits}": f"FLOAT{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"INT{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (1, 2, 3, 4, 6, 8, 16, 32, 64)},
    "bf16": "BFLOAT16", "bin": "UINT1", "bool": "BOOL", "boolean": "BOOL",
    "f4e2m1": "FLOAT4_E2M1FN", "f8e4m3": "FLOAT8_E4M3FN", "f8e5m2": "FLOAT8_E5M2",
    "f8e8m0": "FLOAT8_E8M0FNU",
    "": None, "dynamic": None, "undefined": None, "unspecified": None,
}  # fmt: skip
# Applied to constants, these decompress a weight. Their results are no part of the workspace.
_DECOMPRESSING = ("Convert", "FakeQuantize", "Gather", "Multiply", "Subtract", *REARRANGING)


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Port(Value):
    """The tensor at an output port. The runtime knows it by all of its `names`."""

    names: Sequence[str]
    layer: Layer
    element: Element
    default_name: str
    """Its layer's name, with its position if the layer has several outputs."""
    extent: Extent | None = None
    """Where a `Const` lies in the `.bin`."""

    def before_conversion(self) -> Port:
        """Return the tensor that a `Convert` made this one from, or else this one."""
        return (self.layer.op == "Convert" and self.layer.input(0)) or self


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Layer(Node):
    """A layer, with the attributes of its `<data>`."""

    inputs: list[Port | None]
    outputs: list[Port]
    name: str
    data: Mapping[str, str]
    element: Element
    bodies: Sequence[Body] = ()

    def input(self, index: int) -> Port | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self) -> Port | None:
        return self.outputs[0] if self.outputs else None

    def integer(self, key: str) -> int:
        """Return an attribute that must be a whole number, and not negative."""
        value = self.data.get(key, "").strip()
        if not (value.isdecimal() and len(value) <= _MAX_DIGITS):
            raise self.fault(f"has the {key} {_shown(value)}, which is not a whole number")
        return int(value)

    def fault(self, problem: str) -> DamagedFileError:
        return DamagedFileError(f"layer {_shown(self.name)} {problem}")


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Body(Graph):
    """The model's own graph, or that of a loop or a branch."""

    values: list[Port]
    nodes: Sequence[Layer]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    results: Sequence[Layer]
    """The `Result` layer of each output."""


def read_body(element: Element, budget: WorkBudget) -> Body:
    """Return the graph in a `<net>` or in a layer's body. Its IO is in the file's order."""
    layers: dict[str | None, Layer] = {}
    for child in _children(element, "layers", "layer"):
        layer = _read_layer(child, budget)
        if layers.setdefault(child.get("id"), layer) is not layer:
            raise layer.fault("has the id of another layer")
    _connect(layers, _children(element, "edges", "edge"))
    nodes = _in_running_order(list(layers.values()))
    for layer in nodes:
        _complete(layer)
        for port in filter(None, layer.inputs):  # An edge is short, but a report repeats names.
            budget.charge(max(_name_length(port), _name_length(port.before_conversion())))
    results = [layer for layer in layers.values() if layer.op == "Result"]
    return Body(
        # An Assign writes to the buffer of its ReadValue.
        values=[port for layer in nodes if layer.op != "Assign" for port in layer.outputs],
        nodes=nodes,
        inputs=[layer.outputs[0] for layer in layers.values() if layer.op == "Parameter"],
        outputs=[port for layer in results for port in layer.inputs if port],
        results=results,
        nested=[body for layer in nodes for body in layer.bodies],
    )


def _name_length(port: Port) -> int:
    return len(port.element.get("names") or port.name)


def _children(element: Element, group: str, tag: str) -> list[Element]:
    found = element.find(group)
    return [] if found is None else found.findall(tag)


def _read_layer(element: Element, budget: WorkBudget) -> Layer:
    data = element.find("data")
    layer = Layer(
        op=element.get("type", ""),
        inputs=[],
        outputs=[],
        name=element.get("name", ""),
        data=EMPTY if data is None else data.attrib,
        element=element,
        bodies=[read_body(child, budget) for child in element if child.tag in _BODY_TAGS],
    )
    if not layer.op:
        raise layer.fault("has no type")
    layer.domain, layer.version = _opset(element.get("version", ""))
    ports = _children(element, "output", "port")
    budget.charge(len(layer.name) * len(ports))
    for index, port in enumerate(ports):
        names = split_names(port.get("names"))
        default_name = f"{layer.name}.{index}" if len(ports) > 1 else layer.name
        output = Port(
            name=min(names, default=default_name),  # as the runtime's `get_any_name` chooses
            dtype=dtype_name(port.get("precision", "")),
            shape=_dimensions(tuple([dim.text for dim in port.findall("dim")])),
            names=names,
            layer=layer,
            element=port,
            default_name=default_name,
        )
        layer.outputs.append(output)
    return layer


def _connect(layers: Mapping[str | None, Layer], edges: Iterable[Element]) -> None:
    """Give each layer its inputs. Edges name ports by their ids, which are not their positions."""
    outputs = {
        (layer_id, port.element.get("id")): port
        for layer_id, layer in layers.items()
        for port in layer.outputs
    }
    sources = {
        (edge.get("to-layer"), edge.get("to-port")): (edge.get("from-layer"), edge.get("from-port"))
        for edge in edges
    }
    for layer_id, layer in layers.items():
        for element in _children(layer.element, "input", "port"):
            source = sources.get((layer_id, element.get("id")))
            if source not in outputs:
                raise layer.fault("has an input that no edge joins to an output")
            layer.inputs.append(outputs[source])


def _in_running_order(layers: list[Layer]) -> list[Layer]:
    """Return the layers, each after those that it reads. Keep the file's order if it will do."""
    position = {layer: index for index, layer in enumerate(layers)}
    sources = {layer: [port.layer for port in layer.inputs if port] for layer in layers}
    if all(position[source] < position[layer] for layer in layers for source in sources[layer]):
        return layers
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        in_cycle: Layer = error.args[1][0]
        raise in_cycle.fault("depends on its own output") from error


def _complete(layer: Layer) -> None:
    """Add what a layer's type says of its outputs. The layers that it reads are complete."""
    if layer.op in ("Const", "Parameter"):
        if len(layer.outputs) != 1:
            raise layer.fault(f"has {len(layer.outputs)} outputs, and should have one")
        _declare(layer, layer.outputs[0])
    elif layer.op == "Result":
        if len(layer.inputs) != 1:
            raise layer.fault(f"has {len(layer.inputs)} inputs, and should have one")
    else:
        is_constant = layer.op in _DECOMPRESSING and all(p and p.is_constant for p in layer.inputs)
        for port in layer.outputs:
            port.is_constant, port.is_state = is_constant, layer.op == "ReadValue"
        dimensionless = [port for port in layer.outputs if not port.shape]
        if dimensionless and not _has_known_rank(layer):
            for port in dimensionless:
                port.shape = None


def _declare(layer: Layer, port: Port) -> None:
    """Describe a `Parameter` or a `Const` from its `<data>`, as the runtime does."""
    if "element_type" in layer.data:
        port.dtype = dtype_name(layer.data["element_type"])
    if "shape" in layer.data:
        port.shape = parse_shape(layer.data["shape"]).lengths
    if layer.op == "Const":
        if element_count(port.shape) is None:
            raise layer.fault("is a constant of a dynamic shape")
        port.is_constant = True
        port.extent = Extent(layer.integer("offset"), layer.integer("size"))


def _has_known_rank(layer: Layer) -> bool:
    """Return whether a layer's outputs that list no dimensions are scalars.

    A tensor of unknown rank lists none either, so only the layer can tell the two apart.
    """
    if layer.op == "ReadValue" and "variable_shape" in layer.data:
        return parse_shape(layer.data["variable_shape"]).lengths is not None
    if layer.bodies:
        first, *others = map(_output_ranks, layer.bodies)
        return None not in first and all(ranks == first for ranks in others)
    if layer.domain or any(port and port.shape is None for port in layer.inputs):
        return False
    data, setting = layer.input(0), layer.input(1)
    if layer.op in ("Broadcast", "Reshape"):
        return setting is not None and setting.shape == (0,)
    has_fixed_axes = setting is None or setting.is_constant
    if layer.op == "Squeeze":
        return has_fixed_axes and data is not None and element_count(data.shape) is not None
    return has_fixed_axes if layer.op.startswith(("Reduce", "Unsqueeze")) else True


def _output_ranks(body: Body) -> list[int | None]:
    return [None if port.shape is None else len(port.shape) for port in body.outputs]


# Attributes


class Shape(NamedTuple):
    """A declared shape. Its lengths are None if its rank is unknown, and -1 where they may vary."""

    lengths: tuple[int, ...] | None
    lower_bound: tuple[int, ...] = ()
    upper_bound: tuple[int, ...] = ()
    """-1 stands for no limit."""


@lru_cache(maxsize=1024)  # A large graph has few distinct shapes.
def parse_shape(attribute: str) -> Shape:
    """Parse a shape such as `?,32..640,16..,3`. A scalar's is empty, and `...` is of any rank."""
    listed = attribute.strip().strip("[]")
    if listed == "...":
        return Shape(None)
    dimensions = listed.split(",") if listed else []
    _check_rank(len(dimensions))
    lower, upper = [], []
    for dimension in dimensions:
        least, dots, most = dimension.replace("?", "-1").strip().partition("..")
        lower.append(max(_length(least or "0"), 0))
        upper.append(_length(most or "-1") if dots else _length(least))
    lengths = (most if least == most else -1 for least, most in zip(lower, upper, strict=True))
    return Shape(tuple(lengths), tuple(lower), tuple(upper))


@lru_cache(maxsize=1024)
def _dimensions(texts: tuple[str | None, ...]) -> tuple[int, ...]:
    _check_rank(len(texts))
    return tuple(_length(text or "") for text in texts)


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise DamagedFileError(f"a shape has more than the limit of {MAX_RANK} dimensions")


def _length(text: str) -> int:
    if not re.fullmatch(rf"-1|[0-9]{{1,{_MAX_DIGITS}}}", text.strip()):
        raise DamagedFileError(f"a shape has the dimension {_shown(text)}")
    return int(text)


def dtype_name(attribute: str) -> str | None:
    """Return our name for a type. One that we do not know, such as `nf4`, keeps its own."""
    return _DTYPES.get(attribute.lower(), attribute.upper())


def split_names(attribute: str | None) -> list[str]:
    """Return the names in a list that commas separate. A comma within a name is escaped."""
    names = re.split(r"(?<!\\),", attribute) if attribute else []
    return [name.replace("\\,", ",") for name in names if name]


@lru_cache(maxsize=64)
def _opset(attribute: str) -> tuple[str | None, int | None]:
    """Return a layer's domain and version. OpenVINO's own operators have only a version."""
    match = re.fullmatch("opset([0-9]{1,4})", attribute)
    return (None, int(match[1])) if match else (attribute or None, None)


def _shown(text: str) -> str:
    return repr(shorten(text, _LONGEST_SHOWN))
