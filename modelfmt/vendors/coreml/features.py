"""A Core ML model's features: its inputs, outputs and state, as an application sees them.

A feature is an array, an image, a number, a string, a sequence or a dictionary. An array or an
image is *flexible* if it may take any shape from a list, or any within a range.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, UnsupportedFileError, at_json_path, json_step
from modelfmt.limits import MAX_RANK
from modelfmt.model.preprocess import CHANNELS
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.vendors.coreml import schema

Shape = tuple[int, ...]

_SCALAR_DTYPES = {
    schema.FeatureType.int64: "INT64",
    schema.FeatureType.double: "FLOAT64",
    schema.FeatureType.string: "STRING",
}


class Feature(NamedTuple):
    tensor: Tensor
    details: dict[str, Any]
    """What a `Tensor` cannot say of it, for `info.features`."""
    color: str | None = None
    """The channels of an image."""
    lower_bound: Shape | None = None
    """The smallest shape that a flexible feature may take."""

    @property
    def is_array(self) -> bool:
        return "type" not in self.details


class Signature(NamedTuple):
    """The features of one function."""

    name: str
    inputs: Sequence[Feature]
    outputs: Sequence[Feature]
    state: Sequence[Feature]

    def features(self) -> list[Feature]:
        return [*self.inputs, *self.outputs, *self.state]

    def images(self) -> dict[str, Feature]:
        """Return the inputs that are images, by name."""
        return {feature.tensor.name: feature for feature in self.inputs if feature.color}


def read_signatures(description: schema.Description) -> list[Signature]:
    """Return each function's features, the default's first. Most models have only `main`."""
    signatures = [_signature(function.name, function) for function in description.functions]
    if len({signature.name for signature in signatures}) < len(signatures):
        raise DamagedFileError("two of its functions have the same name")
    default = description.default_function_name
    signatures.sort(key=lambda signature: signature.name != default)
    return signatures or [_signature("main", description)]


def read_shape(lengths: Iterable[int]) -> Shape:
    """Return a shape from the file, in which any negative length becomes -1."""
    shape = tuple(max(length, -1) for length in islice(lengths, MAX_RANK + 1))
    if len(shape) > MAX_RANK:
        raise UnsupportedFileError(f"a tensor has more than the limit of {MAX_RANK} dimensions")
    return shape


def with_stride(feature: Feature) -> Tensor:
    """Return a feature's tensor. Only an array has a stride: an image comes in a pixel buffer."""
    return with_packed_stride(feature.tensor) if feature.is_array else feature.tensor


def _signature(name: str, stored: schema.Description | schema.FunctionDescription) -> Signature:
    sides = (stored.input, stored.output, stored.state)
    return Signature(name, *([*map(_feature, side)] for side in sides))


def _feature(stored: schema.Feature) -> Feature:
    name, type_ = stored.name, stored.type
    with at_json_path(json_step(name)):
        if type_.has(schema.FeatureType.array):
            feature = _array(name, type_.array)
        elif type_.has(schema.FeatureType.state):
            feature = _array(name, type_.state.array)
        elif type_.has(schema.FeatureType.image):
            feature = _image(name, type_.image)
        elif type_.has(schema.FeatureType.sequence):
            tensor = Tensor(name=name, dtype=_scalar_dtype(type_.sequence), shape=[-1])
            feature = Feature(tensor, {"type": "sequence"})
        elif type_.has(schema.FeatureType.dictionary):
            feature = Feature(Tensor(name=name), {"type": "dictionary"})
        else:
            dtype = _scalar_dtype(type_)
            feature = Feature(Tensor(name=name, dtype=dtype, shape=() if dtype else None), {})
    if type_.is_optional:
        feature.details["optional"] = True
    return feature


def _scalar_dtype(type_: schema.FeatureType) -> str | None:
    return next((dtype for field, dtype in _SCALAR_DTYPES.items() if type_.has(field)), None)


def _array(name: str, array: schema.ArrayType) -> Feature:
    shapes = _Shapes(
        default=read_shape(array.shape),
        listed=[read_shape(shape.values) for shape in array.enumerated_shapes.shapes],
        ranges=[*map(_bounds, array.shape_range.size_ranges)],
    )
    return shapes.feature(name, schema.ARRAY_DTYPES.get(array.data_type))


def _image(name: str, image: schema.ImageType) -> Feature:
    """Describe an image by the shape that it has inside the model."""
    color = schema.COLOR_SPACES.get(image.color_space)
    channels = CHANNELS.get(color or "", -1)

    def shape_of(size: schema.ImageSize) -> Shape:
        return read_shape([1, channels, size.height or -1, size.width or -1])

    ranges = []
    if image.has(schema.ImageType.size_range):
        height, width = _bounds(image.size_range.height), _bounds(image.size_range.width)
        ranges = [(1, 1), (channels, channels), height, width]
    shapes = _Shapes(shape_of(image), [*map(shape_of, image.enumerated_sizes.sizes)], ranges)
    dtype = "FLOAT16" if image.color_space == schema.GRAYSCALE_FLOAT16 else "UINT8"
    array = shapes.feature(name, dtype, "FMT_NCHW")
    return array._replace(details={"type": "image", **array.details}, color=color)


def _bounds(size_range: schema.SizeRange) -> tuple[int, int]:
    return max(size_range.lower_bound, 0), max(size_range.upper_bound, -1)


class _Shapes(NamedTuple):
    """The shapes that a feature may take. An empty `default` is unknown, and not a scalar."""

    default: Shape
    listed: Sequence[Shape]
    ranges: Sequence[tuple[int, int]]
    """The least and the greatest length of each dimension, with -1 for no limit."""

    def feature(self, name: str, dtype: str | None, layout: str = "FMT_ND") -> Feature:
        """Return an array whose shape is -1 wherever it varies."""
        if not (self.listed or self.ranges):
            tensor = Tensor(name=name, dtype=dtype, shape=self.default or None, format=layout)
            return Feature(tensor, {})
        stated = {"default_shape": self.default, "shapes": self.listed}
        details = {key: value for key, value in stated.items() if value}
        if len(set(map(len, self.listed))) > 1:  # Even the rank varies.
            return Feature(Tensor(name=name, dtype=dtype), details)
        ranges = [(min(each), max(each)) for each in zip(*self.listed, strict=True)] or self.ranges
        shape = read_shape(least if least == most else -1 for least, most in ranges)
        lower, upper = zip(*ranges, strict=True) if -1 in shape else (None, None)
        tensor = Tensor(name=name, dtype=dtype, shape=shape, upper_bound=upper, format=layout)
        return Feature(tensor, details, lower_bound=lower)
