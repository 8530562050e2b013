"""`modelfmt bench`: time models against each other.

Each model gets a process of its own for each combination of settings. The processes take turns of
a few calls, so that a busy spell on the machine slows them all alike. A model that fails is
skipped, and the others still get their times.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from modelfmt import errors
from modelfmt.errors import ModelError, UsageError, in_file
from modelfmt.loading.collection import Entry, models_in
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import REPORT, Meter, Progress
from modelfmt.model.measurements import Layer, Profile
from modelfmt.packing.editing import require_editable, update_model
from modelfmt.report.sections import profile_to_json
from modelfmt.runtime.engines import DEFAULT_BACKEND, Placement, Settings
from modelfmt.runtime.engines.catalog import Engine
from modelfmt.runtime.engines.process import EngineError, EngineProcess, start_engine
from modelfmt.runtime.inputs import Shape, input_shapes, sample_inputs
from modelfmt.runtime.program import Runnable, open_runnable
from modelfmt.runtime.timing import Timing, check_counts, exceeds_noise, speedup
from modelfmt.vendors import file_names, registry
from modelfmt.wire.locations import display_name
from modelfmt.wording import join_names, pluralize

MAX_THREADS = 1024
_CALLS_PER_TURN = 5
_MAX_LAYER_LOOPS = 50  # An engine's trace grows with every run.


def benchmark(locations: Sequence[str], plan: Plan, progress: Progress | None = None) -> Benchmark:
    """Time the models at `locations`, each of which is a model's file or a folder of them."""
    if plan.into is not None:
        _check_target(plan.into, plan.model, locations)
    with ExitStack() as cleanup:
        run = _BenchRun(plan, cleanup)
        for location in locations:
            if os.path.isdir(location):
                run.add_folder(location)
            else:
                run.add_model(Entry(location), was_named=True)
        outcome = run.measure(progress)
    if plan.into is not None and outcome.results:
        profiles = [result.to_profile() for result in outcome.results]
        update_model(plan.into, lambda m: replace(m, profiles=(*m.profiles, *profiles)), plan.model)
    return outcome


def _check_target(into: str, model: str | None, locations: Sequence[str]) -> None:
    """Raise now if the times could not be stored in the container `into` after the work."""
    if len(locations) > 1 or os.path.isdir(locations[0]):
        raise UsageError("--into stores the times of one model; give one FILE")
    require_editable(into)
    with open_store(into) as store, in_file(into):
        store.choose(model)
    if not os.access(into, os.W_OK):
        raise PermissionError(f"{into}: it is read-only, so no times can be stored in it")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of `modelfmt bench`. None stands for an option that was not given."""

    loops: int
    warmup: int
    threads: int | None
    backends: Sequence[str]
    fusions: Sequence[bool] | None
    layers: bool
    shapes: Mapping[str, Shape]
    model: str | None
    into: str | None

    def __post_init__(self) -> None:
        check_counts(self.loops, self.warmup)
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise UsageError(f"expected 1 to {MAX_THREADS} threads, found {self.threads}")

    def variants(self, engine: Engine) -> Iterator[tuple[str, Settings]]:
        """Yield a label and the settings for each combination of settings that is to be timed."""
        fusions = self.fusions if engine.can_disable_fusion else None
        for backend, fusion in product(self.backends, fusions or [True]):
            words = [] if list(self.backends) == [DEFAULT_BACKEND] else [f"backend={backend}"]
            if fusions:
                words.append(f"fusion={'on' if fusion else 'off'}")
            yield " ".join(words), Settings(self.threads or 1, backend, fusion)

    def unsupported_options(self, engine: Engine) -> Iterator[str]:
        """Yield a warning for each option that this engine cannot follow."""
        if self.fusions and not engine.can_disable_fusion:
            title = registry.by_name(engine.format).title
            yield f"--fusion does not apply to {title} models, whose fusion cannot be turned off"
        if self.layers and not engine.times_layers:
            yield f"--layers does not apply to {engine.title}, which gives Python no layer times"
        if self.threads and engine.threads_need_cpu and set(self.backends) != {DEFAULT_BACKEND}:
            yield f"--threads applies only to the {DEFAULT_BACKEND} backend of {engine.title}"


class Benchmark(NamedTuple):
    """The outcome of `benchmark`.

    Attributes:
        results: The times. The first result is the baseline for the others.
        skipped: The models that could not be timed.
        notes: The choices that we made for the user, such as the shape of a dynamic input.
        warnings: The requests that could not be followed.
    """

    results: Sequence[Result]
    skipped: Sequence[Skipped]
    notes: Sequence[str]
    warnings: Sequence[str]

    def against_baseline(self, result: Result) -> tuple[float | None, bool | None]:
        """Return a result's speed-up over the first one, and whether that exceeds the noise."""
        first = self.results[0]
        if result is first:
            return 1.0, None
        return speedup(result.timing, first.timing), exceeds_noise(result.timing, first.timing)

    def to_json(self) -> dict[str, Any]:
        return {
            "results": list(map(self._result_to_json, self.results)),
            "skipped": [{"file": entry.file, "reason": entry.reason} for entry in self.skipped],
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }

    def _result_to_json(self, result: Result) -> dict[str, Any]:
        ratio, is_significant = self.against_baseline(result)
        return {
            "name": result.name,
            "file": result.runnable.file,
            "model": result.runnable.model.name,
            **result.context,
            "shapes": {name: list(shape) for name, shape in result.shapes.items()},
            **result.timing.to_json(),
            "speedup": ratio,
            "exceeds_noise": is_significant,
            "layers": profile_to_json(result.to_profile())["layers"],
        }


