"""Reads a whole spec or report: which models it describes, and what it says of their file.

A document without `models` describes one model in its top-level sections. A document with `models`
has the sections of each model there, and its top-level sections repeat those of the first model.
Top-level sections that differ from the first model's are the file's overview.

The module `sections` applies the sections of one model.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from modelfmt.errors import SpecError, UnsupportedFileError, at_json_path, in_file, json_step, warn
from modelfmt.limits import MAX_MODELS, MAX_NESTING
from modelfmt.model.computation import Computation
from modelfmt.model.contents import Overview, StoredFile
from modelfmt.model.memory import is_outdated, take_parts
from modelfmt.model.model import PREPROCESS_FROM, Model, changed, stated_preprocess
from modelfmt.model.preprocess import preprocess_from_custom_msg
from modelfmt.model.values import integer, text
from modelfmt.report.computation import KEYS, computation_from_json
from modelfmt.report.schemas import conform
from modelfmt.report.sections import ALWAYS_SHOWN, SECTIONS, merge
from modelfmt.wire.text import parse_json, read_json

SpecLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_LOOKS_LIKE_JSON = re.compile(r'^\s*\{|"')


class DescribedModel(NamedTuple):
    """A model as a spec leaves it."""

    origin: str | None
    """The name of the known model that it was made from, or None if the spec alone describes it."""
    model: Model
    computation: Computation = Computation()
    """The operators, totals and layers that the spec states for it."""


class Described(NamedTuple):
    """The models that a spec describes, and what it says of their file as a whole."""

    models: Sequence[DescribedModel]
    overview: Overview | None


@dataclass(frozen=True)
class Spec:
    """A spec or a report that is known to fit `report.schema.json`."""

    document: Mapping[str, Any]
    file: str | None
    """The path that it was read from, if any."""
    shown_name: str | None
    """What messages call it."""
    computations: Mapping[str | None, Computation]
    """The operators, totals and layers of each of its `models`. None stands for its top level."""

    @classmethod
    def load(cls, spec: SpecLike, file: str | None = None) -> Spec:
        """Read a path, `-` for standard input, JSON text, or JSON that was parsed from `file`."""
        if isinstance(spec, Mapping):
            given, shown_name = spec, file
        elif isinstance(spec, str) and _LOOKS_LIKE_JSON.search(spec) and not os.path.lexists(spec):
            with in_file(shown_name := "--spec"):
                given = parse_json(spec)
        else:
            given, shown_name = read_json(spec), os.fspath(spec)
            file = None if spec == "-" else shown_name
        with in_file(shown_name):
            if not looks_like_report(given):
                raise SpecError("", "expected a report: an object with info, input, output, ...")
            _check_model_count(given)
            document = _plain_copy(given)
            computations = _take_computations(document)
            conform(document, "report", allow_unknown_keys=True)
        return cls(document, file, shown_name, computations)

    def describe(
        self,
        known: Sequence[Model] = (),
        from_programs: Collection[str] = (),
        target: str | None = None,
    ) -> Described:
        """Apply the spec to a file's models.

        Args:
            known: The models of the file, if there are any yet.
            from_programs: The names of those whose descriptions were read from their programs.
            target: The model to which a spec without `models` applies. If this is None, it is the
                model that the spec names, or else the default model.

        Returns:
            If the spec has `models`, only those. Otherwise all the known models, or one new model.
        """
        with in_file(self.shown_name):
            if self.document.get("models"):
                models = self._describe_each(known, from_programs)
                overview = self._overview(models[0].model)
            else:
                models, overview = self._describe_one(known, from_programs, target), None
            read = {model.name: model for model in known if model.name in from_programs}
            models = [self._with_safe_workspace(found, read) for found in models]
            return Described(self._with_devices(models), overview)

    def needs_model(self) -> bool:
        """Return whether it only adds to a model, such as to tensors that it does not list."""
        try:
            models = [found.model for found in self.describe().models]
        except SpecError:
            return True
        unlisted = (model for model in models if not model.inputs and not model.outputs)
        return any(model.quant_info or stated_preprocess(model) for model in unlisted)

    def _with_safe_workspace(
        self, found: DescribedModel, read: Mapping[str, Model]
    ) -> DescribedModel:
        """Keep a program's own workspace, if this is a report from release 1.0 that has less.

        Such a report always has the key `models`, and never has operators.
        """
        name = found.origin or ""
        if name not in read or "models" not in self.document or found.computation.is_known:
            return found
        stated, own = found.model.mem_usage, read[name].mem_usage
        if not is_outdated(stated, own, "workspace"):
            return found
        advice = "save the report again, or give it the basis 'measured'"
        warn(f"the spec's workspace of {name!r} is out of date, so it is ignored; {advice}")
        memory = take_parts(stated, own, ["workspace"])
        return found._replace(model=changed(found.model, mem_usage=memory))

    def _describe_one(
        self, known: Sequence[Model], from_programs: Collection[str], target: str | None
    ) -> list[DescribedModel]:
        if not known:
            return [DescribedModel(None, merge(Model(), self.document), self.computations[None])]
        models = {model.name: DescribedModel(model.name, model) for model in known}
        named = (self.document.get("info") or {}).get("name")
        target = target or (named if named in models else known[0].name)
        if target in models:
            merged = _apply(models[target].model, self.document, from_programs)
            models[target] = DescribedModel(target, merged, self.computations[None])
        return list(models.values())

    def _describe_each(
        self, known: Sequence[Model], from_programs: Collection[str]
    ) -> list[DescribedModel]:
        entries = self.document["models"]
        by_name = {model.name: model for model in known}
        models = []
        for name, entry in entries.items():
            with at_json_path("models"), at_json_path(json_step(name)):
                # If the file and the spec have one model each, the spec may rename it.
                base = known[0] if len(known) == len(entries) == 1 else by_name.get(name)
                if known and base is None:
                    names = ", ".join(map(repr, list(by_name)[:8]))
                    raise SpecError("", f"expected a model of the file ({names})")
                model = _apply(base or Model(name=name), entry, from_programs)
                if (entry.get("info") or {}).get("name") not in (name, None):
                    model = changed(model, info={**model.info, "original_name": model.name})
                origin, model = base.name if base else None, changed(model, name=name)
                models.append(DescribedModel(origin, model, self.computations[name]))
        return models

    def _overview(self, first: Model) -> Overview | None:
        """Return the top-level sections that differ from those of the first model."""
        stated = [key for key in SECTIONS if self.document.get(key) is not None]
        first_entry = next(iter(self.document["models"].values()))
        top_level = merge(Model(name=""), self.document)
        # If a full report omits a section, the file as a whole does not have it.
        is_full_report = set(ALWAYS_SHOWN) <= set(stated)
        differing = tuple(
            key
            for key in (SECTIONS if is_full_report else stated)
            if self.document.get(key) != first_entry.get(key)
            and SECTIONS[key].render(top_level) != SECTIONS[key].render(first)
        )
        return Overview(differing, top_level) if differing else None

    def _with_devices(self, models: list[DescribedModel]) -> list[DescribedModel]:
        devices = self.document.get("devices") or {}
        unknown = sorted(devices.keys() - {described.model.name for described in models})
        if unknown and self.document.get("models"):
            with at_json_path("devices"), at_json_path(json_step(unknown[0])):
                raise SpecError("", "expected the name of one of the spec's models")
        # One model's spec may have been taken from a larger report, so other names are no error.
        if unknown and len(unknown) == len(devices):
            warn(f"devices is ignored, since no model is named {unknown[0]!r}")
        for index, found in enumerate(models):
            if (device := devices.get(found.model.name)) is not None:
                models[index] = found._replace(model=changed(found.model, device=device))
        return models


def _apply(model: Model, sections: Mapping[str, Any], from_programs: Collection[str]) -> Model:
    """Merge one model's sections into it, but never mix a spec's preprocessing with its author's.

    What the spec leaves open, such as `compiled_in`, must keep its default. Otherwise the spec
    would mean something else for a file with metadata than for the same file without.
    """
    info = sections.get("info") or {}
    steps = (sections.get("preprocess") or {}).values()
    has_steps = any(step is not None for step in steps)
    if PREPROCESS_FROM not in model.info or not (
        has_steps or preprocess_from_custom_msg(info.get("custom_msg"))
    ):
        return merge(model, sections, from_programs)
    merged = merge(changed(model, preprocess={}), sections, from_programs)
    if PREPROCESS_FROM in info and merged.preprocess == model.preprocess:  # the file's own report
        return merged
    return changed(merged, info={**merged.info, PREPROCESS_FROM: None})


def looks_like_report(document: Any) -> bool:
    """Return whether parsed JSON has any key of a report, in any letter case."""
    keys = {*SECTIONS, "models", "devices"}
    return isinstance(document, Mapping) and any(str(key).lower() in keys for key in document)


def listed_files(report: Mapping[str, Any]) -> dict[str | None, list[StoredFile]]:
    """Return the files that a report lists for each of its `models`. None stands for its top level.

    The files cannot be read. A list that is not as `readmodel` prints it raises `SpecError`.
    """
    lists = {}
    for name, entry in _entries(report).items():
        rows = _in_any_case(entry, "files") or []
        if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
            raise SpecError("files", "expected a list of objects")
        with at_json_path("files"):
            lists[name] = list(map(_listed_file, rows))
    return lists


def _listed_file(row: Mapping[str, Any]) -> StoredFile:
    def read() -> NoReturn:
        raise UnsupportedFileError("a report lists its files, but does not hold them")

    stated = {key.lower(): value for key, value in row.items() if value is not None}
    return StoredFile(
        name=text("name", stated.get("name")),
        role=text("role", stated.get("role")),
        format=text("format", stated["format"]) if "format" in stated else None,
        size=integer("size", stated["size"]) if "size" in stated else None,
        digest=text("digest", stated["digest"]).lower() if "digest" in stated else None,
        _read=read,
    )


def _check_model_count(document: Mapping[str, Any]) -> None:
    """Refuse too many models at once, since validating them would take seconds."""
    for key, entries in document.items():
        count = len(entries) if isinstance(entries, Mapping) else 0
        if str(key).lower() == "models" and count > MAX_MODELS:
            raise SpecError("models", f"expected at most {MAX_MODELS}, found {count}")


def _plain_copy(value: Any, depth: int = 0) -> Any:
    """Return a copy made of dicts and lists, and refuse one too deep for the validator."""
    if depth > 2 * MAX_NESTING:
        raise SpecError("", f"expected at most {MAX_NESTING} levels of nesting")
    if isinstance(value, Mapping):
        return {str(key): _plain_copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value  # numpy has `tolist`


def _take_computations(document: dict[str, Any]) -> dict[str | None, Computation]:
    """Remove the operators, totals and layers from a document, and return them by model.

    This also removes a saved report's lists of files and weights, which a spec cannot change.
    """
    computations = {}
    for name, entry in _entries(document).items():
        keys = [key for key in entry if key.lower() in (*KEYS, "files", "weights")]
        computations[name] = computation_from_json({k.lower(): entry.pop(k) for k in keys})
    return computations


def _entries(document: Mapping[str, Any]) -> dict[str | None, dict[str, Any]]:
    """Return the sections of each of a document's `models`, and its top level under None."""
    models = _in_any_case(document, "models")
    entries: dict[str | None, Any] = {None: document}
    entries.update(models if isinstance(models, dict) else {})
    return {name: entry for name, entry in entries.items() if isinstance(entry, dict)}


def _in_any_case(sections: Mapping[str, Any], wanted: str) -> Any:
    """Return the value of a key, whatever its letter case, or None if there is no such key."""
    return next((value for key, value in sections.items() if key.lower() == wanted), None)
