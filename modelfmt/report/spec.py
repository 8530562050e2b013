"""A whole spec or report: which models it describes, and what it says of the file itself."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from modelfmt.errors import SpecError, at_json_path, in_file, json_step, warn
from modelfmt.limits import MAX_MODELS, MAX_NESTING
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model
from modelfmt.report.schemas import conform
from modelfmt.report.sections import SECTIONS, STANDING_SECTIONS, merge
from modelfmt.wire.text import parse_json, read_json

SpecLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_LOOKS_LIKE_JSON = re.compile(r'^\s*\{|"')


class DescribedModel(NamedTuple):
    """A model as a spec leaves it."""

    origin: str | None
    """The name of the known model that it was made from, or None if the spec alone describes it."""
    model: Model


class Described(NamedTuple):
    """The models that a spec describes, and what it says of their file as a whole."""

    models: Sequence[DescribedModel]
    overview: Overview | None


@dataclass(frozen=True)
class Spec:
    document: Mapping[str, Any]
    file: str | None
    """The path that it was read from, if any."""
    label: str | None
    """What messages call it."""

    @classmethod
    def load(cls, spec: SpecLike, file: str | None = None) -> Spec:
        """From a path, from `-` for standard input, from JSON text, or from parsed JSON."""
        if isinstance(spec, Mapping):
            given, label = spec, file
        elif isinstance(spec, str) and _LOOKS_LIKE_JSON.search(spec) and not os.path.lexists(spec):
            with in_file(label := "--spec"):
                given = parse_json(spec)
        else:
            given, label = read_json(spec), os.fspath(spec)
            file = None if spec == "-" else label
        with in_file(label):
            if not looks_like_report(given):
                raise SpecError("", "expected a report: an object with info, input, output, ...")
            _check_model_count(given)
            document = _copy(given, 0)
            _drop_payload(document)
            conform(document, "report", allow_unknown_keys=True)
        return cls(document, file, label)

    def describe(
        self, known: Sequence[Model] = (), fixed: Collection[str] = (), target: str | None = None
    ) -> Described:
        """The models that the spec makes of those known, which may be none.

        With `models` it gives those only. Without, it adds to one of the known: `target`, else the
        one that it names, else the default.
        """
        with in_file(self.label):
            if self.document.get("models"):
                models = self._each(known, fixed)
                overview = self._overview(models[0][1])
            else:
                models, overview = self._one(known, fixed, target), None
            return Described(self._on_devices(models), overview)

    def _one(
        self, known: Sequence[Model], fixed: Collection[str], target: str | None
    ) -> list[tuple[str | None, Model]]:
        if not known:
            return [(None, merge(Model(), self.document))]
        names = [model.name for model in known]
        named = (self.document.get("info") or {}).get("name")
        target = target or (named if named in names else names[0])
        return [(m.name, merge(m, self.document, fixed) if m.name == target else m) for m in known]

    def _each(
        self, known: Sequence[Model], fixed: Collection[str]
    ) -> list[tuple[str | None, Model]]:
        entries = self.document["models"]
        by_name = {model.name: model for model in known}
        models = []
        for name, entry in entries.items():
            with at_json_path("models"), at_json_path(json_step(name)):
                base = known[0] if len(known) == len(entries) == 1 else by_name.get(name)
                if known and base is None:
                    names = ", ".join(map(repr, list(by_name)[:8]))
                    raise SpecError("", f"expected a model of the file ({names})")
                model = merge(base or Model(name=name), entry, fixed)
                if (entry.get("info") or {}).get("name") not in (name, None):
                    model = replace(model, info={**model.info, "original_name": model.name})
                models.append((base.name if base else None, replace(model, name=name)))
        return models

    def _overview(self, first: Model) -> Overview | None:
        """The top-level sections that say something else than the first model does."""
        stated = [key for key in SECTIONS if self.document.get(key) is not None]
        first_entry = next(iter(self.document["models"].values()))
        top = merge(Model(name=""), self.document)
        # A full report says by silence that it has no such section.
        spoken = SECTIONS if set(STANDING_SECTIONS) <= set(stated) else stated
        own = tuple(
            key
            for key in spoken
            if self.document.get(key) != first_entry.get(key)
            and SECTIONS[key].render(top) != SECTIONS[key].render(first)
        )
        return Overview(own, top) if own else None

    def _on_devices(self, models: Sequence[tuple[str | None, Model]]) -> list[DescribedModel]:
        devices = self.document.get("devices") or {}
        strays = sorted(devices.keys() - {model.name for _, model in models})
        if strays and self.document.get("models"):
            with at_json_path("devices"):
                raise SpecError(
                    json_step(strays[0]), "expected the name of one of the spec's models"
                )
        # One model's spec may be cut from a larger file's, and list its neighbours too.
        if strays and len(strays) == len(devices):
            warn(f"devices is ignored, since no model is named {strays[0]!r}")
        return [
            DescribedModel(
                origin, m if devices.get(m.name) is None else replace(m, device=devices[m.name])
            )
            for origin, m in models
        ]


def looks_like_report(document: Any) -> bool:
    sections = {*SECTIONS, "models", "devices"}
    return isinstance(document, Mapping) and any(str(key).lower() in sections for key in document)


def _check_model_count(document: Mapping[str, Any]) -> None:
    """This comes first, since validating so many models would take seconds."""
    for key, entries in document.items():
        if (
            str(key).lower() == "models"
            and isinstance(entries, Mapping)
            and len(entries) > MAX_MODELS
        ):
            raise SpecError("models", f"expected at most {MAX_MODELS}, found {len(entries)}")


def _drop_payload(document: dict[str, Any]) -> None:
    models = document.get("models")
    for entry in (document, *(models.values() if isinstance(models, dict) else ())):
        if isinstance(entry, dict):
            entry.pop("files", None)
            entry.pop("weights", None)


def _copy(value: Any, depth: int) -> Any:
    """Plain dicts and lists, shallow enough for the validator's recursion."""
    if depth > 2 * MAX_NESTING:
        raise SpecError("", f"expected at most {MAX_NESTING} levels of nesting")
    if isinstance(value, Mapping):
        return {str(key): _copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
