"""The sections of a report as tables."""

from __future__ import annotations

from collections.abc import Sequence
from heapq import nlargest

from rich.text import Text

from modelfmt.loading.store import Store
from modelfmt.model.measurements import Profile
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.profiles.times import layers_us
from modelfmt.wording import format_size, pluralize
from readmodel.facts import listings, timings
from readmodel.facts.outline import outline
from readmodel.facts.padding import buffer_size, padding_of
from readmodel.facts.subjects import Subject
from readmodel.facts.wording import UNKNOWN, dimensions, known, left_out, percent, traits
from readmodel.pretty.screen import Cell, Row, Screen

_MAX_ROWS = 100
_MAX_PROFILES, _MAX_LAYERS, _TIME_BAR = 10, 15, 12
_DIGEST_DIGITS = 16


def show_info(screen: Screen, subject: Subject) -> None:
    nodes = outline(subject.info)
    screen.pairs([(node.key, node.text) for node in nodes if not node.children])
    for node in nodes:
        if node.children:
            screen.tree(node.children, node.key)
    if options := subject.model.build_options:
        screen.tree(outline(options, none="None"), "build options")


def show_tensors(screen: Screen, side: str, tensors: Sequence[Tensor]) -> None:
    screen.heading(f"{side.capitalize()}s", *([] if tensors else ["none listed"]))
    if tensors:
        rows = (_tensor_row(screen, tensor) for tensor in tensors[:_MAX_ROWS])
        screen.table(("name", "dtype", "shape", "size", "padding"), rows, right=(3, 4))
        _note_rest(screen, len(tensors), side, f"--{side}")


def show_quantization(screen: Screen, model: Model) -> None:
    quants = list(model.quant_info.items())
    if quants or model.vendor_quant_info is None:
        screen.heading(
            "Quantization", pluralize(len(quants), "tensor") if quants else "none listed"
        )
    if quants:
        rows = (Row([name, *listings.quant_cells(quant)]) for name, quant in quants[:_MAX_ROWS])
        screen.table(("name", *listings.QUANT_HEADERS), rows)
        _note_rest(screen, len(quants), "tensor", "--quant_info")
    if model.vendor_quant_info is not None:
        screen.heading("Quantization", "in the vendor's own form")
        screen.tree(outline(model.vendor_quant_info))


def show_weights(screen: Screen, weights: Sequence[listings.WeightRow]) -> None:
    if not weights:
        screen.heading("Weights", "none listed")
        return
    total = sum(weight.size for weight in weights)
    is_cut = len(weights) > _MAX_ROWS
    screen.heading("Weights", f"{len(weights):,}", format_size(total), *["largest first"] * is_cut)
    shown = nlargest(_MAX_ROWS, weights, key=lambda weight: weight.size) if is_cut else weights
    rows = (Row([name, dtype, shape, format_size(size)]) for name, dtype, shape, size in shown)
    screen.table(("name", "dtype", "shape", "size"), rows, right=(3,))
    _note_rest(screen, len(weights), "weight", "--weights")


def show_files(screen: Screen, store: Store, model: str | None) -> None:
    files = list(store.files(model).values())
    screen.heading("Files", *([] if files else ["none"]))
    users = listings.file_users(store) if len(store.names) > 1 else {}
    rows = []
    for file in files[:_MAX_ROWS]:
        size = "missing" if file.size is None else format_size(file.size)
        details = (
            file.offset and f"at byte {file.offset:,}",
            file.digest and f"blake3 {file.digest[:_DIGEST_DIGITS]}...",
            file.name in users and f"used by {users[file.name]}",
        )
        stated = [detail for detail in details if isinstance(detail, str)]
        rows.append(Row([file.name, file.role, known(file.format), size], [stated]))
    if rows:
        screen.table(("name", "role", "format", "size"), rows, right=(3,))
    _note_rest(screen, len(files), "file", "--files")


def show_profiles(screen: Screen, profiles: Sequence[Profile]) -> None:
    if not profiles:
        screen.heading("Profiles", "none")
    for profile in profiles[:_MAX_PROFILES]:
        screen.heading("Profile", *filter(None, [profile.name]), timings.total_time(profile))
        screen.flow(timings.conditions(profile))
        if profile.layers:
            _show_layers(screen, profile)
    _note_rest(screen, len(profiles), "profile", "--profiles", _MAX_PROFILES)


def _show_layers(screen: Screen, profile: Profile) -> None:
    layers, total = timings.by_layer(profile), layers_us(profile.layers)
    is_ranked = total is not None and len(layers) > _MAX_LAYERS
    shown = (timings.slowest_first(layers) if is_ranked else layers)[:_MAX_LAYERS]
    longest = max(layer.time_us or 0 for layer in shown)
    rows = []
    for name, operator, time in shown:
        bar = screen.glyphs("█" * round(timings.filled(time, longest) * _TIME_BAR), "blue")
        share = "" if time is None else percent(time, total or 0)
        rows.append(Row([name, operator, timings.duration(time), share, bar]))
    first = "slowest layers" if is_ranked else "layer"
    screen.table((first, "operator", "time", "", ""), rows, right=(2, 3))
    _note_rest(screen, len(layers), "layer", "--profiles", _MAX_LAYERS)


def _tensor_row(screen: Screen, tensor: Tensor) -> Row:
    padding = padding_of(tensor)
    notes: list[Sequence[Cell]] = [[*traits(tensor), *listings.quant_traits(tensor.quant)]]
    if padding and padding.gaps:
        gaps = screen.text("; ".join(gap.words for gap in padding.gaps), "yellow")
        notes.append([Text(" ").join([screen.glyphs("▲", "yellow"), gaps])])
    cells = [
        screen.text(tensor.name, "bold"),
        screen.text(known(tensor.dtype)),
        screen.text(dimensions(tensor.shape, tensor.dim_names)),
        screen.text(buffer_size(tensor)),
        screen.text(
            padding.words if padding else UNKNOWN, "yellow" if padding and padding.size else "dim"
        ),
    ]
    return Row(cells, notes)


def _note_rest(screen: Screen, count: int, noun: str, flag: str, shown: int = _MAX_ROWS) -> None:
    if count > shown:
        screen.note(left_out(count - shown, noun, flag))
