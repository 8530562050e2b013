"""The parser for the logs of Rockchip's RKNN toolkits and runtime.

A log is free text that holds any number of runs, among other output. Each run has a preamble with
versions and clocks, then a table of layers, a total time or both, and then a footer with frame
rates. `_LogReader` reads the lines in order and splits them into runs. It hands each line to a
`_Table`, or else to `_Preamble` and `_MemoryReader`. A table's `_Layout` splits rows into cells.

Outside tables, patterns are matched against `text`: the line in lower case, with single spaces.
That is much faster than searching the line itself with patterns that ignore case.
"""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from modelfmt.limits import MAX_INT64
from modelfmt.model.measurements import Layer, Profile
from modelfmt.model.memory import MemUsage, memory_with_basis
from modelfmt.runtime.profiles import Log, Parser
from modelfmt.runtime.profiles.logtext import (
    NUMBER,
    Prefix,
    at_lines,
    plain_number,
    split_lines,
    to_number,
)
from modelfmt.runtime.profiles.times import format_us, layers_us
from modelfmt.wording import pluralize

_MAX_LINE_CHARS = 4096  # This is many times the widest row, and bounds the work of every pattern.
_MICROSECONDS = {"us": 1, "ms": 1000}


def _parse(log: str) -> Log:
    lines = split_lines(log)
    return _LogReader([line if len(line) <= _MAX_LINE_CHARS else "" for line in lines]).read()


def _released_together(context: Mapping[str, Any]) -> list[str]:
    components = ["compiler", "api", "server", "runtime"]
    # Toolkit 1 calls its runtime the driver. Toolkit 2's driver is part of the kernel, and has
    # version numbers of its own.
    if context.get("api_version") and not context.get("runtime_version"):
        components.append("driver")
    return components


PARSER = Parser(
    tool=None,
    title="the RKNN tools",
    expects=(
        "the output of RKNN's eval_perf or eval_memory, or of its runtime with RKNN_LOG_LEVEL=4"
    ),
    parse=_parse,
    debug_option="perf_debug",
    cpu_only_ops=("InputOperator", "OutputOperator"),
    released_together=_released_together,
)


# Splitting a log into runs

_VALUE = rf' ?:[ ,;"]*(?P<value>\d{{1,3}}(?:,\d{{3}}){{1,4}}(?!\d)|{NUMBER})(?![\d.])'
_TOTAL = re.compile(
    r"(?:total|average inference) (?P<of_layers>operator elapsed (?:per frame )?)?"
    rf"time ?\((?P<unit>[um]s)\){_VALUE}"
)
_FPS = re.compile(rf"fps ?(?:\((?P<mhz>\d{{1,6}}) ?mhz\))?{_VALUE}")
_TRAFFIC = re.compile(rf"total memory (?:rw|read/write)[a-z ]*\((?P<unit>[km])b\){_VALUE}")
_ASSUMED_CLOCK = re.compile(r"converted according to (?P<mhz>\d{1,6}) ?mhz")
_REPORT_START = re.compile(r"performance$|cpu current frequency list")
_RANKING_TABLE = re.compile(r"time.consuming ranking|call ?number")
_TOOLKIT_2_ROW = re.compile(r'(?:\d \w+ \w+ [cng]pu |^[\d.]+(?:[,;][^,;]*){3}[,;]"?)[(\\]')
_CSV_SAMPLE_LINES = 4


