"""`--pretty`: a report as tables for a terminal.

The output has a title for the file, a block for each model with its sections, and then the tables
that concern the whole file. A section is printed by its function in `_SECTION_VIEWS`. Any other
section of the report is printed as an outline of its JSON, so a new one needs no code here.

Long lists are cut, with a note that names the flag whose JSON has the rest.
"""

from collections.abc import Callable, Collection, Sequence
from heapq import nlargest

from rich.text import Text

from modelfmt.errors import in_file
from modelfmt.loading.reporting import ALL
from modelfmt.loading.store import Store
from modelfmt.model.measurements import Profile
from modelfmt.model.tensor import Tensor
from modelfmt.report.sections import SECTIONS
from modelfmt.runtime.profiles.times import layers_us
from modelfmt.wording import format_size, join_names, pluralize
from readmodel import viewmodel
from readmodel.padding import buffer_size, padding_of
from readmodel.screen import Cell, Row, Screen
from readmodel.viewmodel import UNKNOWN, MemoryBreakdown, ModelGroup, not_shown, or_unknown, outline

_DEFAULT_SECTIONS = ("info", "input", "output", "mem_usage")
# The default sections come first. The vendor's quantization is printed as part of `quant_info`.
_SECTION_ORDER = [*dict.fromkeys([*_DEFAULT_SECTIONS, *SECTIONS, "weights"])]
_SECTION_ORDER.remove("vendor_quant_info")
_MAX_GROUPS, _MAX_ROWS, _MAX_PROFILES, _MAX_LAYERS = 16, 100, 10, 15
_LONG_BAR_WIDTH, _SHORT_BAR_WIDTH, _TIME_BAR_WIDTH = 60, 16, 12
_DIGEST_DIGITS = 16
# Each part of memory has a glyph as well as a style, so that a bar can be read without colour.
_PART_GLYPHS = {
    "kernel": ("▓", "magenta"),
    "weights": ("█", "blue"),
    "inout": ("▒", "green"),
    "workspace": ("░", "yellow"),
    viewmodel.NOT_ITEMIZED: ("▪", "dim"),
}


def print_pretty(store: Store, sections: Collection[str], model: str | None = None) -> None:
    """Print a file's report. `sections` holds the names of the section flags, and may be empty."""
    with in_file(store.name):
        chosen = store.choose(model)
        asked = {"info", *(sections or _DEFAULT_SECTIONS)}
        has_several = model is None and len(store.names) > 1
        describes_each = "models" in asked or (has_several and ALL in asked)
        has_model_table = describes_each or (has_several and not sections)
        all_groups = viewmodel.group_models(store, store.names) if has_model_table else []
        described = all_groups if describes_each else viewmodel.group_models(store, [chosen])
        overview = viewmodel.overview_groups(store) if model is None else []

        screen = Screen()
        screen.title(store.name, viewmodel.file_summary(store))
        for group in overview + described[:_MAX_GROUPS]:
            _print_group(screen, store, group, asked)
        if hidden := len(viewmodel.members_of(described[_MAX_GROUPS:])):
            screen.blank_line()
            screen.note(not_shown(hidden, "model", "--models") + " --model NAME shows one here.")
        if has_model_table:
            _print_models(screen, all_groups)
            if devices := viewmodel.memory_by_device(viewmodel.members_of(all_groups)):
                _print_devices(screen, devices)
        if "files" in asked or (ALL in asked and store.files(model)):
            _print_files(screen, store, model)
        screen.blank_line()


def _print_group(screen: Screen, store: Store, group: ModelGroup, asked: Collection[str]) -> None:
    """Print the block of one group of models, unless none of its sections was asked for."""
    wanted = set(asked)
    if ALL in asked:
        wanted |= {key for key, s in SECTIONS.items() if s.always or s.is_in(group.model)}
    keys = [key for key in _SECTION_ORDER if key in wanted and key in group.sections]
    if not keys:
        return
    remarks = group.remarks
    if len(store.names) > 1 and [member.name for member in group.members] == [store.names[0]]:
        remarks.append("the default model")
    screen.underlined_title(group.title, remarks)
    for key in keys:
        if key == "weights":
            _print_weights(screen, viewmodel.weight_rows(store, group.model.name))
        elif key in _SECTION_VIEWS:
            _SECTION_VIEWS[key](screen, group)
        elif not SECTIONS[key].is_in(group.model):
            screen.heading(SECTIONS[key].title, "none")
        else:
            screen.heading(SECTIONS[key].title)
            screen.tree(outline(SECTIONS[key].render(group.model)))


