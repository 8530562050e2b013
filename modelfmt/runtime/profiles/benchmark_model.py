"""The parser for the output of `benchmark_model`, the benchmark tool of TFLite and LiteRT.

A run prints its parameters, the statistics of its warm-up and of its timed calls, and a summary.
With operator profiling, tables follow: for the initialization, for the main graph, for each other
subgraph, and for the inside of a delegate. Only the main graph's table in run order is read, since
the time of every later table is already part of it. A CSV file has the tables alone.

The forms come from TensorFlow's lite/tools/benchmark/benchmark_model.cc, lite/profiling/
profile_summarizer.cc and core/util/stats_calculator.cc, and from public logs of TFLite and LiteRT.
Every pattern is searched for, so that a prefix such as logcat's does no harm.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from modelfmt.model.computation import CPU, GraphLayer
from modelfmt.model.measurements import Layer, Profile
from modelfmt.runtime.profiles import Log, Parser
from modelfmt.runtime.profiles.joining import GraphIndex, same_operator
from modelfmt.runtime.profiles.logtext import NUMBER, Prefix, at_lines, split_lines, to_number
from modelfmt.runtime.profiles.times import format_us, layers_us

_OWN_TEXT = re.compile(r"nference\s(?:timings|\(avg)|node\stype|Running\sbenchmark\sfor")


def _parse(text: str) -> Log:
    if not _OWN_TEXT.search(text):
        return Log()
    runs = [_Run()]
    for line_number, line in enumerate(split_lines(text), 1):
        if not runs[-1].read_line(line_number, line):
            runs.append(_Run())
            runs[-1].read_line(line_number, line)
    runs = [run for run in runs if run.stage > _Stage.SETUP or run.has_failed]
    profiles, warnings = [], []
    for number, run in enumerate(runs, 1):
        profile = run.to_profile()
        if profile:
            profiles.append(profile)
        opening = f"run {number}: " if len(runs) > 1 else ""
        warnings += [opening + warning for warning in run.warnings(profile)]
    return Log(profiles, warnings=warnings)


# A run's parameters

_THREADS = re.compile(r"(?:Num threads|#threads used for CPU inference): \[(\d{1,6})\]")
_PROFILING = re.compile(r"Enable op profiling: \[([01])\]")
_APPLIED = re.compile(r"[Aa]pplied (\w{1,40}) delegate")
_REPLACED = re.compile(r"node\(s\) with delegate \((?:TfLite)?(\w{1,40}?)(?:Delegate\w{0,4})?\)")
_UNUSED = re.compile(r"Though (\w{1,40}) delegate is explicitly applied")


class _Setup:
    """Collects the lines that come before a run's timing."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def read(self, line: str) -> None:
        if "STARTING!" in line:  # The earlier lines are from a run that was never timed.
            self._lines.clear()
        self._lines.append(line)

    @property
    def unused(self) -> str | None:
        """The delegate that was asked for and took no node."""
        return next(iter(self._find(_UNUSED)), None)

    def context(self) -> dict[str, Any]:
        # The tool lists the parameters that were set, and then loads the model. If we saw both
        # steps, a parameter that is not listed has its default. This does not hold for LiteRT's
        # tool, which has other words and other parameters.
        is_complete = self._has("Log parameter values") and self._has("Loaded model")
        profiling = self._find(_PROFILING) or (["0"] if is_complete else [])
        threads = self._find(_THREADS)
        # The runtime reports its default delegate, XNNPACK, only at some log levels.
        replacing = [name for name in self._find(_REPLACED) if name != "XNNPack"]
        delegates = "+".join(dict.fromkeys(self._find(_APPLIED) or replacing)).lower()
        return {
            "debug": profiling[0] == "1" if profiling else None,
            "threads": (int(threads[0]) or None) if threads else None,
            "backend": delegates or ("default" if is_complete else None),
        }

    def _find(self, pattern: re.Pattern[str]) -> list[str]:
        return [match[1] for match in map(pattern.search, self._lines) if match]

    def _has(self, words: str) -> bool:
        return any(words in line for line in self._lines)


