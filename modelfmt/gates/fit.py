"""`modelfmt.fit`: do these models fit on their devices together?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from modelfmt.errors import UsageError, closest_match
from modelfmt.gates.opening import locations, models_of, open_verified
from modelfmt.loading.store import Progress, Store
from modelfmt.model.memory import (
    PARTS,
    MemUsage,
    beyond_parts,
    declared_total,
    part_bytes,
    total_bytes,
)
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor, allocated_bytes, dense_bytes
from modelfmt.model.values import python_literal
from modelfmt.wire.locations import Location
from modelfmt.wording import format_size, join_names, parse_size


class Deployed(NamedTuple):
    file: str
    name: str


@dataclass(frozen=True, kw_only=True)
class DeviceFit:
    device: int | None
    """None for the models whose placement is unknown."""
    models: Sequence[Deployed]
    unshared: Footprint
    shared: Footprint
    headroom: int | None
    """The bytes left, negative where they lack; None where that is unknown, or without a limit."""
    fits: bool | None
    """None where that is unknown, or without a limit."""

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "models": [model._asdict() for model in self.models],
            "unshared": self.unshared.to_json(),
            "shared": self.shared.to_json(),
        }


@dataclass(frozen=True, kw_only=True)
class Fit:
    memory: int | None
    """The limit for each device, in bytes."""
    counted: str
    """The figure that is held against it: `unshared` or `shared`."""
    parts: Sequence[str]
    devices: Sequence[DeviceFit]
    assumptions: Sequence[str]
    problems: Sequence[str]
    """Each device that is over the limit, and each fact that the verdict lacks."""

    @property
    def fits(self) -> bool | None:
        verdicts = {device.fits for device in self.devices}
        return False if False in verdicts else None if None in verdicts else True

    @property
    def ok(self) -> bool:
        """Whether they are known to fit. Without a limit there is nothing to fail."""
        return self.memory is None or self.fits is True

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        lists = {key: list(getattr(self, key)) for key in ("parts", "assumptions", "problems")}
        devices = [device.to_json() for device in self.devices]
        return {"ok": self.ok, "fits": self.fits, **vars(self), **lists, "devices": devices}


def fit(
    files: Location | Iterable[Location],
    *,
    memory: int | str | None = None,
    shared: bool = False,
    same_weights: bool = False,
    shared_io: str | Iterable[str] = (),
    parts: str | Iterable[str] | None = None,
    progress: Progress | None = None,
) -> Fit:
    """The memory that all the models of `files` need on each device, as `modelfmt fit` counts it.

    A file that is damaged or cannot be read raises, as for `open`.
    """
    limit = None if memory is None else parse_size(memory)
    how = counting(shared=shared, same_weights=same_weights, shared_io=shared_io, parts=parts)
    with ExitStack() as cleanup:
        stores = [cleanup.enter_context(open_verified(file, progress)) for file in locations(files)]
        return fit_stores(stores, limit, how)


def fit_stores(stores: Sequence[Store], limit: int | None, how: Counting) -> Fit:
    residents = list(_residents(stores))
    by_device: dict[int | None, list[Resident]] = {}
    for resident in residents:
        by_device.setdefault(_device(resident.model), []).append(resident)
    devices = tuple(
        _judge(device, by_device[device], limit, how, all_placed=None not in by_device)
        for device in sorted(by_device, key=lambda device: (device is None, device))
    )
    assumed = list(assumptions(list(by_device.values()), how))
    if unstated := [r.label for r in by_device.get(0, ()) if r.model.device is None]:
        assumed.insert(0, f"device 0 is assumed for {join_names(unstated)}")
    return Fit(
        memory=limit,
        counted="shared" if how.shared else "unshared",
        parts=how.parts,
        devices=devices,
        assumptions=tuple(assumed),
        problems=(*_excesses(devices, limit, how), *_unknowns(residents, how)),
    )


def _residents(stores: Sequence[Store]) -> Iterator[Resident]:
    for store in stores:
        for model in models_of(store):
            label = repr(model.name)
            if len(stores) > 1:
                label = store.name + (f" {label}" if len(store.names) > 1 else "")
            yield Resident(store, model, label)


def _device(model: Model) -> int | None:
    if model.device is not None:
        return model.device
    counts = ((model.build_options or {}).get("ndevice"), model.info.get("device_num"))
    return None if any(map(_is_several, counts)) else 0


def _is_several(count: object) -> bool:
    if isinstance(count, str):  # as `--set` leaves it
        count = python_literal(count)
    return isinstance(count, int | float) and count > 1


def _judge(
    device: int | None,
    residents: Sequence[Resident],
    limit: int | None,
    how: Counting,
    *,
    all_placed: bool,
) -> DeviceFit:
    unshared, shared = footprints(residents, how)
    needed = shared if how.shared else unshared
    headroom = fits = None
    if limit is not None and device is not None:
        # A model without a place may yet land here, so only a no is certain then.
        if needed.total is not None and all_placed:
            headroom, fits = limit - needed.total, needed.total <= limit
        elif needed.at_least > limit:
            fits = False
    return DeviceFit(
        device=device,
        models=tuple(Deployed(store.name, model.name) for store, model, _ in residents),
        unshared=unshared,
        shared=shared,
        headroom=headroom,
        fits=fits,
    )


def _excesses(devices: Iterable[DeviceFit], limit: int | None, how: Counting) -> Iterator[str]:
    for device in devices:
        if limit is not None and device.fits is False:
            needed = (device.shared if how.shared else device.unshared).at_least
            bound = "at least " if device.headroom is None else ""
            yield (
                f"device {device.device} needs {bound}{format_size(needed)}, "
                f"{format_size(needed - limit)} over the limit of {format_size(limit)}"
            )


def _unknowns(residents: Iterable[Resident], how: Counting) -> Iterator[str]:
    for _, model, label in residents:
        if parts := unknown_parts(model.mem_usage, how):
            yield f"the memory of {label} is unknown ({', '.join(parts)}); state it in a spec"
        if _device(model) is None:
            yield f"{label} is built for several devices, but its own is unknown; set `device`"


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
        "weights": largest(residents, "weights") if how.same_weights else weights_once(residents),
        "inout": inout_once(residents, how.shared_io),
        "workspace": largest(residents, "workspace"),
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
    tensors = [t for resident in residents for t in shared_tensors(resident.model, globs)]
    if tags := sorted({repr(tensor.sharing_tag) for tensor in tensors if tensor.sharing_tag}):
        yield f"shared: tensors of one tag are one buffer on a device ({join_names(tags)})"
    for glob in globs:
        if any(matched_name(tensor, [glob]) for tensor in tensors):
            yield f"shared: tensors of one name that matches {glob!r} are one buffer on a device"
        else:
            yield f"no input or output matches {glob!r}"
    if sizeless := sorted({repr(t.name) for t in tensors if buffer_bytes(t) is None}):
        yield f"tensors of unknown size are not shared ({join_names(sizeless)})"


class Resident(NamedTuple):
    """A model that is to be loaded."""

    store: Store
    model: Model
    label: str
    """Its name in messages."""


class _Claim(NamedTuple):
    """A model's figure for one part, and the buffers within it that others may hold too."""

    figure: int
    buffers: Sequence[tuple[Hashable, int]]


