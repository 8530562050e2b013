"""`modelfmt quantize`: calibrate a float model to int8 with its engine's own quantizer.

All that can be checked without an engine is checked first. The photos are then brought to the
model's size, the quantizer runs in a child process, and the two models are compared on photos that
were held out. The result is written only if it is close enough to the float model.
"""

from __future__ import annotations

import errno
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from modelfmt.buffers.elements import Array, dtype_name, widened
from modelfmt.buffers.photos import MAX_PIXELS, Frame, frame_of, possible_frames
from modelfmt.errors import ModelError, SpecError, UnsupportedFileError, UsageError, in_file, warn
from modelfmt.loading.detection import open_store
from modelfmt.loading.labels import related_files
from modelfmt.loading.revision import INFERRED_FOR
from modelfmt.loading.store import Meter, Progress, Store
from modelfmt.model.measurements import Calibration
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.packing.pack import pack_parts
from modelfmt.packing.parts import Part
from modelfmt.packing.safeguards import require_replaceable
from modelfmt.report.sections import Json, to_json
from modelfmt.runtime.engines import Settings, calibration
from modelfmt.runtime.engines.calibration import Config, Method, Samples
from modelfmt.runtime.engines.catalog import QUANTIZING_ENGINES, Engine, Quantizer, list_formats
from modelfmt.runtime.engines.process import EngineError, EngineProcess, start_engine
from modelfmt.runtime.inference import Inference
from modelfmt.runtime.inputs import input_shapes, sample_inputs
from modelfmt.runtime.program import Runnable, open_runnable, write_files
from modelfmt.wire.atomic import atomic_write, descriptor_at
from modelfmt.wire.locations import first_same_file

_POOR_COSINE = 0.9


