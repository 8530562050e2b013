"""The parser for the CSV files of Vela, Arm's compiler for the Ethos-U NPUs.

Vela estimates cycles from a model of the NPU and its memories, and runs nothing. It counts no
cycles for an operator that stays on the CPU. It always writes `NAME_summary_CONFIG.csv`, which has
the total and the clock. With `--verbose-performance` it also writes `NAME_per-layer.csv`, which has
each layer's cycles but no clock. Each table becomes a profile, and `_combine` merges the two of one
compilation, which gives the layers their times.

The columns are those of ethosu/vela/stats_writer.py in Vela 5.2, and of npu_performance.py for the
older compiler that `--debug-force-legacy-core` selects. The older one lists no CPU operators.
"""

from __future__ import annotations

import csv
import glob
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INT64
from modelfmt.model.computation import CPU, NPU, GraphLayer
from modelfmt.model.measurements import ESTIMATE, Layer, Profile
from modelfmt.runtime.profiles import Log, Parser
from modelfmt.runtime.profiles.joining import GraphIndex, locate_by_name
from modelfmt.runtime.profiles.logtext import plain_number, split_lines, to_number
from modelfmt.wording import join_names, pluralize, shorten

_TOOL = "vela"
_COMMON_CONTEXT = {"source": ESTIMATE, "debug": False, "tool": _TOOL}
_CPU_OPERATORS = "CPU operators"
_HEADING = re.compile(r'(?:nng operator|core_clock)"? *+(?P<delimiter>[,;\t])', re.I)
_FILE_NAME = re.compile(r"(?P<network>.+)_(?:(?P<layers>per-layer)|summary_.+)\.csv")
_SOFTMAX_STEP = re.compile(r"_softmax_\d{1,3}(?:_broadcasted)?$")
_OPERATOR_HEADINGS = ("original operator", "tflite_operator", "tosa_operator")
# Vela's short names for some operators, and TFLite's names in Vela's spelling.
_FULL_NAMES = {
    "AvgPool": "AveragePool2D",
    "MaxPool": "MaxPool2D",
    "Concat": "Concatenation",
    "Sigmoid": "Logistic",
    "TransposeConv2D": "TransposeConv",
}


def _parse(text: str) -> Log:
    if not _HEADING.search(text):
        return Log()
    summaries, layer_rows = [], []
    for row in _rows(text):
        if "" in (row.cells.get("accelerator_configuration"), row.cells.get("nng operator")):
            continue  # Someone added this row, such as for a total.
        if "core_clock" in row.cells:
            summaries.append(_summary(row))
        elif "nng operator" in row.cells:
            layer_rows.append(row)
    tables = [_per_layer(rows) for rows in _split_compilations(layer_rows)]
    if not summaries and not tables:
        return Log(warnings=["this table of Vela's has headings but no rows"])
    return Log(_combine([*summaries, *tables]))


# Reading the rows


@dataclass(frozen=True)
class _Row:
    """A row's cells by their headings, which are in lower case."""

    line_number: int
    delimiter: str
    headings_line_number: int
    cells: dict[str, str]

    def text(self, *headings: str) -> str | None:
        """Return the cell under the first of these headings that the table has."""
        return next((self.cells[key] or None for key in headings if key in self.cells), None)

    def number(self, *headings: str) -> int | float:
        cell = self.text(*headings) or ""
        try:
            value = float(plain_number(cell.removesuffix("%"), self.delimiter))
        except ValueError:
            value = math.nan
        if not 0 <= value <= MAX_INT64:
            found = repr(shorten(cell, 40)) if cell else "none"
            problem = f"expected a number under {headings[0]!r}, found {found}"
            raise DamagedFileError(f"line {self.line_number}: {problem}")
        return to_number(value)


