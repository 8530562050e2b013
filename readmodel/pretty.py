"""`--pretty`: a report as tables for a terminal.

The output has a title for the file, a block for each model with its summary and its sections, and
then the tables that concern the whole file. A section is printed by its function in
`_SECTION_VIEWS`. Any other is printed as an outline of its JSON, so a new one needs no code here.

Without a flag, and with `--all`, only one model gets a block and its sections are brief, so that a
file fits on two screens. A section that is asked for by its own flag is printed up to a much higher
limit. Whatever is left out is counted in a note, which names the flag that shows it.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from heapq import nlargest
from typing import NamedTuple

from rich.text import Text

from modelfmt.errors import in_file
from modelfmt.loading.members import files_and_members, located_members
from modelfmt.loading.reporting import ALL
from modelfmt.loading.store import Store
from modelfmt.model.computation import CPU, count_nodes
from modelfmt.model.measurements import Profile
from modelfmt.model.tensor import Tensor
from modelfmt.report.sections import SECTIONS
from modelfmt.runtime.profiles.times import layers_us
from modelfmt.wording import format_size, join_names, pluralize
from readmodel import breakdown, summary, viewmodel
from readmodel.padding import buffer_size, padding_of
from readmodel.screen import Cell, Row, Screen
from readmodel.viewmodel import (
    UNKNOWN,
    MemoryBreakdown,
    ModelGroup,
    format_count,
    not_shown,
    or_unknown,
    outline,
)

_DEFAULT_SECTIONS = ("info", "input", "output", "mem_usage")
# The default sections come first. The vendor's quantization is printed as part of `quant_info`.
_SECTION_ORDER = [*dict.fromkeys([*_DEFAULT_SECTIONS, "operators", *SECTIONS, "layers", "weights"])]
_SECTION_ORDER.remove("vendor_quant_info")
_MAX_GROUPS, _MAX_TIMED_LAYERS, _MAX_QUANT_KINDS = 16, 15, 8
_LONG_BAR_WIDTH, _SHORT_BAR_WIDTH, _SHARE_BAR_WIDTH = 60, 16, 12
_DIGEST_DIGITS = 16
# Each part of memory has a glyph as well as a style, so that a bar can be read without colour.
_PART_GLYPHS = {
    "kernel": ("▓", "magenta"),
    "weights": ("█", "blue"),
    "inout": ("▒", "green"),
    "workspace": ("░", "yellow"),
    viewmodel.NOT_ITEMIZED: ("▪", "dim"),
}


class _Limit(NamedTuple):
    """How many items of a list are printed in a brief section and in a full one."""

    noun: str
    flag: str
    brief: int
    full: int = 100

    def of(self, is_brief: bool) -> int:
        return self.brief if is_brief else self.full

    def note(self, screen: Screen, length: int, shown: int) -> None:
        """Say how many items were left out, if any were, and where to see them."""
        if shown < length <= self.full:
            more = pluralize(length - shown, f"more {self.noun}")
            screen.note(f"{more} not shown; `{self.flag}` shows all.")
        elif shown < length:
            screen.note(not_shown(length - shown, self.noun, self.flag))


_MODELS = _Limit("model", "--models", brief=12)
_DEVICES = _Limit("device", "--models", brief=8)
_FILES = _Limit("file", "--files", brief=6)
_TENSORS = {key: _Limit(key, f"--{key}", brief=5) for key in ("input", "output")}
_OPERATORS = _Limit("operator type", "--operators", brief=10, full=500)
_LAYERS = _Limit("layer", "--layers", brief=0, full=500)
_QUANTS = _Limit("tensor", "--quant_info", brief=4)
_PROFILES = _Limit("profile", "--profiles", brief=1, full=10)
_WEIGHTS = _Limit("weight", "--weights", brief=0)
_WEIGHT_LAYERS = _Limit("layer", "--weights", brief=16)


def print_pretty(store: Store, flags: Collection[str], model: str | None = None) -> None:
    """Print a file's report. `flags` holds the names of the section flags, and may be empty."""
    with in_file(store.name):
        chosen = store.choose(model)
        describes_each = "models" in flags
        has_several = model is None and len(store.names) > 1
        has_model_table = describes_each or (has_several and (not flags or ALL in flags))
        all_groups = viewmodel.group_models(store, store.names) if has_model_table else []
        if describes_each:
            described = all_groups[:_MAX_GROUPS]
        elif ALL in flags or "quant_info" in flags:
            described = viewmodel.group_models(store, [chosen])
        else:
            described = [viewmodel.outline_group(store, chosen)]
        overview = viewmodel.overview_groups(store) if model is None else []

        screen = Screen()
        screen.title(store.name, viewmodel.file_summary(store))
        for group in overview + described:
            # The first model's summary also warns about the file, and the models without a block.
            is_first = group is described[0]
            warned = [group, *all_groups[len(described) :]] if is_first else [group]
            _print_group(
                screen, group, flags, partial(summary.warnings, warned, about_file=is_first)
            )
        if has_model_table:
            _print_models(screen, all_groups, is_brief=not describes_each)
            if hidden := len(store.names) - len(viewmodel.members_of(described)):
                remedy = "`--model NAME`" if describes_each else "`--all --models`"
                screen.note(f"{pluralize(hidden, 'model')} not described above; see {remedy}.")
            if devices := viewmodel.memory_by_device(viewmodel.members_of(all_groups)):
                _print_devices(screen, devices, is_brief=not describes_each)
        # A program without a graph has little else to show, so the files inside it are listed.
        is_archive = not flags and described[0].is_graphless and located_members(store)
        if "files" in flags or (ALL in flags and store.files(model)) or is_archive:
            _print_files(screen, store, model, is_brief="files" not in flags)
        screen.blank_line()


