"""The page's chart of MACs and live memory by layer.

It is two plots over the same columns, in the order in which the layers run. If the file says where
they run, a strip shows that too, since a layer on the CPU may well have no MACs to draw. A figure
that is unknown is hatched from top to bottom, so that it cannot be taken for 0.

A long graph gets one column for every few layers, which is as tall as the highest of them. So the
chart has a bounded size and keeps its peak. Each plot's caption says in words what the plot shows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modelfmt.model.computation import CPU, NPU, GraphLayer
from modelfmt.model.values import ceil_div
from modelfmt.wording import shorten
from readmodel.breakdown import LIVE_MEMORY, LIVE_MEMORY_CAVEAT, MACS, Measure
from readmodel.markup import Html, legend_entry, note, rect, tag
from readmodel.viewmodel import UNKNOWN

_MAX_COLUMNS = 160  # which are two pixels each on a phone
_FILLED = 0.8  # of a column's pitch
_MAX_WIDTH = 0.08  # of the plot
_MIN_HEIGHT = 0.015  # so that a small figure does not look like 0
_MAX_NAME_LENGTH = 60
# The label of each CSS class that a column may have, in the order of the legend.
_PLACE_LABELS = {"layer": "on the NPU", "cpu": "on the CPU", "elsewhere": "other or unknown"}


class _Column(NamedTuple):
    """Adjacent layers, from the index `first`, and where they are drawn in fractions of a plot."""

    first: int
    layers: Sequence[GraphLayer]
    x: float
    width: float

    def describe(self, offset: int) -> str:
        """Return the words for one of its layers in a tooltip."""
        layer = self.layers[offset]
        op, name = (shorten(text or "", _MAX_NAME_LENGTH) for text in (layer.op, layer.name))
        where = f" on {shorten(layer.target, _MAX_NAME_LENGTH)}" if layer.target else ""
        return f"layer {self.first + offset}, {op}{where}" + (f" ({name})" if name else "")


def layer_chart(layers: Sequence[GraphLayer]) -> Html:
    """Return the chart. A measure with nothing to compare has only its caption."""
    columns = _columns(layers)
    is_placed = any(layer.target for layer in layers)
    plotted = [m for m in (MACS, LIVE_MEMORY) if len(layers) > 1 and m.peak(layers) is not None]
    content: list[Html] = []
    for measure in (MACS, LIVE_MEMORY):
        plot = _plot(measure, layers, columns, is_placed) if measure in plotted else None
        content.append(_figure(measure.title, measure.describe(layers), plot))
    legend = []
    if is_placed and len(layers) > 1:
        content.append(_strip(layers, columns))
        places = set(map(_place, layers))
        legend += [legend_entry(css, text) for css, text in _PLACE_LABELS.items() if css in places]
    if any(measure.of(layer) is None for measure in plotted for layer in layers):
        legend.append(legend_entry("unknown", UNKNOWN))
    if plotted or legend:
        content.append(_axis(len(layers), step=len(columns[0].layers)))
    if legend:
        content.append(tag("ul.legend", (tag("li", entry) for entry in legend)))
    if LIVE_MEMORY.peak(layers) is not None:
        content.append(note(LIVE_MEMORY_CAVEAT))
    return tag("div.chart", content)


def _figure(title: str, finding: str, picture: Html | None) -> Html:
    return tag("figure", tag("figcaption", tag("b", title), ": ", finding), picture)


def _columns(layers: Sequence[GraphLayer]) -> list[_Column]:
    step = ceil_div(len(layers), _MAX_COLUMNS)
    starts = range(0, len(layers), step)
    pitch = 1 / len(starts)
    width = min(pitch * _FILLED, _MAX_WIDTH)
    return [
        _Column(start, layers[start : start + step], (index + 0.5) * pitch - width / 2, width)
        for index, start in enumerate(starts)
    ]


def _plot(
    measure: Measure, layers: Sequence[GraphLayer], columns: Sequence[_Column], is_placed: bool
) -> Html:
    peak = measure.peak(layers) or 0
    highest = measure.of(layers[peak]) or 1
    shapes = []
    for column in columns:
        figures = [measure.of(layer) for layer in column.layers]
        if None in figures:
            tooltip = f"{column.describe(figures.index(None))}: {UNKNOWN}"
            shapes.append(rect("unknown", column.x, 0, column.width, 1, tooltip))
        if figure := max(filter(None, figures), default=0):
            offset, height = figures.index(figure), max(figure / highest, _MIN_HEIGHT)
            css_class = _place(column.layers[offset]) if is_placed else "layer"
            tooltip = f"{column.describe(offset)}: {measure.format(figure)}"
            shapes.append(rect(css_class, column.x, 1 - height, column.width, height, tooltip))
            if column.first + offset == peak:
                shapes += _peak_marker(column.x + column.width / 2, measure.format(figure))
    label = f"{measure.title} by layer: {measure.describe(layers)}"
    return tag("svg.plot", shapes, role="img", aria_label=label)


def _peak_marker(x: float, figure: str) -> Iterator[Html]:
    """Yield a pointer above the plot, and the figure on the side of it that has more room."""
    place = {"x": f"{x:.3%}", "y": -4}
    side = {"dx": 10, "text_anchor": "start"} if x < 1 / 2 else {"dx": -10, "text_anchor": "end"}
    yield tag("text.peak", "\N{BLACK DOWN-POINTING TRIANGLE}", **place, text_anchor="middle")
    yield tag("text", figure, **place, **side)


def _strip(layers: Sequence[GraphLayer], columns: Sequence[_Column]) -> Html:
    """Draw where the layers run. A column shows the CPU if any of its layers runs there."""
    shapes = []
    for column in columns:
        places = [_place(layer) for layer in column.layers]
        css_class = next(css for css in ("cpu", "elsewhere", "layer") if css in places)
        tooltip = column.describe(places.index(css_class))
        shapes.append(rect(css_class, x=column.x, width=column.width, title=tooltip))
    finding = f"{sum(layer.target == CPU for layer in layers):,} of {len(layers):,} on the CPU."
    strip = tag("svg.strip", shapes, role="img", aria_label=f"Placement by layer: {finding}")
    return _figure("Placement", finding, strip)


def _place(layer: GraphLayer) -> str:
    return {NPU: "layer", CPU: "cpu"}.get(layer.target or "", "elsewhere")


def _axis(length: int, step: int) -> Html:
    order = f"a column is the highest of {step:,}" if step > 1 else "in the order in which they run"
    labels = "layer 0", order, f"layer {length - 1}"
    return tag("p.spread.axis", (tag("span", label) for label in labels))