# One run

_NEXT_RUN = re.compile(r"STARTING!|Log parameter values|Min num runs|Num threads|Loaded model")
_SERIES = re.compile(r"(?<!\w)count=\d{1,15} (?:first=\d{1,15} )?curr=")
_FIGURE = re.compile(rf"(?<!\w)(?P<key>count|curr|min|max|avg|median|p95)=(?P<value>{NUMBER})")
_SUMMARY = re.compile(
    rf"nference timings in us: .{{0,200}}?(?:Inference \(avg\)|Inference|no stats): "
    rf"(?P<us>{NUMBER})(?![\d.]|, Warmup)|Inference \(avg\): {{1,20}}(?P<ms>{NUMBER}) ms"
)
_SKIPPED_SECTION = re.compile(r"Subgraph \(index|Delegate internal|Top by ")


class _Stage(IntEnum):
    """The parts of a run's output. A line from an earlier part belongs to the next run."""

    SETUP = 0
    TIMING = 1
    SUMMARY = 2
    INITIALIZATION_TABLES = 3
    TABLES = 4


@dataclass
class _Run:
    """What has been read of one run so far."""

    stage: _Stage = _Stage.SETUP
    has_failed: bool = False
    setup: _Setup = field(default_factory=_Setup)
    series: list[dict[str, float]] = field(default_factory=list)
    """The statistics of the warm-up, and then of the timed calls."""
    summary_us: float | None = None
    table: _Table | None = None
    awaits_series: bool = False
    skips_tables: bool = False

    def read_line(self, line_number: int, line: str) -> bool:
        """Read a line, or return False if it belongs to the next run."""
        if self.table and self.table.read_line(line_number, line):
            return True
        if "Running benchmark for at least" in line:
            self.awaits_series = True
            return len(self.series) < 2 and self._advance(_Stage.TIMING)
        if self.awaits_series and _SERIES.search(line):
            self.awaits_series = False
            self.series.append(_figures(line))
        elif summary := _SUMMARY.search(line):
            if self.stage >= _Stage.SUMMARY:
                return False
            self.stage = _Stage.SUMMARY
            self.summary_us = round(float(summary["us"] or 1000 * float(summary["ms"])), 6)
        elif "Benchmarking failed" in line:
            self.has_failed = True
        elif _NEXT_RUN.search(line) and (self.stage > _Stage.SETUP or self.has_failed):
            return False
        elif self.stage == _Stage.SETUP:
            self.setup.read(line)
        return self._read_title(line)

    def _read_title(self, line: str) -> bool:
        """Follow the titles and headings of the tables. Return False if one starts the next run."""
        if "Profiling Info for Benchmark Initialization" in line:
            return self._advance(_Stage.INITIALIZATION_TABLES)
        if "Operator-wise Profiling Info" in line:
            self.skips_tables = False
            if self.table and not self.table.layers():  # The paste began after the first title.
                self.table = None
            return self.table is None and self._advance(_Stage.TABLES)
        if _SKIPPED_SECTION.search(line):
            self.skips_tables = True
        is_skipped = self.skips_tables or self.stage == _Stage.INITIALIZATION_TABLES
        if not (is_skipped or self.table) and (headings := _HEADINGS.search(line)):
            self.stage, self.table = _Stage.TABLES, _Table(headings)
        return True

    def _advance(self, stage: _Stage) -> bool:
        if self.stage > stage:
            return False
        self.stage = stage
        return True

    def to_profile(self) -> Profile | None:
        """Return the run's profile, or None if it failed or has no time."""
        timed = self.series[1] if len(self.series) == 2 else {}
        total_us = timed.get("avg") or self.summary_us or None
        layers = self.table.layers() if self.table else []
        if self.has_failed or (total_us is None and not layers):
            return None
        context = self.setup.context()
        if self.stage > _Stage.SUMMARY:
            context["debug"] = True
        if total_us is None and self.table and not self.table.is_whole:
            context["excludes"] = "the rest of the table"
        statistics = {
            "loops": timed.get("count"),
            "warmup": self.series[0].get("count") if timed else None,
            "mean_us": timed.get("avg"),
        } | {f"{key}_us": timed.get(key) for key in ("min", "max", "median", "p95")}
        return Profile(total_us=total_us, context=context, statistics=statistics, layers=layers)

    def warnings(self, profile: Profile | None) -> Iterator[str]:
        if self.table and self.table.bad_rows:
            yield f"left out rows that cannot be read, {at_lines(self.table.bad_rows)}"
        if profile is None:
            if self.has_failed:
                yield "benchmark_model failed, so its times are left out"
            elif self.summary_us == 0:
                yield "benchmark_model rounded its time to zero"
            else:
                yield "benchmark_model's output ends before its result"
            return
        if self.setup.unused:
            yield f"the {self.setup.unused} delegate was asked for, but ran no part of the model"
        summed, total = layers_us(profile.layers), profile.total_us
        if self.table and profile.layers and not self.table.is_whole:
            advice = "logcat cuts long messages, so have the tool write a CSV file"
            yield f"the table of operators is incomplete; {advice}"
        elif summed and total and summed > 1.1 * total + len(profile.layers):
            sum_text, total_text = format_us(summed), format_us(total)
            yield f"the layers sum to {sum_text} us, but the total is {total_text} us"
        elif profile.context.get("debug") and not profile.layers:
            yield "operators were profiled, but the log has no table of the main graph's"


