"""Profiles: reading them from the logs of vendors' tools, storing them, and comparing two runs.

This module says what a log parser is, lists the parsers, and finds the right one for a log. Each
parser is a module of this package, and holds everything that we know about its tool. The other
modules know no vendor: `runs` works on files, `comparison` explains the difference between two
runs, `joining` finds a run's layers in a model's graph, `logtext` helps parsers with text, and
`times` sums and formats times.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from modelfmt.errors import UnsupportedFileError
from modelfmt.model.measurements import Profile
from modelfmt.model.memory import MemUsage
from modelfmt.runtime.profiles.joining import Locator, locate_by_name

# Each of these modules defines a `PARSER`. They are tried in this order, so a parser that searches
# free text belongs after those of stricter formats.
PARSER_MODULES = [
    "modelfmt.runtime.profiles.ort_trace",
    "modelfmt.runtime.profiles.vela",
    "modelfmt.runtime.profiles.benchmark_model",
    "modelfmt.runtime.profiles.rknn",
]


@dataclass(frozen=True, slots=True)
class Log:
    """What a parser found in one file."""

    profiles: Sequence[Profile] = ()
    mem_usage: MemUsage | None = None
    memory_figures: Mapping[str, int] = field(default_factory=dict)
    """Every memory figure in bytes, including those that have no place in `mem_usage`."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Parser:
    """How to read one tool's logs, and what a comparison needs to know about its runs."""

    tool: str | None
    """The value of `tool` in the context of its profiles. Release 1.0 had a single parser and
    stored no such key, so that parser alone has None."""
    title: str
    """What help and messages call the tool, after the words "a log of"."""
    expects: str
    """What the parser reads, after the word "expected" in the error for an unknown log."""
    parse: Callable[[str], Log]
    """Reads a log's text. It returns an empty `Log` if the text is not from this tool."""
    debug_option: str = "per-layer profiling"
    """The name of the setting that times each layer, and so slows the run."""
    cpu_only_ops: Collection[str] = ()
    """The operators that always run on the CPU, and so do not count as a fallback."""
    released_together: Callable[[Mapping[str, Any]], Sequence[str]] = lambda context: ()
    """Given a run's context, returns the components whose `<component>_version` should agree."""
    names_by_output: bool = False
    """Whether a layer is named after its output. After compiling, another operator may write that
    output, so the layers of two runs are matched only if their operators agree too."""
    locate: Locator = locate_by_name
    """Finds the layer of a model's graph that a layer of a run stands for."""
    combine: Callable[[Sequence[Profile]], Sequence[Profile]] = lambda profiles: profiles
    """For a tool that spreads a run over several files, merges the profiles that belong together.
    It returns all others as they are, including those of other tools."""
    neighbours: Callable[[str], str | None] = lambda name: None
    """Given a file's name, returns a glob pattern for the files that may complete its run."""
    check: Callable[[Profile], Iterable[str]] = lambda profile: ()
    """Returns the warnings about a run that can be given only once its files are combined."""


def parsers() -> list[Parser]:
    return [import_module(module).PARSER for module in PARSER_MODULES]


def tool_titles() -> str:
    *others, last = (parser.title for parser in parsers())
    return f"{', '.join(others)} or {last}"


def parser_of(profile: Profile) -> Parser:
    """Return the parser of the profile's tool or engine, or else the parser of release 1.0."""
    by_tool = {parser.tool: parser for parser in parsers()}
    tool = profile.context.get("tool") or profile.context.get("engine")
    return by_tool.get(str(tool), by_tool[None])


def parse_log(text: str, name: str) -> Log:
    """Read a log with the first parser that finds timings or memory figures in it.

    A single run is called `name`. Several are called `name#1`, `name#2` and so on.

    Raises:
        UnsupportedFileError: No parser found anything.
    """
    warnings: list[str] = []
    for parser in parsers():
        log = parser.parse(text)
        if log.profiles or log.mem_usage is not None:
            profiles = []
            for number, profile in enumerate(log.profiles, 1):
                run_name = name if len(log.profiles) == 1 else f"{name}#{number}"
                context = {**profile.context, "tool": parser.tool}  # a Profile drops a None
                profiles.append(replace(profile, name=run_name, context=context))
            return replace(log, profiles=profiles)
        warnings += log.warnings
    cause = "; ".join(warnings) or "expected " + "; or ".join(p.expects for p in parsers())
    raise UnsupportedFileError(f"found no timings and no memory figures: {cause}")
