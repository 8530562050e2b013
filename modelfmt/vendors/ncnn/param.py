"""Parses a param file, in text or in binary, into its layers.

Both forms have a magic number, the counts of layers and of blobs, and then each layer: its type,
the blobs that it reads and writes, and its numbered parameters. A blob is ncnn's word for a tensor.
The binary form has numbers in place of all names. There is no schema, so this follows
`src/net.cpp` and `src/paramdict.cpp` of Tencent/ncnn, release 20261020.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from modelfmt.errors import DamagedFileError, UnknownFormatError
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.cursor import Cursor
from modelfmt.wording import pluralize, shorten

_MAGIC = 7767517
_BINARY_MAGIC = _MAGIC.to_bytes(4, "little")
# The counts are followed by a layer's type, unless the file is truncated before that.
_TEXT_OPENING = rf"(?a)\s*{_MAGIC}(?:(?:\s+\d+){{2}}\s+[^\d\s]|(?:\s+\d+){{0,2}}\s*\Z)"
_HEADER = re.compile(rf"\s*{_MAGIC}\s+(\d{{1,10}})\s+(\d{{1,10}})\s", re.ASCII)
_LAYER = re.compile(r"\s*(\S+)\s+(\S+)\s+(\d{1,7})\s+(\d{1,7})(?!\S)(.*)")
_WORD = re.compile(r'[0-9]{1,2}="[^"]{0,255}"|\S+')  # A string in quotes may have spaces.
_INTEGER = re.compile(r"[+-]?[0-9]{1,10}")

_MAX_COUNT = 1_000_000  # ncnn's own limit on layers, and on blobs
_PARAMETER_IDS = range(32)
_ARRAY_KEY, _STRING_KEY = -23300, -23400  # A parameter's key is one of these minus its id.
_END_KEY = -233
_CUSTOM_BIT = 1 << 8
_LONGEST_WORD_SHOWN = 60

# A binary file gives a type as its index here, which is the order of `src/CMakeLists.txt`.
LAYER_TYPES = """
    AbsVal ArgMax BatchNorm Bias BNLL Concat Convolution Crop Deconvolution Dropout Eltwise ELU
    Embed Exp Flatten InnerProduct Input Log LRN MemoryData MVN Pooling Power PReLU Proposal
    Reduction ReLU Reshape ROIPooling Scale Sigmoid Slice Softmax Split SPP TanH Threshold Tile RNN
    LSTM BinaryOp UnaryOp ConvolutionDepthWise Padding Squeeze ExpandDims Normalize Permute PriorBox
    DetectionOutput Interp DeconvolutionDepthWise ShuffleChannel InstanceNorm Clip Reorg
    YoloDetectionOutput Quantize Dequantize Yolov3DetectionOutput PSROIPooling ROIAlign Packing
    Requantize Cast HardSigmoid SELU HardSwish Noop PixelShuffle DeepCopy Mish StatisticsPooling
    Swish Gemm GroupNorm LayerNorm Softplus GRU MultiHeadAttention GELU Convolution1D Pooling1D
    ConvolutionDepthWise1D Convolution3D ConvolutionDepthWise3D Pooling3D MatMul Deconvolution1D
    DeconvolutionDepthWise1D Deconvolution3D DeconvolutionDepthWise3D Einsum DeformableConv2D GLU
    Fold Unfold GridSample CumulativeSum CopyTo Erf Diag CELU Shrink RMSNorm Spectrogram
    InverseSpectrogram Flip SDPA RotaryEmbed
""".split()  # noqa: SIM905
_BUILT_IN = frozenset(LAYER_TYPES)

Parameter = int | Sequence[int] | None
"""None stands for floats or a string, which no shape or size depends on."""


class Layer(NamedTuple):
    """One layer. Its inputs and outputs are the indices of blobs."""

    type: str
    name: str | None
    inputs: Sequence[int]
    outputs: Sequence[int]
    parameters: Mapping[int, Parameter]
    may_be_cut: bool = False
    """Whether the file ends on its line. ncnn's tools end every line with a line feed."""

    @property
    def is_custom(self) -> bool:
        """Whether an application has to supply it, so that we cannot know what it loads."""
        return self.type not in _BUILT_IN

    def integer(self, id_: int, default: int = 0) -> int:
        value = self.parameters.get(id_, default)
        if not isinstance(value, int):
            raise self.error(f"has no integer as its parameter {id_}")
        return value

    def error(self, problem: str) -> DamagedFileError:
        subject = f"layer {_quote(self.name)}" if self.name else f"a {self.type} layer"
        cause = "; the file ends there, so it may be truncated" if self.may_be_cut else ""
        return DamagedFileError(f"{subject} {problem}{cause}")


class Network(NamedTuple):
    layers: Sequence[Layer]
    blob_names: Sequence[str] = ()
    """By index. A binary file has none."""
    warnings: Sequence[str] = ()


def matches(bundle: Bundle) -> bool:
    is_binary = bundle.head.startswith(_BINARY_MAGIC)
    return is_binary or re.match(_TEXT_OPENING, text.peek(bundle.head)) is not None


def parse(bundle: Bundle) -> Network:
    if bundle.head.startswith(_BINARY_MAGIC):
        return _parse_binary(Cursor(bundle.data))
    source = text.decode_source(bundle.entry, lenient=True, name=bundle.name)
    return _parse_text(source.rstrip("\0"))  # A text that is loaded from memory ends with a zero.


