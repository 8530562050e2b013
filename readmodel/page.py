"""`--html`: a report as one page that needs no other file and no network.

`render_page` builds a header and the page's sections, which `_page_sections` lists in order. The
functions after it follow that order. A section of the report that has no picture or list of its
own appears under "Details" as an outline of its JSON, so a new one needs no code here.

Everything can be read without JavaScript except the long lists, such as the weights. Those are
embedded as JSON, which `assets/page.js` searches, sorts and shows a page at a time.
"""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from modelfmt.errors import in_file
from modelfmt.loading.members import files_and_members
from modelfmt.loading.store import CONTAINER, REPORT, Region, Store
from modelfmt.model.computation import CPU
from modelfmt.model.measurements import Profile
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import ceil_div
from modelfmt.report.sections import SECTIONS
from modelfmt.runtime.profiles.times import layers_us
from modelfmt.version import VERSION
from modelfmt.wording import format_size, pluralize
from readmodel import breakdown, markup, summary, viewmodel
from readmodel.layer_chart import layer_chart
from readmodel.markup import Content, Html, chips, join, note, rect, tag, value
from readmodel.padding import Padding, buffer_size, padding_of
from readmodel.viewmodel import (
    ModelGroup,
    Timing,
    format_count,
    format_percent,
    not_shown,
    or_unknown,
    outline,
)

_SECTIONS_WITH_A_VIEW = {"info", "input", "output", "mem_usage", "quant_info", "profiles"}
_MAX_GROUPS, _MAX_TENSORS, _MAX_DEVICES, _MAX_FILES = 64, 200, 64, 200
_MAX_PROFILES, _MAX_TIME_BARS, _MAX_TIMELINE_COLUMNS = 12, 10, 240
_MAX_OPERATORS, _MAX_PARAMETER_ROWS = 100, 40
_MAX_CHARTS, _MAX_LISTED_LAYERS = 8, 1000  # the layers of any further groups are not even read
_EXPANDED_GROUPS, _EXPANDED_TENSORS = 4, 6  # the others are collapsed until they are clicked
_LONG_VALUE_LENGTH = 60  # a longer value in an outline goes below its key
_DIGEST_DIGITS = 12
_MIN_BUFFER_FRACTION = 0.03  # of a buffer's picture, so that neither data nor padding vanishes
_MIN_RUN_FRACTION = 1 / 240  # of the map of the file, which is about four pixels
# The label of each `Region.purpose`, in the order of the legend. A purpose is also a CSS class.
_PURPOSE_LABELS = {
    "header": "header",
    "program": "program",
    "weights": "weights",
    "data": "data files",
    "attachment": "attachments",
    "padding": "padding",
    "superseded": "metadata from before an edit",
    "metadata": "metadata",
    "unlisted": "unlisted",
}

# A cell of a long list is text, or a figure: its text, and the number by which it is sorted.
_Cell: TypeAlias = str | tuple[str, float | None]
_NamedRow: TypeAlias = tuple[str, tuple[_Cell, ...]]


def render_page(store: Store, model: str | None = None) -> str:
    """Return the page for all the models of a file, or for the one that `model` names."""
    with in_file(store.name):
        names = store.names if model is None else [store.choose(model)]
        groups = viewmodel.group_models(store, names)
        sections = _page_sections(store, groups, model)
        header = _header(store, groups, sections)
    hidden = viewmodel.members_of(groups[_MAX_GROUPS:])
    rest = _note_if_cut(len(hidden), "model", "--all")
    main = tag("main", rest, (_section(title, content) for title, content in sections.items()))
    footer = tag("footer", f"Written by readmodel {VERSION}")
    return _document(store.base_name, join(header, main, footer))