class _LogReader:
    """Reads the lines of a log in order, and splits them into runs."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._runs: list[_Run] = []
        self._current: _Run | None = None
        self._preamble = _Preamble()
        self._memory = _MemoryReader()
        self._report_started = False  # The title of a report has appeared since the last run.
        self._session_started = False  # The runtime has been initialized since the last run.
        self._stray_rows: list[int] = []  # the line numbers of rows that are in no table

    def read(self) -> Log:
        for line_number, line in enumerate(self._lines, 1):
            self._read_line(line_number, line)
        runs = [run for run in self._runs if run.total_us or (run.table and run.table.rows)]
        profiles: list[Profile] = []
        warnings = list(self._warnings())
        for number, run in enumerate(runs, 1):
            profile = run.to_profile()
            if profiles and run.continues_session and not _setup_of(profile.context):
                previous = profiles[-1].context
                if profile.context.get("source") == previous.get("source"):
                    profile = replace(profile, context={**profile.context, **_setup_of(previous)})
            profiles.append(profile)
            if warning := run.check_times(profile):
                warnings.append(warning if len(runs) == 1 else f"run {number}: {warning}")
        return Log(profiles, self._memory.usage(), self._memory.figures(), warnings)

    def _read_line(self, line_number: int, line: str) -> None:
        table = self._current.table if self._current else None
        text = " ".join(line.lower().split())
        if table and not _TOTAL.search(text) and table.read_line(line_number, line):
            return
        in_table = table is not None and not table.ended
        if layout := _layout_from_headings(line):
            self._start_run(_Table(layout))
        elif not in_table and (layout := self._infer_csv_layout(line_number, line)):
            table = _Table(layout)
            self._start_run(table)
            table.read_line(line_number, line)
        elif text:
            if not in_table and _TOOLKIT_2_ROW.search(text):
                self._stray_rows.append(line_number)
            self._read_text(text)

    def _infer_csv_layout(self, line_number: int, line: str) -> _Layout | None:
        """Return the layout of `eval_perf.csv`, which has no headings, if `line` is a row of it.

        One bad cell can make a row look like that of another version. So we choose the layout that
        fits the most lines from here on, and a bad first row costs no row but itself.
        """
        match = _CSV_ROW.match(line)
        layouts = _csv_layouts(match["delimiter"]) if match else []
        if not any(layout.cells(line) for layout in layouts):
            return None
        sample = [line, *self._lines[line_number : line_number + _CSV_SAMPLE_LINES]]
        best = max(layouts, key=lambda layout: sum(1 for row in sample if layout.cells(row)))
        return best if best.cells(line) else None

    def _read_text(self, text: str) -> None:
        if total := _TOTAL.search(text):
            self._read_total(total)
        elif "--> init runtime" in text:
            self._current, self._session_started = None, True
        elif _REPORT_START.search(text):
            self._current, self._report_started = None, True
        elif self._current:
            if self._current.table and _RANKING_TABLE.search(text):
                self._current.table.ended = True
            self._current.read_footer(text)
        self._preamble.read(text)
        self._memory.read(text)

    def _read_total(self, total: re.Match[str]) -> None:
        run = self._current
        table = run.table if run and run.total_us is None else None
        # The compiler's table has no times. A whole run's time after it belongs to another run.
        if run and table and (total["of_layers"] or layers_us(table.layers()) is not None):
            table.ended = True
        else:
            is_summary_report = self._report_started and not total["of_layers"]
            run = self._start_run(None)
            if is_summary_report:  # With perf_debug on, the report would have had a table.
                run.context.setdefault("debug", False)
        run.total_us = round(_value(total) * _MICROSECONDS[total["unit"]], 6) or None

    def _start_run(self, table: _Table | None) -> _Run:
        self._current = _Run(self._preamble.context(), table, not self._session_started)
        self._runs.append(self._current)
        self._preamble = _Preamble()
        self._report_started = self._session_started = False
        return self._current

    def _warnings(self) -> Iterator[str]:
        if bad_rows := [line for run in self._runs if run.table for line in run.table.bad_rows]:
            yield f"left out rows that do not fit their table's headings, {at_lines(bad_rows)}"
        if self._stray_rows:
            yield f"left out rows with no headings above them, {at_lines(self._stray_rows)}"
        if self._memory.conflicting:
            yield "it gives memory figures more than once, and they differ; the last are kept"


@dataclass
class _Run:
    """What has been read of one run so far."""

    context: dict[str, Any]
    table: _Table | None
    continues_session: bool
    """This is True if the runtime was not initialized again after the previous run."""
    total_us: float | None = None
    statistics: dict[str, Any] = field(default_factory=dict)

    def read_footer(self, text: str) -> None:
        if match := _TRAFFIC.search(text):
            kilobytes = _value(match) * (1024 if match["unit"] == "m" else 1)
            self.statistics["rw_kb"] = kilobytes or None  # The tools print 0 if they did not count.
        elif match := _ASSUMED_CLOCK.search(text):
            self.context |= {"source": "simulator", "npu_clock_mhz": int(match["mhz"])}
        elif (match := _FPS.search(text)) and match["mhz"]:
            self.context["source"] = "simulator"  # Only the simulator gives a rate for each clock.
            self.statistics.setdefault("fps_by_mhz", {})[match["mhz"]] = _value(match)
        elif match:
            # A frame rate that does not follow from the total is the application's own.
            expected_fps = 1e6 / self.total_us if self.total_us else 0
            if math.isclose(_value(match), expected_fps, rel_tol=0.01, abs_tol=0.01):
                self.context.setdefault("source", "device")
                self.statistics["fps"] = _value(match)

    def to_profile(self) -> Profile:
        layers = self.table.layers() if self.table else []
        context = self.context
        if self.total_us is None and layers_us(layers) is None:
            context = _setup_of(context)  # Nothing ran, so this is the compiler's table.
        elif self.table and self.table.layout.keys & {"uid", "target"}:
            context = context | {"source": "device"}  # The simulator's table has neither column.
        elif context.get("source") == "simulator":
            context = {"debug": False} | context
        context = {"source": None, "debug": None} | context  # This puts these two keys first.
        return Profile(
            total_us=self.total_us, context=context, statistics=self.statistics, layers=layers
        )

    def check_times(self, profile: Profile) -> str | None:
        """Return a warning if the run's times are missing or do not add up."""
        summed, total = layers_us(profile.layers), profile.total_us
        if self.table is None or not profile.layers:
            return None
        if summed is None:
            return "the table has no times for its layers; eval_perf with perf_debug gives them"
        if total is None and not self.table.layout.delimiter:  # A CSV file never has a total.
            return "no total follows the table, so the log may be truncated"
        if total is None and (untimed := sum(layer.time_us is None for layer in profile.layers)):
            return f"the sum of the layers leaves out {pluralize(untimed, 'layer')} with no time"
        if total is not None and abs(summed - total) >= 1:
            sum_text, total_text = format_us(summed), format_us(total)
            return f"the layers sum to {sum_text} us, but the total is {total_text} us"
        return None