@dataclass(eq=False)
class Result:
    """The times of one model under one combination of settings. Each turn adds its samples.

    Attributes:
        variant: The label that tells it from the model's other results. It may be empty.
        context: The engine, its version, its settings, and any work that fell to the CPU.
        shapes: The shape at which each input was timed.
    """

    runnable: Runnable
    variant: str
    context: Mapping[str, Any]
    shapes: Mapping[str, Shape]
    warmup: int
    samples_us: list[float] = field(default_factory=list)
    layers: Sequence[Layer] = ()

    @property
    def name(self) -> str:
        return f"{self.runnable.file} {self.variant}".rstrip()

    @property
    def timing(self) -> Timing:
        return Timing(samples_us=self.samples_us, warmup=self.warmup)

    def to_profile(self) -> Profile:
        dynamic = [t.name for t in self.runnable.model.inputs if t.shape != self.shapes[t.name]]
        shapes = _format_shapes(self.shapes, dynamic)
        return Profile(
            name=f"{self.runnable.engine.name} {self.variant}".rstrip(),
            total_us=self.timing.median_us,
            context={"source": "host", **self.context, "shapes": shapes or None},
            statistics=self.timing.to_json(),
            layers=self.layers,
        )


class Skipped(NamedTuple):
    """A file that could not be timed. `was_named` is false if it was only found in a folder."""

    file: str
    reason: str
    was_named: bool


class _Job(NamedTuple):
    """A process that is being timed. `shape_note` says which shapes we guessed, if any."""

    process: EngineProcess
    result: Result
    was_named: bool
    shape_note: str