def _page_sections(store: Store, groups: list[ModelGroup], model: str | None) -> dict[str, Html]:
    """Return the content of each section of the page by its title, leaving out the empty ones."""
    overview = viewmodel.overview_groups(store) if model is None else []
    # Only so many groups get cards, but the long lists cover all of them.
    with_cards, all_groups = overview + groups[:_MAX_GROUPS], overview + groups
    sections = {
        "Models": _model_table(groups[:_MAX_GROUPS]),
        "Inputs and outputs": _group_cards(with_cards, _inputs_and_outputs),
        "Parameters": _group_cards(with_cards, _parameters),
        "Layers": _layer_cards(groups),
        "Operators": _group_cards(with_cards, _operators),
        "Memory": _memory_cards(with_cards, viewmodel.members_of(groups)),
        "File": _file_card(store, model),
        "Timings": join(_group_cards(with_cards, _profiles), _timing_list(all_groups)),
        "Details": _group_cards(with_cards, _details),
        "Quantization": _quant_list(all_groups),
        "Weights": _weight_list(groups),
    }
    return {title: content for title, content in sections.items() if content}


def _header(store: Store, groups: Sequence[ModelGroup], titles: Iterable[str]) -> Html:
    """Return the facts of the first model, and the warnings about the file and every model."""
    first = groups[0]
    lead = viewmodel.file_summary(store)
    if len(store.names) > 1:
        is_default = first.model.name == store.names[0]
        lead.append(f"showing {first.model.name}" + (", the default" if is_default else ""))
    items = [tag("li", tag("b", "Warning:"), " ", warning) for warning in summary.warnings(groups)]
    return tag(
        "header",
        tag("h1", store.base_name),
        tag("p.lead", " \N{MIDDLE DOT} ".join(lead)),
        tag("dl.tiles", map(_tile, summary.facts(first))),
        tag("ul.warnings", items) if items else None,
        tag("nav", (tag("a", title, href=f"#{_anchor(title)}") for title in titles)),
    )


def _tile(fact: summary.Fact) -> Html:
    figure = tag("dd", value(fact.figure), " ", tag("small", fact.remark))
    return tag("div", tag("dt", fact.label), figure)


def _section(title: str, content: Html) -> Html:
    legend = None
    if _anchor(title) == "inputs":
        entries = markup.legend_entry("elements", "data"), markup.legend_entry("gap", "padding")
        legend = tag("span.keys", entries)
    return tag("section", tag("div.spread", tag("h2", title), legend), content, id=_anchor(title))


def _anchor(title: str) -> str:
    return title.split()[0].lower()


def _group_cards(
    groups: Sequence[ModelGroup],
    view: Callable[[ModelGroup], Html | None],
    *,
    is_titled: bool = False,
) -> Html:
    """Return a card for each group about which `view` has something to show.

    A card has a title if there are several groups, or if `is_titled` asks for one.
    """
    cards: list[Html] = []
    for group in groups:
        if not (content := view(group)):
            continue
        if len(groups) == 1 and not is_titled:  # it needs no title, and cannot be collapsed
            return tag("div.card", content)
        title = tag("h3.name", group.title), " ", tag("small", ", ".join(group.remarks))
        expanded = "" if len(cards) < _EXPANDED_GROUPS else None
        cards.append(tag("details.card", tag("summary", title), content, open=expanded))
    return join(cards)


def _note_if_cut(hidden: int, noun: str, flag: str) -> Html | None:
    return note(not_shown(hidden, noun, flag)) if hidden > 0 else None


def _model_table(groups: Sequence[ModelGroup]) -> Html | None:
    if len(groups) == 1:
        return None
    rows = []
    for group in groups:
        compute, where = group.computation.compute, summary.placement(group.computation.operators)
        cells = (
            viewmodel.io_summary(group.model),
            format_count(compute.parameters),
            summary.format_macs(compute),
            viewmodel.group_memory(group).total,
        )
        name = group.title, " ", tag("small", where.figure) if where else None
        rows.append([name, *map(value, cells)])
    headers = ("model", "tensors", "parameters", "MACs", "memory")
    return tag("div.card", markup.table(headers, rows, right=(2, 3, 4)))


def _inputs_and_outputs(group: ModelGroup) -> Html | None:
    if group.is_graphless:
        return None
    sides = {"input": group.model.inputs, "output": group.model.outputs}
    columns = [_tensor_column(key, sides[key]) for key in sides if key in group.sections]
    return tag("div.columns", columns) if columns else None


