"""`modelfmt compare`: run two models on the same inputs, and measure how far their outputs differ.

Model A is the reference. `_Inputs` converts each input to the form that each model takes.
`_Outputs` pairs A's outputs with B's after the first run, since some formats state no shapes for
them. It then passes each pair to a `Tally`, and a classifier's pair to a `Grader` too.

Values are never changed to make them agree: no softmax is applied, and no class is dropped.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from modelfmt import buffers
from modelfmt.buffers.elements import Array, dtype_name, widened
from modelfmt.buffers.photos import load_photos
from modelfmt.buffers.preparation import PhotoInput, likely_color, photo_inputs
from modelfmt.errors import ModelWarning, UnsupportedFileError, in_file, warn
from modelfmt.loading.labels import Labels
from modelfmt.loading.store import Meter, Progress
from modelfmt.model.tensor import Tensor
from modelfmt.report.spec import Spec
from modelfmt.runtime.accuracy import (
    Gates,
    OutputFigures,
    Tally,
    are_probabilities,
    describe_problem,
    is_named_as_scores,
    is_presumed_classifier,
    score_rows,
)
from modelfmt.runtime.arrays import ArrayFile, Sample, has_file_per_input, is_array_file, shapes_fit
from modelfmt.runtime.engines.process import EngineError
from modelfmt.runtime.grading import Accuracy, Classes, Grader, folder_of
from modelfmt.runtime.inputs import describe_tensor, find_input_files, takes_no_photo
from modelfmt.runtime.layer_errors import LayerError, check_rankable, choose_inputs, rank_layers
from modelfmt.runtime.program import Runnable
from modelfmt.runtime.run import LoadedModel, fitting_labels, load_model
from modelfmt.wording import join_names, pluralize

Shape = Sequence[int]

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Choice(NamedTuple):
    """A model as the user names it: a path or URL, one of its models, and a spec to apply."""

    file: str
    model: str | None = None
    spec: Spec | None = None


def compare(
    first: Choice,
    second: Choice,
    inputs: Sequence[str],
    gates: Gates,
    *,
    labels: str | None = None,
    layers: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    """Run two models on photos, arrays and folders of them, and compare the second with the first.

    `labels` is the path or the locale of the classes' names. It overrides the models' own labels.
    With `layers`, the second model's layers are ranked too, on a few of the inputs.
    """
    files = find_input_files(inputs)
    with ExitStack() as cleanup:
        # A warning about a model's preprocessing would otherwise come again with every photo.
        cleanup.enter_context(warnings.catch_warnings(action="default", category=ModelWarning))
        a = cleanup.enter_context(load_model(*first, labels))
        b = cleanup.enter_context(load_model(*second, None))
        if layers:
            check_rankable(a.runnable, b.runnable)
        files = _join_split_arrays(files, a.runnable.model.inputs)
        samples = _Inputs(a.runnable, b.runnable, files)
        meter = Meter(len(samples), progress)
        chosen = choose_inputs(range(len(samples))) if layers else []
        for_layers = []
        for index, given in enumerate(samples):
            run = _run_both(a, b, given)
            if index == 0:
                outputs = _Outputs(a, b, run, files, labels)
            outputs.add(run)
            if index in chosen:
                for_layers.append(given.a)
            meter.advance(1)
        ranked = None
        if layers:
            ranked = rank_layers(a.runnable, b.runnable, for_layers, Meter(len(chosen), progress))
    result = Comparison(
        a=_describe(a),
        b=_describe(b),
        sample_count=len(samples),
        outputs=[pair.figures() for pair in outputs.pairs],
        names_in_b=[pair.name_in_b for pair in outputs.pairs],
        accuracy=outputs.grader.accuracy() if outputs.grader else None,
        layers=ranked,
        layer_sample_count=len(chosen),
        gates=gates,
    )
    for warning in _warnings(result, outputs.assumed_classifier):
        warn(warning)
    return result


def _join_split_arrays(files: Sequence[str], inputs: Sequence[Tensor]) -> list[str]:
    """Replace the files of a folder with the folder itself, if it has a `.npy` for each input."""
    folders = {file: Path(file).parent for file in files}
    split = {folder for folder in set(folders.values()) if has_file_per_input(folder, inputs)}
    joined = [str(folders[file]) if folders[file] in split else file for file in files]
    return list(dict.fromkeys(joined)) if split else joined


def _warnings(result: Comparison, assumed_classifier: str | None) -> Iterator[str]:
    """Yield a sentence for each output that is not judged, or is judged on an assumption."""
    gates = result.gates
    if not gates.are_set:  # A gate reports these as failures.
        yield from (describe_problem(output) for output in result.outputs if output.problem)
    if gates.min_agreement is None:
        return
    if assumed_classifier and not result.accuracy:
        yield (
            f"--min-agreement takes output {assumed_classifier!r} for a classifier's; "
            "confirm that with --labels, or judge an embedding by --min-snr"
        )
    others = [repr(output.name) for output in result.outputs if output.top1_agreement is None]
    if others and gates.min_snr is None and not result.failures:
        yield f"--min-agreement judges only classifiers; add --min-snr for {join_names(others)}"


class Compared(NamedTuple):
    """One of the two models, and the engine that ran it."""

    file: str
    model: str
    engine: str
    engine_version: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        a: The reference.
        b: The model that is judged.
        sample_count: The number of inputs that both were run on.
        outputs: The figures of each of A's outputs.
        names_in_b: The name that each of those has in B, or None if B lacks it.
        accuracy: The grades of both, or None if no input lies in the folder of a class.
        layers: B's quantized layers, the worst first, or None if they were not asked for.
        layer_sample_count: The number of inputs on which those were measured.
        gates: The limits that B must meet.
    """

    a: Compared
    b: Compared
    sample_count: int
    outputs: Sequence[OutputFigures]
    names_in_b: Sequence[str | None]
    accuracy: Accuracy | None
    layers: Sequence[LayerError] | None
    layer_sample_count: int
    gates: Gates

    @property
    def failures(self) -> list[str]:
        return self.gates.failures(self.outputs)

    def to_json(self) -> dict[str, Any]:
        outputs = zip(self.outputs, self.names_in_b, strict=True)
        return {
            "ok": not self.failures,
            "a": self.a._asdict(),
            "b": self.b._asdict(),
            "sample_count": self.sample_count,
            "outputs": [{**output.to_json(), "name_in_b": name} for output, name in outputs],
            "accuracy": self.accuracy.to_json() if self.accuracy else None,
            "layers": None if self.layers is None else [each.to_json() for each in self.layers],
            "layer_sample_count": self.layer_sample_count or None,
            **vars(self.gates),
            "failures": self.failures,
        }


