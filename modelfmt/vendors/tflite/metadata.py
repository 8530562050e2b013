"""TFLite Metadata: what a model's author says of it, of its inputs and of its outputs.

It is a FlatBuffer of its own, in one of the model's buffers. Any part of it may be missing. Its
entries match the subgraphs, and their inputs and outputs, by position: an entry's name is only a
caption. The *associated files* that it names, such as labels, are in a ZIP that follows the model.

The interpreter never reads it, so a fault in it gives a warning and not an error. The schema ends
this module.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, SpecError
from modelfmt.model.contents import Repairs
from modelfmt.model.model import PREPROCESS_FROM
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.wire import flatbuffer as fb

NAME = "TFLITE_METADATA"
UNREADABLE = "metadata that cannot be read is left out"
_IDENTIFIER = b"M001"

Json = dict[str, Any]


class Metadata(NamedTuple):
    """What the metadata adds to one model's description."""

    info: Json
    preprocess: Mapping[str, Preprocess]


def describe(
    buffer: fb.FlatBuffer | None,
    subgraph: int,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    repairs: Repairs,
) -> Metadata:
    """Return what the metadata, if there is any, says of the model that starts at a subgraph."""
    if buffer is not None:
        try:
            return _describe(buffer, subgraph, inputs, outputs, repairs)
        except DamagedFileError:
            repairs.add(UNREADABLE, NAME)
    return Metadata({}, {})


def _describe(
    buffer: fb.FlatBuffer,
    subgraph: int,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    repairs: Repairs,
) -> Metadata:
    if buffer.take(buffer.start + 4, len(_IDENTIFIER)) != _IDENTIFIER:
        raise DamagedFileError("its metadata is of an unknown version")
    root = buffer.root(_Root)
    files = _files(root.files)
    input_entries: list[tuple[Tensor, _Entry]] = []
    output_entries: list[tuple[Tensor, _Entry]] = []
    if subgraph < len(root.subgraphs):
        graph = root.subgraphs[subgraph]
        input_entries = _paired("input", inputs, graph.inputs, repairs)
        output_entries = _paired("output", outputs, graph.outputs, repairs)
        files += _files(graph.files)
    for side, entries in (("input", input_entries), ("output", output_entries)):
        for tensor, entry in entries:
            files += [{**file, side: tensor.name} for file in _files(entry.files)]
    metadata = _stated(
        name=root.name,
        description=root.description,
        version=root.version,
        author=root.author,
        license=root.license,
        min_parser_version=root.min_parser_version,
        input={t.name: facts for t, entry in input_entries if (facts := _facts(entry))},
        output={t.name: facts for t, entry in output_entries if (facts := _facts(entry))},
        associated_files=files,
    )
    steps = {t.name: step for t, entry in input_entries if (step := _preprocess(t, entry, repairs))}
    info = {PREPROCESS_FROM: "metadata" if steps else None, "metadata": metadata or None}
    return Metadata(info, steps)


def _paired(
    side: str, tensors: Sequence[Tensor], entries: fb.Tables[_Entry], repairs: Repairs
) -> list[tuple[Tensor, _Entry]]:
    """Return each tensor with its entry. If their counts differ, no position can be trusted."""
    if len(entries) == len(tensors):
        return list(zip(tensors, entries, strict=True))
    if entries:
        counts = f"it describes {len(entries)} and the model has {len(tensors)}"
        repairs.add(f"what it says of the {side}s is left out, since {counts}", NAME)
    return []


def _stated(**facts: Any) -> Json:
    """Return the facts that are not empty. Writers store an empty text for what they lack."""
    return {key: value for key, value in facts.items() if value}


def _files(files: Iterable[_AssociatedFile]) -> list[Json]:
    return [
        _stated(name=name, type=_FILE_TYPES.get(file.type), locale=file.locale)
        for file in files
        if (name := file.name)
    ]


def _facts(entry: _Entry) -> Json:
    """Return what an application needs to know in order to fill a tensor or to read it."""
    facts: Json = {"name": entry.name, "description": entry.description}
    match entry.properties:
        case _Feature():
            facts["content"] = "feature"
        case _Image():
            facts["content"] = "image"
        case _Audio() as audio:
            facts.update(content="audio", sample_rate=audio.sample_rate, channels=audio.channels)
        case _BoundingBox() as box:
            facts.update(
                content="bounding_box",
                index=box.index,
                type=_BOX_TYPES.get(box.type),
                coordinate_type=_COORDINATE_TYPES.get(box.coordinate_type),
            )
    if (normalization := entry.normalization) and normalization.is_finite:
        facts.update(mean=normalization.mean, std=normalization.std)
    return _stated(**facts)