def largest(residents: Iterable[Resident], part: str) -> int:
    return max((part_bytes(r.model.mem_usage, part) or 0 for r in residents), default=0)


def weights_once(residents: Sequence[Resident]) -> int:
    """The known weights, with those of equal digest in several models counted once."""
    holders = [r for r in residents if r.model.mem_usage.weights]
    sizes = [_weight_sizes(resident) for resident in holders]
    models_by_size = Counter(size for by_name in sizes for size in set(by_name.values()))
    claims = []
    for (store, model, _), by_name in zip(holders, sizes, strict=True):
        table, buffers = store.weights(model.name), []
        copies: Counter[bytes] = Counter()
        for name, size in by_name.items():
            # A weight whose size no other model has need not be read.
            if models_by_size[size] > 1 and (digest := table.digest(name)):
                copies[digest] += 1  # a model that holds two copies needs both
                buffers.append(((digest, copies[digest]), size))
        claims.append(_Claim(model.mem_usage.weights or 0, buffers))
    return _once(claims)


def inout_once(residents: Sequence[Resident], globs: Sequence[str]) -> int:
    """The known IO, with one buffer for each sharing tag, and for each name that a glob matches."""
    shared = [shared_tensors(resident.model, globs) for resident in residents]
    tags = {t.name: t.sharing_tag for tensors in shared for t in tensors if t.sharing_tag}

    def buffer(tensor: Tensor) -> tuple[Hashable, int]:
        tag = tensor.sharing_tag or tags.get(tensor.name)
        key = ("tag", tag) if tag else ("name", matched_name(tensor, globs))
        return key, buffer_bytes(tensor) or 0

    return _once(
        _Claim(resident.model.mem_usage.inout or 0, [buffer(tensor) for tensor in tensors])
        for resident, tensors in zip(residents, shared, strict=True)
    )


def shared_tensors(model: Model, globs: Sequence[str]) -> list[Tensor]:
    tensors = {tensor.name: tensor for tensor in model.outputs + model.inputs}
    return [t for t in tensors.values() if t.sharing_tag or matched_name(t, globs)]


def matched_name(tensor: Tensor, globs: Sequence[str]) -> str | None:
    """The alias or name that a glob matches. Signatures give one buffer the same alias."""
    names = (name for name in (tensor.alias, tensor.name) if name)
    return next((n for n in names if any(n == g or fnmatchcase(n, g) for g in globs)), None)


def buffer_bytes(tensor: Tensor) -> int | None:
    return allocated_bytes(tensor) or dense_bytes(tensor.dtype, tensor.shape)


def _weight_sizes(resident: Resident) -> dict[str, int]:
    """By name. Two names for the same bytes of a file are one weight."""
    by_place: dict[Hashable, tuple[str, int]] = {}
    for name, weight in resident.store.weights(resident.model.name).items():
        place = (weight.file, weight.offset, weight.size) if weight.file else name
        by_place.setdefault(place, (name, weight.size))
    return dict(by_place.values())


def _once(claims: Iterable[_Claim]) -> int:
    """Each model adds what is not yet held: never less than nothing, nor more than its figure."""
    held: dict[Hashable, int] = {}
    total = 0
    # The largest first, so that a small figure never stands in for a large one.
    for figure, buffers in sorted(claims, key=lambda claim: -claim.figure):
        added = max(figure - sum(size for _, size in buffers), 0)
        for key, size in buffers:
            added += max(size - held.get(key, 0), 0)
            held[key] = max(size, held.get(key, 0))
        total += min(added, figure)
    return total
