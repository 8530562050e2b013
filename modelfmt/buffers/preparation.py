"""From a photo to a model's inputs, by the preprocessing that the model states."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modelfmt.buffers.elements import Array, integer_range, tensor_error
from modelfmt.buffers.layout import REPACK
from modelfmt.buffers.photos import (
    Frame,
    Photo,
    assumed,
    check_known,
    color_of,
    frame_of,
    load_photos,
    pixels,
    possible_frames,
)
from modelfmt.buffers.quantization import dequantize, is_quantized, quantize
from modelfmt.errors import SpecError, warn
from modelfmt.model import dtypes
from modelfmt.model.model import Model
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.vendors import registry

if TYPE_CHECKING:
    from PIL.Image import Image

_EXAMPLE = {"resize": "stretch", "mean": [127.5], "scale": [0.007843]}
_YUV_EXAMPLE = {"yuv_format": "YUV420SP", "yuv_matrix": "BT601", "yuv_range": "full"}


class PhotoInput(NamedTuple):
    tensors: Sequence[Tensor]
    """One input, or the two that are its Y and UV planes."""
    step: Preprocess

    def arrays(self, photos: Sequence[Image]) -> dict[str, Array]:
        first, *chroma = self.tensors
        if chroma:
            return _yuv_inputs(first, chroma[0], self.step, photos)
        return {first.name: _input(first, self.step, photos)}


def prepare(model: Model, image: Photo | Sequence[Photo]) -> dict[str, Array]:
    """Each image input by name, in its dtype and logical shape: ready for `to_device`.

    `image` is a path, a PIL image or an RGB array [height, width, channels]; or a list of those
    for a batch, which one photo fills by repetition. Inputs that take no image are left out.
    """
    if not (targets := photo_inputs(model)):
        raise SpecError("", _unknown_preprocessing(model))
    photos = load_photos(image)
    arrays: dict[str, Array] = {}
    for tensors, step in targets:
        batched = [_with_whole_batch(model, tensor) for tensor in tensors]
        arrays |= PhotoInput(batched, step).arrays(photos)
    for tensor in model.inputs:
        if tensor.name not in arrays and _looks_like_photo(tensor):
            warn(f"input {tensor.name!r} is left out, since its preprocessing is unknown")
    return {tensor.name: arrays[tensor.name] for tensor in model.inputs if tensor.name in arrays}


def real_input(tensor: Tensor, step: Preprocess, image: Photo | Sequence[Photo]) -> Array:
    """The photo as float32 in the tensor's shape, before any quantization.

    Mean and scale are applied unless they are compiled in.
    """
    frame, images = _images(tensor, step, load_photos(image))
    real = images.astype(np.float32) if step.compiled_in else _normalized(images, step)
    return frame.arranged(real)


def photo_inputs(model: Model) -> list[PhotoInput]:
    """Those whose preprocessing is known."""
    found = (PhotoInput(_tensors_of(model, n, step), step) for n, step in model.preprocess.items())
    return [target for target in found if target.tensors]


def likely_color(tensor: Tensor) -> str | None:
    """None for a shape that is no image's."""
    return next((c for c in ("RGB", "GRAY", "RGBA") if possible_frames(tensor, c)), None)


def example_spec(tensor: Tensor) -> str:
    """JSON that shows how to state an input's preprocessing."""
    name, _, plane = tensor.name.rpartition(".")
    if name and plane in ("y", "uv"):
        return json.dumps({"preprocess": {name: _YUV_EXAMPLE}})
    step = {"color": likely_color(tensor) or "RGB", **_EXAMPLE}
    return json.dumps({"preprocess": {tensor.name: step}})


def _tensors_of(model: Model, name: str, step: Preprocess) -> list[Tensor]:
    """The input that a step feeds, or its two planes, or none if it is no image."""
    known = {key for tensor in model.inputs for key in (tensor.name, tensor.alias)}
    planes = [f"{name}.y", f"{name}.uv"]
    if known.issuperset(planes):
        return [model.inputs[plane] for plane in planes]
    if name not in known:
        return []
    tensor = model.inputs[name]
    # Some compilers record a mean and a scale for every input, whatever it holds.
    is_image = step.color or step.resize or step.layout or possible_frames(tensor, None)
    return [tensor] if is_image else []


