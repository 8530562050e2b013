"""Runs in files: reading logs, adding their runs to a container, and picking two to compare."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modelfmt import errors
from modelfmt.container.header import looks_like_container
from modelfmt.errors import UnknownFormatError, UsageError, in_file, warn
from modelfmt.limits import MAX_TEXT_BYTES
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Store
from modelfmt.model.computation import GraphLayer
from modelfmt.model.measurements import Profile
from modelfmt.model.memory import PARTS, MemUsage, declared_total
from modelfmt.model.model import Model
from modelfmt.packing.editing import update_model
from modelfmt.runtime.profiles import Log, parse_log, parser_of, parsers, tool_titles
from modelfmt.runtime.profiles.times import run_us
from modelfmt.wire.locations import STDIN, display_name, is_url, open_stream
from modelfmt.wire.source import HEAD_BYTES
from modelfmt.wire.text import check_text_size, decode, read_text
from modelfmt.wording import join_names, pluralize


class TimedRun(NamedTuple):
    """A profile, with the layers of the model that it was stored with, if the file has them."""

    profile: Profile
    graph: Sequence[GraphLayer] | None = None


def read_log(*paths: str | os.PathLike[str]) -> Log:
    """Read files or pipes as one log, and issue its warnings. Runs take their files' names."""
    files = [os.fspath(path) for path in paths]
    return _combine({file: _parse_log_of(file, read_text(file, lenient=True)) for file in files})


def read_graph(location: str, model: str | None) -> Sequence[GraphLayer]:
    """Return the layers of a model in any file, to join a run's times to."""
    with open_store(location) as store, in_file(store.name):
        layers = store.computation(store.choose(model)).layers()
        if not layers:
            raise errors.UnsupportedFileError("it shows no layers to join the times to")
        return layers


def _parse_log_of(path: str, text: str) -> Log:
    with in_file(path):
        return parse_log(text, _run_name(path))


def _run_name(path: str | Path) -> str:
    return os.fsencode(Path(path).name).decode(errors="backslashreplace")


def _combine(logs: Mapping[str, Log]) -> Log:
    """Merge the logs of one or more files into a single log, and issue its warnings."""
    with_memory = [path for path, log in logs.items() if log.mem_usage is not None]
    if len(with_memory) > 1:
        raise UsageError(f"{join_names(with_memory)} each give memory figures; import them apart")
    profiles: Sequence[Profile] = [profile for log in logs.values() for profile in log.profiles]
    for parser in parsers():
        profiles = parser.combine(profiles)
    warnings = [(path, warning) for path, log in logs.items() for warning in log.warnings]
    if len(logs) == len(profiles) == 1:
        (path,) = logs
        profile, neighbour = _complete_from_neighbours(path, profiles[0])
        profiles = [profile]
        if neighbour:
            warnings.append((path, f"{neighbour}, which lies beside it, was read too"))
    for profile in profiles:
        warnings += [(str(profile.name), found) for found in parser_of(profile).check(profile)]
    for subject, warning in warnings:
        warn(f"{subject}: {warning}")
    texts = [text if len(logs) == 1 else f"{subject}: {text}" for subject, text in warnings]
    memory = logs[with_memory[0]] if with_memory else Log()
    return replace(memory, profiles=profiles, warnings=texts)


def _complete_from_neighbours(path: str, profile: Profile) -> tuple[Profile, str | None]:
    """Combine a run with the file beside it that holds its other part, if exactly one file does.

    Return the run, and the name of that file or None.
    """
    parser = parser_of(profile)
    pattern = parser.neighbours(Path(path).name)
    completed = []
    for file in filter(Path.is_file, Path(path).parent.glob(pattern)) if pattern else ():
        with suppress(errors.ModelError, OSError):  # It was not asked for, so it may be invalid.
            found = parse_log(read_text(file), _run_name(file)).profiles
            whole, *others = parser.combine([profile, *found])
            if found and not others:
                completed.append((replace(whole, name=profile.name), _run_name(file)))
    return completed[0] if len(completed) == 1 else (profile, None)


def store_log(log: Log, container: str, model: str | None) -> list[str]:
    """Add the log's new runs and memory figures to a model, and describe each addition."""
    additions = []

    def add_log(old: Model) -> Model:
        # Names are ignored, so that a renamed copy of a log is not stored a second time.
        known = [replace(profile, name=None) for profile in old.profiles]
        added = [profile for profile in log.profiles if replace(profile, name=None) not in known]
        memory = fill_memory(old.mem_usage, log.mem_usage) if log.mem_usage else old.mem_usage
        if added:
            additions.append(f"stored {pluralize(len(added), 'run')}")
        filled = [p for p in (*PARTS, "total") if getattr(memory, p) != getattr(old.mem_usage, p)]
        if filled:
            additions.append(f"filled {join_names(filled)} in mem_usage")
        return replace(old, profiles=(*old.profiles, *added), mem_usage=memory)

    update_model(container, add_log, model=model)
    return additions


