"""The steps of a quantization: check, calibrate, compare, and write if it is good enough."""

from __future__ import annotations

import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from modelfmt.errors import ModelError, UnsupportedFileError, UsageError, in_file, warn
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Meter, Progress
from modelfmt.model.measurements import Calibration
from modelfmt.runtime.benching.samples import input_shapes, sample_inputs
from modelfmt.runtime.engines.process import EngineError, EngineProcess, start_engine
from modelfmt.runtime.engines.session import Settings
from modelfmt.runtime.program import Runnable, open_runnable
from modelfmt.runtime.quantizing import methods
from modelfmt.runtime.quantizing.config import Config, read_config
from modelfmt.runtime.quantizing.destination import check_destination, write_destination
from modelfmt.runtime.quantizing.fitting import Fit, cannot_resize, fit_input, warn_of_resize
from modelfmt.runtime.quantizing.methods import Method
from modelfmt.runtime.quantizing.photos import (
    Samples,
    find_photos,
    fitted_samples,
    split,
    write_fitted,
)
from modelfmt.runtime.quantizing.similarity import Cosine

_METHODS = {"mnn": methods.for_mnn, "onnx": methods.for_onnx}
_MNN_SWITCHED_METHOD = "use EMA quantize method instead"
_MNN_COULD_NOT_RUN = re.compile(
    r"Compute Shape Error|Reshape error|Broad cast error|code=\d+ in onForward"
)
_POOR_COSINE = 0.9


@dataclass(frozen=True, kw_only=True)
class Quantization:
    source: str
    destination: str
    engine: str
    engine_version: str
    method: str
    sample_count: int
    held_out_count: int
    size_before: int
    size_after: int
    """Of the program, without a container's metadata."""
    cosine: Mapping[str, float | None]
    min_cosine: float | None

    @property
    def failures(self) -> list[str]:
        """The outputs that do not pass the gate. One that could not be compared does not."""
        least = self.min_cosine
        if least is None:
            return []
        return [name for name, cosine in self.cosine.items() if cosine is None or cosine < least]

    def to_json(self) -> dict[str, Any]:
        ratio = self.size_before / self.size_after
        return {
            "ok": not self.failures,
            **vars(self),
            "cosine": {**self.cosine},
            "size_ratio": ratio,
        }


def quantize(
    source: str,
    destination: str,
    config_file: str,
    *,
    model: str | None = None,
    min_cosine: float | None = None,
    progress: Progress | None = None,
) -> Quantization:
    """`destination` is written only where no output's cosine is below `min_cosine`."""
    if min_cosine is not None and not -1 <= min_cosine <= 1:
        raise UsageError(f"--min-cosine takes a number from -1 to 1, not {min_cosine}")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(source))
        name = store.choose(model)
        original = cleanup.enter_context(open_runnable(store, name))
        _require_float(original)
        config = read_config(config_file)
        photos = find_photos(config.folder)
        inputs = [source, *store.local_paths(), config_file, *photos]
        check_destination(destination, original, inputs)
        fit, method = fit_input(original, config), _METHODS[original.format](config)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="modelfmt-")))
        chosen = split(photos, config.photo_limit)
        meter = Meter(2 * sum(map(len, chosen)), progress)
        samples = _fitted(chosen.calibration, fit, folder / "calibration", meter)
        held_out = _fitted(chosen.held_out, fit, folder / "held-out", meter)

        reference = cleanup.enter_context(start_engine(original))
        version = reference.load(Settings())
        _try_size(reference, held_out, fit, config)
        stem = PurePosixPath(next(iter(store.files(name)))).stem
        program = folder / f"{stem}_int8.{original.format}"
        samples = _in_whole_batches(samples, method, config)
        method, remarks = _calibrate(original, program, samples, method, config)
        meter.advance(len(samples.files))
        quantized = _open_result(program, original, remarks, cleanup)
        cosine = _compare(reference, quantized, held_out, meter)

        result = Quantization(
            source=original.file,
            destination=destination,
            engine=original.engine.name,
            engine_version=version,
            method=method.name,
            sample_count=len(samples.files),
            held_out_count=len(held_out.files),
            size_before=original.size,
            size_after=quantized.size,
            cosine=cosine,
            min_cosine=min_cosine,
        )
        if min_cosine is None:
            _warn_of_poor_outputs(cosine, original.file)
        if not result.failures:
            record = _record(result, method)
            write_destination(destination, quantized, (store, original), fit.preprocess, record)
    return result


def _require_float(runnable: Runnable) -> None:
    with in_file(runnable.file):
        if runnable.format not in _METHODS:
            raise UnsupportedFileError(
                f"only ONNX and MNN models can be quantized, and this one is for "
                f"{runnable.engine.title}, whose converter does that"
            )
        with open_store(runnable.path) as program:
            weights = program.weights(program.names[0])
            has_data_file = len(program.files()) > 1
        if any(name not in weights for name in runnable.own.quant_info):
            raise UnsupportedFileError("it is quantized already; give the float model")
        if has_data_file and runnable.format == "mnn":
            raise UnsupportedFileError(
                "MNN's quantizer reads no weights from a data file; convert the model without one"
            )