def _tensor_column(key: str, tensors: Sequence[Tensor]) -> Html:
    cards = [_tensor_card(tensor) for tensor in tensors[:_MAX_TENSORS]]
    content = [tag("h4", SECTIONS[key].title), cards[:_EXPANDED_TENSORS] or note("None listed.")]
    if collapsed := cards[_EXPANDED_TENSORS:]:
        label = tag("summary", pluralize(len(tensors) - _EXPANDED_TENSORS, f"more {key}"))
        rest = _note_if_cut(len(tensors) - _MAX_TENSORS, key, f"--{key}")
        content.append(tag("details", label, collapsed, rest))
    return tag("div", content)


def _tensor_card(tensor: Tensor) -> Html:
    dtype, shape = or_unknown(tensor.dtype), viewmodel.format_dims(tensor.shape, tensor.dim_names)
    lines = [
        tag("p.name", tensor.name),
        tag("p.type", value(dtype), " ", value(shape), " ", value(buffer_size(tensor), "b")),
    ]
    padding = padding_of(tensor)
    if padding is None:
        lines.append(tag("p.unknown", "padding unknown"))
    elif padding.size:
        gaps = (tag("span", gap.description) for gap in padding.gaps)
        lines.append(tag("p.padded", tag("b", f"{padding.description} is padding"), gaps))
    lines.append(chips(viewmodel.tensor_remarks(tensor)))
    return tag("div.tensor", _buffer_picture(tensor, padding), tag("div", lines))


def _buffer_picture(tensor: Tensor, padding: Padding | None) -> Html:
    """Draw a buffer with the innermost gap right of its rows, and all other padding below them."""
    if padding is None:
        question_mark = tag("text", "?", x="50%", y="50%")
        return tag("svg.buffer.unknown", question_mark, role="img", aria_label="padding unknown")
    area = padding.dense / padding.allocated if padding.size else 1
    width = max(padding.gaps[0].filled, area) if padding.gaps else 1
    elements = rect("elements", width=_keep_visible(width), height=_keep_visible(area / width))
    has_rows = sum(length > 1 for length in tensor.shape or ()) > 1
    layers = rect("gap"), elements, rect("rows") if has_rows else None
    return tag("svg.buffer", layers, role="img", aria_label=f"padding: {padding.description}")


def _keep_visible(fraction: float) -> float:
    if round(fraction, 12) in (0, 1):
        return fraction
    return min(max(fraction, _MIN_BUFFER_FRACTION), 1 - _MIN_BUFFER_FRACTION)


def _parameters(group: ModelGroup) -> Html | None:
    if not (group.is_graphless and group.weights):
        return None
    total = breakdown.count_parameters(group.weights)
    lead = "By" if group.elements_noun == "parameters" else "Stored elements, by"

    def column(noun: str, rows: Sequence[breakdown.ParameterRow], hidden: int) -> Html:
        bars = []
        for row in rows:
            detail = f"{row.remark or pluralize(row.weights, 'weight')}, {format_size(row.size)}"
            figures = format_count(row.parameters), row.percent_of(total), row.share_of(total)
            bars.append(_labelled_bar(row.name, detail, *figures))
        return tag(
            "div", tag("h4", f"{lead} {noun}"), bars, _note_if_cut(hidden, noun, "--weights")
        )

    dtypes = breakdown.parameters_by_dtype(group.weights)
    by_dtype = column("dtype", dtypes[:_MAX_PARAMETER_ROWS], len(dtypes) - _MAX_PARAMETER_ROWS)
    by_layer = column("layer", *breakdown.parameters_by_layer(group.weights, _MAX_PARAMETER_ROWS))
    return tag("div.columns", by_dtype, by_layer)


def _labelled_bar(name: str, detail: str, figure: str, percent: str, length: float) -> Html:
    label = tag("span", tag("span.name", name), " ", tag("small", detail))
    figures = tag("span.figure", value(figure), " ", tag("small", percent))
    return tag("div.slice", tag("p.spread", label, figures), _share_bar(length))


def _share_bar(length: float) -> Html:
    return tag("svg.bar", rect("share", width=length) if length else None, aria_hidden="true")


