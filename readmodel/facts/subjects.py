"""What a view describes: the file as a whole, and its models with the identical ones folded."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from modelfmt.loading.store import Store
from modelfmt.model.model import Model
from modelfmt.report.sections import SECTIONS
from modelfmt.wording import join_names
from readmodel.facts.listings import weight_rows

_IDENTITY = ("name", "entry")


class Subject(NamedTuple):
    model: Model
    members: Sequence[Model]
    """The models that `model` stands for; none where it is the file's overview."""
    sections: Collection[str] = (*SECTIONS, "weights")
    """The keys of a report about which it has something to say."""

    @property
    def title(self) -> str:
        return (
            join_names([member.name for member in self.members]) if self.members else "Whole file"
        )

    @property
    def devices(self) -> list[int]:
        return sorted({member.device for member in self.members if member.device is not None})

    @property
    def remarks(self) -> list[str]:
        if not self.members:
            return ["its own description, not a model"]
        remarks = [f"{len(self.members):,} described alike"] if len(self.members) > 1 else []
        if devices := self.devices:
            remarks.append(f"device{'s' * (len(devices) > 1)} {join_names(devices)}")
        return remarks

    @property
    def info(self) -> dict[str, Any]:
        """What holds for every member, without the build options where those can be a tree."""
        info: dict[str, Any] = SECTIONS["info"].render(self.model)
        if self.model.build_options:
            del info["build_option"]
        for key in _IDENTITY:
            if any(member.info.get(key) != info.get(key) for member in self.members):
                info.pop(key, None)
        return info


def overview_of(store: Store) -> list[Subject]:
    """The file's own description, if it has one."""
    overview = store.overview
    return [Subject(overview.model, (), overview.sections)] if overview else []


def folded(store: Store, names: Sequence[str]) -> list[Subject]:
    """Models that differ in name, entry and device alone are one subject. No payload is read."""
    groups: dict[object, list[Model]] = {}
    for name in names:
        key = _likeness(store, name) if len(names) > 1 else None
        groups.setdefault(key, []).append(store.model(name))
    return [Subject(members[0], members) for members in groups.values()]


def _likeness(store: Store, name: str) -> object:
    model = store.model(name)
    info = {key: value for key, value in model.info.items() if key not in _IDENTITY}
    description = vars(model) | dict.fromkeys((*_IDENTITY, "device")) | {"info": info}
    # As text, since the values' own hashes ignore what their maps hold.
    return repr(description), tuple(weight_rows(store, name))