def _print_info(screen: Screen, group: ModelGroup) -> None:
    nodes = outline(group.info)
    screen.key_values(node for node in nodes if not node.children)
    for node in nodes:
        if node.children:
            screen.tree(node.children, node.key)
    if options := group.model.build_options:
        screen.tree(outline(options, none_as="None"), "build options")


def _print_tensors(screen: Screen, key: str, tensors: Sequence[Tensor]) -> None:
    if not tensors:
        screen.heading(SECTIONS[key].title, "none listed")
        return
    screen.heading(SECTIONS[key].title)
    rows = (_tensor_row(screen, tensor) for tensor in tensors[:_MAX_ROWS])
    screen.table(("name", "dtype", "shape", "size", "padding"), rows, right=(3, 4))
    _note_if_cut(screen, len(tensors), _MAX_ROWS, key, f"--{key}")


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


def _print_memory(screen: Screen, group: ModelGroup) -> None:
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


def _print_quantization(screen: Screen, group: ModelGroup) -> None:
    quants, vendor_quants = list(group.model.quant_info.items()), group.model.vendor_quant_info
    if quants:
        screen.heading("Quantization", pluralize(len(quants), "tensor"))
        rows = (Row([name, *viewmodel.quant_row(quant)]) for name, quant in quants[:_MAX_ROWS])
        screen.table(("name", *viewmodel.QUANT_HEADERS), rows)
        _note_if_cut(screen, len(quants), _MAX_ROWS, "tensor", "--quant_info")
    if vendor_quants is not None:
        screen.heading("Quantization", "in the vendor's own form")
        screen.tree(outline(vendor_quants))
    elif not quants:
        screen.heading("Quantization", "none listed")


def _print_profiles(screen: Screen, group: ModelGroup) -> None:
    profiles = group.model.profiles
    if not profiles:
        screen.heading("Profiles", "none")
    for profile in profiles[:_MAX_PROFILES]:
        name = [profile.name] if profile.name else []
        screen.heading("Profile", *name, viewmodel.total_time(profile))
        screen.phrases(viewmodel.profile_remarks(profile))
        if profile.layers:
            _print_layers(screen, profile)
    _note_if_cut(screen, len(profiles), _MAX_PROFILES, "profile", "--profiles")


def _print_layers(screen: Screen, profile: Profile) -> None:
    """Print a profile's layers in order, or only the slowest if there are too many."""
    layers, total_us = viewmodel.layer_timings(profile), layers_us(profile.layers)
    is_ranked = total_us is not None and len(layers) > _MAX_LAYERS
    shown = (viewmodel.slowest_first(layers) if is_ranked else layers)[:_MAX_LAYERS]
    longest_us = max(layer.time_us or 0 for layer in shown)
    rows = []
    for layer in shown:
        bar = screen.glyphs("█" * round(layer.bar_length(longest_us) * _TIME_BAR_WIDTH), "blue")
        percent = layer.percent_of(total_us)
        rows.append(Row([layer.name, layer.detail, layer.duration, percent, bar]))
    headers = ("slowest layers" if is_ranked else "layer", "operator", "time", "", "")
    screen.table(headers, rows, right=(2, 3))
    _note_if_cut(screen, len(layers), _MAX_LAYERS, "layer", "--profiles")


_SECTION_VIEWS: dict[str, Callable[[Screen, ModelGroup], None]] = {
    "info": _print_info,
    "input": lambda screen, group: _print_tensors(screen, "input", group.model.inputs),
    "output": lambda screen, group: _print_tensors(screen, "output", group.model.outputs),
    "mem_usage": _print_memory,
    "quant_info": _print_quantization,
    "profiles": _print_profiles,
}


