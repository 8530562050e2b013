"""What the parent process knows about each engine and its quantizer, without importing them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from modelfmt.errors import SpecError, UnsupportedFileError, in_file, missing_extra, warn
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import calibration
from modelfmt.runtime.engines.calibration import Config, Method, Samples
from modelfmt.vendors import registry

# A quantizer that ignores one of these options behaves as if it had this value.
_IMPLIED_OPTIONS = {
    "weight_quantize_method": "MAX_ABS",
    "weight_clamp_value": 127,
    "feature_clamp_value": 127,
    "quant_bits": 8,
    "winogradOpt": False,
}


class Engine(NamedTuple):
    """An engine, with all that code outside this package needs to know about it.

    Attributes:
        format: The name of the format that it runs.
        name: Its name in reports.
        title: Its name in messages.
        extra: The extra that installs it. This is also the name of its module in this package.
        package: The top-level package that the extra installs.
        quantizer: Its quantizer, or None if it has none that we can call.
        quantized_by: If it has none, a clause that tells the user how its models are quantized.
        shapes_module: The module in this package that infers shapes, or None if it has none.
        ranking_module: The one that measures the error of each quantized layer, or None.
        can_disable_fusion: Whether it can run a graph without optimizing it.
        times_layers: Whether it can report the time of each layer.
        resizes_fixed_inputs: Whether it accepts a shape other than the one that a model states.
        threads_need_cpu: Whether a thread count applies only to its CPU backend.
    """

    format: str
    name: str
    title: str
    extra: str
    package: str
    quantizer: Quantizer | None = None
    quantized_by: str = ""
    shapes_module: str | None = None
    ranking_module: str | None = None
    can_disable_fusion: bool = False
    times_layers: bool = False
    resizes_fixed_inputs: bool = False
    threads_need_cpu: bool = False

    def not_installed(self) -> UnsupportedFileError:
        return missing_extra(self.extra, f"running it on {self.title}")


class Quantizer(ABC):
    """The parent's side of an engine's quantizer: what to ask of it, and how to read its log.

    Attributes:
        module: The module in this package whose `quantize` function the child calls.
        suffix: The suffix of the programs that it writes.
        reads_data_files: Whether it can quantize a program whose weights are in another file.
    """

    module: str
    suffix: str
    reads_data_files = True

    @abstractmethod
    def choose_method(self, config: Config, inputs: Sequence[Tensor]) -> Method:
        """Return the method that a config asks for, and warn of the options that do not apply."""

    def batch_size(self, method: Method, samples: Samples) -> int:
        """Return how many samples it calibrates on at once, regardless of the model's own batch."""
        return 1

    def find_failure(self, log: str, samples: Samples, method: Method) -> str | None:
        """If its log shows a failure, return the rest of a message that begins with its name."""
        return None

    def method_used(self, reported: Method, log: str, config: Config, file: str) -> Method:
        """Return the method that it really used on `file`, and warn of a change to the plan."""
        return reported


class _OnnxQuantizer(Quantizer):
    module, suffix = "onnx_quantizer", ".onnx"

    def choose_method(self, config: Config, inputs: Sequence[Tensor]) -> Method:
        equivalents = {"KL": "Entropy", "EMA": "MovingAverage"}
        method = Method("MinMax", config.options)
        if name := equivalents.get(config.options.get(calibration.FEATURE_METHOD, "")):
            method = Method(name, config.options).without(calibration.FEATURE_METHOD)
        unused = method.options.keys() - {calibration.SKIPPED_OPS}
        return _drop_options(method, unused, "onnxruntime", config)


