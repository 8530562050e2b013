"""MNN's quantizer, which aborts on whatever it dislikes. It is imported only in the child.

`_tools` is the wheel's native module. `MNN.tools` wraps it, installs packages and uploads usage
data, so it is never imported.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import _tools
import numpy as np

from modelfmt.model.names import check_file_name
from modelfmt.runtime.engines.calibration import FEATURE_METHOD, SKIPPED_OPS, Method, Samples
from modelfmt.vendors.mnn.schema import Net
from modelfmt.wire.flatbuffer import FlatBuffer


def quantize(source: str, target: str, samples: Samples, method: Method) -> Method:
    """Write the quantized `source` to `target`, and return the method with the options it used."""
    frame, preprocess = samples.frame, samples.preprocess
    shape = [1 if axis == "N" else frame.length(axis) for axis in frame.axes]
    inputs = [{"name": frame.tensor.name, "shape": shape}]
    net = FlatBuffer(Path(source).read_bytes()).root(Net)
    config: dict[str, Any] = {
        **method.options,
        FEATURE_METHOD: method.name,
        SKIPPED_OPS: method.skipped_operators([operator.name or "" for operator in net.ops]),
        "format": preprocess.color,
        "mean": preprocess.mean,
        "normal": preprocess.scale,
        "height": frame.length("H"),
        "width": frame.length("W"),
        "inputs": inputs,
        "path": str(samples.files[0].parent),
    }
    if not _can_read_photos(samples, method):
        if method.options.get("batch_size", 1) > 1:  # From text, it fills one item of each batch.
            del config["batch_size"]
            method = method.without("batch_size")
        if method.name == "ADMM":  # It uses only the last photo, so put the most detailed there.
            samples = samples._replace(files=samples.files[::-1])
        config |= {"input_type": "sequence", "path": _write_as_text(samples, inputs)}
    Path("config.json").write_text(json.dumps(config))
    _tools.mnnquant(["quantized.out", source, target, "config.json"])
    if not Path(target).exists():  # MNN prints its errors, and raises none.
        raise RuntimeError("it wrote no model")
    return method


def _can_read_photos(samples: Samples, method: Method) -> bool:
    """Return whether MNN's own reader of photos would fill this input correctly.

    It assumes that an input's format gives its layout. ADMM also overruns an unpadded NCHW input,
    and EMA overruns an input whose batch is more than one.
    """
    frame = samples.frame
    if frame.length("N") > 1:
        return False
    if frame.tensor.format == "FMT_NCHW":
        return frame.axes == "NCHW" and method.name != "ADMM"
    return frame.tensor.format != "FMT_ND"


def _write_as_text(samples: Samples, inputs: list[dict[str, Any]]) -> str:
    """Write a folder for each photo, with its values in a text file. Return the parent folder."""
    name = f"{samples.frame.tensor.name}.txt"
    check_file_name(name)
    for file in samples.files:
        Path("values", file.stem, name).parent.mkdir(parents=True)
    # MNN takes the folders in the order in which the system lists them.
    for folder, array in zip(Path("values").iterdir(), samples.arrays(), strict=True):
        (folder / "input.json").write_text(json.dumps({"inputs": inputs}))
        np.savetxt(folder / name, array.ravel()[: np.prod(inputs[0]["shape"])], fmt="%.9g")
    return "values"