def _describe(loaded: LoadedModel) -> Compared:
    runnable = loaded.runnable
    return Compared(runnable.file, loaded.name, runnable.engine.name, loaded.engine_version)


class _Input(NamedTuple):
    """One input, as each model's engine takes it."""

    name: str
    file: str
    a: Sequence[Array]
    b: Sequence[Array]


class _Run(NamedTuple):
    """Each model's outputs for one input, as real values."""

    name: str
    file: str
    a: Sequence[Array | None]
    b: Sequence[Array | None]


def _run_both(a: LoadedModel, b: LoadedModel, given: _Input) -> _Run:
    return _Run(given.name, given.file, _run(a, given.name, given.a), _run(b, given.name, given.b))


def _run(loaded: LoadedModel, input_name: str, arrays: Sequence[Array]) -> list[Array | None]:
    """Run a model, and return its outputs dequantized."""
    try:
        outputs = loaded.process.run(arrays)
    except EngineError as error:
        raise EngineError(f"on {input_name}, {error.cause}", file=error.file) from error
    with in_file(loaded.runnable.file):
        return [
            widened(buffers.dequantize(tensor, array))
            if array is not None and dtype_name(array.dtype)
            else array
            for tensor, array in zip(loaded.runnable.model.outputs, outputs, strict=True)
        ]


class _Inputs:
    """The photos and arrays for two models. They are checked at once, and read one at a time.

    A photo goes through each model's own preprocessing. An array is in A's layout.
    """

    def __init__(self, a: Runnable, b: Runnable, files: Sequence[str]) -> None:
        self._a, self._b, self._files = a, b, files
        array_files = {file for file in files if is_array_file(file) or os.path.isdir(file)}
        self._order = _match_inputs(a, b) if array_files else []
        self._arrays = {f: ArrayFile(f, a.model.inputs) for f in files if f in array_files}
        photo = next((file for file in files if file not in array_files), None)
        self._targets = [_photo_inputs(a, b, photo), _photo_inputs(b, a, photo)] if photo else []

    def __len__(self) -> int:
        return sum(len(self._arrays[file]) if file in self._arrays else 1 for file in self._files)

    def __iter__(self) -> Iterator[_Input]:
        for file in self._files:
            if file in self._arrays:
                yield from map(self._convert, self._arrays[file])
            else:
                yield self._prepare(file)

    def _prepare(self, file: str) -> _Input:
        photos, prepared = load_photos(file), []
        for runnable, targets in zip((self._a, self._b), self._targets, strict=True):
            with in_file(runnable.file):
                arrays = {name: x for each in targets for name, x in each.arrays(photos).items()}
            prepared.append([arrays[tensor.name] for tensor in runnable.model.inputs])
        return _Input(file, file, *prepared)

    def _convert(self, sample: Sample) -> _Input:
        for_a = sample.converted(self._a.model.inputs)
        # Either model may take integers as quantized already, so B gets what they mean to A.
        triples = zip(self._a.model.inputs, for_a, sample.arrays, strict=True)
        with in_file(self._a.file):
            real = [
                buffers.dequantize(tensor, fed) if given.dtype.kind in "iu" else given
                for tensor, fed, given in triples
            ]
        inputs = self._b.model.inputs
        pairs = zip(self._order, inputs, strict=True)
        arrays = [_rearranged(real[index], tensor.shape) for index, tensor in pairs]
        for_b = sample._replace(arrays=arrays).converted(inputs)
        return _Input(sample.name, sample.file, for_a, for_b)


