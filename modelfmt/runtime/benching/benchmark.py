"""Models, each in its own process, timed in turns so that a busy spell touches all alike."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from modelfmt.errors import (
    ModelError,
    UnknownFormatError,
    UsageError,
    describe_error,
    in_file,
    unknown_name,
)
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import REPORT, Meter, Progress, Store
from modelfmt.model.measurements import Layer
from modelfmt.packing.editing import require_editable, update_model
from modelfmt.runtime.benching.plan import Plan
from modelfmt.runtime.benching.results import Benchmark, Result, Skipped
from modelfmt.runtime.benching.samples import Shape, format_shape, input_shapes, sample_inputs
from modelfmt.runtime.engines.process import EngineError, EngineProcess, start_engine
from modelfmt.runtime.engines.session import DEFAULT_BACKEND, Settings
from modelfmt.runtime.program import Runnable, open_runnable
from modelfmt.runtime.timing import Timing
from modelfmt.wire.locations import display_name
from modelfmt.wording import pluralize

_CALLS_A_TURN = 5
_MAX_LAYER_LOOPS = 50  # a trace grows with every run


def benchmark(locations: Sequence[str], plan: Plan, progress: Progress | None = None) -> Benchmark:
    """Each location is a model's file, or a folder of them."""
    if plan.into is not None:
        _check_target(plan.into, plan.model, locations)
    with ExitStack() as cleanup:
        race = _Race(plan, cleanup)
        for location in locations:
            if os.path.isdir(location):
                race.enter_folder(location)
            else:
                race.enter(location, was_named=True)
        race.check_shape_names()
        race.run(progress)
        found = race.finish()
    if plan.into is not None and found.results:
        profiles = [result.to_profile() for result in found.results]
        update_model(plan.into, lambda m: replace(m, profiles=(*m.profiles, *profiles)), plan.model)
    return found


def _check_target(into: str, model: str | None, locations: Sequence[str]) -> None:
    if len(locations) > 1 or os.path.isdir(locations[0]):
        raise UsageError("--into stores the times of one model; give one FILE")
    require_editable(into)
    with open_store(into) as store, in_file(into):
        store.choose(model)
    if not os.access(into, os.W_OK):
        raise PermissionError(f"{into}: it is read-only, so no times can be stored in it")


@dataclass(kw_only=True, eq=False)
class _Contender:
    process: EngineProcess
    settings: Settings
    engine_version: str
    shapes: dict[str, Shape]
    remark: str
    """On the shapes that we chose, if any."""
    was_named: bool
    samples_us: list[float] = field(default_factory=list)