def _rows(text: str) -> Iterator[_Row]:
    """Yield the rows of every table in the text. What comes before the first is ignored."""
    headings: list[str] = []
    delimiter, headings_line_number = ",", 0
    for line_number, line in enumerate(split_lines(text), 1):
        if match := _HEADING.search(line):
            delimiter, headings_line_number = match["delimiter"], line_number
            headings = [cell.strip().lower() for cell in _cells(line, delimiter, line_number)]
        elif headings and sum(map(bool, cells := _cells(line, delimiter, line_number))) > 1:
            if len(cells) < len(headings):
                problem = f"has {len(cells)} of {len(headings)} cells, so the file may be cut off"
                raise DamagedFileError(f"line {line_number} {problem}")
            # Vela does not quote a name that has commas, but the name is the last cell.
            last = len(headings) - 1
            cells[last:] = [delimiter.join(cells[last:])]
            by_heading: dict[str, str] = {}
            for heading, cell in zip(headings, cells, strict=True):
                by_heading.setdefault(heading, cell.strip())  # "Network%" is there twice.
            yield _Row(line_number, delimiter, headings_line_number, by_heading)


def _cells(line: str, delimiter: str, line_number: int) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error as error:
        raise DamagedFileError(f"line {line_number}: {error}") from error


def _split_compilations(rows: Sequence[_Row]) -> list[list[_Row]]:
    """Return the rows of each compilation.

    The older compiler repeats the headings for each part of a network that runs on the NPU. So
    headings start a new compilation only once the rows before them add up to 100% of the cycles.
    """
    tables: list[list[_Row]] = []
    percent = math.inf
    for _, group in groupby(rows, lambda row: row.headings_line_number):
        if percent > 100 - 1e-6:
            tables.append([])
            percent = 0
        part = list(group)
        tables[-1] += part
        percent += sum(map(_percent_of_cycles, part))
    return tables


def _percent_of_cycles(row: _Row) -> float:
    return row.number("network% (cycles)", "network%")


# From rows to profiles


def _summary(row: _Row) -> Profile:
    cycles, hertz = row.number("cycles_total"), row.number("core_clock")
    if hertz < 1 or not math.isclose(cycles / hertz, row.number("inference_time"), rel_tol=0.01):
        problem = "cycles_total, core_clock and inference_time do not agree"
        raise DamagedFileError(f"line {row.line_number}: {problem}, so the file may be cut off")
    mhz = hertz / 1e6
    context = {
        **_COMMON_CONTEXT,
        "platform": row.text("accelerator_configuration"),
        "system_config": row.text("system_config"),
        "memory_mode": row.text("memory_mode"),
        "npu_clock_mhz": to_number(mhz),
        "excludes": _CPU_OPERATORS,  # The summary does not say whether there are any.
    }
    return Profile(
        total_us=_microseconds(cycles, mhz) if cycles else None,
        context=context,
        statistics={"cycles": cycles, "macs": row.number("nn_macs")},
    )


def _per_layer(rows: Sequence[_Row]) -> Profile:
    percents = list(map(_percent_of_cycles, rows))
    was_rounded = all(round(percent, 4) == percent for percent in percents)  # by a spreadsheet
    if sum(percents) < 100 - (0.005 * len(rows) if was_rounded else 0.001):
        problem = f"its layers make up only {sum(percents):.5g}% of the network's cycles"
        raise DamagedFileError(f"{problem}, so the file may be cut off")
    layers: list[Layer] = []
    for layer in map(_layer, rows):
        if layers and _continues(layer, layers[-1]):
            sums = {key: layers[-1].details[key] + count for key, count in layer.details.items()}
            layers[-1] = replace(layer, details=sums)
        else:
            layers.append(layer)
    is_all_on_npu = "target" in rows[0].cells and all(layer.target == NPU for layer in layers)
    excludes = None if is_all_on_npu else _CPU_OPERATORS
    totals = {key: sum(x.details.get(key, 0) for x in layers) for key in ("cycles", "macs")}
    context = {**_COMMON_CONTEXT, "excludes": excludes}
    return Profile(context=context, statistics=totals, layers=layers)