class _BenchRun:
    """The state of one benchmark: models are added, and then `measure` times them all."""

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        self._plan, self._cleanup = plan, cleanup
        self._jobs: list[_Job] = []
        self._input_names: list[str] = []
        self._skipped: list[Skipped] = []
        self._notes: list[str] = []
        self._warnings: list[str] = []
        if (plan.threads or 1) > (cores := os.cpu_count() or 1):
            self._warnings.append(f"--threads is more than the {pluralize(cores, 'core')} here")

    def add_folder(self, folder: str) -> None:
        entries = sorted(filter(_is_visible, models_in(folder)), key=_walk_order)
        models = {entry.location for entry in entries if self.add_model(entry, was_named=False)}
        if not models:
            self._skipped.append(Skipped(folder, "the folder holds no model", was_named=True))
        elif others := sum(file not in models for file in _files_under(folder)):
            self._notes.append(f"{folder}: left out {pluralize(others, 'file')} of no model format")

    def add_model(self, entry: Entry, *, was_named: bool) -> bool:
        """Load a model, or record why it is skipped. Return whether it is a model at all."""
        with self._skip_on_error(display_name(entry.location), was_named):
            try:
                store = open_store(entry.require())
            except errors.UnknownFormatError:
                if was_named:
                    raise
                return False  # It is named like a model, but is not one.
            with store:
                if store.format == REPORT and not was_named:
                    return False
                # With --into, --model may name the container's model rather than the file's.
                takes_only_model = self._plan.into is not None and len(store.names) == 1
                name = store.choose(None if takes_only_model else self._plan.model)
                runnable = self._cleanup.enter_context(open_runnable(store, name))
            self._start_jobs(runnable, was_named)
        return True

    def measure(self, progress: Progress | None) -> Benchmark:
        plan = self._plan
        for name in plan.shapes:
            if self._jobs and name not in self._input_names:
                raise errors.unknown_name("input", name, dict.fromkeys(self._input_names))
        meter = Meter(plan.loops * len(self._jobs), progress)
        # Another model's turn empties the caches, so each later turn begins with an untimed call.
        later_warmup = min(plan.warmup, 1) if len(self._jobs) > 1 else 0
        for done in range(0, plan.loops, _CALLS_PER_TURN):
            calls = min(_CALLS_PER_TURN, plan.loops - done)
            for job in list(self._jobs):
                if not self._take_turn(job, calls, later_warmup if done else plan.warmup):
                    self._jobs.remove(job)
                meter.advance(calls)
        # The layers get runs of their own, since timing each layer slows the whole model.
        loops, warmup = min(plan.loops, _MAX_LAYER_LOOPS), min(plan.warmup, _MAX_LAYER_LOOPS)
        for job in self._jobs:
            if plan.layers and job.process.runnable.engine.times_layers:
                try:
                    job.result.layers = job.process.layers(loops, warmup)
                except EngineError as error:
                    self._warnings.append(str(error))
            if untimed := sum(layer.time_us is None for layer in job.result.layers):
                count = pluralize(untimed, "layer")
                self._notes.append(f"{job.result.name}: the engine gives no time for {count}")
            if job.shape_note:
                self._notes.append(f"{job.process.runnable.file}: {job.shape_note}")
        return Benchmark(
            results=[job.result for job in self._jobs],
            skipped=list(dict.fromkeys(self._skipped)),
            notes=list(dict.fromkeys(self._notes)),
            warnings=list(dict.fromkeys(self._warnings)),
        )

    def _start_jobs(self, runnable: Runnable, was_named: bool) -> None:
        """Start a process for each variant of a model, and feed it the inputs to be timed on."""
        model, engine = runnable.model, runnable.engine
        self._input_names += [key for t in model.inputs for key in (t.name, t.alias) if key]
        with in_file(runnable.file):
            shapes, guessed = input_shapes(model, self._plan.shapes)
            arrays = sample_inputs(model, shapes)
        guesses = _format_shapes(shapes, guessed)
        shape_note = f"dynamic shape; took {guesses}, which --shape changes" if guessed else ""
        self._warnings += self._plan.unsupported_options(engine)
        for variant, settings in self._plan.variants(engine):
            with self._skip_on_error(runnable.file, was_named, shape_note):
                process = self._cleanup.enter_context(start_engine(runnable))
                version = process.load(settings)
                process.feed(arrays)
                context = {"engine": engine.name, "engine_version": version, **settings._asdict()}
                if engine.threads_need_cpu and settings.backend != DEFAULT_BACKEND:
                    context["threads"] = None
                placement = process.placement()
                context |= self._check_placement(runnable.file, settings.backend, placement)
                result = Result(runnable, variant, context, shapes, self._plan.warmup)
                self._jobs.append(_Job(process, result, was_named, shape_note))

    def _check_placement(self, file: str, backend: str, placement: Placement) -> dict[str, Any]:
        """Warn if the CPU does a backend's work, and return those facts for a result's context."""
        if placement.backend_layers == 0:
            raise EngineError(f"the {backend} backend runs none of its layers; use --backend cpu")
        context: dict[str, Any] = {}
        if count := len(placement.cpu_ops):
            context["cpu_layers"] = count
            total = count + (placement.backend_layers or 0)
            ops = join_names(list(dict.fromkeys(placement.cpu_ops)))
            self._warnings.append(
                f"{file}: the {backend} backend leaves {count:,} of {total:,} layers "
                f"to the CPU: {ops}"
            )
        if adapter := placement.software_adapter:
            context["software_adapter"] = adapter
            self._warnings.append(
                f"the {backend} backend runs on a software adapter, {adapter}, "
                "so its times say nothing about a GPU"
            )
        return context

    def _take_turn(self, job: _Job, calls: int, warmup: int) -> bool:
        """Time some more calls, and return whether they succeeded."""
        with self._skip_on_error(job.process.runnable.file, job.was_named, job.shape_note):
            job.result.samples_us += job.process.time(calls, warmup)
            return True
        return False

    @contextmanager
    def _skip_on_error(self, file: str, was_named: bool, shape_note: str = "") -> Iterator[None]:
        """Record an error as a skipped file. A `UsageError` about a named file is raised."""
        try:
            yield
        except (ModelError, OSError, UsageError) as error:
            if was_named and isinstance(error, UsageError):
                raise
            reason = errors.describe_error(error, known_file=file)
            if shape_note and isinstance(error, EngineError):
                reason += f" ({shape_note})"
            self._skipped.append(Skipped(file, reason, was_named))


def _format_shapes(shapes: Mapping[str, Shape], names: Iterable[str]) -> str:
    """Return the shapes of the named inputs, as `--shape` takes them."""
    return " ".join(f"{name}={','.join(map(str, shapes[name]))}" for name in names)


def _is_visible(entry: Entry) -> bool:
    """Return False for a hidden file, such as an editor's backup."""
    path = str(entry.location)
    return os.path.isdir(path) or not os.path.basename(path).startswith(".")


def _walk_order(entry: Entry) -> tuple[list[str], str]:
    """Put a folder's own files before its subfolders, since the first model is the baseline."""
    folder, name = os.path.split(str(entry.location))
    return folder.split(os.sep), name


def _files_under(root: str) -> Iterator[str]:
    """Yield the files in and below a folder, except hidden and empty ones, and shards."""
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not file_names.is_cache(name)]
        for name in names:
            path = os.path.join(folder, name)
            is_counted = not name.startswith(".") and not file_names.is_safetensors(name)
            if is_counted and os.path.isfile(path) and os.path.getsize(path):
                yield path