def _figures(line: str) -> dict[str, float]:
    """Read a series' statistics. If all its values are the same, only `curr` is given."""
    figures = {match["key"]: to_number(match["value"]) for match in _FIGURE.finditer(line)}
    if "first=" not in line and "curr" in figures:
        return dict.fromkeys(("min", "max", "avg"), figures["curr"]) | figures
    # A line without `std` was cut off, perhaps in the middle of a number.
    return figures if " std=" in line else {}


# The table of operators

_BETWEEN_CELLS = ' \t,;"'
_GAP = rf"[{_BETWEEN_CELLS}]{{1,80}}+"
_HEADINGS = re.compile(rf"\[?node type\]?{_GAP}(?P<start>\[?start\]?{_GAP})?\[?first", re.I)
_PERCENT = rf"(?:{NUMBER}|-?nan)"
_CELLS = (
    rf"{NUMBER}{_GAP}(?P<avg_ms>{NUMBER}){_GAP}(?P<percent>{_PERCENT})%{_GAP}(?P<cdf>{_PERCENT})%"
    rf"{_GAP}-?{NUMBER}{_GAP}(?P<calls>\d{{1,15}}){_GAP}"
    # LiteRT's C API prints a table that looks the same, but counts the calls of all runs together.
    r"(?!\[(?:Builtin|Delegate)\]:)(?P<name>.+)"
)
_ROW = re.compile(rf"[{_BETWEEN_CELLS}]{_CELLS}", re.I)
_ROW_WITH_START = re.compile(rf"[{_BETWEEN_CELLS}]-?{NUMBER}{_GAP}{_CELLS}", re.I)
_LIKE_A_ROW = re.compile(rf"\d%{_GAP}[\d.,]{{1,20}}%")
_TABLE_END = re.compile(r"=====|node type|Number of nodes executed|Timings \(micro", re.I)
_OUTPUTS = re.compile(r"\[(?P<outputs>.*)\](?::\w{1,15})?")  # The number is the node's index.
_INITIALIZATION_STEPS = ("AllocateTensors/", "ModifyGraphWithDelegate/")
_MAX_PREFIX_CHARS = 200