def _photo_inputs(runnable: Runnable, other: Runnable, photo: str) -> list[PhotoInput]:
    """Return where a photo enters a model. One without preprocessing may take the other's."""
    inputs = runnable.model.inputs
    targets = photo_inputs(runnable.model) or _borrow_preprocessing(runnable, other)
    filled = {tensor.name for target in targets for tensor in target.tensors}
    with in_file(runnable.file):
        if not inputs:
            raise UnsupportedFileError("the model takes no input")
        for tensor in inputs:
            if tensor.name not in filled:
                raise takes_no_photo(tensor, photo)
    return targets


def _borrow_preprocessing(runnable: Runnable, other: Runnable) -> list[PhotoInput]:
    """Return the other model's steps for this one, so that both get the same real values.

    That is not possible if the other model's program does some of the steps itself.
    """
    inputs, lent = runnable.model.inputs, photo_inputs(other.model)
    if not (len(inputs) == len(other.model.inputs) == len(lent) == 1):
        return []
    step = lent[0].step
    if step.compiled_in or likely_color(inputs[0]) is None:
        return []
    warn(f"{runnable.file} states no preprocessing, so it gets that of {other.file}")
    has_same_shape = inputs[0].shape == other.model.inputs[0].shape
    return [PhotoInput([inputs[0]], step if has_same_shape else replace(step, layout=None))]


def _match_inputs(a: Runnable, b: Runnable) -> list[int]:
    """Return the index in A of each of B's inputs. Raise unless the same arrays can feed both."""
    ours, theirs = b.model.inputs, a.model.inputs
    shapes = [tensor.shape for tensor in ours], [tensor.shape for tensor in theirs]
    order = _match(ours, theirs, *shapes)
    fitting = [
        index
        for tensor, index in zip(ours, order, strict=True)
        if index is not None and _are_alike(tensor.shape, theirs[index].shape)
    ]
    if not len(fitting) == len(ours) == len(theirs):
        found = f"it takes {_list_tensors(ours)}, and {a.file} takes {_list_tensors(theirs)}"
        raise UnsupportedFileError(f"the same arrays cannot feed both: {found}", file=b.file)
    _warn_of_other_names("inputs", [(theirs[i], t) for t, i in zip(ours, fitting, strict=True)])
    return fitting


def _match_outputs(a: Runnable, b: Runnable, run: _Run) -> list[int | None]:
    """Return the index in B of each of A's outputs, or None if it has no counterpart."""
    ours, theirs = a.model.outputs, b.model.outputs
    shapes = ([None if x is None else x.shape for x in arrays] for arrays in (run.a, run.b))
    matches = _match(ours, theirs, *shapes)
    pairs = [(t, theirs[i]) for t, i in zip(ours, matches, strict=True) if i is not None]
    _warn_of_other_names("outputs", pairs)
    if extra := [repr(tensor.name) for i, tensor in enumerate(theirs) if i not in matches]:
        warn(f"{b.file}: left out the outputs that match none of {a.file}: {join_names(extra)}")
    return matches


def _list_tensors(tensors: Sequence[Tensor]) -> str:
    return join_names([describe_tensor(tensor) for tensor in tensors]) if tensors else "nothing"


