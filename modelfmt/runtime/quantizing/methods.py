"""What each engine's quantizer makes of a config's options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.errors import SpecError, in_file, unknown_name, warn
from modelfmt.runtime.quantizing.config import (
    CLAMP_VALUES,
    FEATURE_METHOD,
    SKIPPED_OPS,
    WEIGHT_METHOD,
    Config,
)

_ONNX_METHODS = {None: "MinMax", "KL": "Entropy", "EMA": "MovingAverage"}
# What a quantizer does where it takes no notice of the option, in MNN's words.
_USUAL_VALUES = {
    WEIGHT_METHOD: "MAX_ABS",
    "weight_clamp_value": 127,
    "feature_clamp_value": 127,
    "quant_bits": 8,
    "winogradOpt": False,
}
_ONLY_FOR_EMA = ("batch_size", "winogradOpt")
_NOT_FOR_EMA = (WEIGHT_METHOD, *CLAMP_VALUES)


class Method(NamedTuple):
    name: str
    """The engine's own word for how it finds the ranges of activations."""
    options: Mapping[str, Any]

    def skipped(self, operators: Sequence[str]) -> Sequence[str]:
        """The operators to leave in float. Both engines would pass over a misspelt one."""
        names: Sequence[str] = self.options.get(SKIPPED_OPS, ())
        for name in names:
            if name not in operators:
                raise unknown_name(f"operator for {SKIPPED_OPS}", name, filter(None, operators))
        return names

    def without(self, *keys: str) -> Method:
        return self._replace(options={k: v for k, v in self.options.items() if k not in keys})

    def mnn_batch(self, photos: int) -> int:
        """The batch at which MNN runs the model, whichever batch the model states."""
        return photos if self.name == "ADMM" else min(self.options.get("batch_size", 1), photos)


def for_mnn(config: Config) -> Method:
    options = {WEIGHT_METHOD: "MAX_ABS", **config.options}
    name = options.pop(FEATURE_METHOD, "KL")
    if (bits := options.get("quant_bits", 8)) != 8:
        with in_file(config.file):
            raise SpecError(
                "quant_bits",
                f"expected 8, found {bits}: with fewer bits, MNN's quantizer writes a model that "
                "computes wrong values. To narrow the weights, set weight_clamp_value instead",
            )
    if name == "ADMM":
        warn(f"{config.file}: MNN's ADMM takes its ranges from only some of the photos")
    return for_mnn_method(Method(name, options), config)


def for_mnn_method(method: Method, config: Config) -> Method:
    """The method without the options of which it takes no notice."""
    unused = _NOT_FOR_EMA if method.name == "EMA" else _ONLY_FOR_EMA
    return _ignoring(method, unused, f"the method {method.name}", config)


def for_onnx(config: Config) -> Method:
    asked = config.options.get(FEATURE_METHOD)
    method = Method(_ONNX_METHODS.get(asked, _ONNX_METHODS[None]), config.options)
    if asked in _ONNX_METHODS:
        method = method.without(FEATURE_METHOD)
    unused = [key for key in method.options if key != SKIPPED_OPS]
    return _ignoring(method, unused, "onnxruntime", config)


def _ignoring(method: Method, keys: Sequence[str], subject: str, config: Config) -> Method:
    for key, value in method.options.items():
        if key in keys and value != _USUAL_VALUES.get(key):
            warn(f"{config.file}: {key} {value} does not apply to {subject}, and is ignored")
    return method.without(*keys)
