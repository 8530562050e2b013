"""One model, run on each set of inputs."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from modelfmt.errors import UsageError, in_file, warn
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Store
from modelfmt.model.model import Model
from modelfmt.report.spec import Spec
from modelfmt.runtime.engines.process import start_engine
from modelfmt.runtime.engines.session import Settings
from modelfmt.runtime.program import open_runnable
from modelfmt.runtime.running.inputs import Feed, read_inputs, read_overrides, split_runs
from modelfmt.runtime.running.labels import read_labels, stored_labels
from modelfmt.runtime.running.outputs import Output, real_outputs, with_top_classes
from modelfmt.runtime.running.saving import save

_MAX_THREADS = 4


@dataclass(frozen=True, kw_only=True)
class Inference:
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
            "file": self.file,
            "model": self.model,
            "engine": self.engine,
            "engine_version": self.engine_version,
            "inputs": inputs,
            "outputs": [output.to_json() for output in self.outputs],
            "saved": list(self.saved),
        }


def infer(
    file: str,
    inputs: Sequence[str],
    *,
    model: str | None = None,
    spec: str | None = None,
    labels: str | None = None,
    output: str | None = None,
) -> Generator[Inference, None, None]:
    """Each of `inputs` is FILE or NAME=FILE, and `spec` a path or the JSON itself."""
    with ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(file))
        name = store.choose(model)
        runnable = cleanup.enter_context(open_runnable(store, name, _described(store, name, spec)))
        candidates = [read_labels(labels)] if labels else stored_labels(store, name, runnable)
        engine = cleanup.enter_context(start_engine(runnable))
        version = engine.load(Settings(min(os.cpu_count() or 1, _MAX_THREADS)))
        with in_file(runnable.file):
            overrides, inputs = read_overrides(runnable.model, engine.optional_inputs(), inputs)
        for feed in overrides:
            engine.override(feed.name, feed.array)
        runs = split_runs(runnable.model, inputs)
        if output is not None and len(runs) > 1:
            raise UsageError(f"-o saves one run, and these inputs make {len(runs)}")
        for words in runs:
            with in_file(runnable.file):
                feeds = read_inputs(runnable.model, words)
                arrays = engine.run([feed.array for feed in feeds])
                outputs = with_top_classes(real_outputs(runnable.model, arrays), candidates)
            if labels and not any(output.top for output in outputs):
                warn(f"{labels} is not used: no output is a row of {candidates[0].classes} scores")
            feeds += overrides
            sources = [file, *store.local_paths(), spec, labels, *(feed.file for feed in feeds)]
            yield Inference(
                file=runnable.file,
                model=name,
                engine=runnable.engine.name,
                engine_version=version,
                inputs=feeds,
                outputs=outputs,
                saved=[] if output is None else save(outputs, output, sources),
                is_one_of_several=len(runs) > 1,
            )


def _described(store: Store, name: str, spec: str | None) -> Model | None:
    if spec is None:
        return None
    loaded = Spec.load(spec)
    known = [store.model(each) for each in store.names]
    described = dict(loaded.describe(known, store.described_by_programs(), name).models)
    if name not in described:
        raise UsageError(f"the spec does not describe model {name!r}")
    return described[name]