def _value(match: re.Match[str]) -> float:
    return to_number(match["value"].replace(",", ""))


# The preamble: where and how a run was measured

_VERSION = r"v?(\d+(?:\.\d+)+(?:[a-z]+\d*)?)"
# Each pattern captures the value of its key in the context.
_SETUP_PATTERNS = {
    "toolkit_version": re.compile(rf"rknn-toolkit\S* version: {_VERSION}"),
    "compiler_version": re.compile(
        rf"(?:model information.*?toolkit|librknnc) version: {_VERSION}"
    ),
    "api_version": re.compile(rf"api(?<!\wapi): {_VERSION}"),
    "server_version": re.compile(rf"rknn_server: {_VERSION}"),
    "runtime_version": re.compile(rf"(?:librknn(?:m?rt|_runtime) version:?|rknnrt:) {_VERSION}"),
    "driver_version": re.compile(rf"(?:driver information[,:] version|drv): {_VERSION}"),
    "platform": re.compile(r"target platform:? (r[kv]\d\w*)"),
}
_ON_DEVICE = re.compile(r"rknnapi|nputransfer|rknn (?:runtime|driver) information")
_CLOCK_LIST = re.compile(r"(?P<unit>cpu|npu|ddr) current frequency list")
_CLOCK = re.compile(r"(?:^|\s)[-*] (?:(?P<rate>\d{1,12})|unknown)$")
_RATE_PER_MHZ = {"cpu": 10**3, "npu": 10**6, "ddr": 10**6}  # The CPU's is in kHz, the others in Hz.


