"""How `fit` counts the memory of one device, and what it assumes in doing so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelfmt.errors import UsageError, closest_match
from modelfmt.gates import sharing
from modelfmt.gates.sharing import Resident
from modelfmt.model.memory import (
    PARTS,
    MemUsage,
    beyond_parts,
    declared_total,
    part_bytes,
    total_bytes,
)
from modelfmt.wording import join_names


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on one device. What is unknown for any of its models is None."""

    total: int | None
    """Of the parts that count."""
    at_least: int
    """The same, leaving out what is unknown."""
    kernel: int | None
    weights: int | None
    inout: int | None
    workspace: int | None

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


class Counting(NamedTuple):
    """The options of `fit`."""

    shared: bool
    same_weights: bool
    shared_io: tuple[str, ...]
    parts: tuple[str, ...]


def counting(
    *,
    shared: bool = False,
    same_weights: bool = False,
    shared_io: str | Iterable[str] = (),
    parts: str | Iterable[str] | None = None,
) -> Counting:
    globs = (shared_io,) if isinstance(shared_io, str) else tuple(shared_io)
    return Counting(shared, same_weights, globs, PARTS if parts is None else _parts(parts))


def _parts(parts: str | Iterable[str]) -> tuple[str, ...]:
    names = [p.strip().lower() for p in (parts.split(",") if isinstance(parts, str) else parts)]
    for name in names or [""]:
        if name not in PARTS:
            meant = closest_match(name, PARTS)
            hint = f"did you mean {meant!r}?" if meant else f"expected some of {', '.join(PARTS)}"
            raise UsageError(f"{name!r} is not a part of memory; {hint}")
    return tuple(part for part in PARTS if part in names)


def footprints(residents: Sequence[Resident], how: Counting) -> tuple[Footprint, Footprint]:
    """Unshared, and shared."""
    memories = [resident.model.mem_usage for resident in residents]
    is_known = not any(unknown_parts(memory, how) for memory in memories)
    complete = {p for p in PARTS if total_bytes(part_bytes(m, p) for m in memories) is not None}
    rest = sum(map(beyond_parts, memories)) if how.parts == PARTS else 0

    def footprint(known: dict[str, int]) -> Footprint:
        at_least = rest + sum(known[part] for part in how.parts)
        parts = {part: known[part] if part in complete else None for part in PARTS}
        return Footprint(total=at_least if is_known else None, at_least=at_least, **parts)

    unshared = {part: sum(part_bytes(m, part) or 0 for m in memories) for part in PARTS}
    shared = {
        "kernel": unshared["kernel"],
        "weights": sharing.largest(residents, "weights")
        if how.same_weights
        else sharing.weights_once(residents),
        "inout": sharing.inout_once(residents, how.shared_io),
        "workspace": sharing.largest(residents, "workspace"),
    }
    return footprint(unshared), footprint(shared)


def unknown_parts(memory: MemUsage, how: Counting) -> list[str]:
    """Those that count. A declared total stands for all four, but says nothing of some."""
    if how.parts == PARTS and memory.total is not None:
        return []
    return [part for part in how.parts if part_bytes(memory, part) is None]


def assumptions(devices: Sequence[Sequence[Resident]], how: Counting) -> Iterator[str]:
    residents = [resident for device in devices for resident in device]
    if how.parts != PARTS:
        yield f"only these parts count: {', '.join(how.parts)}"
    for part in how.parts:
        if guessed := [r.label for r in residents if r.model.mem_usage.basis[part] == "estimated"]:
            yield f"the {part} figure is estimated for {join_names(guessed)}"
    yield from _about_totals(residents, how)
    if any(len(device) > 1 for device in devices):
        if "weights" in how.parts and how.same_weights:
            yield "shared: a device's models have the same weights, so the largest count"
        elif "weights" in how.parts:
            yield "shared: weights count once where their digests are equal"
        if "workspace" in how.parts:
            yield "shared: a device's models run in turn, so the largest workspace counts"
    if "inout" in how.parts:
        yield from _about_tensors(residents, how.shared_io)
    if len(devices) > 1:
        yield "nothing is shared between devices"


def _about_totals(residents: Sequence[Resident], how: Counting) -> Iterator[str]:
    for _, model, label in residents:
        total, known = declared_total(model.mem_usage), model.mem_usage.at_least
        if total is not None:
            counts = "the total counts" if total >= known and how.parts == PARTS else "those count"
            yield f"{label} states a total of {total} bytes, and parts of {known}: {counts}"


def _about_tensors(residents: Sequence[Resident], globs: Sequence[str]) -> Iterator[str]:
    tensors = [t for resident in residents for t in sharing.shared_tensors(resident.model, globs)]
    if tags := sorted({repr(tensor.sharing_tag) for tensor in tensors if tensor.sharing_tag}):
        yield f"shared: tensors of one tag are one buffer on a device ({join_names(tags)})"
    for glob in globs:
        if any(sharing.matched_name(tensor, [glob]) for tensor in tensors):
            yield f"shared: tensors of one name that matches {glob!r} are one buffer on a device"
        else:
            yield f"no input or output matches {glob!r}"
    if sizeless := sorted({repr(t.name) for t in tensors if sharing.buffer_bytes(t) is None}):
        yield f"tensors of unknown size are not shared ({join_names(sizeless)})"