def _with_whole_batch(model: Model, tensor: Tensor) -> Tensor:
    """Release 1.0 described one sample of an RKNN input, and left the batch to `batch_num`."""
    batch, shape = model.info.get("batch_num"), tensor.shape or ()
    if not registry.traits(model.info.get("format")).lost_batch_in_release_1_0 or len(shape) != 4:
        return tensor
    if not isinstance(batch, int) or batch <= 1 or shape[0] != 1:
        return tensor
    warn(f"input {tensor.name!r} takes {batch} photos, but its shape is that of one; {REPACK}")
    return replace(tensor, shape=(batch, *shape[1:]), stride=None, upper_bound=None)


def _looks_like_photo(tensor: Tensor) -> bool:
    return len(tensor.shape or ()) == 4 and any(
        frame.length("C") == 3 for frame in possible_frames(tensor, None)
    )


def _unknown_preprocessing(model: Model) -> str:
    if not model.inputs:
        return f"model {model.name!r} states no inputs"
    images = [tensor for tensor in model.inputs if possible_frames(tensor, None)]
    lumas = [tensor for tensor in model.inputs if tensor.name.endswith(".y")]
    spec = example_spec((lumas or images or model.inputs)[0])
    return (
        f"the preprocessing of model {model.name!r} is unknown. Put the values that it was trained "
        f"with in a spec, such as {spec}, and run: modelfmt edit FILE --spec SPEC.json (for a "
        "vendor's file: modelfmt pack FILE --spec SPEC.json -o model.bin)"
    )


def _images(tensor: Tensor, step: Preprocess, photos: Sequence[Image]) -> tuple[Frame, Array]:
    if step.yuv_format not in (None, "YUV400"):  # which is grey
        planes = f"'{tensor.name}.y' and '{tensor.name}.uv'"
        raise tensor_error(tensor, f"expected {step.yuv_format} to go in as two inputs, {planes}")
    frame = frame_of(tensor, step.color, step.layout)
    return frame, pixels(frame, step, color_of(frame, step), photos)


def _input(tensor: Tensor, step: Preprocess, photos: Sequence[Image]) -> Array:
    frame, images = _images(tensor, step, photos)
    if not _host_normalizes(tensor, step):
        return _as_pixels(tensor, frame.arranged(images))
    real = frame.arranged(_normalized(images, step))
    is_plain_integer = dtypes.is_integer(tensor.dtype) and not is_quantized(tensor)
    if is_plain_integer and all(n.is_integer() for n in (*(step.mean or ()), *(step.scale or ()))):
        real = real.astype(np.int64)  # such as pixel - 128, which needs no scale
    return quantize(tensor, real)


def _host_normalizes(tensor: Tensor, step: Preprocess) -> bool:
    if not (step.mean or step.scale):
        return False
    if not step.compiled_in:
        return True
    # RKNN's runtime applies mean and scale while it converts from UINT8 or float. A buffer that is
    # in the input's own signed type skips that step, and its quantization shows it: it describes
    # normalized values, where that of an input for pixels has steps of one or more.
    quant = tensor.quant
    if tensor.dtype == "UINT8" or quant is None or not is_quantized(tensor):
        return False
    return not (_holds_pixels(tensor) and (quant.scale or [0])[0] > 0.999)


def _normalized(images: Array, step: Preprocess) -> Array:
    # Repeated along a row, since numpy is slow where its inner loop is a few channels.
    channels, columns = images.shape[3], images.shape[2]
    mean, scale = (
        np.resize(np.array(values, np.float32), (columns, channels))
        for values in (step.mean or [0], step.scale or [1])
    )
    real: Array = images - mean
    real *= scale
    return real


def _holds_pixels(tensor: Tensor) -> bool:
    """Whether the tensor is quantized, with one scale, to a range that covers 0 to 255."""
    quant = tensor.quant
    if not dtypes.is_integer(tensor.dtype) or quant is None or len(quant.scale or ()) != 1:
        return False
    low, high = dequantize(tensor, integer_range(tensor.dtype or ""))
    return bool(low <= 0.5 and high >= 254.5)