class _Preamble:
    """Collects the context of the next run from the lines since the previous one."""

    def __init__(self) -> None:
        self._context: dict[str, Any] = {}
        self._clocks: dict[str, list[float | None]] = {}
        self._listed_unit: str | None = None  # the unit whose list of clocks is being read

    def read(self, text: str) -> None:
        if heading := _CLOCK_LIST.search(text):
            self._listed_unit = heading["unit"]
            self._clocks[heading["unit"]] = []
            self._context["source"] = "device"
        elif self._listed_unit and (clock := _CLOCK.search(text)):
            mhz = int(clock["rate"] or 0) / _RATE_PER_MHZ[self._listed_unit]
            self._clocks[self._listed_unit].append(to_number(str(mhz)) or None)
        else:
            self._listed_unit = None
            for key, pattern in _SETUP_PATTERNS.items():
                if match := pattern.search(text):
                    self._context[key] = match[1]
            if "flag perf_debug has been set" in text or "result is just for debugging" in text:
                self._context["debug"] = True
            if "target is none, use simulator" in text:
                self._context["source"] = "simulator"
            if _ON_DEVICE.search(text):
                self._context["source"] = "device"

    def context(self) -> dict[str, Any]:
        return self._context | {
            f"{unit}_clock_mhz": clocks if len(clocks) > 1 else clocks[0]
            for unit, clocks in self._clocks.items()
            if any(clocks)
        }


def _setup_of(context: Mapping[str, Any]) -> dict[str, Any]:
    """Return the versions and the chip, which the tools print once for all the runs that follow."""
    return {key: value for key, value in context.items() if key in _SETUP_PATTERNS}


# Memory figures

# The runtime writes KB for 1024 bytes, and its older versions give bytes with no unit.
_SIZE = rf" ?: ?(?P<amount>{NUMBER}) ?(?:(?P<unit>[kmg])i?b|b|bytes)?$"
_BYTES_PER_UNIT = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30}
_TENSOR_SUM = re.compile(rf"total (?P<label>weight|internal) memory size{_SIZE}")
_DUMP_START = re.compile(r"memory profile info dump|npu model memory detail|system memory ?:$")
_DUMP_SECTION = re.compile(r"(?P<name>system|npu|total) memory ?:$")
_DUMP_FIGURE = re.compile(
    rf"(?P<label>(?:weight|internal tensor|other|total) memory|(?:maximum|total) allocation"
    rf"|model size is){_SIZE}"
)
_MEMORY_KEYS = {
    "weight": "weights",
    "weight memory": "weights",
    "internal": "internal",
    "internal tensor memory": "internal",
    "other memory": "other",
    "total memory": "total",
    "model size is": "model_file",
    "maximum allocation": "{section}_peak",
    "total allocation": "{section}_allocated",
}


class _MemoryReader:
    """Collects the dump of `eval_memory`, and the sums under the runtime's table of tensors."""

    def __init__(self) -> None:
        self.conflicting = False  # A figure has appeared twice, with different values.
        self._dump: dict[str, int] | None = None
        self._tensor_sums: dict[str, int] = {}
        self._section = "total"
        self._from_compiler = False

    def read(self, text: str) -> None:
        if section := _DUMP_SECTION.search(text):
            self._section = section["name"]
        if "rknnmemstatisticspass" in text:
            self._from_compiler = True
        elif "rknn runtime information" in text:
            self._from_compiler = False
        elif _DUMP_START.search(text):
            self._dump = self._dump or {}
        elif match := _TENSOR_SUM.search(text):
            self._record(self._tensor_sums, match)
        elif self._dump is not None and (match := _DUMP_FIGURE.search(text)):
            self._record(self._dump, match)

    def figures(self) -> Mapping[str, int]:
        return self._dump or self._tensor_sums

    def usage(self) -> MemUsage | None:
        figures = self.figures()
        if not figures:
            return None
        # The compiler prints the same sums as the runtime, but before anything has run.
        basis = "computed" if self._from_compiler and not self._dump else "measured"
        workspace = [figures["internal"]] if "internal" in figures else None
        parts = memory_with_basis(
            weights=(figures.get("weights"), basis), workspace=(workspace, basis)
        )
        total = figures.get("total", figures.get("total_peak"))
        return replace(parts, total=total, basis={**parts.basis, "total": basis})

    def _record(self, figures: dict[str, int], match: re.Match[str]) -> None:
        key = _MEMORY_KEYS[match["label"]].format(section=self._section)
        size = round(float(match["amount"]) * _BYTES_PER_UNIT[match["unit"]])
        if size <= MAX_INT64:
            self.conflicting |= figures.get(key, size) != size
            figures[key] = size


