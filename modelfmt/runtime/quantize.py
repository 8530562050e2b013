"""`modelfmt quantize`: calibrate a float model to int8 with its engine's own quantizer.

All that can be checked without an engine is checked first. The samples are then prepared, from
photos or from arrays, the quantizer runs in a child process, and the two models are compared on
samples that were held out. The result is written only if it passes the gates.
"""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from modelfmt.buffers.elements import Array
from modelfmt.buffers.photos import MAX_PIXELS, Frame, frame_of, possible_frames
from modelfmt.errors import ModelError, SpecError, UnsupportedFileError, UsageError, in_file, warn
from modelfmt.loading.detection import open_store
from modelfmt.loading.labels import parse_labels, related_files, stored_labels
from modelfmt.loading.revision import INFERRED_FOR
from modelfmt.loading.store import Meter, Progress, Store
from modelfmt.model.measurements import Calibration, OutputAccuracy
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.packing.pack import pack_parts
from modelfmt.packing.parts import Part
from modelfmt.packing.safeguards import require_replaceable
from modelfmt.report.sections import Json, to_json
from modelfmt.runtime.accuracy import (
    Gates,
    OutputFigures,
    Tally,
    describe_problem,
    format_share,
    format_snr,
    is_presumed_classifier,
    score_rows,
)
from modelfmt.runtime.engines import Settings, calibration
from modelfmt.runtime.engines.calibration import Config, Method, PhotoInput, SampleFile, Samples
from modelfmt.runtime.engines.catalog import QUANTIZING_ENGINES, Engine, Quantizer, list_formats
from modelfmt.runtime.engines.process import EngineError, EngineProcess, start_engine
from modelfmt.runtime.inference import Inference
from modelfmt.runtime.inputs import input_shapes, sample_inputs
from modelfmt.runtime.program import Runnable, open_runnable, write_files
from modelfmt.wire.atomic import atomic_write, descriptor_at
from modelfmt.wire.locations import first_same_file
from modelfmt.wording import pluralize

# An output that falls below one of these gets a warning, unless a gate judges it.
_POOR_AGREEMENT = 0.9
_POOR_SNR_DB = 10
_POOR_CENTERED_COSINE = 0.95
_FEW_HELD_OUT = 20  # With fewer, a model that errs one time in ten may well agree on them all.
_MASK = "attention_mask"  # Tokenizers give it this name, and put 0 in it where they have padded.