def _match(
    ours: Sequence[Tensor],
    theirs: Sequence[Tensor],
    our_shapes: Sequence[Shape | None],
    their_shapes: Sequence[Shape | None],
) -> list[int | None]:
    """Return the index in `theirs` of each of our tensors, or None if it has no counterpart.

    Tensors are matched by name. If both models have equally many, each of the rest is matched with
    the first free one of a similar shape. If one is then left on each side, the two are matched
    anyway, so that the difference in their shapes is reported.
    """
    matches: list[int | None] = [None] * len(ours)
    free = dict(enumerate(theirs))

    def take(position: int, candidates: Iterator[int]) -> None:
        if matches[position] is None and (index := next(candidates, None)) is not None:
            matches[position] = index
            del free[index]

    # A signature's names are tried first, since a converter keeps them but renumbers its tensors.
    for position, tensor in enumerate(ours):
        take(position, (i for i, t in free.items() if _public_name(t) == _public_name(tensor)))
    for position, tensor in enumerate(ours):
        take(position, (i for i, t in free.items() if t.name == tensor.name))
    if len(ours) == len(theirs):
        for position, shape in enumerate(our_shapes):
            take(position, (i for i in free if _are_alike(shape, their_shapes[i])))
        if len(free) == 1:
            take(matches.index(None), iter(free))
    return matches


def _public_name(tensor: Tensor) -> str:
    return tensor.alias or tensor.name