# Tables of layers

_HORIZONTAL_RULE = re.compile(r"\s*(?:[-=+]{8}|<{8})")
_NAME_WIDTH = 40  # Toolkit 1 continues a longer name on the next line.
_MAX_ROW_LINES = 4


class _Table:
    """A table of layers, which is read line by line among the log's other output."""

    def __init__(self, layout: _Layout) -> None:
        self.layout = layout
        self.ended = False
        self.rows: list[dict[_Column, str]] = []
        self.bad_rows: list[int] = []  # the numbers of lines that start like a row but do not fit
        self._broken_row: list[str] = []  # the last such line, and the lines after it
        self._name_tail = ""  # the last piece of a name that the next line may continue

    def read_line(self, line_number: int, line: str) -> bool:
        """Read a line, and return whether it was part of a row."""
        if self.ended or not line.strip():
            return False
        line = self.layout.prefix.strip(line)
        if self.rows and _HORIZONTAL_RULE.match(line):
            self.ended = True
            return False
        if cells := self.layout.cells(line):
            # In a file with no headings, the only sign of a new run is that the first id repeats.
            first = self.layout.columns[0]
            if not self.layout.offsets and self.rows and cells[first] == self.rows[0][first]:
                self.ended = True
                return False
            self._add_row(cells)
            return True
        if self._join_broken_row(line) or self._continue_name(line) or self._add_unnumbered(line):
            return True
        if self.layout.starts_like_a_row(line):
            self.bad_rows.append(line_number)
            self._broken_row, self._name_tail = [line], ""
        return False

    def layers(self) -> list[Layer]:
        layers = [_layer_from(cells) for cells in self.rows]
        if any(layer.time_us for layer in layers):
            return layers
        # Older compilers print the runtime's table, with 0 for every time.
        return [replace(layer, time_us=None) for layer in layers]

    def _add_row(self, cells: dict[_Column, str]) -> None:
        self.rows.append(cells)
        self._broken_row = []
        self._name_tail = cells.get(_WRAPPED_NAME, "")

    def _join_broken_row(self, line: str) -> bool:
        """Add a row that a terminal or an editor broke into lines, if `line` completes it."""
        if not 0 < len(self._broken_row) < _MAX_ROW_LINES:
            return False
        self._broken_row.append(line)
        cells = self.layout.cells(" ".join(self._broken_row))
        if cells:
            self.bad_rows.pop()
            self._add_row(cells)
        return cells is not None

    def _continue_name(self, line: str) -> bool:
        """Append `line` to the previous row's name, if it is the rest of that name."""
        words = line.strip(self.layout.delimiter).split()
        if not self._name_tail or len(words) != 1:
            return False
        if len(self._name_tail) != _NAME_WIDTH and not self._starts_under_name(line):
            return False
        self._name_tail = words[0]
        self.rows[-1][_WRAPPED_NAME] += words[0]
        return True

    def _add_unnumbered(self, line: str) -> bool:
        """Add `line` if it is a row whose first cell, the layer's id, is blank."""
        if not self._name_tail or not self._starts_under_name(line):
            return False
        cells = self.layout.cells(f"0 {line}")
        if cells:
            self._add_row(cells | {self.layout.columns[0]: ""})
        return cells is not None

    def _starts_under_name(self, line: str) -> bool:
        indent = len(line) - len(line.lstrip())
        name_offset = self.layout.offsets[self.layout.columns.index(_WRAPPED_NAME)]
        return indent == name_offset and name_offset > self.layout.offsets[0]


# The columns that the tables of the tools' versions have had

