"""`--markdown`: a file's main facts with its sections folded, or a row for each of several files.

`readmodel` verifies nothing, so its summary has a mark only if a file cannot be read. A section is
added by its function in `_SECTION_VIEWS`. Any other gets a row for each key of its JSON.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from modelfmt.errors import in_file
from modelfmt.loading.members import files_and_members
from modelfmt.loading.reporting import ALL
from modelfmt.loading.store import Store
from modelfmt.markdown import MAX_ROWS, Code, Section, Summary
from modelfmt.report.sections import SECTIONS
from modelfmt.wording import format_size
from readmodel import breakdown, viewmodel
from readmodel.padding import buffer_size
from readmodel.rows import FIGURE_COLUMNS, ModelTable, Row
from readmodel.summary import compute_remarks, facts, warnings
from readmodel.viewmodel import UNKNOWN, ModelGroup, format_count, or_unknown

_MAX_UNFOLDED_FILES = 10


def summarize_file(
    summary: Summary, store: Store, flags: Collection[str], model: str | None = None
) -> None:
    """Describe one model of a file. `flags` holds the names of the section flags, or is empty."""
    with in_file(store.name):
        [group] = viewmodel.group_models(store, [store.choose(model)])
        has_several = model is None and len(store.names) > 1
        groups = viewmodel.group_models(store, store.names) if has_several else [group]
        summary.verdict(f"{store.name} ({', '.join(viewmodel.file_summary(store))})", passed=None)
        rows = [(fact.label, fact.figure + fact.suffix) for fact in facts(group)]
        summary.table(("Default model" if has_several else "Model", Code(group.title)), rows)
        _warn(summary, groups)
        if has_several or "models" in flags:
            _add_models(summary.fold("Models"), groups)
        for key in _wanted_sections(group, flags):
            fold = summary.fold(SECTIONS[key].title if key in SECTIONS else key.capitalize())
            _SECTION_VIEWS.get(key, partial(_add_json, key))(fold, group)
        if "files" in flags or ALL in flags:
            _add_files(summary.fold("Files"), store, model)


class SummaryTable(ModelTable):
    """A row for each file, which goes into a summary along with the files' warnings."""

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self._summary = summary

    def add(self, store: Store, model_name: str | None) -> None:
        with in_file(store.name):
            _warn(self._summary, [viewmodel.outline_group(store, store.choose(model_name))])
        super().add(store, model_name)

    def print(self) -> None:
        title, rows = self.title_and_rows()
        self._summary.verdict(title, passed=False if self.errors else None)
        self._summary.bullets(self.errors)
        readable = [row._replace(file=Code(row.file)) for row in rows if row.format]
        is_long = len(readable) > _MAX_UNFOLDED_FILES
        section = self._summary.fold("Models") if is_long else self._summary
        section.table(Row._fields, readable, right=FIGURE_COLUMNS)


def _warn(summary: Summary, groups: Sequence[ModelGroup]) -> None:
    # A reader raises its warnings with the file's name too. The same text is listed only once.
    summary.warn(f"{groups[0].store.name}: {warning}" for warning in warnings(groups))


def _wanted_sections(group: ModelGroup, flags: Collection[str]) -> list[str]:
    """Return the keys of the sections that are shown, in their order."""
    wanted = set(flags)
    if not flags or ALL in flags:
        wanted.add("mem_usage")
        if not group.is_graphless:
            wanted |= {"input", "output", "operators"}
    if ALL in flags:
        wanted |= {key for key, section in SECTIONS.items() if section.is_in(group.model)}
    return [key for key in viewmodel.MODEL_SECTIONS if key in wanted]


def _add_models(fold: Section, groups: Sequence[ModelGroup]) -> None:
    rows = [
        (
            Code(group.title),
            viewmodel.io_summary(group.model),
            viewmodel.group_memory(group).total,
            "; ".join([*group.remarks, *compute_remarks(group.computation)]),
        )
        for group in groups
    ]
    fold.table(("name", "tensors", "memory", "about"), rows, right=(2,))
    if devices := viewmodel.memory_by_device(viewmodel.members_of(groups)):
        totals = [(device.title, device.remark, device.total) for device in devices]
        fold.table(("device", "models", "memory"), totals, right=(2,))
        fold.paragraph(viewmodel.SHARING_CAVEAT)