def _as_pixels(tensor: Tensor, values: Array) -> Array:
    """Pixels of 0 to 255 in the tensor's dtype."""
    if tensor.dtype == "UINT8":
        return values
    if _holds_pixels(tensor):
        return quantize(tensor, values)
    if tensor.dtype == "INT8":
        warn(
            f"input {tensor.name!r} is INT8, and its mean, scale or quantization is unknown; "
            "taking pixel - 128"
        )
        return (values ^ 0x80).view(np.int8)
    if is_quantized(tensor):
        remedy = 'state "mean" and "scale" in its preprocessing'
        raise tensor_error(tensor, f"its quantization cannot hold pixels of 0 to 255; {remedy}")
    return quantize(tensor, values)


def _yuv_inputs(
    luma: Tensor, chroma: Tensor, step: Preprocess, photos: Sequence[Image]
) -> dict[str, Array]:
    check_known(luma, "color", step.color, tuple(CHANNELS))
    check_known(luma, "yuv_format", step.yuv_format, tuple(SUBSAMPLING))
    check_known(luma, "yuv_matrix", step.yuv_matrix, tuple(MATRICES))
    check_known(luma, "yuv_range", step.yuv_range, tuple(RANGES))
    if step.compiled_in is False and (step.mean or step.scale):
        raise tensor_error(
            luma, "a mean and a scale that are not compiled in cannot be applied to YUV"
        )
    yuv_format = step.yuv_format or assumed(luma, "yuv_format", "YUV420SP")
    rows, columns = SUBSAMPLING[yuv_format]
    frame = frame_of(luma, "GRAY", None)
    # The program turns YUV into its own channel order, which only `pad_value` follows here.
    is_bgr = step.color == "BGR"
    images = pixels(frame, step, "BGR" if is_bgr else "RGB", photos, multiple=columns)
    if images.shape[1] % rows or images.shape[2] % columns:
        raise tensor_error(luma, f"{yuv_format} needs even sizes, found {list(images.shape[1:3])}")
    y, uv = yuv_planes(
        images[..., ::-1] if is_bgr else images,
        yuv_format,
        step.yuv_matrix or assumed(luma, "yuv_matrix", "BT601"),
        step.yuv_range or assumed(luma, "yuv_range", "full"),
    )
    return {
        luma.name: _as_pixels(luma, frame.arranged(y)),
        chroma.name: _as_pixels(chroma, _interleaved_plane(chroma, uv)),
    }


def _interleaved_plane(tensor: Tensor, uv: Array) -> Array:
    """U and V are a last dimension of two, or else alternate along a row."""
    if tensor.shape is None or tensor.shape[-1:] == (2,):
        return Frame(tensor, "HWC" if len(tensor.shape or ()) == 3 else "NHWC").arranged(uv)
    return frame_of(tensor, "GRAY", None).arranged(uv.reshape(*uv.shape[:2], -1, 1))


# The rows and columns of pixels that share one U and V.
SUBSAMPLING = {"YUV420SP": (2, 2), "YUV422SP": (1, 2), "YUV444SP": (1, 1)}
# The shares of red and of blue in Y.
MATRICES = {"BT601": (0.299, 0.114), "BT709": (0.2126, 0.0722)}
# Black's Y, and the spans of Y and of U and V.
RANGES = {"full": (0, 255, 255), "limited": (16, 219, 224)}


def yuv_planes(rgb: Array, yuv_format: str, matrix: str, yuv_range: str) -> tuple[Array, Array]:
    """From NHWC pixels, uint8 NHWC planes of one channel and of two, U first."""
    red, blue = MATRICES[matrix]
    black, luma_span, chroma_span = RANGES[yuv_range]
    rows, columns = SUBSAMPLING[yuv_format]
    luma = np.array([red, 1 - red - blue, blue])
    chroma = np.stack([([0, 0, 1] - luma) / (1 - blue), ([1, 0, 0] - luma) / (1 - red)], axis=1) / 2
    real = rgb.astype(np.float32)
    sums = sum(real[:, i::rows, j::columns] for i in range(rows) for j in range(columns))
    y = real @ (luma * luma_span / 255).astype(np.float32) + black
    uv = sums @ (chroma * chroma_span / 255 / (rows * columns)).astype(np.float32) + 128
    return _rounded(y)[..., None], _rounded(uv)


def _rounded(plane: Array) -> Array:
    rounded: Array = np.rint(plane).clip(0, 255)
    return rounded.astype(np.uint8)