_COUNT = r"\d{1,18}(?:\.0)?"  # pandas writes 12.0 for 12 in a column that has a missing value.
_NUMBERS = rf"{NUMBER}(?:/{NUMBER})*"
_WORD = r"[a-z_]\S*"
_SHAPES = r"\(\S*(?:(?<=,) \S+)*"
_WORKLOAD = r"(?:[\d.]+%(?:/[\d.]+%)*|n/a)(?: ?-+ ?Up:\S+)?"
# A cell that has no value. The tools write a backslash, and the other spellings come from people,
# spreadsheets and scripts. The dash before "Up:" is part of a workload.
_MISSING = (
    r"\\{1,2}|#?n/a|n\.a\.|na|-?nan|-?inf|null|none|#[a-z/0]+[!?]|[-\u2013\u2014]{1,3}(?! Up:)"
)
_MISSING_CELL = re.compile(rf"(?:{_MISSING})(?: - Up:\S+)?", re.I)
_LAYER_FIELDS = ("id", "uid", "name", "op", "target", "time_us")
_CYCLE_KEYS = ("ddr_cycles", "npu_cycles", "total_cycles")


@dataclass(frozen=True, slots=True)
class _Column:
    key: str
    """The field of `Layer`, or the key in its `details`, that receives the column's values."""
    heading: str
    """A pattern for the column's heading."""
    value: str
    """A pattern for its values, which tells the columns apart in a paste that lost alignment."""
    convert: Callable[[str], Any] = str
    optional: bool = False
    """This is True if the tools leave some of its cells blank."""

    @property
    def cell(self) -> str:
        """A pattern for a cell, which holds a value or says that there is none."""
        # An id is what tells a row from other text, such as a list item that starts with a dash.
        return self.value if self.key in ("id", "name") else f"{self.value}|{_MISSING}"


def _integer(text: str) -> int:
    return int(text.removesuffix(".0"))


def _numbers(text: str) -> list[int | float]:
    return [to_number(part) for part in text.split("/")]


_WRAPPED_NAME = _Column("name", r"(?:Layer *)?Name", r"\S+")
_COLUMNS = (
    _Column("id", r"(?:Layer *)?ID", rf"-1|{_COUNT}|#?n/a", _integer),
    _Column("uid", r"Uid", rf"-1|{_COUNT}", _integer, optional=True),
    _WRAPPED_NAME,
    # A full name may hold spaces, but must not swallow the last cells of a row that is too long.
    _Column("name", r"Full *Name", rf"(?!(?:{NUMBER}|{_MISSING}) )\S.*?", optional=True),
    _Column("op", r"Op[ _]*Type|Operator", _WORD),
    _Column("dtype", r"Data *Type", _WORD),
    _Column("target", r"Target", _WORD),
    _Column("input_shape", r"Input *Shape", _SHAPES),
    _Column("output_shape", r"Output *Shape", _SHAPES),
    _Column("cycles", r"Cycles *\(DDR/NPU/Total\)", rf"{_COUNT}/{_COUNT}/{_COUNT}", _numbers),
    _Column("ddr_cycles", r"DDR *Cycles", _COUNT, _integer),
    _Column("npu_cycles", r"NPU *Cycles", _COUNT, _integer),
    _Column("total_cycles", r"(?:Total|Max) *Cycles", _COUNT, _integer),
    _Column("time_us", r"Time *\([uµ]s\)", NUMBER, to_number),
    _Column("time_us", r"Time *\(ms\)", NUMBER, lambda ms: round(float(ms) * 1000, 6)),
    _Column("mac_usage_percent", r"Mac *Usage *\(%\)", _NUMBERS, _numbers, optional=True),
    _Column("workload", r"WorkLoad *\([\d/]+\)(?:-+Improve\w+)?", _WORKLOAD, optional=True),
    _Column("tasks", r"Task *Number", rf"{_COUNT}(?:/{_COUNT})?"),
    _Column("task_size", r"Task *Size", _COUNT, _integer),
    _Column("regcmd_size", r"Regcmd *Size", _COUNT, _integer),
    _Column("luts", r"Lut *Number", _COUNT, _integer),
    _Column("rw_kb", r"RW *\(KB\)", NUMBER, to_number),
)