def _layer_cards(groups: Sequence[ModelGroup]) -> Html:
    """Return a chart and a list of the layers, for each of the first few groups that have any."""
    remaining = iter(groups)
    charted = list(islice((group for group in remaining if group.layers), _MAX_CHARTS))
    cards = _group_cards(charted, _layers, is_titled=len(groups) > 1)
    if hidden := sum(len(group.members) for group in remaining if group.computation.operators):
        more = pluralize(hidden, "more model")
        return join(cards, note(f"{more} not charted; `--model NAME` makes the page of any one."))
    return cards


def _layers(group: ModelGroup) -> Html:
    layers = group.layers or ()
    indices = breakdown.notable_layers(layers, _MAX_LISTED_LAYERS)

    def rows(_: ModelGroup) -> Iterator[_NamedRow]:
        for index in indices:
            layer = layers[index]
            op = layer.op + (f" on {layer.target}" if layer.target else "")
            macs = (format_count(layer.macs), layer.macs)
            live = (format_size(layer.live_bytes), layer.live_bytes)
            cells = (f"#{index}", index), op, breakdown.format_outputs(layer), macs, live
            yield layer.name or "", cells

    headers = ("layer", "operator", "output", "MACs", "live")
    listing = _listing("layers", "layer", headers, [group], rows)
    rest = _note_if_cut(len(layers) - len(indices), "layer", "--layers")
    title = "The peaks, the layers on the CPU, and the heaviest" if rest else "Every layer"
    whose = tag("p.note", f"These are the layers of {group.model.name}.")
    return join(
        whose if len(group.members) > 1 else None,
        layer_chart(layers),
        tag("details", tag("summary", title), listing, rest),
    )


def _operators(group: ModelGroup) -> Html | None:
    operators = breakdown.operator_rows(group.computation) if group.members else []
    if not operators:
        return None
    has_targets = any(row.target for row in operators)
    has_shares = any(row.share for row in operators)
    rows = []
    for row in operators[:_MAX_OPERATORS]:
        cells: list[Content] = [[row.op, " ", tag("small", ", ".join(row.remarks))]]
        if has_targets:
            cells.append(value(or_unknown(row.target), "span.cpu" if row.target == CPU else "span"))
        cells += [row.nodes, value(row.macs)]
        if has_shares:
            share = tag("span.share", row.percent, _share_bar(row.share))
            cells.append(share if row.share else None)
        rows.append(cells)
    headers = ["operator", *(["runs on"] if has_targets else []), "count", "MACs"]
    figures = range(headers.index("count"), len(headers) + 1)
    table = markup.table([*headers, *(["share"] if has_shares else [])], rows, right=figures)
    return join(table, _note_if_cut(len(operators) - len(rows), "operator type", "--operators"))


def _memory_cards(groups: Sequence[ModelGroup], all_models: Sequence[Model]) -> Html:
    """Draw the memory of each group, and of all the models on each device, on one scale."""
    models = [viewmodel.group_memory(group) for group in groups if "mem_usage" in group.sections]
    devices = viewmodel.memory_by_device(all_models)
    largest = max(row.memory.sum_of_parts for row in models + devices)
    by_model = [_memory_bar(row, largest) for row in models]
    if not devices:
        return tag("div.card", by_model)
    by_device = [_memory_bar(row, largest) for row in devices[:_MAX_DEVICES]]
    rest = _note_if_cut(len(devices) - _MAX_DEVICES, "device", "--all")
    return join(
        tag("div.card", tag("h4", "By model"), by_model),
        tag("div.card", tag("h4", "By device"), by_device, rest, note(viewmodel.SHARING_CAVEAT)),
    )