def _warn_of_other_names(role: str, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Warn of the pairs that were not matched by name, unless there was no other way to pair."""
    guessed = [
        f"{a.name!r} with {b.name!r}"
        for a, b in pairs
        if a.name != b.name and _public_name(a) != _public_name(b)
    ]
    if guessed and len(pairs) > 1:
        warn(f"{role} of other names are matched by position and shape: {join_names(guessed)}")


def _are_alike(first: Shape | None, second: Shape | None) -> bool:
    """Return whether two shapes can be equal, ignoring the layout and dimensions of length 1."""
    if first is None or second is None or shapes_fit(first, second):
        return True
    return _transposition(first, second) is not None or _squeezed(first) == _squeezed(second)


def _squeezed(shape: Shape) -> list[int]:
    return [length for length in shape if length not in (1, -1)]


def _transposition(shape: Shape, wanted: Shape) -> Shape | None:
    """Return the axes that turn NCHW into NHWC or back, if just one way gives the wanted shape."""
    ways = (_TO_NCHW, _TO_NHWC) if len(shape) == 4 else ()
    fitting = [axes for axes in ways if shapes_fit([shape[axis] for axis in axes], wanted)]
    return fitting[0] if len(fitting) == 1 else None


def _rearranged(array: Array, wanted: Shape | None) -> Array:
    """Return an array in the wanted shape, if only its layout or axes of length 1 differ."""
    if wanted is None or shapes_fit(array.shape, wanted):
        return array
    if axes := _transposition(array.shape, wanted):
        return array.transpose(axes)
    if _squeezed(array.shape) == _squeezed(wanted):
        return array.reshape([abs(length) for length in wanted])
    return array


class _Pair(NamedTuple):
    """One of A's outputs, and its counterpart in B if it has one.

    `problem` is the reason, if any, why the two cannot be compared whatever their values are.
    """

    tally: Tally
    index_in_b: int | None = None
    name_in_b: str | None = None
    problem: str | None = None

    def figures(self) -> OutputFigures:
        if self.problem:
            return OutputFigures(name=self.tally.name, problem=self.problem)
        return self.tally.figures()


class _Outputs:
    """The running figures of each of A's outputs. The first run pairs them with B's.

    Attributes:
        pairs: Each of A's outputs, with its counterpart.
        grader: The grader of the output whose classes the folders name, if there is one.
        assumed_classifier: The output that is taken for a classifier's just because it is alone.
    """

    def __init__(
        self, a: LoadedModel, b: LoadedModel, run: _Run, files: Sequence[str], labels: str | None
    ) -> None:
        self._a, self._b, self._has_given_labels = a, b, bool(labels)
        # Within one format, another layout is a change that the caller would notice.
        self._may_transpose = a.runnable.engine.format != b.runnable.engine.format
        self._folders = set(map(folder_of, files))
        self._graders: list[Grader] = []
        self.assumed_classifier: str | None = None
        matches = _match_outputs(a.runnable, b.runnable, run)
        self.pairs = [self._pair(run, *indices) for indices in enumerate(matches)]
        self.grader = _choose_grader(self._graders, self._folders)
        if labels and not any(grader.is_labelled for grader in self._graders):
            warn(f"{labels} is not used: no pair of outputs has {a.label_sets[0].classes} scores")

    def add(self, run: _Run) -> None:
        for pair, expected in zip(self.pairs, run.a, strict=True):
            found = None if pair.index_in_b is None else run.b[pair.index_in_b]
            if self._may_transpose and expected is not None and found is not None:
                found = _rearranged(found, expected.shape)
            pair.tally.add(run.name, expected, found)
            if self.grader and self.grader.output == pair.tally.name:
                self.grader.add(run.file, (expected, found))

    def _pair(self, run: _Run, index: int, index_in_b: int | None) -> _Pair:
        """Return the pair of two outputs, and add a grader for it if it is a classifier's."""
        outputs = self._a.runnable.model.outputs
        name = outputs[index].name
        if index_in_b is None:
            return _Pair(Tally(name, names_classes=False), problem="no output of B matches it")
        name_in_b = self._b.runnable.model.outputs[index_in_b].name
        expected, found = run.a[index], run.b[index_in_b]
        if expected is not None and found is not None:
            self._warn_of_other_form(name, expected, found)
        classes = self._classes(name, name_in_b, expected, found)
        has_labels = bool(classes and classes[0].labels)
        is_presumed = is_presumed_classifier(name, expected, output_count=len(outputs))
        names_classes = has_labels or is_presumed
        is_certain = has_labels or _holds_probabilities(expected)
        if classes and (names_classes or is_certain):
            self._graders.append(Grader(name, self._folders, *classes))
            if not (is_certain or is_named_as_scores(name)):
                self.assumed_classifier = name
        is_reordered = classes and _are_reordered(classes[0].labels, classes[1].labels)
        problem = "the two models' labels are in different orders" if is_reordered else None
        return _Pair(Tally(name, names_classes=names_classes), index_in_b, name_in_b, problem)

    def _classes(
        self, name: str, name_in_b: str, expected: Array | None, found: Array | None
    ) -> tuple[Classes, Classes] | None:
        """Return each model's classes, if both give scores. One may borrow the other's labels."""
        rows_a, rows_b = (None if x is None else score_rows(x) for x in (expected, found))
        if rows_a is None or rows_b is None:
            return None

        def labels(classes: int, *, prefers_a: bool) -> Labels | None:
            of_a = fitting_labels(self._a.label_sets, name, classes)
            of_b = fitting_labels(self._b.label_sets, name_in_b, classes)
            return (of_a or of_b) if prefers_a else (of_b or of_a)

        in_a, in_b = rows_a.shape[1], rows_b.shape[1]
        return (
            Classes(in_a, labels(in_a, prefers_a=True)),
            Classes(in_b, labels(in_b, prefers_a=self._has_given_labels)),
        )

    def _warn_of_other_form(self, name: str, expected: Array, found: Array) -> None:
        """Warn if two outputs seem to hold the same thing in different ways."""
        if self._may_transpose and expected.ndim == 4 and expected.squeeze().ndim > 1:
            if expected.shape != found.shape and _transposition(found.shape, expected.shape):
                warn(f"output {name!r} is NCHW in one model and NHWC in the other; transposing B's")
            elif len({*expected.shape[1:], *found.shape[1:]}) == 1:
                problem = f"the shape of output {name!r} does not tell NCHW from NHWC"
                warn(f"{problem}; taking both models to have the same layout")
        for scores, other in ((expected, found), (found, expected)):
            is_scores = _holds_probabilities(scores) and score_rows(other) is not None
            if is_scores and (other.min() < 0 or other.max() > 1):
                problem = f"output {name!r} holds probabilities in only one model"
                warn(f"{problem}; if the other gives logits, only the agreement has a meaning")


def _are_reordered(first: Labels | None, second: Labels | None) -> bool:
    """Return whether two sets of labels give the same names to different classes."""
    if first is None or second is None or first.by_index == second.by_index:
        return False
    return sorted(first.by_index.values()) == sorted(second.by_index.values())


def _holds_probabilities(output: Array | None) -> bool:
    rows = None if output is None else score_rows(output)
    return rows is not None and are_probabilities(rows)


def _choose_grader(graders: Sequence[Grader], folders: set[str]) -> Grader | None:
    """Return the grader that knows the most folders, if it knows any. Warn of the other folders."""
    best = max(graders, key=lambda grader: len(grader.matched), default=None)
    if best is None:
        return None
    if best.unmatched and len(folders) > 1:
        folder_count, names = pluralize(len(best.unmatched), "folder"), join_names(best.unmatched)
        problem = f"no single class of both models is named by {folder_count}"
        hint = "" if best.is_labelled else "; give the classes' names with --labels"
        warn(f"{problem}, which the accuracy leaves out: {names}{hint}")
    if best.may_count_otherwise:
        warn(
            f"the folders are taken for indices of output {best.output!r}, counted from 0, though "
            "not every class has one; if the model has a background class, the accuracy is wrong"
        )
    return best if best.matched else None