# `eval_perf.csv` has no headings. These are the tables that it may hold, the widest first.
_OPERATOR = "ID OpType DataType Target InputShape OutputShape"
_SPLIT_CYCLES = f"{_OPERATOR} DDRCycles NPUCycles TotalCycles Time(us) MacUsage(%) WorkLoad(0/1/2)"
_CSV_HEADINGS = (
    f"{_SPLIT_CYCLES} TaskNumber TaskSize RegcmdSize RW(KB) FullName",
    f"{_SPLIT_CYCLES} TaskNumber LutNumber RW(KB) FullName",
    f"{_SPLIT_CYCLES} TaskNumber RW(KB) FullName",
    f"{_OPERATOR} Cycles(DDR/NPU/Total) Time(us) MacUsage(%) WorkLoad(0/1/2) RW(KB) FullName",
)


def _unknown_column(heading: str) -> _Column:
    """Make a column for a heading that we do not know.

    Each word of the heading may really be a column of its own, so a cell may have as many words.
    """
    key = re.sub(r"\W+", "_", heading.lower()).strip("_")
    if any(key == column.key for column in _COLUMNS):
        key = f"other_{key}"
    value = rf"\S+(?: \S+){{0,{heading.count(' ')}}}?"
    return _Column(key, re.escape(heading), value, optional=True)


def _layer_from(cells: Mapping[_Column, str]) -> Layer:
    values = {}
    for column, cell in cells.items():
        is_name = column.key == "name" and cell.isalpha()  # A layer may be called "none".
        if cell and (is_name or not _MISSING_CELL.fullmatch(cell)):
            values[column.key] = column.convert(cell)
    values.update(zip(_CYCLE_KEYS, values.pop("cycles", ()), strict=False))
    fields = {name: values.pop(name, None) for name in _LAYER_FIELDS}
    return Layer(**fields, details=values)


# Splitting rows into cells

_DELIMITERS = ",;|\t"
_DELIMITERS_TO_SPACES = str.maketrans(dict.fromkeys(_DELIMITERS + '"', " "))
# This has one group for each of `_COLUMNS`, in the same order.
_KNOWN_HEADING = re.compile(
    r"(?<!\S)(?:{})(?!\S)".format("|".join(f"({column.heading})" for column in _COLUMNS)), re.I
)
_ANY_HEADING = re.compile(r'[^\s,;|"]+(?: [^\s,;|"]+)*')
_ID_HEADING = re.compile(r'id(?:[\s,;|"]|$)')
_CSV_ROW = re.compile(r'[\s,;]*"?(?:[\d.]+|#?n/a)"? *(?P<delimiter>[,;\t]) *"?[-#\\a-z]', re.I)
_SPLIT_WORKLOAD = re.compile(r"[,;\t]-[,;\t]Up:")  # The toolkit's CSV is split at every space.
_MAX_UNKNOWN_COLUMNS = 6  # Each may be blank, which doubles the number of ways to read a row.