def _print_group(
    screen: Screen, group: ModelGroup, flags: Collection[str], warnings: Callable[[], list[str]]
) -> None:
    """Print the block of one group of models, unless none of its sections was asked for."""
    is_overall = not flags or ALL in flags
    wanted = {"info", *flags, *(_overall_sections(group, ALL in flags) if is_overall else ())}
    keys = [key for key in _SECTION_ORDER if key in wanted and key in group.sections]
    if not keys:
        return
    remarks, names = group.remarks, group.store.names
    if len(names) > 1 and [member.name for member in group.members] == [names[0]]:
        remarks.append("the default model")
    screen.underlined_title(group.title, remarks)
    if group.members and (is_overall or "operators" in flags):
        _print_summary(screen, group, warnings())
        screen.heading("Info")
    for key in keys:
        is_brief = is_overall and key not in flags
        _SECTION_VIEWS.get(key, partial(_print_outline, key))(screen, group, is_brief)


def _overall_sections(group: ModelGroup, is_all: bool) -> set[str]:
    """Return the sections that are printed without their own flags."""
    keys = {"mem_usage", "weights"} if group.is_graphless else set(_DEFAULT_SECTIONS)
    if is_all:
        keys |= {key for key, section in SECTIONS.items() if section.is_in(group.model)}
        if group.model.vendor_quant_info is not None:
            keys.add("quant_info")
        if group.members and group.computation.operators:
            keys.add("operators")
    return keys


def _print_summary(screen: Screen, group: ModelGroup, warnings: Sequence[str]) -> None:
    pairs: list[tuple[Cell, Cell]] = []
    for fact in summary.facts(group):
        figure = screen.text(fact.figure, "" if fact.figure == UNKNOWN else "bold")
        pairs.append((fact.label, Text.assemble(figure, screen.text(fact.suffix), overflow="fold")))
    for warning in warnings:
        pairs.append((screen.text("Warning", "bold yellow"), screen.text(warning, "yellow")))
    screen.key_values(pairs)