def quantize(
    source: str,
    destination: str,
    config_file: str,
    *,
    gates: Gates,
    min_cosine: float | None = None,
    model: str | None = None,
    progress: Progress | None = None,
) -> Quantization:
    """Quantize a model, and write it unless an output fails `gates` or is below `min_cosine`.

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
        files = config.array_files or calibration.find_photos(config.path)
        sources = [source, *store.local_paths(), config_file, *files]
        _check_destination(destination, quantizer, sources)
        method = quantizer.choose_method(config, original.model.inputs)

        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="modelfmt-")))
        if config.array_files:
            prepared = _prepare_arrays(original, config, folder, progress)
        else:
            prepared = _prepare_photos(original, config, files, folder, progress)
        samples, held_out, meter = prepared.samples, prepared.held_out, prepared.meter

        reference = cleanup.enter_context(start_engine(original))
        version = reference.load(Settings())
        _check_float_model_runs(reference, prepared, config)
        stem = PurePosixPath(next(iter(store.files(name)))).stem
        program = str(folder / f"{stem}_int8{quantizer.suffix}")
        samples = _drop_partial_batch(samples, quantizer.batch_size(method, samples), config)
        with start_engine(original) as process, in_file(original.file):
            reported = _calibrate(process, quantizer, program, samples, method)
            method = quantizer.method_used(reported, process.read_log(), config, original.file)
            meter.advance(len(samples.files))
            quantized = _open_result(program, process, method, cleanup)

        result = Quantization(
            source=original.file,
            destination=destination,
            engine=original.engine.name,
            engine_version=version,
            method=method.name,
            smoothing=method.options.get(calibration.SMOOTHING),
            sample_count=len(samples.files),
            held_out_count=len(held_out.files),
            size_before=original.size,
            size_after=quantized.size,
            sample_noun=config.sample_noun,
            outputs=_compare(reference, quantized, held_out, _label_counts(store, name), meter),
            gates=gates,
            min_cosine=min_cosine,
        )
        if result.failures:
            return result
        for warning in _warnings(result):
            warn(f"{result.source}: {warning}")
        if _suffix(destination) == quantizer.suffix:
            with atomic_write(destination) as file, open(program, "rb") as stream:
                shutil.copyfileobj(stream, file)
        else:
            record = result.to_record(method)
            spec = to_json({"preprocess": prepared.preprocess, "calibration": record})
            _pack(destination, program, store, original, spec, samples.inputs)
    return result


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The result of `quantize`.

    The sizes are those of the programs, without a container's metadata. `outputs` compares each
    output with the float model's, on the samples that were held out. `smoothing` is SmoothQuant's
    alpha if the model was quantized as a transformer, and else None.
    """

    source: str
    destination: str
    engine: str
    engine_version: str
    method: str
    smoothing: float | None
    sample_count: int
    held_out_count: int
    size_before: int
    size_after: int
    sample_noun: str
    outputs: Sequence[OutputFigures]
    gates: Gates
    min_cosine: float | None

    @property
    def failures(self) -> list[str]:
        """A sentence for each way in which the outputs fail. What is unknown fails too."""
        failures = self.gates.failures(self.outputs)
        if (least := self.min_cosine) is not None:
            for output in self.outputs:
                if output.cosine is None:
                    failures.append(describe_problem(output))
                elif output.cosine < least:
                    failures.append(f"the cosine of {output.name!r} does not reach {least}")
        return list(dict.fromkeys(failures))

    def to_json(self) -> dict[str, Any]:
        plain = {k: v for k, v in vars(self).items() if k not in ("sample_noun", "gates")}
        return {
            "ok": not self.failures,
            **plain,
            **vars(self.gates),
            "size_ratio": self.size_before / self.size_after,
            "cosine": {output.name: output.cosine for output in self.outputs},
            "outputs": [output.to_json() for output in self.outputs],
            "failures": self.failures,
        }

    def to_record(self, method: Method) -> Calibration:
        """Return what a container records of this quantization."""
        cosines, accuracies = {}, {}
        for output in self.outputs:
            figures = output.to_json()
            if output.cosine is not None:
                cosines[output.name] = output.cosine
            stored = {field.name: figures[field.name] for field in fields(OutputAccuracy)}
            accuracies[output.name] = OutputAccuracy(**stored)
        return Calibration(
            method=self.method,
            sample_count=self.sample_count,
            held_out_count=self.held_out_count,
            cosine=cosines,
            outputs=accuracies,
            options={
                "engine": self.engine,
                "engine_version": self.engine_version,
                **method.options,
            },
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


class _Prepared(NamedTuple):
    """The samples of a quantization.

    Attributes:
        samples: Those to calibrate on.
        held_out: Those on which to measure the error.
        meter: The progress. It counts each sample twice, as it is written and as it is used.
        preprocess: The preprocessing to store with the result, by input name.
        size_mismatch: If the config's size differs from the model's, a description of that.
    """

    samples: Samples
    held_out: Samples
    meter: Meter
    preprocess: Mapping[str, Preprocess]
    size_mismatch: str | None = None


def _prepare_arrays(
    runnable: Runnable, config: Config, folder: Path, progress: Progress | None
) -> _Prepared:
    inputs = runnable.model.inputs
    files = calibration.open_array_files(config, inputs)
    chosen, kept_out = calibration.split_samples(sum(map(len, files)), config)
    meter = Meter(2 * (len(chosen) + len(kept_out)), progress)
    samples = calibration.write_arrays(files, chosen, inputs, folder / "samples", meter)
    held_out = calibration.write_arrays(files, kept_out, inputs, folder / "test", meter)
    if any(not feed[_MASK].all() for feed in held_out.feeds() if _MASK in feed):
        warn(
            f"{config.path}: {_MASK} shows padding, and any outputs at padded positions count in "
            "the figures; to avoid that, save each sample unpadded in a file of its own"
        )
    return _Prepared(samples, held_out, meter, runnable.model.preprocess)


def _prepare_photos(
    runnable: Runnable,
    config: Config,
    photos: Sequence[Path],
    folder: Path,
    progress: Progress | None,
) -> _Prepared:
    _require_one_float_input(runnable)
    photo_input, size_mismatch = _size_input(runnable, config)
    split = calibration.split_samples(len(photos), config)
    chosen, kept_out = ([photos[index] for index in indices] for indices in split)
    meter = Meter(2 * (len(chosen) + len(kept_out)), progress)
    samples = calibration.write_photos(chosen, photo_input, folder / "samples", meter)
    held_out = calibration.write_photos(kept_out, photo_input, folder / "test", meter)
    preprocess = {photo_input.frame.tensor.name: photo_input.preprocess}
    return _Prepared(samples, held_out, meter, preprocess, size_mismatch)


def _require_one_float_input(runnable: Runnable) -> None:
    inputs = runnable.model.inputs
    if len(inputs) != 1:
        problem = f"it has {len(inputs)} inputs, and photos can calibrate only a model of one"
    elif inputs[0].dtype != "FLOAT32":
        problem = f"its input is {inputs[0].dtype}, and photos can calibrate only one of FLOAT32"
    else:
        return
    advice = "let the config's path name .npy or .npz files"
    raise UnsupportedFileError(f"{problem}; {advice}", file=runnable.file)


def _size_input(runnable: Runnable, config: Config) -> tuple[PhotoInput, str | None]:
    """Check that the config's photos suit the model's input, and choose their size.

    Returns:
        The input with every dimension fixed, and a description of the mismatch if the config's size
        differs from the model's. Otherwise the second is None.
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
    return PhotoInput(Frame(sized, frame.axes), preprocess), mismatch


def _cannot_resize(engine: Engine, size_mismatch: str, engine_message: str = "") -> SpecError:
    problem = f"{size_mismatch}, and {engine.title} cannot resize this model's input"
    quote = f" ({engine_message})" if engine_message else ""
    return SpecError("", f"{problem}; correct width and height{quote}")


def _check_float_model_runs(reference: EngineProcess, prepared: _Prepared, config: Config) -> None:
    """Raise if the model fails. A quantizer would crash on it, or calibrate on nothing.

    One photo stands for all, but any array may have a shape or an index that the model refuses.
    """
    original, samples, size_mismatch = reference.runnable, prepared.samples, prepared.size_mismatch
    if config.array_files:
        for file in samples.files:
            _run(reference, samples, file)
        return
    try:
        reference.run(list(next(samples.feeds()).values()))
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


def _run(process: EngineProcess, samples: Samples, file: SampleFile) -> dict[str, Array | None]:
    """Return a model's outputs for one sample, by name. An error names the sample."""
    model, feed = process.runnable.model, samples.read(file)
    try:  # A quantizer may have changed the order of the inputs.
        arrays = process.run([feed[tensor.name] for tensor in model.inputs])
    except EngineError as error:
        error.part = f"on {file.name}"
        raise
    return {tensor.name: array for tensor, array in zip(model.outputs, arrays, strict=True)}


def _drop_partial_batch(samples: Samples, batch_size: int, config: Config) -> Samples:
    """Delete the photos that the quantizer would silently drop, so that our count is right."""
    files = samples.files
    if spare := len(files) % batch_size:
        warn(f"{config.file}: batch_size leaves {spare} of the {len(files)} photos unused")
        for file in files[-spare:]:
            file.path.unlink()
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


def _open_result(
    program: str, writer: EngineProcess, method: Method, cleanup: ExitStack
) -> Runnable:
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
        if method.options.get(calibration.SKIPPED_OPS):
            reason += f"; {calibration.SKIPPED_OPS} may leave it nothing to quantize"
        raise UnsupportedFileError(f"{quantized.engine.title} quantized nothing in it{reason}")
    return quantized._replace(file=label)


def _label_counts(store: Store, name: str) -> set[int]:
    """Return the number of classes in each file of labels that is stored with a model."""
    return {parse_labels(*each).classes for each in stored_labels(related_files(store, name))}


def _compare(
    reference: EngineProcess,
    quantized: Runnable,
    samples: Samples,
    label_counts: Collection[int],
    meter: Meter,
) -> list[OutputFigures]:
    """Run both models on the samples, and return the figures of each output."""
    tallies: dict[str, Tally] = {}
    with start_engine(quantized) as process:
        process.load(Settings())
        for file in samples.files:
            expected, found = _run(reference, samples, file), _run(process, samples, file)
            for name, array in expected.items():
                if name not in tallies:
                    is_presumed = is_presumed_classifier(name, array, output_count=len(expected))
                    names_classes = is_presumed or _class_count(array) in label_counts
                    tallies[name] = Tally(name, names_classes=names_classes)
                tallies[name].add(file.name, array, found.get(name))
            meter.advance(1)
    return [tally.figures() for tally in tallies.values()]


def _class_count(output: Array | None) -> int | None:
    rows = None if output is None else score_rows(output)
    return None if rows is None else rows.shape[1]


def _warnings(result: Quantization) -> Iterator[str]:
    """Yield a sentence for each reason to distrust a result that has passed its gates."""
    held_out = pluralize(result.held_out_count, f"held-out {result.sample_noun}")
    for output in result.outputs:
        if output.problem:
            yield f"once quantized, {describe_problem(output)}"
        elif figure := _poor_figure(output, result.gates):
            yield (
                f"once quantized, output {output.name!r} has {figure} on {held_out}; "
                "--min-agreement or --min-snr keeps such a model from being written"
            )
    if result.gates.min_agreement and result.held_out_count < _FEW_HELD_OUT:
        yield f"--min-agreement was judged on only {held_out}; `modelfmt compare` can take more"


def _poor_figure(output: OutputFigures, gates: Gates) -> str | None:
    """Return the first figure that shows a poor output, of those on which no gate has ruled."""
    agreement, snr, centered = output.top1_agreement, output.snr_db, output.centered_cosine
    if gates.min_agreement is None and agreement is not None and agreement < _POOR_AGREEMENT:
        return f"a top-1 agreement of only {format_share(agreement)}"
    if gates.min_snr is None and snr is not None and snr < _POOR_SNR_DB:
        return f"an SNR of only {format_snr(snr)}"
    if not gates.are_set and centered is not None and centered < _POOR_CENTERED_COSINE:
        return f"a centered cosine of only {centered:.3f}"
    return None


def _pack(
    target: str,
    program: str,
    store: Store,
    original: Runnable,
    spec: Json,
    calibrated: Sequence[Tensor],
) -> None:
    """Pack the quantized program with a spec, and with what the float model's container added.

    That is its name, its device, any info that was set, and attachments such as labels. The
    quantized program's shapes are inferred, for the `calibrated` inputs where its own are dynamic.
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


def _with_shapes(quantized: Store, calibrated: Sequence[Tensor], label: str) -> Store:
    """Return the quantized model with its shapes. Failing to infer them does not lose the work."""
    quantized.name = label  # Messages would otherwise name our temporary file.
    inputs, shapes = quantized.model(quantized.names[0]).inputs, {}
    for sized in calibrated:
        lengths = sized.shape or ()
        stated = zip(inputs[sized.name].shape or lengths, lengths, strict=False)
        shapes[sized.name] = tuple(fixed if fixed >= 0 else length for fixed, length in stated)
    try:
        return Inference(shapes, keep_dynamic=True)(quantized)
    except (EngineError, UsageError) as error:
        warn(f"{error}; its memory is not stored")
        return quantized