def _print_weights(screen: Screen, weights: Sequence[viewmodel.WeightRow]) -> None:
    if not weights:
        screen.heading("Weights", "none listed")
        return
    shown = weights
    remarks = [f"{len(weights):,}", format_size(sum(weight.size for weight in weights))]
    if len(weights) > _MAX_ROWS:
        shown = nlargest(_MAX_ROWS, weights, key=lambda weight: weight.size)
        remarks.append("largest first")
    screen.heading("Weights", *remarks)
    rows = (Row([row.name, row.dtype, row.shape, format_size(row.size)]) for row in shown)
    screen.table(("name", "dtype", "shape", "size"), rows, right=(3,))
    _note_if_cut(screen, len(weights), _MAX_ROWS, "weight", "--weights")


def _print_models(screen: Screen, groups: Sequence[ModelGroup]) -> None:
    """Print a row for each group of models, with memory bars that are all on one scale."""
    screen.heading("Models", f"{len(viewmodel.members_of(groups)):,}")
    has_devices = any(group.devices for group in groups)
    entries = [viewmodel.group_memory(group) for group in groups[:_MAX_ROWS]]
    largest = max(entry.memory.sum_of_parts for entry in entries)
    rows = []
    for group, entry in zip(groups[:_MAX_ROWS], entries, strict=True):
        device = [join_names(group.devices or [UNKNOWN])] if has_devices else []
        bar = _memory_bar(screen, entry.memory, largest, _SHORT_BAR_WIDTH)
        tensors = viewmodel.io_summary(group.model)
        notes = [group.remarks[:1]] if len(group.members) > 1 else []
        rows.append(Row([group.title, *device, tensors, entry.total, bar], notes))
    headers = ["name", *(["device"] if has_devices else []), "tensors", "memory", ""]
    screen.table(headers, rows, right=[headers.index("memory")])
    drawn = {part for e in entries for part, amount in e.memory.parts.items() if amount.size}
    screen.phrases(_legend_entry(screen, part, "dim") for part in _PART_GLYPHS if part in drawn)
    if hidden := len(viewmodel.members_of(groups[_MAX_ROWS:])):
        screen.note(not_shown(hidden, "model", "--models"))


def _print_devices(screen: Screen, devices: Sequence[viewmodel.MemoryRow]) -> None:
    screen.heading("Devices")
    largest = max(device.memory.sum_of_parts for device in devices)
    rows = []
    for device in devices[:_MAX_ROWS]:
        bar = _memory_bar(screen, device.memory, largest, _SHORT_BAR_WIDTH)
        rows.append(Row([device.title, device.remark, device.total, bar]))
    screen.table((), rows, right=(1, 2))
    _note_if_cut(screen, len(devices), _MAX_ROWS, "device", "--all")
    screen.note(viewmodel.SHARING_CAVEAT)


def _print_files(screen: Screen, store: Store, model: str | None) -> None:
    files = list(store.files(model).values())
    if not files:
        screen.heading("Files", "none")
        return
    screen.heading("Files")
    users = viewmodel.file_users(store) if len(store.names) > 1 else {}
    rows = []
    for file in files[:_MAX_ROWS]:
        remarks = [f"at byte {file.offset:,}"] if file.offset else []
        if file.digest:
            remarks.append(f"blake3 {file.digest[:_DIGEST_DIGITS]}...")
        if file.name in users:
            remarks.append(f"used by {users[file.name]}")
        size = "missing" if file.size is None else format_size(file.size)
        rows.append(Row([file.name, file.role, or_unknown(file.format), size], [remarks]))
    screen.table(("name", "role", "format", "size"), rows, right=(3,))
    _note_if_cut(screen, len(files), _MAX_ROWS, "file", "--files")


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


def _note_if_cut(screen: Screen, length: int, limit: int, noun: str, flag: str) -> None:
    if length > limit:
        screen.note(not_shown(length - limit, noun, flag))