def _memory_bar(row: viewmodel.MemoryRow, full_size: int) -> Html:
    """Draw a stacked bar. It is hidden from screen readers, because its legend has the figures."""
    rects, legend, start = [], [], 0
    for part, amount in row.memory.parts.items():
        if amount.size:
            x, width = start / full_size, amount.size / full_size
            rects.append(rect(part, x=x, width=width, title=f"{part}: {amount}"))
            start += amount.size
        selector = "small.estimate" if amount.is_estimate else "small"
        basis = tag(selector, amount.basis) if amount.basis else None
        legend.append(_legend_item(part, part, amount.figure, basis))
    label = tag("span", tag("span.name", row.title), " ", tag("small", row.remark))
    heading = tag("p.spread", label, " ", value(row.total, "b"))
    bar = tag("svg.bar", rects, aria_hidden="true")
    return tag("div.usage", heading, bar, tag("ul.legend", legend))


def _legend_item(css_class: str, label: str, figure: str, remark: Html | None) -> Html:
    return tag("li", markup.legend_entry(css_class, label), " ", value(figure, "b"), " ", remark)


def _file_card(store: Store, model: str | None) -> Html | None:
    if store.format == REPORT or store.source.size == 0:
        return None
    has_table = store.format == CONTAINER or len(files_and_members(store)) > 1
    return tag("div.card", _file_map(store), _file_table(store, model) if has_table else None)


def _file_map(store: Store) -> Html:
    """Draw the file from its first byte to its last, coloured by what the bytes are for."""
    file_size = store.source.size
    runs = merge_regions(store.regions(), file_size * _MIN_RUN_FRACTION)
    totals = sum((run.bytes_by_purpose for run in runs), Counter[str]())
    legend = []
    for purpose, label in _PURPOSE_LABELS.items():
        if size := totals[purpose]:
            percent = tag("small", format_percent(size, file_size))
            legend.append(_legend_item(purpose, label, format_size(size), percent))
    rects = (_run_rects(run, file_size) for run in runs)
    caveat = "Only weights that are stored as plain arrays are marked; all else counts as program."
    return join(
        tag("svg.map", rects, role="img", aria_label="the file from start to end"),
        tag("p.spread.axis", tag("span", "0"), tag("span", f"{file_size:,} bytes")),
        tag("ul.legend", legend),
        None if store.format == CONTAINER else note(caveat),
    )


class Run(NamedTuple):
    """A stretch of the file's map: one region, or adjacent ones that are each too small to draw."""

    start: int
    end: int
    bytes_by_purpose: Counter[str]
    name: str


def merge_regions(regions: Iterable[Region], min_size: float) -> list[Run]:
    """Merge adjacent regions below `min_size`, so that the number of runs is bounded."""
    runs: list[Run] = []
    for region in regions:
        size = region.end - region.start
        last = runs[-1] if runs else None
        if last and size < min_size and last.end - last.start < min_size:
            last.bytes_by_purpose[region.purpose] += size
            name = region.name if region.name == last.name else ""
            runs[-1] = Run(last.start, region.end, last.bytes_by_purpose, name)
        else:
            runs.append(Run(region.start, region.end, Counter({region.purpose: size}), region.name))
    return runs


def _run_rects(run: Run, file_size: int) -> Iterator[Html]:
    """Yield a rectangle for each purpose in a run, as wide as its share of the bytes."""
    start = run.start
    for purpose, size in run.bytes_by_purpose.items():
        label = _PURPOSE_LABELS[purpose] + (f" ({run.name})" if run.name else "")
        tooltip = f"{label}: {format_size(size)} in bytes {run.start:,} to {run.end:,}"
        yield rect(purpose, x=start / file_size, width=size / file_size, title=tooltip)
        start += size


def _file_table(store: Store, model: str | None) -> Html:
    files, users = list(files_and_members(store, model).values()), viewmodel.file_users(store)
    rows: list[list[Content]] = [
        [
            file.name,
            file.role,
            value(or_unknown(file.format)),
            users.get(file.name, ""),
            "missing" if file.size is None else format_size(file.size),
            "" if file.offset is None else f"{file.offset:,}",
            tag("code", file.digest[:_DIGEST_DIGITS], title=file.digest) if file.digest else "",
        ]
        for file in files[:_MAX_FILES]
    ]
    headers = ("file", "role", "format", "used by", "size", "offset", "blake3")
    table = markup.table(headers, rows, right=(4, 5, 6)) if rows else None
    return join(table, _note_if_cut(len(files) - _MAX_FILES, "file", "--files"))


