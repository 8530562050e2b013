"""`modelfmt.fit`: do these models fit on their devices together?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelfmt.gates.counting import (
    Counting,
    Footprint,
    assumptions,
    counting,
    footprints,
    unknown_parts,
)
from modelfmt.gates.opening import locations, models_of, open_verified
from modelfmt.gates.sharing import Resident
from modelfmt.loading.store import Progress, Store
from modelfmt.model.model import Model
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
