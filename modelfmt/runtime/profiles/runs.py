"""Runs in files: reading a log, adding its runs to a container, and picking two to compare."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from modelfmt import errors
from modelfmt.container.header import looks_like_container
from modelfmt.errors import UnknownFormatError, UsageError, in_file, warn
from modelfmt.limits import MAX_TEXT_BYTES
from modelfmt.loading.detection import open_store
from modelfmt.model.measurements import Profile
from modelfmt.model.memory import PARTS, MemUsage, declared_total
from modelfmt.model.model import Model
from modelfmt.packing.editing import update_model
from modelfmt.runtime.profiles import Log, parse_log, tool_titles
from modelfmt.runtime.profiles.times import run_us
from modelfmt.wire.locations import STDIN, display_name, is_url, open_stream
from modelfmt.wire.source import HEAD_BYTES
from modelfmt.wire.text import check_text_size, decode, read_text
from modelfmt.wording import join_names, pluralize


def read_log(path: str | os.PathLike[str]) -> Log:
    """Read a log from a file or a pipe, and issue its warnings. Its runs take the file's name."""
    return _parse_log_of(path, read_text(path, lenient=True))


def _parse_log_of(path: str | os.PathLike[str], text: str) -> Log:
    name = os.fsencode(Path(path).name).decode(errors="backslashreplace")
    with in_file(os.fspath(path)):
        log = parse_log(text, name)
    for warning in log.warnings:
        warn(f"{path}: {warning}")
    return log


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
) -> tuple[Profile, Profile]:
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


def _timed_runs(location: str, model: str | None) -> list[Profile]:
    runs = [profile for profile in _read_profiles(location, model) if (run_us(profile) or 0) > 0]
    if not runs:
        advice = f"give a timing log of {tool_titles()}, or a container that one was imported into"
        file = display_name(location)
        raise errors.UnsupportedFileError(f"it holds no timings; {advice}", file=file)
    return runs


def _read_profiles(location: str, model: str | None) -> Sequence[Profile]:
    if location == "-" or not (is_url(location) or os.path.isfile(location)):
        return _read_piped_profiles(location, model)
    with suppress(UnknownFormatError), open_store(location) as store, in_file(store.name):
        return store.model(store.choose(model)).profiles
    return read_log(location).profiles


def _read_piped_profiles(path: str, model: str | None) -> Sequence[Profile]:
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
            return store.model(store.choose(model)).profiles
        return _parse_log_of(path, decode(data, lenient=True, name=path)).profiles
    except errors.ModelError as error:
        error.file = path  # Bytes have no name of their own.
        raise


def _run_by_number(location: str, runs: Sequence[Profile], number: int) -> Profile:
    if not 1 <= number <= len(runs):
        raise UsageError(f"{_describe_runs(location, runs)}; there is no run {number}")
    return runs[number - 1]


def _last_run(location: str, runs: Sequence[Profile]) -> Profile:
    """Return the last run: it is the newest in a container, and the most warmed up in a log."""
    if len(runs) > 1:
        warn(f"{_describe_runs(location, runs)}; taking the last, unless --runs I J picks another")
    return runs[-1]


def _describe_runs(location: str, runs: Sequence[Profile]) -> str:
    names = join_names([f"{number}: {run.name or 'unnamed'}" for number, run in enumerate(runs, 1)])
    return f"{display_name(location)} holds {pluralize(len(runs), 'timed run')} ({names})"
