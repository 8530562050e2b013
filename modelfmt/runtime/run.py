"""`modelfmt run`: run one model on photos or arrays, and report its outputs as real values.

`run_model` drives the engine. The rest of this module ranks a classifier's scores, finds the labels
of its classes, and saves the outputs.
"""

from __future__ import annotations

import math
import os
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from modelfmt import buffers
from modelfmt.buffers.elements import Array, dtype_name, widened
from modelfmt.errors import ModelError, UsageError, in_file, warn
from modelfmt.loading.detection import open_store
from modelfmt.loading.labels import (
    AssociatedFile,
    Labels,
    appended_labels,
    associated_files,
    parse_labels,
    related_files,
    stored_labels,
)
from modelfmt.loading.store import Store
from modelfmt.model.model import Model
from modelfmt.report.spec import Spec
from modelfmt.runtime.accuracy import is_presumed_classifier, score_rows
from modelfmt.runtime.engines import Settings
from modelfmt.runtime.engines.process import EngineProcess, start_engine
from modelfmt.runtime.inputs import Feed, read_inputs, read_overrides
from modelfmt.runtime.program import Runnable, open_runnable
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.atomic import atomic_write
from modelfmt.wire.locations import first_same_file
from modelfmt.wire.source import FileSource

_MAX_THREADS = 4
_TOP_CLASSES = 5
_MAX_STEM_CHARS = 100
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.I)
_STAYS_IN_FOLDER = re.compile(r"(?![A-Za-z]:)\w[^/\\\0]*(/\w[^/\\\0]*)*")


def run_model(
    file: str,
    inputs: Sequence[str],
    *,
    model: str | None = None,
    spec: str | None = None,
    labels: str | None = None,
    output: str | None = None,
) -> Generator[RunResult, None, None]:
    """Run a model, and yield the result of each run.

    A model with one input runs once for each of `inputs`. Any other runs once, on all of them.

    Args:
        file: The path or URL of a container or of a bare program.
        inputs: The files to feed it, each as `FILE` or `NAME=FILE`.
        model: The name of the model to run, or None for the default.
        spec: A path, or the JSON itself, that adds to the model's description.
        labels: The path of the classes' names, or the locale of those in the program. Without it,
            those stored with the model are used.
        output: The `.npz`, `.npy` or folder in which to save the outputs.
    """
    with load_model(file, model, None if spec is None else Spec.load(spec), labels) as loaded:
        runnable, process, label_sets = loaded.runnable, loaded.process, loaded.label_sets
        with in_file(runnable.file):
            overrides, inputs = read_overrides(runnable.model, process.optional_inputs(), inputs)
        has_several_runs = len(runnable.model.inputs) == 1 and len(inputs) > 1
        runs = [[argument] for argument in inputs] if has_several_runs else [inputs]
        if output is not None and has_several_runs:
            raise UsageError(f"-o saves one run, and these inputs make {len(runs)}")
        for arguments in runs:
            with in_file(runnable.file):
                feeds = read_inputs(runnable.model, arguments)
                arrays = process.run([feed.array for feed in feeds], overrides)
                outputs = _real_outputs(runnable.model, arrays)
                outputs = [_rank(each, label_sets, output_count=len(outputs)) for each in outputs]
            if labels and not any(each.top for each in outputs):
                warn(f"{labels} is not used: no output is a row of {label_sets[0].classes} scores")
            feeds += overrides
            sources = [file, *loaded.paths, spec, labels, *(feed.file for feed in feeds)]
            saved = [] if output is None else _save(outputs, output, sources)
            name, engine, version = loaded.name, runnable.engine.name, loaded.engine_version
            yield RunResult(
                runnable.file, name, engine, version, feeds, outputs, saved, has_several_runs
            )


class LoadedModel(NamedTuple):
    """A model that its engine has loaded. `paths` are the local files that it was read from."""

    name: str
    runnable: Runnable
    process: EngineProcess
    engine_version: str
    label_sets: Sequence[Labels]
    paths: Sequence[object]


@contextmanager
def load_model(
    file: str, model: str | None, spec: Spec | None, labels: str | None
) -> Iterator[LoadedModel]:
    """Load a model into its engine, and find its labels. See `run_model` for the arguments."""
    with ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(file))
        name = store.choose(model)
        stated = None if spec is None else _apply_spec(store, name, spec)
        runnable = cleanup.enter_context(open_runnable(store, name, stated))
        label_sets = _find_labels(labels, store, name, runnable)
        process = cleanup.enter_context(start_engine(runnable))
        version = process.load(Settings(threads=min(os.cpu_count() or 1, _MAX_THREADS)))
        yield LoadedModel(name, runnable, process, version, label_sets, [*store.local_paths()])


