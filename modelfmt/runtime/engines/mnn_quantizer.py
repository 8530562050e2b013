"""MNN's quantizer, which aborts on whatever it dislikes. It is imported only in the child.

`_tools` is the wheel's native module. `MNN.tools` wraps it, installs packages and uploads usage
data, so it is never imported.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import _tools
import numpy as np

from modelfmt.buffers.photos import Frame
from modelfmt.model.names import check_file_name
from modelfmt.runtime.engines.calibration import (
    FEATURE_METHOD,
    SKIPPED_OPS,
    Method,
    PhotoInput,
    Samples,
)
from modelfmt.vendors.mnn.schema import FRAMEWORKS, Net, nhwc_inputs
from modelfmt.wire.flatbuffer import FlatBuffer


def quantize(source: str, target: str, samples: Samples, method: Method) -> Method:
    """Write the quantized `source` to `target`, and return the method with the options it used."""
    net = FlatBuffer(Path(source).read_bytes()).root(Net)
    config: dict[str, Any] = {
        **method.options,
        FEATURE_METHOD: method.name,
        SKIPPED_OPS: method.skipped_operators([operator.name or "" for operator in net.ops]),
        "inputs": _describe_inputs({tensor.name: tensor.shape or () for tensor in samples.inputs}),
    }
    if photo_input := samples.photo_input:
        config |= _describe_photos(photo_input)
    if photo_input and _can_read_photos(photo_input.frame, method):
        config["path"] = str(samples.files[0].path.parent)
    else:
        if method.options.get("batch_size", 1) > 1:  # From text, it fills one item of each batch.
            del config["batch_size"]
            method = method.without("batch_size")
        if method.name == "ADMM":  # It uses only the last sample, so put the most detailed there.
            samples = samples._replace(files=samples.files[::-1])
        config |= {"input_type": "sequence", "path": _write_as_text(samples, net)}
    Path("config.json").write_text(json.dumps(config))
    _tools.mnnquant(["quantized.out", source, target, "config.json"])
    if not Path(target).exists():  # MNN prints its errors, and raises none.
        raise RuntimeError("it wrote no model")
    return method


def _describe_inputs(shapes: Mapping[str, Sequence[int]]) -> list[dict[str, Any]]:
    return [{"name": name, "shape": list(shape)} for name, shape in shapes.items()]


def _describe_photos(photo_input: PhotoInput) -> dict[str, Any]:
    """Return the entries of MNN's config that concern photos, which it takes one at a time."""
    frame, preprocess = photo_input
    shape = [1 if axis == "N" else frame.length(axis) for axis in frame.axes]
    return {
        "format": preprocess.color,
        "mean": preprocess.mean,
        "normal": preprocess.scale,
        "height": frame.length("H"),
        "width": frame.length("W"),
        "inputs": _describe_inputs({frame.tensor.name: shape}),
    }


def _can_read_photos(frame: Frame, method: Method) -> bool:
    """Return whether MNN's own reader of photos would fill this input correctly.

    It assumes that an input's format gives its layout. ADMM also overruns an unpadded NCHW input,
    and EMA overruns an input whose batch is more than one.
    """
    if frame.length("N") > 1:
        return False
    if frame.tensor.format == "FMT_NCHW":
        return frame.axes == "NCHW" and method.name != "ADMM"
    return frame.tensor.format != "FMT_ND"


def _write_as_text(samples: Samples, net: Net) -> str:
    """Write a folder for each sample, with a text file for each input. Return the parent folder."""
    # MNN reads every input in its framework's usual layout, and then converts it to its own.
    reads_nhwc = FRAMEWORKS.get(net.source_type or 0) in ("tensorflow", "tflite")
    nhwc_names = nhwc_inputs(net)
    for file in samples.files:
        Path("values", file.path.stem).mkdir(parents=True)
    # MNN takes the folders in the order in which the system lists them.
    for folder, feed in zip(Path("values").iterdir(), samples.feeds(), strict=True):
        if samples.photo_input:  # Its batch holds copies of one photo.
            items = [slice(1 if axis == "N" else None) for axis in samples.photo_input.frame.axes]
            feed = {name: array[*items] for name, array in feed.items()}
        for name, array in feed.items():
            if array.ndim > 2 and reads_nhwc != (name in nhwc_names):
                feed[name] = np.moveaxis(array, 1, -1) if reads_nhwc else np.moveaxis(array, -1, 1)
        inputs = _describe_inputs({name: array.shape for name, array in feed.items()})
        (folder / "input.json").write_text(json.dumps({"inputs": inputs}))
        for name, array in feed.items():
            check_file_name(f"{name}.txt")
            (folder / f"{name}.txt").parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(folder / f"{name}.txt", array.ravel(), fmt="%.9g")
    return "values"