def _preprocess(tensor: Tensor, entry: _Entry, repairs: Repairs) -> Preprocess | None:
    """Return how a photo becomes this input, or None if the metadata does not say enough.

    Google's Task library gives a UINT8 input the pixels as they are, whatever its mean and its
    quantization say, and the two often disagree. It normalizes a float input, and refuses one that
    states no normalization. The library takes no INT8 input, so for that we follow the schema: the
    pixels are normalized and then quantized.
    """
    image, normalization = entry.properties, entry.normalization
    takes_pixels = tensor.dtype == "UINT8"
    if isinstance(image, _Image):
        color, size = _COLORS.get(image.color_space), _default_size(tensor, image)
    elif image is None and normalization:  # the library then takes it for an image too
        color = size = None
    else:
        return None
    if normalization:
        try:
            mean, scale = _mean_and_scale(normalization)
            return Preprocess(
                color=color, size=size, mean=mean, scale=scale, compiled_in=takes_pixels
            )
        except SpecError as error:
            repairs.add(f"the normalization in the metadata is left out: {error}", tensor.name)
    return Preprocess(color=color, size=size, compiled_in=True) if takes_pixels else None


def _mean_and_scale(normalization: _Normalization) -> tuple[Sequence[float], Sequence[float]]:
    mean, std = normalization.mean, normalization.std
    if not (mean and std and normalization.is_finite) or 0 in std:
        raise SpecError("", "expected a finite mean, and a finite std other than 0")
    return mean, [1 / each for each in std]


def _default_size(tensor: Tensor, image: _Image) -> tuple[int, int] | None:
    """Return the stated height and width, if the tensor's shape leaves them open."""
    size, is_open = image.default_size, tensor.shape is None or -1 in tensor.shape[1:]
    return (size.height, size.width) if is_open and size and size.height and size.width else None


# The schema: mediapipe/tasks/metadata/metadata_schema.fbs in github.com/google-ai-edge/mediapipe,
# at its version 1.5.0. A comment gives a table's name there, if ours differs.

_FILE_TYPES = {
    1: "DESCRIPTIONS", 2: "TENSOR_AXIS_LABELS", 3: "TENSOR_VALUE_LABELS",
    4: "TENSOR_AXIS_SCORE_CALIBRATION", 5: "VOCABULARY", 6: "SCANN_INDEX_FILE",
}  # fmt: skip
_COLORS = {1: "RGB", 2: "GRAY"}
_BOX_TYPES = {1: "BOUNDARIES", 2: "UPPER_LEFT", 3: "CENTER"}
_COORDINATE_TYPES = {0: "RATIO", 1: "PIXEL"}


class _AssociatedFile(fb.Table):
    name = fb.string(0)
    type = fb.u8(2)
    locale = fb.string(3)


class _Feature(fb.Table):
    """FeatureProperties, which has no fields."""


class _ImageSize(fb.Table):
    width = fb.u32(0)
    height = fb.u32(1)


class _Image(fb.Table):  # ImageProperties
    color_space = fb.u8(0)
    default_size = fb.table(1, _ImageSize)


class _BoundingBox(fb.Table):  # BoundingBoxProperties
    index = fb.vector(0, fb.u32)
    type = fb.u8(1)
    coordinate_type = fb.u8(2)


class _Audio(fb.Table):  # AudioProperties
    sample_rate = fb.u32(0)
    channels = fb.u32(1)


class _Content(fb.Table):
    properties = fb.union(0, {1: _Feature, 2: _Image, 3: _BoundingBox, 4: _Audio})


class _Normalization(fb.Table):  # NormalizationOptions
    mean = fb.vector(0, fb.f32)
    std = fb.vector(1, fb.f32)

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.mean + self.std))


class _ProcessUnit(fb.Table):
    options = fb.union(0, {1: _Normalization})


class _Entry(fb.Table):  # TensorMetadata
    name = fb.string(0)
    description = fb.string(1)
    content = fb.table(3, _Content)
    process_units = fb.tables(4, _ProcessUnit)
    files = fb.tables(6, _AssociatedFile)

    @property
    def properties(self) -> fb.Table | None:
        return content.properties if (content := self.content) else None

    @property
    def normalization(self) -> _Normalization | None:
        options = (unit.options for unit in self.process_units)
        return next((each for each in options if isinstance(each, _Normalization)), None)


class _Subgraph(fb.Table):  # SubGraphMetadata
    inputs = fb.tables(2, _Entry)
    outputs = fb.tables(3, _Entry)
    files = fb.tables(4, _AssociatedFile)


class _Root(fb.Table):  # ModelMetadata
    name = fb.string(0)
    description = fb.string(1)
    version = fb.string(2)
    subgraphs = fb.tables(3, _Subgraph)
    author = fb.string(4)
    license = fb.string(5)
    files = fb.tables(6, _AssociatedFile)
    min_parser_version = fb.string(7)