def _profiles(group: ModelGroup) -> Html:
    profiles = group.model.profiles if "profiles" in group.sections else ()
    rest = _note_if_cut(len(profiles) - _MAX_PROFILES, "profile", "--profiles")
    return join(map(_profile_charts, profiles[:_MAX_PROFILES]), rest)


def _profile_charts(profile: Profile) -> Html:
    name, total = tag("span.name", profile.name or "profile"), viewmodel.total_time(profile)
    heading = tag("p.spread", name, " ", value(total, "b"))
    content = [heading, chips(viewmodel.profile_remarks(profile))]
    layers, total_us = viewmodel.layer_timings(profile), layers_us(profile.layers)
    if total_us is not None:
        if len(layers) > _MAX_TIME_BARS:
            content.append(_timeline(layers))
            by_layer = _time_bars("Slowest layers", viewmodel.slowest_first(layers), total_us)
        else:
            by_layer = _time_bars("Layers", layers, total_us)
        by_operator = _time_bars("By operator", viewmodel.operator_timings(profile), total_us)
        content.append(tag("div.columns", by_layer, by_operator))
    if untimed := sum(layer.time_us is None for layer in layers):
        content.append(note(f"The time of {pluralize(untimed, 'layer')} is unknown."))
    return tag("div.profile", content)


def _time_bars(title: str, timings: Sequence[Timing], total_us: float) -> Html:
    longest_us = max(timing.time_us or 0 for timing in timings)
    rows = []
    for timing in timings[:_MAX_TIME_BARS]:
        figures = timing.duration, timing.percent_of(total_us), timing.bar_length(longest_us)
        rows.append(_labelled_bar(timing.name, timing.detail, *figures))
    return tag("div", tag("h4", title), rows)


def _timeline(layers: Sequence[Timing]) -> Html:
    """Draw a column for each layer. If there are too many, draw the slowest of every few."""
    step = ceil_div(len(layers), _MAX_TIMELINE_COLUMNS)
    peaks = [viewmodel.slowest_first(layers[i : i + step])[0] for i in range(0, len(layers), step)]
    longest_us, pitch = max(peak.time_us or 0 for peak in peaks), 1 / len(peaks)
    columns = []
    for index, peak in enumerate(peaks):
        height = peak.bar_length(longest_us)
        tooltip = f"{peak.name} ({peak.detail}): {peak.duration}"
        columns.append(rect("time", index * pitch, 1 - height, pitch * 0.8, height, tooltip))
    caption = f"{pluralize(len(layers), 'layer')} in the order in which they ran"
    if step > 1:
        caption += f"; a column is the slowest of {step:,}"
    scale = f"tallest {viewmodel.format_duration(longest_us)}"
    axis = tag("p.spread.axis", tag("span", caption), tag("span", scale))
    return join(tag("svg.timeline", columns, role="img", aria_label=caption), axis)


def _details(group: ModelGroup) -> Html | None:
    """Outline `info`, and every section of the report that the page has no other view for."""
    model, outlines = group.model, {}
    if "info" in group.sections:
        outlines["Info"] = outline(group.info)
        outlines["Build options"] = outline(model.build_options, none_as="None")
    for key, section in SECTIONS.items():
        if key in group.sections and key not in (*_SECTIONS_WITH_A_VIEW, "vendor_quant_info"):
            outlines[section.title] = viewmodel.section_outline(key, model)
    # A report may have the vendor's quantization under either key.
    if "quant_info" in group.sections or "vendor_quant_info" in group.sections:
        outlines[SECTIONS["vendor_quant_info"].title] = outline(model.vendor_quant_info)
    columns = [tag("div", tag("h4", name), _tree(tree)) for name, tree in outlines.items() if tree]
    return tag("div.columns", columns) if columns else None


def _tree(nodes: Sequence[viewmodel.OutlineNode]) -> Html:
    entries = []
    for node in nodes:
        if node.children:
            entries.append(tag("div.branch", tag("dt", node.key), tag("dd", _tree(node.children))))
        else:
            selector = "div.long" if len(node.text) > _LONG_VALUE_LENGTH else "div"
            entries.append(tag(selector, tag("dt", node.key), value(node.text, "dd")))
    return tag("dl.tree", entries)