def fill_memory(known: MemUsage, found: MemUsage) -> MemUsage:
    """Return `known`, with each figure that it lacks taken from `found`."""
    sources = {part: found if getattr(known, part) is None else known for part in PARTS}
    merged = MemUsage(
        **{part: getattr(source, part) for part, source in sources.items()},
        basis={**known.basis, **{part: source.basis[part] for part, source in sources.items()}},
        total=declared_total(known),
    )
    # A total below the sum of the parts cannot describe the same thing as they do.
    if known.total is None and found.total is not None and found.total >= merged.at_least:
        basis = {**merged.basis, "total": found.basis.get("total", "declared")}
        return replace(merged, total=found.total, basis=basis)
    return merged


def pick_runs(
    a: str, b: str | None, numbers: Sequence[int] | None, model: str | None
) -> tuple[TimedRun, TimedRun]:
    """Return one run from each of the files `a` and `b`, or two from `a` if `b` is None.

    Each file is a log, a container or a report. `numbers` chooses the two runs, counting a file's
    timed runs from 1, and `model` names the model whose runs are taken.
    """
    runs_a = _timed_runs(a, model)
    runs_b = runs_a if b is None else _timed_runs(b, model)
    if numbers:
        number_a, number_b = numbers
        return _run_by_number(a, runs_a, number_a), _run_by_number(b or a, runs_b, number_b)
    if b is not None:
        return _last_run(a, runs_a), _last_run(b, runs_b)
    if len(runs_a) == 1:
        raise UsageError(f"{_describe_runs(a, runs_a)}; give another file to compare it with")
    if len(runs_a) > 2:
        raise UsageError(f"{_describe_runs(a, runs_a)}; pick two with --runs I J")
    return runs_a[0], runs_a[1]


def _timed_runs(location: str, model: str | None) -> list[TimedRun]:
    runs = [run for run in _read_runs(location, model) if (run_us(run.profile) or 0) > 0]
    if not runs:
        advice = f"give a timing log of {tool_titles()}, or a container that one was imported into"
        file = display_name(location)
        raise errors.UnsupportedFileError(f"it holds no timings; {advice}", file=file)
    return runs


def _read_runs(location: str, model: str | None) -> list[TimedRun]:
    if location == "-" or not (is_url(location) or os.path.isfile(location)):
        return _read_piped_runs(location, model)
    with suppress(UnknownFormatError), open_store(location) as store, in_file(store.name):
        return _stored_runs(store, model)
    return list(map(TimedRun, read_log(location).profiles))


def _stored_runs(store: Store, model: str | None) -> list[TimedRun]:
    name = store.choose(model)
    profiles = store.model(name).profiles
    graph = None
    if any(profile.layers for profile in profiles):
        try:
            graph = store.computation(name).layers()
        except errors.ModelError as error:  # The times can be compared all the same.
            warn(f"the times are not joined to the model's layers: {error}")
    return [TimedRun(profile, graph) for profile in profiles]


def _read_piped_runs(path: str, model: str | None) -> list[TimedRun]:
    """Read a pipe into memory, since it may have to be tried as a model and then as a log."""
    try:
        with open_stream(STDIN, path, "rb") if path == "-" else open(path, "rb") as stream:
            data = stream.read(MAX_TEXT_BYTES + 1)
            if looks_like_container(data[:HEAD_BYTES]):
                data += stream.read()
            else:
                check_text_size(len(data))
        with suppress(UnknownFormatError), open_store(data) as store:
            store.name = path
            return _stored_runs(store, model)
        log = _parse_log_of(path, decode(data, lenient=True, name=path))
        return list(map(TimedRun, _combine({path: log}).profiles))
    except errors.ModelError as error:
        error.file = path  # Bytes have no name of their own.
        raise


def _run_by_number(location: str, runs: Sequence[TimedRun], number: int) -> TimedRun:
    if not 1 <= number <= len(runs):
        raise UsageError(f"{_describe_runs(location, runs)}; there is no run {number}")
    return runs[number - 1]


def _last_run(location: str, runs: Sequence[TimedRun]) -> TimedRun:
    """Return the last run: it is the newest in a container, and the most warmed up in a log."""
    if len(runs) > 1:
        warn(f"{_describe_runs(location, runs)}; taking the last, unless --runs I J picks another")
    return runs[-1]


def _describe_runs(location: str, runs: Sequence[TimedRun]) -> str:
    numbered = enumerate((run.profile.name or "unnamed" for run in runs), 1)
    names = join_names([f"{number}: {name}" for number, name in numbered])
    return f"{display_name(location)} holds {pluralize(len(runs), 'timed run')} ({names})"