def _print_outline(key: str, screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    section = SECTIONS[key]
    if not section.is_in(group.model):
        screen.heading(section.title, "none")
        return
    screen.heading(section.title)
    screen.tree(viewmodel.section_outline(key, group.model, is_brief=is_brief))


def _print_info(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    nodes = outline(group.brief_info if is_brief else group.info, is_brief=is_brief, flag="--info")
    screen.key_values((node.key, node.text) for node in nodes if not node.children)
    for node in nodes:
        if node.children:
            screen.tree(node.children, node.key)
    if options := group.model.build_options:
        nodes = outline(options, none_as="None", is_brief=is_brief, flag="--info")
        screen.tree(nodes, "build options")


def _print_tensors(key: str, screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    tensors = group.model.inputs if key == "input" else group.model.outputs
    if not tensors:
        screen.heading(SECTIONS[key].title, "none listed")
        return
    screen.heading(SECTIONS[key].title)
    rows = [_tensor_row(screen, tensor) for tensor in tensors[: _TENSORS[key].of(is_brief)]]
    screen.table(("name", "dtype", "shape", "size", "padding"), rows, right=(3, 4))
    _TENSORS[key].note(screen, len(tensors), len(rows))


def _tensor_row(screen: Screen, tensor: Tensor) -> Row:
    padding = padding_of(tensor)
    padding_style = "yellow" if padding and padding.size else "dim"
    cells: list[Cell] = [
        screen.text(tensor.name, "bold"),
        or_unknown(tensor.dtype),
        viewmodel.format_dims(tensor.shape, tensor.dim_names),
        buffer_size(tensor),
        screen.text(padding.description if padding else UNKNOWN, padding_style),
    ]
    notes: list[Sequence[Cell]] = [viewmodel.tensor_remarks(tensor)]
    if padding and padding.gaps:
        gaps = screen.text("; ".join(gap.description for gap in padding.gaps), "yellow")
        notes.append([Text(" ").join([screen.glyphs("▲", "yellow"), gaps])])
    return Row(cells, notes)


def _print_memory(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    memory = viewmodel.model_memory(group.model)
    screen.heading("Memory", str(memory.total))
    if not any(amount.is_known for amount in memory.parts.values()):
        return
    if memory.sum_of_parts:
        width = min(_LONG_BAR_WIDTH, screen.width - 2)
        screen.print(_memory_bar(screen, memory, memory.sum_of_parts, width))
    rows = []
    for part, amount in memory.parts.items():
        has_percent = amount.is_known and memory.total.is_complete
        percent = viewmodel.format_percent(amount.size, memory.sum_of_parts) if has_percent else ""
        basis = screen.text(amount.basis, "yellow" if amount.is_estimate else "dim")
        rows.append(Row([_legend_entry(screen, part), amount.figure, percent, basis]))
    screen.table((), rows, right=(1, 2))


def _print_operators(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    operators = breakdown.operator_rows(group.computation)
    if not operators:
        screen.heading("Operators", UNKNOWN if group.computation.operators is None else "none")
        return
    screen.heading("Operators", f"{count_nodes(group.computation.operators or ()):,}")
    has_targets = any(row.target for row in operators)
    rows = []
    for row in operators[: _OPERATORS.of(is_brief)]:
        remarks = screen.text("".join(f" {remark}" for remark in row.remarks), "dim")
        name = Text.assemble(screen.text(row.op), remarks, overflow="fold")
        target = [_target_cell(screen, row.target)] if has_targets else []
        figures = row.nodes, row.macs, row.percent, _share_bar(screen, row.share)
        rows.append(Row([name, *target, *figures]))
    headers = ["operator", *(["runs on"] if has_targets else []), "count", "MACs", "", ""]
    screen.table(headers, rows, right=range(headers.index("count"), len(headers) - 1))
    _OPERATORS.note(screen, len(operators), len(rows))


def _print_layers(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    layers = group.layers
    if not layers:
        screen.heading("Layers", UNKNOWN if layers is None else "none")
        return
    indices = breakdown.notable_layers(layers, _LAYERS.of(is_brief))
    remarks = [f"{len(layers):,}"]
    if len(group.members) > 1:
        remarks.append(f"of {group.model.name}")
    if len(indices) < len(layers):
        remarks.append("the peaks, those on the CPU, and the heaviest")
    screen.heading("Layers", *remarks)
    has_targets = any(layer.target for layer in layers)
    peak = breakdown.LIVE_MEMORY.peak(layers)
    rows = []
    for index in indices:
        layer = layers[index]
        live = screen.text(format_size(layer.live_bytes))
        if index == peak:
            live = Text(" ", "bold").join([screen.glyphs("▲"), live])
        target = [_target_cell(screen, layer.target)] if has_targets else []
        figures = breakdown.format_outputs(layer), format_count(layer.macs), live
        rows.append(Row([str(index), layer.op, *figures, *target, screen.text(layer.name or "")]))
    headers = ("#", "operator", "output", "MACs", "live", *(["on"] if has_targets else []), "name")
    screen.table(headers, rows, right=(0, 3, 4), clipped=len(headers) - 1)
    _LAYERS.note(screen, len(layers), len(rows))
    for measure in (breakdown.MACS, breakdown.LIVE_MEMORY):
        screen.print(screen.text(f"{measure.title}: {measure.describe(layers)}"))


def _target_cell(screen: Screen, target: str | None) -> Text:
    return screen.text(or_unknown(target), "yellow" if target == CPU else "")


def _print_quantization(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    quants, vendor_quants = group.model.quant_info, group.model.vendor_quant_info
    if quants:
        screen.heading("Quantization", pluralize(len(quants), "tensor"))
        limit = _QUANTS.of(is_brief)
        if is_brief and len(quants) > limit:
            counts = viewmodel.count_quantizations(quants.values())
            rows = [Row([*kind, pluralize(count, "tensor")]) for *kind, count in counts]
            screen.table((), rows[:_MAX_QUANT_KINDS], right=(2,))
            screen.note(f"The scales of {len(quants):,} tensors are not shown; see `--quant_info`.")
        else:
            rows = [Row([name, *viewmodel.quant_row(quants[name])]) for name in [*quants][:limit]]
            screen.table(("name", *viewmodel.QUANT_HEADERS), rows)
            _QUANTS.note(screen, len(quants), len(rows))
    if vendor_quants is not None:
        screen.heading("Quantization", "in the vendor's own form")
        screen.tree(outline(vendor_quants, is_brief=is_brief, flag="--quant_info"))
    elif not quants:
        screen.heading("Quantization", "none listed")


def _print_profiles(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    """Print the latest profiles, which are the last ones."""
    profiles = group.model.profiles
    if not profiles:
        screen.heading("Profiles", "none")
    shown = profiles[-_PROFILES.of(is_brief) :]
    for profile in shown:
        name = [profile.name] if profile.name else []
        screen.heading("Profile", *name, viewmodel.total_time(profile))
        screen.phrases(viewmodel.profile_remarks(profile))
        if profile.layers:
            _print_timings(screen, profile)
    _PROFILES.note(screen, len(profiles), len(shown))


def _print_timings(screen: Screen, profile: Profile) -> None:
    """Print a profile's layers in order, or only the slowest if there are too many."""
    layers, total_us = viewmodel.layer_timings(profile), layers_us(profile.layers)
    is_ranked = total_us is not None and len(layers) > _MAX_TIMED_LAYERS
    shown = (viewmodel.slowest_first(layers) if is_ranked else layers)[:_MAX_TIMED_LAYERS]
    longest_us = max(layer.time_us or 0 for layer in shown)
    rows = []
    for layer in shown:
        bar = _share_bar(screen, layer.bar_length(longest_us))
        percent = layer.percent_of(total_us)
        rows.append(Row([layer.name, layer.detail, layer.duration, percent, bar]))
    headers = ("slowest layers" if is_ranked else "layer", "operator", "time", "", "")
    screen.table(headers, rows, right=(2, 3))
    if len(shown) < len(layers):
        screen.note(not_shown(len(layers) - len(shown), "layer", "--profiles"))


def _print_weights(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    """Print the parameters of a model without a graph, and in a full section the list too."""
    weights = group.weights
    if group.is_graphless and weights:
        _print_parameters(screen, group, is_brief)
    if is_brief:
        return
    if not weights:
        screen.heading("Weights", "none listed")
        return
    shown = weights
    remarks = [f"{len(weights):,}", format_size(sum(weight.size for weight in weights))]
    if len(weights) > _WEIGHTS.full:
        shown = nlargest(_WEIGHTS.full, weights, key=lambda weight: weight.size)
        remarks.append("largest first")
    screen.heading("Weights", *remarks)
    rows = (Row([row.name, row.dtype, row.shape, format_size(row.size)]) for row in shown)
    screen.table(("name", "dtype", "shape", "size"), rows, right=(3,))
    _WEIGHTS.note(screen, len(weights), len(shown))


def _print_parameters(screen: Screen, group: ModelGroup, is_brief: bool) -> None:
    weights, counted = group.weights, group.elements_noun
    total, limit = breakdown.count_parameters(weights), _WEIGHT_LAYERS.of(is_brief)

    def print_table(noun: str, entries: Sequence[breakdown.ParameterRow], hidden: int) -> None:
        rows = []
        for row in entries:
            figures = f"{row.weights:,}", format_size(row.size), format_count(row.parameters)
            share = row.percent_of(total), _share_bar(screen, row.share_of(total))
            rows.append(Row([row.name, *figures, *share], [[row.remark]] if row.remark else []))
        screen.heading(f"{counted.capitalize()} by {noun}")
        screen.table((noun, "weights", "size", counted, "", ""), rows, right=(1, 2, 3, 4))
        if hidden:
            screen.note(not_shown(hidden, noun, "--weights"))

    dtypes = breakdown.parameters_by_dtype(weights)
    print_table("dtype", dtypes[:limit], len(dtypes[limit:]))
    print_table("layer", *breakdown.parameters_by_layer(weights, limit))


_SECTION_VIEWS: dict[str, Callable[[Screen, ModelGroup, bool], None]] = {
    "info": _print_info,
    "input": partial(_print_tensors, "input"),
    "output": partial(_print_tensors, "output"),
    "mem_usage": _print_memory,
    "operators": _print_operators,
    "layers": _print_layers,
    "quant_info": _print_quantization,
    "profiles": _print_profiles,
    "weights": _print_weights,
}


def _print_models(screen: Screen, groups: Sequence[ModelGroup], is_brief: bool) -> None:
    """Print a row for each group of models, with memory bars that are all on one scale."""
    model_count = len(viewmodel.members_of(groups))
    screen.heading("Models", f"{model_count:,}")
    groups = groups[: _MODELS.of(is_brief)]
    has_devices = any(group.devices for group in groups)
    entries = [viewmodel.group_memory(group) for group in groups]
    largest = max(entry.memory.sum_of_parts for entry in entries)
    rows = []
    for group, entry in zip(groups, entries, strict=True):
        device = [join_names(group.devices or [UNKNOWN])] if has_devices else []
        bar = _memory_bar(screen, entry.memory, largest, _SHORT_BAR_WIDTH)
        tensors = viewmodel.io_summary(group.model)
        alike = group.remarks[:1] if len(group.members) > 1 else []
        notes = [[*alike, *summary.compute_remarks(group.computation)]]
        rows.append(Row([group.title, *device, tensors, entry.total, bar], notes))
    headers = ["name", *(["device"] if has_devices else []), "tensors", "memory", ""]
    screen.table(headers, rows, right=[headers.index("memory")])
    drawn = {part for e in entries for part, amount in e.memory.parts.items() if amount.size}
    screen.phrases(_legend_entry(screen, part, "dim") for part in _PART_GLYPHS if part in drawn)
    _MODELS.note(screen, model_count, len(viewmodel.members_of(groups)))


def _print_devices(screen: Screen, devices: Sequence[viewmodel.MemoryRow], is_brief: bool) -> None:
    screen.heading("Devices")
    largest = max(device.memory.sum_of_parts for device in devices)
    rows = []
    for device in devices[: _DEVICES.of(is_brief)]:
        bar = _memory_bar(screen, device.memory, largest, _SHORT_BAR_WIDTH)
        rows.append(Row([device.title, device.remark, device.total, bar]))
    screen.table((), rows, right=(1, 2))
    if len(rows) < len(devices):
        screen.note(not_shown(len(devices) - len(rows), "device", "--all"))
    screen.note(viewmodel.SHARING_CAVEAT)


def _print_files(screen: Screen, store: Store, model: str | None, is_brief: bool) -> None:
    files = list(files_and_members(store, model).values())
    if not files:
        screen.heading("Files", "none")
        return
    screen.heading("Files")
    users = viewmodel.file_users(store) if len(store.names) > 1 else {}
    rows = []
    for file in files[: _FILES.of(is_brief)]:
        remarks = [f"at byte {file.offset:,}"] if file.offset else []
        if file.digest:
            remarks.append(f"blake3 {file.digest[:_DIGEST_DIGITS]}...")
        if file.name in users:
            remarks.append(f"used by {users[file.name]}")
        size = "missing" if file.size is None else format_size(file.size)
        rows.append(Row([file.name, file.role, or_unknown(file.format), size], [remarks]))
    screen.table(("name", "role", "format", "size"), rows, right=(3,))
    _FILES.note(screen, len(files), len(rows))


def _share_bar(screen: Screen, share: float) -> Text:
    return screen.glyphs("█" * round(share * _SHARE_BAR_WIDTH), "blue")


def _memory_bar(screen: Screen, memory: MemoryBreakdown, full_size: int, width: int) -> Text:
    """Return a stacked bar, on a scale where `full_size` bytes take `width` characters."""
    bar, size_so_far = Text(), 0
    for part, amount in memory.parts.items():
        size_so_far += amount.size
        # Rounding where each part ends, rather than its length, keeps the errors from adding up.
        end = round(size_so_far * width / (full_size or 1))
        glyph, style = _PART_GLYPHS[part]
        bar.append(screen.glyphs(glyph * (end - len(bar)), style))
    return bar


def _legend_entry(screen: Screen, part: str, style: str = "") -> Text:
    return Text(" ").join([screen.glyphs(*_PART_GLYPHS[part]), screen.text(part, style)])
