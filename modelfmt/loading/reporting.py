"""Puts together the JSON report of an open file, and reads a model back from a report.

The top level of a report has the sections of one model, or the file's overview where it has one.
`models` repeats the same sections for every model, and `devices` says where each model runs.
`report.sections` renders each section.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from modelfmt.errors import in_file, unknown_name
from modelfmt.loading.members import files_and_members
from modelfmt.loading.model_file import ModelFile, store_of
from modelfmt.loading.store import REPORT, Store
from modelfmt.loading.vendor_store import VendorStore
from modelfmt.model.computation import Computation
from modelfmt.model.contents import ReadResult, StoredFile, Submodel, Weight
from modelfmt.model.model import Model
from modelfmt.report.computation import compute_to_json, layers_to_json, operators_to_json
from modelfmt.report.sections import ALWAYS_SHOWN, SECTIONS, Json, to_json
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource

ALL = "all"


def to_report(
    subject: Model | ModelFile, *, model: str | None = None, weights: bool = False
) -> Json:
    """Describe a model or an open file as JSON.

    Args:
        subject: A model, or a file from `modelfmt.open`.
        model: The name of the model to describe at the top level, in place of the default.
        weights: Whether to list the weights too.

    Returns:
        What `readmodel --all` prints, as new dicts and lists.

    Raises:
        KeyError: No model has the name `model`.
        DamagedFileError: A part of the file that had to be read is damaged.
    """
    if isinstance(subject, Model):
        no_file = Bundle(MemorySource(b""))
        store: Store = VendorStore(no_file, REPORT, ReadResult([Submodel(subject)]))
    else:
        store = store_of(subject)
    return build_report(store, [ALL, "weights"] if weights else [ALL], model)


def from_report(report: Mapping[str, Any], *, model: str | None = None) -> Model:
    """Read a model from a report.

    Args:
        report: Parsed JSON from `to_report`, `readmodel` or Houmo's `readhmm`, or a spec.
        model: The name of the model to read. The default model is read if it is None.

    Returns:
        The model's description. The report's operators, layers, files and weights are ignored.

    Raises:
        SpecError: The report breaks a rule.
        KeyError: No model has the name `model`.
    """
    from modelfmt.report.spec import Spec

    models = {found.model.name: found.model for found in Spec.load(report).describe().models}
    if model is not None and model not in models:
        raise unknown_name("model", model, models)
    return next(iter(models.values())) if model is None else models[model]


def build_report(store: Store, asked: Collection[str], model: str | None = None) -> Json:
    """Return a file's report. `asked` holds the keys that are wanted in it, or `ALL`."""
    with in_file(store.name):
        report = _model_report(store, asked, store.choose(model), whole_file=model is None)
        if "models" in asked or (ALL in asked and len(store.names) > 1):
            report["models"] = {name: _model_report(store, asked, name) for name in store.names}
        elif ALL in asked:
            report["models"] = {}  # as `readhmm --all` prints it for a file of one model
        if ALL in asked:
            devices = {name: store.outline(name).device for name in store.names}
            if known := {name: device for name, device in devices.items() if device is not None}:
                report["devices"] = known
        return report


def _model_report(
    store: Store, asked: Collection[str], name: str, *, whole_file: bool = False
) -> Json:
    """Return one model's sections. With `whole_file`, the overview and all files are included.

    A key that was asked for by name is shown even if it is empty. `ALL` shows the keys in
    `ALWAYS_SHOWN` even if they are empty, and every other section only if it has content.
    """
    overview = store.overview if whole_file else None
    even_if_empty = {"info", *asked, *(ALWAYS_SHOWN if ALL in asked else ())}
    wanted = {*even_if_empty, *SECTIONS, "files"} if ALL in asked else set(even_if_empty)
    if "quant_info" in asked:  # that flag shows quantization in either form
        wanted.add("vendor_quant_info")
    own = store.model(name) if "quant_info" in wanted else store.outline(name)
    report = {}
    for key, section in SECTIONS.items():
        if key in wanted:
            model = overview.model if overview and key in overview.sections else own
            report[key] = section.render(model)
    if report.get("vendor_quant_info") is not None:
        even_if_empty.add("vendor_quant_info")  # It is shown exactly as its spec gave it.
    if {ALL, "operators", "layers"}.intersection(asked):
        computed = _computation_to_json(store.computation(name), asked)
        report |= computed
        even_if_empty.update(computed)
    if "files" in wanted:
        files = files_and_members(store, None if whole_file else name)
        report["files"] = [_file_to_json(file) for file in files.values()]
    if "weights" in wanted:
        program = store.program(name)
        report["weights"] = [
            _weight_to_json(weight_name, weight, program.name if program else None)
            for weight_name, weight in store.weights(name).items()
        ]
    return {key: value for key, value in report.items() if value or key in even_if_empty}


def _computation_to_json(computation: Computation, asked: Collection[str]) -> Json:
    """Return the sections that were asked for. `ALL` gives known ones only, and no layers."""
    sections: Json = {}
    if "operators" in asked or (ALL in asked and computation.operators is not None):
        sections["operators"] = operators_to_json(computation.operators)
    if "operators" in asked or (ALL in asked and computation.is_known):
        sections["compute"] = compute_to_json(computation.compute)
    if "layers" in asked:
        sections["layers"] = layers_to_json(computation.layers())
    return sections


def _file_to_json(file: StoredFile) -> Json:
    return {key: value for key, value in vars(file).items() if key != "_read"}


def _weight_to_json(name: str, weight: Weight, program: str | None) -> Json:
    """Return a weight's entry. It names its file only if that is not the model's `program`."""
    tensor = weight.tensor
    shape = None if tensor.shape is None else list(tensor.shape)
    entry = {"name": name, "dtype": tensor.dtype, "shape": shape, "size": weight.size}
    if tensor.stride or tensor.block_layout or tensor.format != "FMT_ND":
        entry |= {
            key: to_json(getattr(tensor, key)) for key in ("stride", "block_layout", "format")
        }
    if weight.file not in (None, program):
        entry["file"] = weight.file
    if weight.file is not None:
        entry["offset"] = weight.offset
    return entry