class RunResult(NamedTuple):
    """The result of one run. `saved` lists the files to which its outputs were written."""

    file: str
    model: str
    engine: str
    engine_version: str
    inputs: Sequence[Feed]
    outputs: Sequence[Output]
    saved: Sequence[str]
    is_one_of_several: bool

    def to_json(self) -> dict[str, Any]:
        inputs = [{"name": f.name, "file": f.file, "shape": [*f.array.shape]} for f in self.inputs]
        return {
            **{key: getattr(self, key) for key in ("file", "model", "engine", "engine_version")},
            "inputs": inputs,
            "outputs": [output.to_json() for output in self.outputs],
            "saved": list(self.saved),
        }


class Output(NamedTuple):
    """An output's real values. `top` has a classifier's best classes for the batch's first item."""

    name: str
    values: Array
    top: Sequence[Prediction] = ()

    @property
    def dtype(self) -> str:
        return dtype_name(self.values.dtype) or "STRING"

    def statistics(self) -> dict[str, float | None]:
        """Return the least, the greatest and the mean of the finite values."""
        numbers = self.values if self.values.dtype.kind in "biuf" else np.empty(0)
        finite = numbers[np.isfinite(numbers)]
        if not finite.size:
            return dict.fromkeys(("min", "max", "mean"))
        mean = _finite_or_none(finite.mean(dtype=np.float64).item())
        return {"min": finite.min().item(), "max": finite.max().item(), "mean": mean}

    def to_json(self) -> dict[str, Any]:
        top = [
            {"index": index, "label": label, "score": _finite_or_none(score)}
            for index, label, score in self.top
        ]
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": list(self.values.shape),
            **self.statistics(),
            "top": top or None,
            "values": _json_values(self.values),
        }


class Prediction(NamedTuple):
    class_index: int
    label: str | None
    score: float


def _apply_spec(store: Store, name: str, spec: Spec) -> Model:
    known = [store.model(each) for each in store.names]
    models = spec.describe(known, store.described_by_programs(), name).models
    described = {found.origin: found.model for found in models}
    if name not in described:
        raise UsageError(f"the spec does not describe model {name!r}")
    return described[name]


def _real_outputs(model: Model, arrays: Sequence[Array | None]) -> list[Output]:
    """Return the engine's arrays dequantized, and in types that a `.npy` file can hold."""
    outputs = []
    for tensor, array in zip(model.outputs, arrays, strict=True):
        if array is None:
            warn(f"output {tensor.name!r} is not an array, and is left out")
        elif dtype_name(array.dtype) is None:  # Engines give strings as Python objects.
            strings = [
                item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)
                for item in array.flat
            ]
            outputs.append(Output(tensor.name, np.array(strings, dtype=str).reshape(array.shape)))
        else:
            outputs.append(Output(tensor.name, widened(buffers.dequantize(tensor, array))))
    return outputs