class _Layout:
    """A table's columns, and the way to split its rows into cells.

    Args:
        columns: The columns, from left to right.
        offsets: Where each heading starts, after the prefix. It is empty if there are no headings.
        prefix: The text that a logger put before the headings, and so before each row.
        delimiter: The character between cells, or None if they are aligned with spaces.
    """

    def __init__(
        self, columns: Sequence[_Column], offsets: Sequence[int], prefix: str, delimiter: str | None
    ) -> None:
        self.columns = columns
        self.keys = {column.key for column in columns}
        self.offsets = offsets
        self.delimiter = delimiter
        self.prefix = Prefix(prefix)
        self._cell_patterns = [re.compile(column.cell, re.I) for column in columns]
        self._required = [index for index, column in enumerate(columns) if not column.optional]
        cells = (f"(?: ({column.cell})){'?' if column.optional else ''}" for column in columns)
        self._row_pattern = re.compile("".join(cells), re.I)

    def cells(self, line: str) -> dict[_Column, str] | None:
        """Return the cells of a row, or None if the line is not a row.

        Cells are taken by position if they all fit their columns that way. Otherwise the row has
        lost its alignment, and the columns' patterns decide which cells were left blank.
        """
        fields = self._split_at_delimiter(line)
        by_position = fields if self.delimiter else self._split_at_offsets(line)
        if self._fits(by_position):
            return dict(zip(self.columns, by_position, strict=False))
        match = self._row_pattern.fullmatch(" " + " ".join(" ".join(fields).split()))
        return dict(zip(self.columns, match.groups(""), strict=True)) if match else None

    def starts_like_a_row(self, line: str) -> bool:
        words = " ".join(self._split_at_delimiter(line)).split()
        return len(words) > 1 and bool(self._cell_patterns[0].fullmatch(words[0]))

    def _fits(self, fields: Sequence[str]) -> bool:
        """Any field may be blank, as long as the row has both its start and its end."""
        count = len(self.columns)
        if len(fields) < count or any(fields[count:]):
            return False
        if not fields[self._required[0]] or not any(fields[self._required[-1] :]):
            return False
        pairs = zip(self._cell_patterns, fields, strict=False)
        return all(pattern.fullmatch(cell) for pattern, cell in pairs if cell)

    def _split_at_delimiter(self, line: str) -> list[str]:
        if self.delimiter is None:
            return [line]
        line = _SPLIT_WORKLOAD.sub(" - Up:", line)
        fields = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True), [])
        return [plain_number(cell.strip(), self.delimiter) for cell in fields]

    def _split_at_offsets(self, line: str) -> list[str]:
        """Return the text under each heading, or an empty list if any of it is out of line."""
        margin, *pieces = (line[start:end] for start, end in pairwise([0, *self.offsets, None]))
        for before, piece in pairwise([margin, *pieces]):
            if piece.strip() and (piece[0].isspace() or before[-1:].strip()):
                return []
        return [] if margin.strip() else [piece.strip() for piece in pieces]


def _layout_from_headings(line: str) -> _Layout | None:
    """Return the layout of a table of layers, if `line` holds its headings."""
    if not _ID_HEADING.search(line.lower()):  # This rules out nearly every line quickly.
        return None
    known = list(_KNOWN_HEADING.finditer(line.translate(_DELIMITERS_TO_SPACES)))
    keys = {_column_of(heading).key for heading in known}
    if not (keys & {"id", "uid"} and keys & {"op", "name"} and keys & {"time_us", "target"}):
        return None
    columns = _columns_by_offset(line, known)
    if len(columns) > len(keys) + _MAX_UNKNOWN_COLUMNS:
        return None
    start = known[0].start()
    prefix = line[:start].rstrip(' "')
    delimiter = max(_DELIMITERS, key=line[start:].count)
    is_delimited = line.count(delimiter, start) >= len(columns) // 2
    offsets = [offset - len(prefix) for offset in columns]
    return _Layout(list(columns.values()), offsets, prefix, delimiter if is_delimited else None)


def _columns_by_offset(line: str, known: Sequence[re.Match[str]]) -> dict[int, _Column]:
    """Return the columns of the known headings, and of the unknown ones that follow each."""
    columns = {}
    seen = set()
    ends = [heading.start() for heading in known[1:]] + [len(line)]
    for heading, end in zip(known, ends, strict=True):
        column = _column_of(heading)
        columns[heading.start()] = _unknown_column(heading[0]) if column.key in seen else column
        seen.add(column.key)
        for unknown in _ANY_HEADING.finditer(line, heading.end(), end):
            columns[unknown.start()] = _unknown_column(unknown[0])
    return columns


def _column_of(heading: re.Match[str]) -> _Column:
    return _COLUMNS[(heading.lastindex or 0) - 1]


@lru_cache
def _csv_layouts(delimiter: str) -> list[_Layout]:
    tables = [list(map(_column_of, _KNOWN_HEADING.finditer(line))) for line in _CSV_HEADINGS]
    return [_Layout(columns, (), "", delimiter) for columns in tables]