class _MnnQuantizer(Quantizer):
    module, suffix = "mnn_quantizer", ".mnn"
    reads_data_files = False

    def choose_method(self, config: Config, inputs: Sequence[Tensor]) -> Method:
        options = {"weight_quantize_method": "MAX_ABS", **config.options}
        name = options.pop(calibration.FEATURE_METHOD, "EMA" if config.array_files else "KL")
        if name == "KL" and config.array_files:
            self._require_plain_floats(inputs, config)
        if (bits := options.get("quant_bits", 8)) != 8:
            with in_file(config.file):
                raise SpecError(
                    "quant_bits",
                    f"expected 8, found {bits}: with fewer bits, MNN's quantizer writes a model "
                    "that computes wrong values. To narrow the weights, set weight_clamp_value "
                    "instead",
                )
        if name == "ADMM":
            samples = f"{config.sample_noun}s"
            warn(f"{config.file}: MNN's ADMM takes its ranges from only some of the {samples}")
        return self._drop_unused_options(Method(name, options), config)

    def batch_size(self, method: Method, samples: Samples) -> int:
        count = len(samples.files)
        if method.name == "ADMM":
            return count
        return min(int(method.options.get("batch_size", 1)), count) if samples.photo_input else 1

    def find_failure(self, log: str, samples: Samples, method: Method) -> str | None:
        # MNN goes on, and reports success, after it has failed to run the model.
        errors = r"Compute Shape Error|Reshape error|Broad cast error|code=\d+ in onForward"
        if not re.search(errors, log):
            return None
        if samples.photo_input is None:
            return "cannot quantize it"
        needed = max(samples.photo_input.frame.length("N"), 1)
        batch = 1 if needed > 1 else self.batch_size(method, samples)
        if batch == needed:
            return "cannot quantize it"
        return f"calibrates at batch {batch}, and this model needs {needed}"

    def method_used(self, reported: Method, log: str, config: Config, file: str) -> Method:
        if reported.name == "EMA":
            if "batch_size" in config.options and "batch_size" not in reported.options:
                problem = "MNN cannot batch this model's input"
                warn(f"{config.file}: {problem}, so batch_size is ignored")
        elif "use EMA quantize method instead" in log:
            warn(f"{file}: it has batch norms, so MNN took EMA in place of {reported.name}")
            return self._drop_unused_options(reported._replace(name="EMA"), config)
        return reported

    def _require_plain_floats(self, inputs: Sequence[Tensor], config: Config) -> None:
        """Refuse the inputs on which MNN's KL crashes when it is given arrays."""
        for tensor in inputs:
            is_plain = tensor.dtype == "FLOAT32" and tensor.format in ("FMT_NCHW", "FMT_ND")
            if not is_plain or -1 in (tensor.shape or ())[1:]:
                problem = (
                    "MNN's KL takes arrays only for FLOAT32 inputs of a fixed size in NCHW order, "
                    f"and {tensor.name!r} is not one; choose EMA"
                )
                with in_file(config.file):
                    raise SpecError(calibration.FEATURE_METHOD, problem)

    def _drop_unused_options(self, method: Method, config: Config) -> Method:
        unused = ["batch_size", "winogradOpt"]
        if method.name == "EMA":
            unused = ["weight_quantize_method", "feature_clamp_value", "weight_clamp_value"]
        return _drop_options(method, unused, f"the method {method.name}", config)


def _drop_options(method: Method, keys: Collection[str], subject: str, config: Config) -> Method:
    """Return the method without these options, and warn of each that would have mattered."""
    for key, value in method.options.items():
        if key in keys and value != _IMPLIED_OPTIONS.get(key):
            warn(f"{config.file}: {key} {value} does not apply to {subject}, and is ignored")
    return method.without(*keys)


ENGINES = (
    Engine(
        format="onnx",
        name="onnxruntime",
        title="onnxruntime",
        extra="onnx",
        package="onnxruntime",
        quantizer=_OnnxQuantizer(),
        shapes_module="onnx_shapes",
        ranking_module="onnx_layers",
        can_disable_fusion=True,
        times_layers=True,
    ),
    # An .ort file was optimized when it was written, so its fusion cannot be turned off.
    Engine(
        format="ort",
        name="onnxruntime",
        title="onnxruntime",
        extra="onnx",
        package="onnxruntime",
        times_layers=True,
        quantized_by="this one is an ORT file; quantize the ONNX model that it was converted from",
    ),
    Engine(
        format="tflite",
        name="litert",
        title="LiteRT",
        extra="litert",
        package="ai_edge_litert",
        quantized_by="this one is for LiteRT, whose converter does that",
    ),
    Engine(
        format="mnn",
        name="mnn",
        title="MNN",
        extra="mnn",
        package="MNN",
        quantizer=_MnnQuantizer(),
        shapes_module="mnn_shapes",
        times_layers=True,
        resizes_fixed_inputs=True,
        threads_need_cpu=True,
    ),
)
# The engines that can quantize, by the suffix of the programs that they write.
QUANTIZING_ENGINES = {engine.quantizer.suffix: engine for engine in ENGINES if engine.quantizer}


def list_formats(engines: Iterable[Engine], conjunction: str) -> str:
    """Return the formats of some engines for a message, as in "ONNX, TFLite or MNN"."""
    *others, last = (registry.by_name(engine.format).title for engine in engines)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