def _add_json(key: str, fold: Section, group: ModelGroup) -> None:
    section = SECTIONS[key]
    value = section.render(group.model) if section.is_in(group.model) else {}
    if not isinstance(value, Mapping):
        value = dict(enumerate(value if isinstance(value, list) else [value]))
    rows = [(Code(name), _json_cell(item)) for name, item in value.items()]
    _add_table(fold, ("key", "value"), rows, if_empty="none")


def _json_cell(value: object) -> str:
    if value is None:
        return UNKNOWN
    return Code(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _add_tensors(key: str, fold: Section, group: ModelGroup) -> None:
    rows = [
        (
            Code(tensor.name),
            or_unknown(tensor.dtype),
            viewmodel.format_dims(tensor.shape, tensor.dim_names),
            buffer_size(tensor),
            "; ".join(viewmodel.tensor_remarks(tensor)),
        )
        for tensor in (group.model.inputs if key == "input" else group.model.outputs)
    ]
    _add_table(fold, ("name", "dtype", "shape", "size", "about"), rows, right=(3,))


def _add_memory(fold: Section, group: ModelGroup) -> None:
    parts = viewmodel.model_memory(group.model).parts
    rows = [(part, amount.figure, amount.basis) for part, amount in parts.items()]
    fold.table(("part", "size", "basis"), rows, right=(1,))


def _add_operators(fold: Section, group: ModelGroup) -> None:
    rows = [
        (Code(row.op), row.nodes, row.macs, row.percent, ", ".join(_operator_remarks(row)))
        for row in breakdown.operator_rows(group.computation)
    ]
    if_empty = UNKNOWN if group.computation.operators is None else "none"
    headers = ("operator", "count", "MACs", "share", "about")
    _add_table(fold, headers, rows, right=(1, 2, 3), if_empty=if_empty)


def _operator_remarks(row: breakdown.OperatorRow) -> list[str]:
    return [f"on the {row.target}", *row.remarks] if row.target else row.remarks


def _add_layers(fold: Section, group: ModelGroup) -> None:
    layers = group.layers
    if not layers:
        fold.paragraph(UNKNOWN if layers is None else "none")
        return
    measures = (breakdown.MACS, breakdown.LIVE_MEMORY)
    fold.bullets(f"{measure.title}: {measure.describe(layers)}" for measure in measures)
    fold.paragraph(breakdown.LIVE_MEMORY_CAVEAT)
    rows = []
    for index in breakdown.notable_layers(layers, MAX_ROWS):
        layer = layers[index]
        figures = format_count(layer.macs), format_size(layer.live_bytes)
        rows.append(
            (index, Code(layer.op), breakdown.format_outputs(layer), *figures, layer.target)
        )
    if len(rows) < len(layers):
        notable = "the peaks, those on the CPU, and the heaviest"
        fold.paragraph(f"These are {len(rows)} of {len(layers):,} layers: {notable}.")
    fold.table(("index", "operator", "output", "MACs", "live", "on"), rows, right=(0, 3, 4))


def _add_weights(fold: Section, group: ModelGroup) -> None:
    weights = sorted(group.weights, key=lambda weight: -weight.size)
    rows = [(Code(row.name), row.dtype, row.shape, format_size(row.size)) for row in weights]
    _add_table(fold, ("name", "dtype", "shape", "size"), rows, right=(3,))


_SECTION_VIEWS: dict[str, Callable[[Section, ModelGroup], None]] = {
    "input": partial(_add_tensors, "input"),
    "output": partial(_add_tensors, "output"),
    "mem_usage": _add_memory,
    "operators": _add_operators,
    "layers": _add_layers,
    "weights": _add_weights,
}


def _add_files(fold: Section, store: Store, model: str | None) -> None:
    rows = [
        (Code(file.name), file.role, "missing" if file.size is None else format_size(file.size))
        for file in files_and_members(store, model).values()
    ]
    _add_table(fold, ("name", "role", "size"), rows, right=(2,), if_empty="none")


def _add_table(
    fold: Section,
    headers: Sequence[str],
    rows: Sequence[Sequence[object]],
    *,
    right: Collection[int] = (),
    if_empty: str = "none listed",
) -> None:
    """Add a table, or say why it has no rows."""
    if rows:
        fold.table(headers, rows, right=right)
    else:
        fold.paragraph(if_empty)