def _finite_or_none(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _json_values(values: Array) -> Any:
    """Return nested lists for strict JSON: NaN and infinity become null, and a complex a pair."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = values.astype(object)
        values[~finite] = None
    return values.tolist()


def _rank(output: Output, label_sets: Sequence[Labels], *, output_count: int) -> Output:
    """Return an output with its best classes, if it has labels or is presumed a classifier's."""
    rows = score_rows(output.values)
    if rows is None:
        return output
    scores = rows[0]
    own = [each for each in label_sets if each.output in (None, output.name)]
    labels = fitting_labels(own, output.name, len(scores))
    is_presumed = is_presumed_classifier(output.name, output.values, output_count=output_count)
    if labels is None and not is_presumed and not any(each.output for each in own):
        return output
    if labels is None and own:
        unfit = next((each for each in own if each.output), own[0])
        is_one_short = unfit.classes == len(scores) - 1
        hint = "; is a first line for the background missing?" if is_one_short else ""
        warn(
            f"{unfit.file} has {unfit.classes} labels and output {output.name!r} has "
            f"{len(scores)} classes, so they are not used{hint}"
        )
    names = labels.by_index if labels else {}
    order = np.argsort(-scores.astype(np.float64), kind="stable")  # NaN sorts last.
    top = [Prediction(i, names.get(i), scores[i].item()) for i in order[:_TOP_CLASSES].tolist()]
    return output._replace(top=top)


def fitting_labels(label_sets: Sequence[Labels], output: str, classes: int) -> Labels | None:
    """Return an output's labels. Those of another count could name every class wrongly."""
    own = (each for each in label_sets if each.output in (None, output))
    return next((each for each in own if each.classes == classes), None)


def _find_labels(wanted: str | None, store: Store, name: str, runnable: Runnable) -> list[Labels]:
    """Return the labels that `wanted` selects, which is a path or a locale.

    Without it, return the container's labels and then the program's.
    """
    may_append = registry.by_name(runnable.engine.format).may_append_labels
    associated = associated_files(runnable.program_model) if may_append else []
    named = [file for file in associated if file.names_scores]
    if wanted:
        in_locale = {file.name: file for file in named if file.locale == wanted}
        if os.path.isfile(wanted) or not in_locale:
            return [parse_labels(wanted, text.read_text(wanted, lenient=True))]
        found = _program_labels(runnable, [*in_locale.values()])
        if not found or found[0].file not in in_locale:
            raise UsageError(f"{runnable.file}: its labels for {wanted!r} are not in the file")
        return found
    found = [parse_labels(*each) for each in stored_labels(related_files(store, name))]
    if may_append:
        found += _program_labels(runnable, associated)
    if named and not found:
        problem = f"its metadata names {named[0].name!r}, which is not in the file"
        warn(f"{runnable.file}: {problem}; give the labels with --labels")
    return found


def _program_labels(runnable: Runnable, associated: Sequence[AssociatedFile]) -> list[Labels]:
    """Return the labels of scores in the program's ZIP, in the order of its metadata."""
    try:
        with closing(FileSource(runnable.path)) as program:
            sources = appended_labels(program, associated)
    except ModelError as error:
        warn(f"{runnable.file}: the labels in its ZIP cannot be read: {error.cause}")
        return []
    parsed = {name: parse_labels(name, source) for name, source in sources.items()}
    stated = [file for file in associated if file.holds_labels and file.name in parsed]
    if not stated:
        return list(parsed.values())
    return [parsed[file.name]._replace(output=file.output) for file in stated if file.names_scores]


def _save(outputs: Sequence[Output], target: str, sources: Iterable[object]) -> list[str]:
    """Write an `.npz`, a `.npy` or a folder, but never over one of `sources`. Return the paths."""
    path = Path(target)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npy" and len(outputs) != 1:
        raise UsageError(f"{target} cannot hold {len(outputs)} outputs; give an .npz or a folder")
    stems = safe_stems(output.name for output in outputs)
    paths = [path] if suffix in (".npy", ".npz") else [path / f"{stem}.npy" for stem in stems]
    if clash := first_same_file(paths, sources):
        raise UsageError(f"{clash} is one of the inputs; choose another output")
    for index, file in enumerate(paths):
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file, sync=False) as stream:
            if suffix == ".npz":
                _write_npz(stream, outputs)
            else:
                np.save(stream, outputs[index].values, allow_pickle=False)
    return list(map(str, paths))


def _write_npz(stream: BinaryIO, outputs: Sequence[Output]) -> None:
    """Write an `.npz`. `numpy.savez` would mistake an output named "file" for its own argument."""
    keys = [output.name for output in outputs]
    if not all(_STAYS_IN_FOLDER.fullmatch(key.lstrip("#")) for key in keys):
        keys = safe_stems(keys)  # One of the names would lead `unzip` out of its folder.
    with zipfile.ZipFile(stream, "w") as archive:
        for key, output in zip(keys, outputs, strict=True):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, output.values, allow_pickle=False)


def safe_stems(names: Iterable[str]) -> list[str]:
    """Return file names that stay in their folder, and differ from each other, on every system."""
    by_lower_case: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.-]|^[.-]", "_", name, flags=re.A)[:_MAX_STEM_CHARS] or "_"
        stem = f"_{stem}" if _WINDOWS_DEVICE.match(stem) else stem
        while stem.lower() in by_lower_case:
            stem = f"{stem}_{len(by_lower_case)}"
        by_lower_case[stem.lower()] = stem
    return list(by_lower_case.values())
