"""Memory as bars, which can be told apart without colour."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from modelfmt.model.memory import MemUsage
from modelfmt.wording import join_names
from readmodel.facts import memory
from readmodel.facts.subjects import Subject
from readmodel.facts.wording import UNKNOWN, io_counts, left_out, percent
from readmodel.pretty.screen import Cell, Row, Screen

_LOOKS = {
    "kernel": ("▓", "magenta"),
    "weights": ("█", "blue"),
    "inout": ("▒", "green"),
    "workspace": ("░", "yellow"),
    memory.NOT_ITEMIZED: ("▪", "dim"),
}
_LONG_BAR, _SHORT_BAR = 60, 16
_MAX_ROWS = 100


def show_memory(screen: Screen, usage: MemUsage) -> None:
    whole = memory.breakdown([usage])
    screen.heading("Memory", str(whole.total))
    if not any(part.is_known for part in whole.parts.values()):
        return
    if whole.extent:
        screen.show(_bar(screen, whole, whole.extent, min(_LONG_BAR, screen.width - 2)))
    rows = []
    for name, part in whole.parts.items():
        share = (
            percent(part.size, whole.extent) if part.is_known and whole.total.is_complete else ""
        )
        basis = screen.text(memory.how_known(usage, name), "yellow" if part.is_estimate else "dim")
        rows.append(Row([_key(screen, name), part.figure, share, basis]))
    screen.table((), rows, right=(1, 2))


def show_models(screen: Screen, subjects: Sequence[Subject]) -> None:
    models = [member for subject in subjects for member in subject.members]
    screen.heading("Models", f"{len(models):,}")
    wholes = [(s, memory.breakdown([s.model.mem_usage])) for s in subjects[:_MAX_ROWS]]
    longest = max(whole.extent for _, whole in wholes)
    has_devices = any(model.device is not None for model in models)
    rows = []
    for subject, whole in wholes:
        device = [join_names(subject.devices or [UNKNOWN])] if has_devices else []
        is_fold = len(subject.members) > 1
        total = whole.total.for_each(len(subject.members))
        bar = _bar(screen, whole, longest, _SHORT_BAR)
        cells: list[Cell] = [subject.title, *device, io_counts(subject.model), total, bar]
        rows.append(Row(cells, [subject.remarks[:1]] if is_fold else []))
    headers = ("name", *["device"] * has_devices, "tensors", "memory", "")
    screen.table(headers, rows, right=[headers.index("memory")])
    used = {name for _, whole in wholes for name, part in whole.parts.items() if part.size}
    screen.flow(_key(screen, name, "dim") for name in _LOOKS if name in used)
    if len(subjects) > _MAX_ROWS:
        hidden = sum(len(subject.members) for subject in subjects[_MAX_ROWS:])
        screen.note(left_out(hidden, "model", "--models"))
    if len(models) > 1 and (devices := memory.by_device(models)):
        _show_devices(screen, devices)


def _show_devices(screen: Screen, devices: Sequence[tuple[str, str, memory.Breakdown]]) -> None:
    screen.heading("Devices")
    longest = max(whole.extent for _, _, whole in devices)
    rows = (
        Row([name, held, str(whole.total), _bar(screen, whole, longest, _SHORT_BAR)])
        for name, held, whole in devices[:_MAX_ROWS]
    )
    screen.table((), rows, right=(1, 2))
    if len(devices) > _MAX_ROWS:
        screen.note(left_out(len(devices) - _MAX_ROWS, "device", "--all"))
    screen.note(memory.UNSHARED)


def _key(screen: Screen, part: str, style: str = "") -> Text:
    return Text(" ").join([screen.glyphs(*_LOOKS[part]), screen.text(part, style)])


def _bar(screen: Screen, whole: memory.Breakdown, scale: int, width: int) -> Text:
    """Ends are rounded, not lengths, so that the errors do not add up."""
    bar, size = Text(), 0
    for name, part in whole.parts.items():
        size += part.size
        glyph, style = _LOOKS[name]
        bar.append(screen.glyphs(glyph * (round(size * width / (scale or 1)) - len(bar)), style))
    return bar