def _layer(row: _Row) -> Layer:
    name, op = row.text("name"), row.text(*_OPERATOR_HEADINGS)
    name = None if name == "<unnamed>" else name
    op = _FULL_NAMES.get(op or "", op)
    if (row.text("target") or NPU).upper() == CPU:
        return Layer(name=name, op=op, target=CPU)  # Vela's zeros mean that it has no estimate.
    details = {
        "cycles": row.number("op cycles"),
        "npu_cycles": row.number("npu"),
        "macs": row.number("mac count"),
    }
    return Layer(name=name, op=op, target=NPU, details=details)


def _continues(row: Layer, previous: Layer) -> bool:
    """Return whether a row belongs to the same layer of the model as the row before it.

    A fused activation has an empty row under its layer's name. A mean or a softmax takes several
    steps, of which only the last has the layer's name.
    """
    if row.op != previous.op or CPU in (row.target, previous.target):
        return False
    is_activation = row.name == previous.name and not any(row.details.values())
    name = previous.name or ""
    return is_activation or name == f"{row.name}_intermediate" or bool(_SOFTMAX_STEP.search(name))


def _combine(profiles: Sequence[Profile]) -> list[Profile]:
    """Merge each summary with the per-layer table that has its cycles and MACs, if only one does.

    Nothing else in the two files shows that they come from the same compilation.
    """
    ours = [profile for profile in profiles if profile.context.get("tool") == _TOOL]
    tables: dict[tuple[int, ...], dict[Sequence[Layer], Profile]] = {}
    for table in ours:
        if not _has_clock(table):
            tables.setdefault(_totals(table), {})[table.layers] = table
    merged, used = {}, set()
    for summary in ours:
        if not summary.layers and len(fitting := tables.get(_totals(summary), {})) == 1:
            (table,) = fitting.values()
            merged[summary] = _with_layers(summary, table)
            used.add(table.layers)
    kept = (p for p in profiles if p.layers not in used or _has_clock(p))
    return [merged.get(profile, profile) for profile in kept]


def _has_clock(profile: Profile) -> bool:
    """Return False for a per-layer table that has not been merged with its summary."""
    return "npu_clock_mhz" in profile.context


def _totals(profile: Profile) -> tuple[int, ...]:
    return tuple(round(profile.statistics[key]) for key in ("cycles", "macs"))


def _with_layers(summary: Profile, table: Profile) -> Profile:
    mhz = summary.context["npu_clock_mhz"]
    layers = [
        replace(x, time_us=_microseconds(x.details["cycles"], mhz)) if x.target == NPU else x
        for x in table.layers
    ]
    context = {**summary.context, "excludes": table.context.get("excludes")}
    return replace(summary, context=context, layers=layers)


def _microseconds(cycles: float, mhz: float) -> float:
    return round(cycles / mhz, 6)


def _neighbours(name: str) -> str | None:
    if match := _FILE_NAME.fullmatch(name):
        other = "summary_*" if match["layers"] else "per-layer"
        return f"{glob.escape(match['network'])}_{other}.csv"
    return None


def _check(profile: Profile) -> Iterator[str]:
    on_cpu = [layer.op or "unnamed" for layer in profile.layers if layer.target == CPU]
    if not profile.statistics["cycles"]:
        yield "nothing runs on the NPU, so Vela has no estimate"
        return
    if on_cpu:
        count, ops = pluralize(len(on_cpu), "operator"), join_names(list(dict.fromkeys(on_cpu)))
        yield f"Vela's estimate leaves out the {count} on the CPU ({ops})"
    if profile.total_us is None:
        yield "it has cycles but no clock, and so no times; add the same compilation's summary CSV"


def _locate(layers: Sequence[Layer], graph: GraphIndex) -> list[GraphLayer | None]:
    """Find the layers by name, except for a row that may be only the last step of its layer."""
    nodes = locate_by_name(layers, graph)
    for index, (previous, layer) in enumerate(pairwise(layers), 1):
        if previous.op == layer.op and previous.name not in graph.by_name:
            nodes[index] = None
    return nodes


PARSER = Parser(
    tool=_TOOL,
    title="Vela",
    expects="Vela's summary or per-layer CSV",
    parse=_parse,
    names_by_output=True,
    locate=_locate,
    combine=_combine,
    neighbours=_neighbours,
    check=_check,
)