def _parse_text(source: str) -> Network:
    header = _HEADER.match(source)
    if header is None:
        raise DamagedFileError("it is truncated before its first layer")
    layer_count, blob_count = int(header[1]), int(header[2])
    _check_counts(layer_count, blob_count)
    lines = [line for line in re.split(r"[\r\n]+", source[header.end() :]) if line.strip()]
    if lines and lines[0].lstrip().startswith("pnnx."):
        raise UnknownFormatError("it is PNNX's own graph; give the .ncnn.param that pnnx wrote too")
    if len(lines) < layer_count:
        raise DamagedFileError(
            f"it is truncated, or its count is wrong: found {pluralize(len(lines), 'layer')}, "
            f"expected {layer_count:,}"
        )
    blobs = _Blobs()
    layers = [_text_layer(line, blobs) for line in lines[:layer_count]]
    if source.endswith(lines[layer_count - 1]):
        layers[-1] = layers[-1]._replace(may_be_cut=True)
    if len(blobs.names) > blob_count:
        raise DamagedFileError(f"it states {blob_count:,} blobs, but has {len(blobs.names):,}")
    warnings = []
    if ignored := len(lines) - layer_count:
        warnings.append(
            f"it states {pluralize(layer_count, 'layer')}, so ncnn ignores the "
            f"{pluralize(ignored, 'line')} after them, and so does modelfmt"
        )
    return Network(layers, blobs.names, warnings)


class _Blobs:
    """Numbers the blobs as ncnn does: each output is a new one, even if its name is taken."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._first_named: dict[str, int] = {}

    def add(self, name: str) -> int:
        self._first_named.setdefault(name, len(self.names))
        self.names.append(name)
        return len(self.names) - 1

    def find_or_add(self, name: str) -> int:
        return self._first_named[name] if name in self._first_named else self.add(name)


def _text_layer(line: str, blobs: _Blobs) -> Layer:
    match = _LAYER.fullmatch(line)
    if match is None:
        raise DamagedFileError(f"the line {_quote(line.strip())} is truncated, or is not a layer")
    type_, name, input_count, output_count, rest = match.groups()
    first_output = int(input_count)
    first_parameter = first_output + int(output_count)
    words = _WORD.findall(rest)
    if len(words) < first_parameter:
        raise DamagedFileError(f"layer {_quote(name)} is truncated: it lacks the name of a blob")
    inputs = [blobs.find_or_add(word) for word in words[:first_output]]
    outputs = [blobs.add(word) for word in words[first_output:first_parameter]]
    parameters = dict(_text_parameter(word, name) for word in words[first_parameter:])
    return Layer(type_, name, inputs, outputs, parameters)


def _text_parameter(word: str, layer: str) -> tuple[int, Parameter]:
    """Return the id and the value in `0=5`, in `0=5,6`, or in the older `-23300=2,5,6`."""
    key, _, value = word.partition("=")
    items = value.removesuffix(",").split(",")
    id_ = int(key) if _INTEGER.fullmatch(key) else -1
    is_complete = bool(value)
    if id_ <= _ARRAY_KEY:
        id_ = _ARRAY_KEY - id_
        length, *items = items
        is_complete = length == str(len(items))
    if id_ not in _PARAMETER_IDS or not is_complete:
        problem = f"has a truncated or invalid parameter, {_quote(word)}"
        raise DamagedFileError(f"layer {_quote(layer)} {problem}")
    if not all(map(_INTEGER.fullmatch, items)):
        return id_, None
    return id_, [*map(int, items)] if "," in value else int(value)


def _parse_binary(cursor: Cursor) -> Network:
    _magic, layer_count, blob_count = cursor.unpack("3i")
    _check_counts(layer_count, blob_count)
    return Network([_binary_layer(cursor, blob_count) for _ in range(layer_count)])


def _binary_layer(cursor: Cursor, blob_count: int) -> Layer:
    type_index, input_count, output_count = cursor.unpack("3I")
    inputs, outputs = _integers(cursor, input_count), _integers(cursor, output_count)
    layer = Layer(_type_name(type_index), None, inputs, outputs, _binary_parameters(cursor))
    if not all(0 <= index < blob_count for index in (*inputs, *outputs)):
        raise layer.error(f"refers to a blob that is not among the {blob_count:,}")
    return layer


def _type_name(index: int) -> str:
    if index < len(LAYER_TYPES):
        return LAYER_TYPES[index]
    return f"Custom_{index ^ _CUSTOM_BIT}" if index & _CUSTOM_BIT else f"NCNN_{index}"


def _binary_parameters(cursor: Cursor) -> dict[int, Parameter]:
    """Read up to the end mark. Floats come as integers, since the file does not tell them apart."""
    parameters: dict[int, Parameter] = {}
    while (key := cursor.unpack("i")[0]) != _END_KEY:
        (number,) = cursor.unpack("i")
        if _STRING_KEY - key in _PARAMETER_IDS:
            cursor.skip(number)
            cursor.skip(-number % 4)
            parameters[_STRING_KEY - key] = None
        elif _ARRAY_KEY - key in _PARAMETER_IDS:
            parameters[_ARRAY_KEY - key] = _integers(cursor, number)
        elif key in _PARAMETER_IDS:
            parameters[key] = number
        else:
            raise DamagedFileError(f"a layer has a parameter with the invalid id {key}")
    return parameters


def _integers(cursor: Cursor, count: int) -> list[int]:
    return [number for (number,) in cursor.unpack_array("i", count)]


def _check_counts(layer_count: int, blob_count: int) -> None:
    if not (0 < layer_count <= _MAX_COUNT and 0 < blob_count <= _MAX_COUNT):
        raise DamagedFileError(
            f"it states {layer_count} layers and {blob_count} blobs; "
            f"ncnn takes from 1 to {_MAX_COUNT:,} of each"
        )


def _quote(word: str) -> str:
    return repr(shorten(word, _LONGEST_WORD_SHOWN))