def quantize(
    source: str,
    destination: str,
    config_file: str,
    *,
    model: str | None = None,
    min_cosine: float | None = None,
    progress: Progress | None = None,
) -> Quantization:
    """Quantize a model, and write it unless an output's cosine is below `min_cosine`.

    `destination` becomes a bare program if it has the suffix of one, and else a container.
    """
    if min_cosine is not None and not -1 <= min_cosine <= 1:
        raise UsageError(f"--min-cosine takes a number from -1 to 1, not {min_cosine}")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(source))
        name = store.choose(model)
        original = cleanup.enter_context(open_runnable(store, name))
        quantizer = _choose_quantizer(original)
        config = calibration.read_config(config_file)
        photos = calibration.find_photos(config.folder)
        sources = [source, *store.local_paths(), config_file, *photos]
        _check_destination(destination, quantizer, sources)
        frame, preprocess, size_mismatch = _size_input(original, config)
        method = quantizer.choose_method(config)

        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="modelfmt-")))
        photos, test_photos = calibration.split_photos(photos, config.photo_limit)
        meter = Meter(2 * (len(photos) + len(test_photos)), progress)  # Each is resized, then run.
        samples = calibration.write_samples(photos, frame, preprocess, folder / "samples", meter)
        held_out = calibration.write_samples(test_photos, frame, preprocess, folder / "test", meter)

        reference = cleanup.enter_context(start_engine(original))
        version = reference.load(Settings())
        _check_float_model_runs(reference, held_out, size_mismatch, config)
        stem = PurePosixPath(next(iter(store.files(name)))).stem
        program = str(folder / f"{stem}_int8{quantizer.suffix}")
        samples = _drop_partial_batch(samples, quantizer.batch_size(method, len(photos)), config)
        with start_engine(original) as process, in_file(original.file):
            reported = _calibrate(process, quantizer, program, samples, method)
            method = quantizer.method_used(reported, process.read_log(), config, original.file)
            meter.advance(len(samples.files))
            quantized = _open_result(program, process, cleanup)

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
            cosine=_compare(reference, quantized, held_out, meter),
            min_cosine=min_cosine,
        )
        _warn_of_poor_outputs(result)
        if result.failures:
            return result
        if _suffix(destination) == quantizer.suffix:
            with atomic_write(destination) as file, open(program, "rb") as stream:
                shutil.copyfileobj(stream, file)
        else:
            steps, record = {frame.tensor.name: preprocess}, result.to_record(method)
            spec = to_json({"preprocess": steps, "calibration": record})
            _pack(destination, program, store, original, spec, frame.tensor)
    return result


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The result of `quantize`.

    The sizes are those of the programs, without a container's metadata. `cosine` gives each
    output's similarity to the float model's, or None where the two could not be compared.
    """

    source: str
    destination: str
    engine: str
    engine_version: str
    method: str
    sample_count: int
    held_out_count: int
    size_before: int
    size_after: int
    cosine: Mapping[str, float | None]
    min_cosine: float | None

    @property
    def failures(self) -> list[str]:
        """The outputs that do not reach `min_cosine`, including any that could not be compared."""
        if (least := self.min_cosine) is None:
            return []
        return [name for name, cosine in self.cosine.items() if cosine is None or cosine < least]

    def to_json(self) -> dict[str, Any]:
        size_ratio = self.size_before / self.size_after
        return {"ok": not self.failures, **vars(self), "size_ratio": size_ratio}

    def to_record(self, method: Method) -> Calibration:
        """Return what a container records of this quantization."""
        engine = {"engine": self.engine, "engine_version": self.engine_version}
        return Calibration(
            method=self.method,
            sample_count=self.sample_count,
            held_out_count=self.held_out_count,
            cosine={name: value for name, value in self.cosine.items() if value is not None},
            options={**engine, **method.options},
        )


def _choose_quantizer(runnable: Runnable) -> Quantizer:
    """Return the quantizer for a model, or raise the reason why it cannot be quantized."""
    engine = runnable.engine
    with in_file(runnable.file):
        if engine.quantizer is None:
            raise UnsupportedFileError(
                f"only {list_formats(QUANTIZING_ENGINES.values(), 'and')} models can be quantized, "
                f"and {engine.quantized_by}"
            )
        with open_store(runnable.path) as program:
            weights = program.weights(program.names[0])
            has_data_file = len(program.files()) > 1
        if any(name not in weights for name in runnable.program_model.quant_info):
            raise UnsupportedFileError("it is quantized already; give the float model")
        if has_data_file and not engine.quantizer.reads_data_files:
            problem = f"{engine.title}'s quantizer reads no weights from a data file"
            raise UnsupportedFileError(f"{problem}; convert the model without one")
        if (count := len(runnable.model.inputs)) != 1:
            problem = f"it has {count} inputs, and photos can calibrate only a model of one"
            raise UnsupportedFileError(problem)
        if (dtype := runnable.model.inputs[0].dtype) != "FLOAT32":
            problem = f"its input is {dtype}, and only a FLOAT32 model can be quantized"
            raise UnsupportedFileError(problem)
    return engine.quantizer


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _check_destination(target: str, quantizer: Quantizer, sources: Iterable[object]) -> None:
    """Raise now if `target` could not be written after the work, or is one of `sources`."""
    if first_same_file([target], sources) is not None:
        raise UsageError(f"{target} is one of the inputs; choose another DST")
    if descriptor_at(target) is not None:
        raise UsageError(f"{target} is a stream, or one is redirected to it; choose another DST")
    if _suffix(target) in QUANTIZING_ENGINES.keys() - {quantizer.suffix}:
        raise UsageError(
            f"{target}: quantizing does not convert; end DST in {quantizer.suffix} for the bare "
            "program, or in .bin for a container"
        )
    folder = os.path.dirname(os.path.realpath(target))
    if os.path.isdir(target) or not os.path.basename(target):
        raise OSError(errno.EISDIR, "this is a folder; give the path of a file to write", target)
    if not os.path.isdir(folder):
        raise OSError(errno.ENOENT, "its folder does not exist", target)
    if not os.access(folder, os.W_OK):
        raise OSError(errno.EACCES, "its folder cannot be written to", target)
    if _suffix(target) != quantizer.suffix:
        require_replaceable(target)


def _size_input(runnable: Runnable, config: Config) -> tuple[Frame, Preprocess, str | None]:
    """Check that the config's photos suit the model's input, and choose their size.

    Returns:
        The input with every dimension fixed, the way to prepare the photos, and a description of
        the mismatch if the config's size differs from the model's. Otherwise the last is None.
    """
    tensor, color = runnable.model.inputs[0], str(config.preprocess.color)
    with in_file(config.file):
        layout_count = len(possible_frames(tensor, color))
        if not layout_count:
            described = f"input {tensor.name!r} of shape {list(tensor.shape or ())}"
            raise SpecError("format", f"{color} does not suit {described}")
        # The config cannot say which of two layouts is meant, but a container can.
        stored = runnable.model.preprocess.get(tensor.name, Preprocess())
        frame = frame_of(tensor, color, stored.layout)
        batch, model_size = max(frame.length("N"), 1), (frame.length("H"), frame.length("W"))
        height, width = size = config.height or model_size[0], config.width or model_size[1]
        if min(size) < 0:
            problem = f"expected width and height, which input {tensor.name!r} leaves open"
            raise SpecError("", problem)
        if batch * height * width > MAX_PIXELS:
            raise SpecError("", f"expected at most {MAX_PIXELS} pixels in input {tensor.name!r}")
        mismatch = None
        if model_size[0] not in (-1, height) or model_size[1] not in (-1, width):
            fixed = "x".join("any" if side < 0 else str(side) for side in reversed(model_size))
            mismatch = f"its size, {width}x{height}, is not the model's, {fixed}"
            if not runnable.engine.resizes_fixed_inputs:
                raise _cannot_resize(runnable.engine, mismatch)
    lengths = {"N": batch, "H": height, "W": width, "C": CHANNELS[color]}
    shape = [lengths[axis] for axis in frame.axes]
    sized = Tensor(name=tensor.name, dtype=tensor.dtype, shape=shape, format=tensor.format)
    preprocess = replace(config.preprocess, size=size)
    if layout_count > 1:
        preprocess = replace(preprocess, layout="NHWC" if frame.axes.endswith("C") else "NCHW")
    return Frame(sized, frame.axes), preprocess, mismatch


def _cannot_resize(engine: Engine, size_mismatch: str, engine_message: str = "") -> SpecError:
    problem = f"{size_mismatch}, and {engine.title} cannot resize this model's input"
    quote = f" ({engine_message})" if engine_message else ""
    return SpecError("", f"{problem}; correct width and height{quote}")


def _check_float_model_runs(
    reference: EngineProcess, samples: Samples, size_mismatch: str | None, config: Config
) -> None:
    """Run one photo. A quantizer would crash on a model that fails, or calibrate on nothing."""
    original = reference.runnable
    try:
        reference.run([next(samples.arrays())])
    except EngineError as error:
        if size_mismatch is None:
            raise
        # If the model fails at its own size too, that error is raised: the config is not to blame.
        shapes, _ = input_shapes(original.model, {})
        with start_engine(original) as process:
            process.load(Settings())
            process.run(sample_inputs(original.model, shapes))
        with in_file(config.file):
            raise _cannot_resize(original.engine, size_mismatch, error.cause) from error
    if size_mismatch:
        warn(
            f"{config.file}: {size_mismatch}; the input is resized to calibrate and compare, "
            "and keeps its own size in the result"
        )


def _drop_partial_batch(samples: Samples, batch_size: int, config: Config) -> Samples:
    """Delete the photos that the quantizer would silently drop, so that our count is right."""
    files = samples.files
    if spare := len(files) % batch_size:
        warn(f"{config.file}: batch_size leaves {spare} of the {len(files)} photos unused")
        for file in files[-spare:]:
            file.unlink()
    return samples._replace(files=files[: len(files) - spare])


def _calibrate(
    process: EngineProcess, quantizer: Quantizer, target: str, samples: Samples, method: Method
) -> Method:
    """Write the quantized program to `target`, and return the method that the child reports."""
    try:
        reported = process.quantize(quantizer.module, target, samples, method)
    except EngineError as error:
        if failure := quantizer.find_failure(process.read_log(), samples, method):
            raise process.error(failure) from error
        raise
    if failure := quantizer.find_failure(process.read_log(), samples, method):
        raise process.error(failure)
    return reported


def _open_result(program: str, writer: EngineProcess, cleanup: ExitStack) -> Runnable:
    """Open the program that the process `writer` wrote, and check that it is quantized."""
    label = f"{writer.runnable.file} (quantized)"
    try:
        with open_store(program) as store:
            quantized = cleanup.enter_context(open_runnable(store, store.names[0]))
    except ModelError as error:
        error.file = label
        raise
    if not quantized.model.quant_info:
        quote = writer.quote_log()
        reason = f": {quote}" if quote else ", and gave no reason"
        raise UnsupportedFileError(f"{quantized.engine.title} quantized nothing in it{reason}")
    return quantized._replace(file=label)


def _compare(
    reference: EngineProcess, quantized: Runnable, samples: Samples, meter: Meter
) -> dict[str, float | None]:
    """Run both models on the samples, and return the cosine similarity of each output."""
    cosines = {tensor.name: Cosine() for tensor in reference.runnable.model.outputs}
    names = [tensor.name for tensor in quantized.model.outputs]
    with start_engine(quantized) as process:
        process.load(Settings())
        for array in samples.arrays():
            found = dict(zip(names, process.run([array]), strict=True))
            for name, expected in zip(cosines, reference.run([array]), strict=True):
                cosines[name].add(expected, found.get(name))
            meter.advance(1)
    return {name: cosine.value for name, cosine in cosines.items()}


class Cosine:
    """The cosine similarity of one output over all photos, as if they made one long vector."""

    def __init__(self) -> None:
        self._sums = np.zeros(3)  # These are the dot product and the two squared norms.

    @np.errstate(all="ignore")
    def add(self, expected: Array | None, found: Array | None) -> None:
        a, b = _to_vector(expected), _to_vector(found)
        self._sums += (a @ b, a @ a, b @ b) if a.shape == b.shape else math.nan

    @property
    def value(self) -> float | None:
        """The similarity, or None if a value was not a finite number, or the sizes differed."""
        if not np.isfinite(self._sums).all():
            return None
        dot, first, second = self._sums.tolist()
        if not (first and second):  # The result is 1 if both vectors are zero, and else 0.
            return float(first == second)
        return max(-1.0, min(1.0, float(dot) / (math.sqrt(first) * math.sqrt(second))))


def _to_vector(array: Array | None) -> Array:
    """Return an output as a row of doubles. One that holds no numbers becomes a NaN."""
    if array is None or dtype_name(array.dtype) is None:
        return np.array([math.nan])
    return widened(array).astype(np.float64).ravel()


def _warn_of_poor_outputs(result: Quantization) -> None:
    for name, cosine in result.cosine.items():
        if cosine is None:
            reason = "it is not finite, or its size differs from the float's"
            warn(f"output {name!r} has no cosine: {reason}")
        elif cosine < _POOR_COSINE and result.min_cosine is None:
            warn(
                f"{result.source}: once quantized, output {name!r} has a cosine of only "
                f"{cosine:.2f} to the float model's; --min-cosine keeps such a model from being "
                "written"
            )


def _pack(
    target: str, program: str, store: Store, original: Runnable, spec: Json, calibrated: Tensor
) -> None:
    """Pack the quantized program with a spec, and with what the float model's container added.

    That is its name, its device, any info that was set, and attachments such as labels. The
    quantized program's shapes are inferred, for the `calibrated` input if its own is dynamic.
    """
    model, program_info = original.model, original.program_model.info
    info = {
        key: value
        for key, value in model.info.items()
        if program_info.get(key) != value and key not in ("name", INFERRED_FOR)
    }
    files = [file for file in related_files(store, model.name) if file.role in ("labels", "other")]
    folder = Path(program).with_name("attached")
    write_files(store, files, folder)
    pack_parts(
        [Part(file=program, spec={"info": info, **spec}, name=model.name)],
        target,
        revise=partial(_with_shapes, calibrated=calibrated, label=target),
        attach=sorted(folder.iterdir()) if files else [],
        settings={} if model.device is None else {"device": model.device},
    )


def _with_shapes(quantized: Store, calibrated: Tensor, label: str) -> Store:
    """Return the quantized model with its shapes. Failing to infer them does not lose the work."""
    quantized.name = label  # Messages would otherwise name our temporary file.
    [tensor] = quantized.model(quantized.names[0]).inputs
    lengths = calibrated.shape or ()
    stated = zip(tensor.shape or lengths, lengths, strict=False)
    shape = tuple(fixed if fixed >= 0 else length for fixed, length in stated)
    try:
        return Inference({tensor.name: shape}, keep_dynamic=True)(quantized)
    except (EngineError, UsageError) as error:
        warn(f"{error}; its memory is not stored")
        return quantized
