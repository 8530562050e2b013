"""What an IR records after its graph: its converter, the options, preprocessing and labels.

There are two kinds of preprocessing, under the same keys. What is among the converter's options is
already part of the graph. What is under `model_info` is left to the host, and follows the
conventions of OpenVINO's Model API.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from modelfmt.model.contents import Repairs
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.tensor import Tensor

MAX_CHANNELS = 1024  # of a mean or a scale, which a report may repeat for every input
_RESIZES = {
    "crop": "center_crop",
    "fit_to_window": "letterbox_top_left",
    "fit_to_window_letterbox": "letterbox",
    "standard": "stretch",
}
# A path of the builder's machine. Model Optimizer writes DIR in place of its folders.
_PATH = r"""(?<![^\s'"\[(,=])(?:DIR\b|[A-Za-z]:[/\\]|~?/[^\s/]+/|\\\\\w)"""
# One input's values in an option such as `left[1,2,3],right[4,5,6]`. The name may be missing.
_NAMED_VALUES = r"([^][(),]*+)[\[(]([^][()]*+)[\])]|[^][(),]++"


class Metadata:
    """The tree of text under `<rt_info>`, or under the `<meta_data>` of older files."""

    def __init__(self, root: Element) -> None:
        sections = (*root.findall("meta_data"), *root.findall("rt_info"))
        tree = {key: value for section in sections for key, value in _tree(section).items()}
        self._options = _pop_group(tree, "cli_parameters")
        self._options |= _pop_group(tree, "conversion_parameters")
        self._nncf = _pop_group(tree, "nncf")
        self._model_info = _pop_group(tree, "model_info")
        self._labels = _pop_text(self._model_info, "labels").split()
        self._optimizer_version = _pop_text(tree, "MO_version")
        self._runtime_version = _pop_text(tree, "Runtime_version")
        self._saving_version = _pop_text(tree, "OpenVINO Runtime")
        tree.pop("optimization", None)  # the whole configuration of an old quantizer, with paths
        self._rest = {**tree, "model_info": self._model_info} if self._model_info else tree

    def info(self) -> dict[str, Any]:
        version = self._optimizer_version or self._runtime_version or self._saving_version
        producer = "Model Optimizer" if self._optimizer_version else "OpenVINO"
        info = {
            "producer": version and producer,
            "version": version if re.search("[0-9]", version) else None,  # or "unknown version"
            "source_model": re.split(r"[/\\]", _text(self._options, "input_model"))[-1],
            "labels": self._labels,
            "metadata": self._rest,
        }
        return {key: value for key, value in info.items() if value}

    def build_options(self) -> dict[str, Any]:
        """Return the converter's options, with those of the NNCF compressor under `nncf`."""
        return _as_options({**self._options, "nncf": self._nncf})

    def preprocess(self, inputs: Sequence[Tensor], repairs: Repairs) -> dict[str, Preprocess]:
        """Return each input's preprocessing. If it has both kinds, `model_info` wins."""
        try:
            steps = _converter_steps(self._options, inputs)
            if step := _host_step(self._model_info):
                steps |= {tensor.name: step for tensor in inputs if len(tensor.shape or ()) == 4}
        except (ValueError, ZeroDivisionError):
            repairs.add("its values cannot be used, so it is left out", "preprocess")
            return {}
        return steps


def _tree(element: Element) -> dict[str, Any]:
    """Return the entries, each written as `<KEY value=...>` or as `<info name=KEY value=...>`."""
    tree: dict[str, Any] = {}
    for child in element:
        key, value = child.get("name", child.tag), child.get("value")
        tree[key] = _tree(child) if value is None else value
    return tree


def _pop_group(tree: dict[str, Any], key: str) -> dict[str, Any]:
    return tree.pop(key) if isinstance(tree.get(key), dict) else {}


def _pop_text(tree: dict[str, Any], key: str) -> str:
    return tree.pop(key) if isinstance(tree.get(key), str) else ""


def _text(tree: Mapping[str, Any], key: str) -> str:
    return value if isinstance(value := tree.get(key), str) else ""


def _is_set(tree: Mapping[str, Any], key: str) -> bool:
    return _text(tree, key).lower() in ("true", "yes")


def _as_options(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turn text into booleans and integers where it spells one. Drop paths and empty groups."""
    options: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            if group := _as_options(value):
                options[key] = group
        elif value in ("True", "False"):
            options[key] = value == "True"
        elif re.fullmatch("-?[1-9][0-9]{0,17}", value):
            options[key] = int(value)
        elif not re.search(_PATH, value):
            options[key] = value
    return options


def _converter_steps(options: Mapping[str, Any], inputs: Sequence[Tensor]) -> dict[str, Preprocess]:
    """Return what Model Optimizer has built into the graph.

    The color stays unknown. `reverse_input_channels` only reverses the source model's order of
    channels, and no file states that order.
    """
    means = _values_by_input(_text(options, "mean_values"), inputs)
    divisors = _values_by_input(_text(options, "scale_values"), inputs)
    common_divisor = _numbers(_text(options, "scale"))
    steps = {}
    for tensor in inputs:
        mean, scale = means.get(tensor.name), _inverse(divisors.get(tensor.name, common_divisor))
        if mean or scale:
            steps[tensor.name] = Preprocess(mean=mean, scale=scale, compiled_in=True)
    return steps


def _values_by_input(option: str, inputs: Sequence[Tensor]) -> dict[str, list[float]]:
    """Parse an option with a list for each input. Lists without names follow the inputs' order."""
    lists = [(name.strip(), values) for name, values in re.findall(_NAMED_VALUES, option) if values]
    if len(lists) == len(inputs) and not any(name for name, _ in lists):
        lists = [(tensor.name, values) for tensor, (_, values) in zip(inputs, lists, strict=True)]
    by_name = {name: _numbers(values) for name, values in lists}
    by_input = {}
    for tensor in inputs:
        # TensorFlow's input `x` has the tensor `x:0`.
        for name in (tensor.name, tensor.alias, tensor.name.removesuffix(":0")):
            if name in by_name:
                by_input[tensor.name] = by_name[name]
                break
    return by_input


def _host_step(model_info: Mapping[str, Any]) -> Preprocess | None:
    """Return what the Model API does to an image, which it takes as BGR."""
    mean = _numbers(_text(model_info, "mean_values")) or None
    scale = _inverse(_numbers(_text(model_info, "scale_values")))
    resize = _RESIZES.get(_text(model_info, "resize_type"))
    is_reversed = _is_set(model_info, "reverse_input_channels")
    if not (mean or scale or resize or is_reversed):
        return None
    if _is_set(model_info, "embedded_processing"):  # It has since been added to the graph.
        color = "BGR" if is_reversed else None
        return Preprocess(color=color, mean=mean, scale=scale, compiled_in=True)
    is_padded = resize in ("letterbox", "letterbox_top_left")
    pad_value = _numbers(_text(model_info, "pad_value")) if is_padded else []
    return Preprocess(
        # A flag that is off does not mean BGR: some tools leave it off and pass RGB images.
        color="RGB" if is_reversed else None,
        mean=mean,
        scale=scale,
        compiled_in=False,
        resize=resize,
        pad_value=pad_value or None,
    )


def _numbers(listed: str) -> list[float]:
    """Parse numbers that spaces or commas separate. Raise `ValueError` for anything else."""
    words = re.findall(r"[^\s,()[\]]+", listed)
    if len(words) > MAX_CHANNELS:
        raise ValueError("too many numbers")
    return [float(word) for word in words if word != "None"]


def _inverse(divisors: Sequence[float]) -> list[float] | None:
    return [1 / divisor for divisor in divisors] or None