class _Table:
    """The main graph's table in run order, and the line of timings that ends its section."""

    def __init__(self, headings: re.Match[str]) -> None:
        before = headings.string[: min(headings.start(), _MAX_PREFIX_CHARS)]
        self._prefix = Prefix(before.rstrip(_BETWEEN_CELLS))
        self._row_pattern = _ROW_WITH_START if headings["start"] else _ROW
        self._rows: list[re.Match[str]] = []
        self._has_ended = False
        self._timings: dict[str, float] | None = None
        self.bad_rows: list[int] = []

    def read_line(self, line_number: int, line: str) -> bool:
        """Return whether the line is a row. Other programs' lines may lie between the rows."""
        if self._timings is None and "Timings (microseconds)" in line:
            self._timings = _figures(line)
        if self._has_ended:
            return False
        if row := self._row_pattern.search(self._prefix.strip(line)):
            self._rows.append(row)
            return True
        if _TABLE_END.search(line):
            self._has_ended = True
        elif _LIKE_A_ROW.search(line):
            self.bad_rows.append(line_number)
        return False

    @property
    def is_whole(self) -> bool:
        """Whether the rows' shares of the time add up to all of it."""
        percent = sum(float(row["percent"]) for row in self._rows)
        # Each share is rounded to three decimals. A share of `nan` does not count as a shortfall.
        falls_short = percent < 99.9 - 0.0005 * len(self._rows)
        return not self.bad_rows and not falls_short

    def layers(self) -> list[Layer]:
        """Return the rows as layers, or none if this turns out to be the initialization's table."""
        if all(row["name"].startswith(_INITIALIZATION_STEPS) for row in self._rows):
            return []
        return [self._layer(row) for row in self._rows]

    def _layer(self, row: re.Match[str]) -> Layer:
        op = row.string[: row.start()].strip(_BETWEEN_CELLS)
        name = row["name"].strip(_BETWEEN_CELLS).replace("\t ", ", ")  # CSV has tabs for commas.
        outputs = _OUTPUTS.fullmatch(name)
        # A delegate's node stands for many layers, so it must not pass for the last of them.
        if outputs and outputs["outputs"] not in ("", "Unknown") and "delegate" not in op.lower():
            name = outputs["outputs"]
        calls = int(row["calls"])
        return Layer(
            name=name,
            op=op or None,
            time_us=self._time_us(row, calls),
            target=_target(op) if outputs else None,
            details={"calls": None if calls == 1 else calls},
        )

    def _time_us(self, row: re.Match[str], calls: int) -> float | None:
        """Return a row's time in one run.

        The table gives the time of one call, and a rounded number of calls. Unless that number is
        one, the row's share of the table's total is more exact than their product.
        """
        table_us = (self._timings or {}).get("avg")
        if calls != 1 and table_us and "nan" not in row["percent"].lower():
            return round(float(row["percent"]) / 100 * table_us, 3)
        return round(1000 * float(row["avg_ms"]) * calls, 3) if calls else None


def _target(op: str) -> str | None:
    """Return where a node ran. That is unknown for a custom operator, and for most delegates."""
    if "Gpu" in op and "Delegate" in op:
        return "GPU"
    is_builtin = re.fullmatch(r"[A-Z][A-Z\d_]*", op) and op not in ("DELEGATE", "DISPATCH_OP")
    return CPU if is_builtin or "XNNPack" in op else None


def _locate(layers: Sequence[Layer], graph: GraphIndex) -> list[GraphLayer | None]:
    """Find each layer by the list of its outputs, which is its name."""
    located = []
    for layer in layers:
        name = layer.name or ""
        node = graph.by_output.get(name) or graph.by_output.get(name.partition(", ")[0])
        fits = node and ", ".join(node.outputs) == name and same_operator(layer.op, node.op)
        located.append(node if fits else None)
    return located


PARSER = Parser(
    tool="benchmark_model",
    title="benchmark_model",
    expects="the output of TFLite's benchmark_model",
    parse=_parse,
    debug_option="--enable_op_profiling",
    names_by_output=True,
    locate=_locate,
)