def _fitted(photos: Sequence[Path], fit: Fit, folder: Path, meter: Meter) -> Samples:
    """The photos at the model's size, in an order that their names do not change.

    The most detailed come first, since MNN's moving average stays close to its first batch.
    """
    folder.mkdir()
    files = []
    for index, photo in enumerate(photos):
        files.append(write_fitted(photo, fit.frame, fit.preprocess, folder / f"new{index}.png"))
        meter.advance(1)
    files.sort(key=lambda file: (-file.stat().st_size, zlib.crc32(file.read_bytes())))
    files = [file.rename(folder / f"{index:08}.png") for index, file in enumerate(files)]
    return fitted_samples(fit.frame, fit.preprocess, files)


def _in_whole_batches(samples: Samples, method: Method, config: Config) -> Samples:
    """MNN would drop a last, partial batch in silence, and our count would be wrong."""
    files = samples.files
    if spare := len(files) % method.mnn_batch(len(files)):
        warn(f"{config.file}: batch_size leaves {spare} of the {len(files)} photos unused")
        for file in files[-spare:]:
            file.unlink()
    return samples._replace(files=files[: len(files) - spare])


def _try_size(reference: EngineProcess, samples: Samples, fit: Fit, config: Config) -> None:
    """The float model must run, or the quantizer would crash on it, or calibrate on nothing."""
    try:
        reference.run([next(samples.arrays())])
    except EngineError as error:
        if fit.resized is None:
            raise
        _run_at_own_size(reference.runnable)  # if this fails too, the size is not to blame
        with in_file(config.file):
            raise cannot_resize(reference.runnable, fit.resized, error.cause) from error
    if fit.resized:
        warn_of_resize(config, fit.resized)


def _run_at_own_size(runnable: Runnable) -> None:
    shapes, _ = input_shapes(runnable.model, {})
    with start_engine(runnable) as process:
        process.load(Settings())
        process.run(sample_inputs(runnable.model, shapes))


def _calibrate(
    original: Runnable, program: Path, samples: Samples, method: Method, config: Config
) -> tuple[Method, str]:
    """Returns the method that the engine really used, and anything unusual that it printed."""
    with start_engine(original) as process, in_file(original.file):
        module = f"{__package__}.{original.format}"
        try:
            used: Method = process.quantize(module, original.path, str(program), samples, method)
        except EngineError:
            _require_calibrated(process, samples, method)
            raise
        _require_calibrated(process, samples, method)
        if "batch_size" in method.options and "batch_size" not in used.options:
            warn(f"{config.file}: MNN cannot batch this model's input, so batch_size is ignored")
        if used.name != "EMA" and _MNN_SWITCHED_METHOD in process.printed():
            warn(f"{original.file}: it has batch norms, so MNN took EMA in place of {used.name}")
            used = methods.for_mnn_method(used._replace(name="EMA"), config)
        return used, process.remarks()


def _require_calibrated(process: EngineProcess, samples: Samples, method: Method) -> None:
    """MNN goes on, and reports success, after it has failed to run the model."""
    if not _MNN_COULD_NOT_RUN.search(process.printed()):
        return
    needed = max(samples.frame.length("N"), 1)
    batch = 1 if needed > 1 else method.mnn_batch(len(samples.files))
    if batch == needed:
        raise process.error("cannot quantize it")
    raise process.error(f"calibrates at batch {batch}, and this model needs {needed}")


def _open_result(program: Path, original: Runnable, remarks: str, cleanup: ExitStack) -> Runnable:
    label = f"{original.file} (quantized)"
    try:
        with open_store(program) as store:
            quantized = cleanup.enter_context(open_runnable(store, store.names[0]))
    except ModelError as error:
        error.file = label
        raise
    if not quantized.model.quant_info:
        with in_file(original.file):
            said = f": {remarks}" if remarks else ", and gave no reason"
            raise UnsupportedFileError(f"{original.engine.title} quantized nothing in it{said}")
    return quantized._replace(file=label)


def _compare(
    reference: EngineProcess, quantized: Runnable, samples: Samples, meter: Meter
) -> dict[str, float | None]:
    cosines = {tensor.name: Cosine() for tensor in reference.runnable.model.outputs}
    names = [tensor.name for tensor in quantized.model.outputs]
    with start_engine(quantized) as process:
        process.load(Settings())
        for array in samples.arrays():
            found = dict(zip(names, process.run([array]), strict=True))
            for name, expected in zip(cosines, reference.run([array]), strict=True):
                cosines[name].add(expected, found.get(name))
            meter.advance(1)
    for name in (name for name, cosine in cosines.items() if cosine.value is None):
        warn(
            f"output {name!r} has no cosine: it is not finite, or its size differs from the float's"
        )
    return {name: cosine.value for name, cosine in cosines.items()}


def _warn_of_poor_outputs(cosines: Mapping[str, float | None], file: str) -> None:
    for name, cosine in cosines.items():
        if cosine is not None and cosine < _POOR_COSINE:
            warn(
                f"{file}: once quantized, output {name!r} has a cosine of only {cosine:.2f} to the "
                "float model's; --min-cosine keeps such a model from being written"
            )


def _record(result: Quantization, method: Method) -> Calibration:
    return Calibration(
        method=result.method,
        sample_count=result.sample_count,
        held_out_count=result.held_out_count,
        cosine={name: value for name, value in result.cosine.items() if value is not None},
        options={
            "engine": result.engine,
            "engine_version": result.engine_version,
            **method.options,
        },
    )
