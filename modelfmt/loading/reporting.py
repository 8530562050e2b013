"""An open file's report: which sections stand where."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from modelfmt.errors import in_file, unknown_name
from modelfmt.loading.model_file import ModelFile, store_of
from modelfmt.loading.store import REPORT, Store
from modelfmt.loading.vendor_store import VendorStore
from modelfmt.model.contents import Program, StoredFile, Submodel, Weight
from modelfmt.model.model import Model
from modelfmt.report.sections import SECTIONS, STANDING_SECTIONS, Json, to_json
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource

ALL = "all"


def to_report(
    subject: Model | ModelFile, *, model: str | None = None, weights: bool = False
) -> Json:
    """What `readmodel --all` prints; `model` and `weights` are its flags of those names."""
    if isinstance(subject, Model):
        store: Store = VendorStore(Bundle(MemorySource(b"")), REPORT, Program([Submodel(subject)]))
    else:
        store = store_of(subject)
    return build_report(store, [ALL, "weights"] if weights else [ALL], model)


def from_report(report: Mapping[str, Any], *, model: str | None = None) -> Model:
    """The default model of a report, ours or readhmm's, or the one that `model` names."""
    from modelfmt.report.spec import Spec

    models = {found.name: found for _, found in Spec.load(report).describe().models}
    if model is not None and model not in models:
        raise unknown_name("model", model, models)
    return next(iter(models.values())) if model is None else models[model]


def build_report(store: Store, asked: Collection[str], model: str | None = None) -> Json:
    """`asked` holds keys of the report, or `ALL`."""
    with in_file(store.name):
        report = _sections(store, asked, store.choose(model), whole_file=model is None)
        if "models" in asked or (ALL in asked and len(store.names) > 1):
            report["models"] = {name: _sections(store, asked, name) for name in store.names}
        elif ALL in asked:
            report["models"] = {}
        if ALL in asked:
            devices = {name: store.model(name).device for name in store.names}
            if known := {name: device for name, device in devices.items() if device is not None}:
                report["devices"] = known
        return report


def _sections(store: Store, asked: Collection[str], name: str, *, whole_file: bool = False) -> Json:
    overview = store.overview if whole_file else None
    shown = {"info", *asked, *(STANDING_SECTIONS if ALL in asked else ())}
    shown_if_there = {*SECTIONS, "files"} if ALL in asked else set()
    if "quant_info" in asked:
        shown_if_there.add("vendor_quant_info")
    sections = {
        key: section.render(
            overview.model if overview and key in overview.sections else store.model(name)
        )
        for key, section in SECTIONS.items()
        if key in shown or key in shown_if_there
    }
    if "files" in shown | shown_if_there:
        sections["files"] = list(map(_file, store.files(None if whole_file else name).values()))
    if "weights" in shown:
        program = store.program(name)
        sections["weights"] = [
            _weight(weight_name, weight, program.name if program else None)
            for weight_name, weight in store.weights(name).items()
        ]
    if sections.get("vendor_quant_info") is not None:  # kept as it came, even where it is empty
        shown.add("vendor_quant_info")
    return {key: value for key, value in sections.items() if value or key in shown}


def _file(file: StoredFile) -> Json:
    return {key: value for key, value in vars(file).items() if key != "_read"}


def _weight(name: str, weight: Weight, program: str | None) -> Json:
    tensor = weight.tensor
    shape = None if tensor.shape is None else list(tensor.shape)
    entry = {"name": name, "dtype": tensor.dtype, "shape": shape, "size": weight.size}
    if tensor.stride or tensor.block_layout or tensor.format != "FMT_ND":
        layout = to_json(tensor)
        entry |= {key: layout.get(key) for key in ("stride", "block_layout", "format")}
    if weight.file not in (None, program):
        entry["file"] = weight.file
    if weight.file is not None:
        entry["offset"] = weight.offset
    return entry