class _Race:
    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        self._plan = plan
        self._cleanup = cleanup
        self._contenders: list[_Contender] = []
        self._input_names: dict[str, None] = {}
        self._skipped: list[Skipped] = []
        self._notes: list[str] = []
        self._warnings: list[str] = []
        if (plan.threads or 1) > (cores := os.cpu_count() or 1):
            self._warnings.append(f"--threads is more than the {pluralize(cores, 'core')} here")

    def enter_folder(self, folder: str) -> None:
        are_models = [self.enter(file, was_named=False) for file in _files_under(folder)]
        if not any(are_models):
            self._skipped.append(Skipped(folder, "the folder holds no model", was_named=True))
        elif others := are_models.count(False):
            self._notes.append(f"{folder}: left out {pluralize(others, 'file')} of no model format")

    def enter(self, file: str, *, was_named: bool) -> bool:
        """Returns whether the file is a model at all."""
        with self._skipping(display_name(file), was_named):
            store = open_store(file) if was_named else _model_store(file)
            if store is None:
                return False
            with store:
                runnable = self._cleanup.enter_context(open_runnable(store, self._choice(store)))
            self._enter_model(runnable, was_named)
        return True

    def check_shape_names(self) -> None:
        for name in self._plan.shapes if self._contenders else ():
            if name not in self._input_names:
                raise unknown_name("input", name, self._input_names)

    def run(self, progress: Progress | None) -> None:
        loops = self._plan.loops
        meter = Meter(loops * len(self._contenders), progress)
        # Another model's turn has emptied the caches that the warm-up filled.
        rewarming = int(len(self._contenders) > 1 and self._plan.warmup > 0)
        for done in range(0, loops, _CALLS_A_TURN):
            calls = min(_CALLS_A_TURN, loops - done)
            for contender in list(self._contenders):
                self._take_turn(contender, calls, rewarming if done else self._plan.warmup)
                meter.advance(calls)

    def finish(self) -> Benchmark:
        results = [self._result(contender) for contender in self._contenders]
        self._notes += [
            f"{c.process.runnable.file}: {c.remark}" for c in self._contenders if c.remark
        ]
        return Benchmark(
            results=results,
            skipped=list(dict.fromkeys(self._skipped)),
            notes=list(dict.fromkeys(self._notes)),
            warnings=list(dict.fromkeys(self._warnings)),
        )

    def _choice(self, store: Store) -> str:
        """With --into, --model may name the container's model for a file that has just one."""
        if self._plan.into is not None and len(store.names) == 1:
            return store.names[0]
        return store.choose(self._plan.model)

    def _enter_model(self, runnable: Runnable, was_named: bool) -> None:
        model = runnable.model
        self._input_names |= {key: None for t in model.inputs for key in (t.name, t.alias) if key}
        with in_file(runnable.file):
            shapes, chosen = input_shapes(model, self._plan.shapes)
            arrays = sample_inputs(model, shapes)
        taken = " ".join(format_shape(name, shapes[name]) for name in chosen)
        remark = taken and f"dynamic shape; took {taken}, which --shape changes"
        self._warnings += self._plan.unmet(runnable.engine)
        for settings in self._plan.settings(runnable.engine):
            with self._skipping(runnable.file, was_named, remark):
                process = self._cleanup.enter_context(start_engine(runnable))
                version = process.load(settings)
                process.feed(arrays)
                self._contenders.append(
                    _Contender(
                        process=process,
                        settings=settings,
                        engine_version=version,
                        shapes=shapes,
                        remark=remark,
                        was_named=was_named,
                    )
                )

    def _take_turn(self, contender: _Contender, calls: int, warmup: int) -> None:
        file = contender.process.runnable.file
        with self._skipping(file, contender.was_named, contender.remark):
            contender.samples_us += contender.process.time(calls, warmup)
            return
        self._contenders.remove(contender)

    def _result(self, contender: _Contender) -> Result:
        runnable = contender.process.runnable
        return Result(
            file=runnable.file,
            model=runnable.model.name,
            variant=self._plan.variant(runnable.engine, contender.settings),
            context=_context(contender),
            shapes=contender.shapes,
            open_inputs=[
                t.name for t in runnable.model.inputs if t.shape != contender.shapes[t.name]
            ],
            timing=Timing(samples_us=tuple(contender.samples_us), warmup=self._plan.warmup),
            layers=self._layers(contender.process),
        )

    def _layers(self, process: EngineProcess) -> list[Layer]:
        """In runs of their own, since timing each layer slows the whole."""
        if not (self._plan.layers and process.runnable.engine.times_layers):
            return []
        try:
            loops, warmup = (
                min(n, _MAX_LAYER_LOOPS) for n in (self._plan.loops, self._plan.warmup)
            )
            return process.layers(loops, warmup)
        except EngineError as error:
            self._warnings.append(str(error))
            return []

    @contextmanager
    def _skipping(self, file: str, was_named: bool, remark: str = "") -> Iterator[None]:
        """One model's failure must not cost the others their times."""
        try:
            yield
        except (ModelError, OSError, UsageError) as error:
            if was_named and isinstance(error, UsageError):
                raise
            reason = describe_error(error, known_file=file)
            reason += f" ({remark})" if remark and isinstance(error, EngineError) else ""
            self._skipped.append(Skipped(file, reason, was_named))


def _context(contender: _Contender) -> dict[str, Any]:
    engine, settings = contender.process.runnable.engine, contender.settings
    has_threads = settings.backend == DEFAULT_BACKEND or not engine.threads_need_cpu
    return {
        "source": "host",
        "engine": engine.name,
        "engine_version": contender.engine_version,
        "threads": settings.threads if has_threads else None,
        "backend": settings.backend,
        "fusion": settings.fusion,
    }


def _files_under(root: str) -> Iterator[str]:
    """By name, without the hidden ones."""
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if os.path.isfile(path) and os.path.getsize(path))


def _model_store(file: str) -> Store | None:
    """None for what usually lies beside models: photos, labels, specs."""
    try:
        store = open_store(file)
    except UnknownFormatError:
        return None
    if store.format == REPORT:
        store.close()
        return None
    return store