def _timing_list(groups: Sequence[ModelGroup]) -> Html | None:
    def rows(group: ModelGroup) -> Iterator[_NamedRow]:
        for profile in group.model.profiles:
            for layer in viewmodel.layer_timings(profile):
                time = (layer.duration, layer.time_us)
                yield layer.name, (or_unknown(profile.name), layer.detail, time)

    listing = _listing("profiles", "layer", ("profile", "operator", "time"), groups, rows)
    return listing and tag("div.card", listing)


def _quant_list(groups: Sequence[ModelGroup]) -> Html | None:
    def rows(group: ModelGroup) -> Iterator[_NamedRow]:
        quants = group.model.quant_info
        return ((name, viewmodel.quant_row(quant)) for name, quant in quants.items())

    listing = _listing("quant_info", "tensor", viewmodel.QUANT_HEADERS, groups, rows)
    return listing and tag("div.card", note("`real = (q - zero_point) * scale`"), listing)


def _weight_list(groups: Sequence[ModelGroup]) -> Html | None:
    dtypes = breakdown.parameters_by_dtype(chain.from_iterable(group.weights for group in groups))
    total = sum(row.size for row in dtypes)
    sizes = chips(
        f"{row.name} {format_size(row.size)} {format_percent(row.size, total)}" for row in dtypes
    )

    def rows(group: ModelGroup) -> Iterator[_NamedRow]:
        for weight in group.weights:
            yield weight.name, (weight.dtype, weight.shape, (format_size(weight.size), weight.size))

    listing = _listing("weights", "weight", ("dtype", "shape", "size"), groups, rows)
    return listing and tag("div.card", sizes, listing)


def _listing(
    section: str,
    noun: str,
    headers: Sequence[str],
    groups: Sequence[ModelGroup],
    rows_of: Callable[[ModelGroup], Iterable[_NamedRow]],
) -> Html | None:
    """Embed a long list for the page's script to show, or return None if it has no rows.

    Most rows differ only in their names. To keep the page small, each distinct tuple of the other
    cells is stored once, and a row is a name and the index of its tuple. The script calls such a
    tuple a "kind".
    """
    groups = [group for group in groups if section in group.sections]
    has_model_column = len(groups) > 1
    names, row_indices = [], []
    index_of: dict[tuple[_Cell, ...], int] = {}
    for group in groups:
        model_cell = (group.title,) if has_model_column else ()
        for name, cells in rows_of(group):
            names.append(markup.visible_text(name))
            row_indices.append(index_of.setdefault(model_cell + cells, len(index_of)))
    if not names:
        return None
    data = {
        "label": f"Search {pluralize(len(names), noun)}",
        "headers": ["name", "model", *headers] if has_model_column else ["name", *headers],
        "names": names,
        "kinds": [
            [markup.visible_text(cell) if isinstance(cell, str) else cell for cell in cells]
            for cells in index_of
        ],
        "kindOfRow": row_indices,
    }
    # Without a "<", nothing in the data can end the script element or start a comment in it.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    script = tag("script", Html(encoded), type="application/json")
    fallback = note(f"This list needs script; `readmodel --{section}` prints it as JSON.")
    return tag("div.listing", script, tag("noscript", fallback))


def _document(title: str, body: Html) -> str:
    """Return the whole page, with a policy that allows only its own style and script."""
    style, script, patterns = map(_read_asset, ("page.css", "page.js", "patterns.svg"))
    policy = (
        f"default-src 'none'; style-src '{_policy_hash(style)}'; "
        f"script-src '{_policy_hash(script)}'; base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    page = tag("html", head, tag("body", patterns, body, tag("script", script)), lang="en")
    return f"<!DOCTYPE html>\n{page}\n"


def _read_asset(name: str) -> Html:
    # It is read as text, so that a checkout with CRLF gives the same page and the same hashes.
    return Html((resources.files("readmodel") / "assets" / name).read_text(encoding="utf-8"))


def _policy_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
