"""What `--pretty`, `--markdown` and `--html` say about a file, before it is given a layout.

The views take their figures and phrases from here, so they cannot disagree. A value that the file
does not state always reads "unknown", and is never shown as a blank or a zero.

The module covers, in this order: groups of identical models, single values, outlines of nested
values, the rows of the long lists, memory, and timings. `summary`, `breakdown` and `padding` build
on it.
"""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any, NamedTuple

from modelfmt.limits import MAX_INT64
from modelfmt.loading.store import CONTAINER, REPORT, Store
from modelfmt.model.build_options import as_json
from modelfmt.model.computation import Computation, GraphLayer
from modelfmt.model.kv_cache import KV_CACHE, SizedCache, described_cache
from modelfmt.model.measurements import Calibration, OutputAccuracy, Profile, is_estimate
from modelfmt.model.memory import PARTS, MemUsage, beyond_parts, declared_total, part_bytes
from modelfmt.model.model import Model
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, element_count
from modelfmt.report.sections import SECTIONS
from modelfmt.runtime.profiles.times import format_fact, format_us, layers_us, run_us
from modelfmt.wording import format_size, join_names, pluralize

UNKNOWN = "unknown"
QUANT_HEADERS = ("dtype", "granularity", "scale", "zero point")
NOT_ITEMIZED = "other"  # the part of a declared total that no other part accounts for
SHARING_CAVEAT = "Sums count nothing as shared; `modelfmt fit` counts what models share once."
MODEL_SECTIONS = (*SECTIONS, "operators", "layers", "weights")

_IDENTITY_KEYS = ("name", "entry")
_MAX_CHARACTERS, _BRIEF_CHARACTERS = 2000, 400
_BRIEF_METADATA_CHARACTERS = 200
_MAX_OUTLINE_NODES, _BRIEF_OUTLINE_NODES = 300, 12
_MAX_OUTLINE_DEPTH = 6  # each level takes up columns, so deeper values become one line of JSON


@dataclass(frozen=True, eq=False)
class ModelGroup:
    """Models that are described once, because only their names, entries and devices differ.

    A file's overview, which describes the file as a whole, is a group without members.

    Attributes:
        store: The open file, from which the rest of the model is read when it is first needed.
        model: The model that is shown for the whole group.
        members: The models that it stands for.
        sections: The keys of the report's sections that apply to the group.
    """

    store: Store
    model: Model
    members: Sequence[Model]
    sections: Collection[str]

    @property
    def title(self) -> str:
        if not self.members:
            return "Whole file"
        return join_names([member.name for member in self.members])

    @property
    def devices(self) -> list[int]:
        return sorted({member.device for member in self.members if member.device is not None})

    @property
    def remarks(self) -> list[str]:
        """The phrases that follow the title. The number of members is first, if it is above one."""
        if not self.members:
            return ["its own description, not a model"]
        remarks = [f"{len(self.members):,} described alike"] if len(self.members) > 1 else []
        if devices := self.devices:
            noun = "devices" if len(devices) > 1 else "device"
            remarks.append(f"{noun} {join_names(devices)}")
        return remarks

    @property
    def info(self) -> dict[str, Any]:
        """The entries of `info` that hold for every member, except for parsed build options."""
        info: dict[str, Any] = SECTIONS["info"].render(self.model)
        if self.model.build_options:  # the views show them as a tree instead
            del info["build_option"]
        for key in _IDENTITY_KEYS:
            if any(member.info.get(key) != info.get(key) for member in self.members):
                info.pop(key, None)
        return info

    @property
    def brief_info(self) -> dict[str, Any]:
        """`info` without what the summary and the tables say, and without a long list of keys."""
        info = self.info
        if self.kv_cache:
            del info[KV_CACHE]
        if self.is_graphless:
            if self.weights:
                info.pop("bytes_by_dtype", None)
            metadata = info.get("metadata")
            if isinstance(metadata, Mapping) and len(str(metadata)) > _BRIEF_METADATA_CHARACTERS:
                info["metadata"] = f"{pluralize(len(metadata), 'key')}; see --info"
        return info

    @property
    def computation(self) -> Computation:
        return self.store.computation(self.model.name)

    @cached_property
    def layers(self) -> Sequence[GraphLayer] | None:
        """The layers of `model`. They are too bulky to compare, so other members' may differ."""
        return self.computation.layers()

    @cached_property
    def weights(self) -> list[WeightRow]:
        return weight_rows(self.store, self.model.name)

    @property
    def elements_noun(self) -> str:
        """The word "parameters", or "elements" if buffers or packing make the counts differ."""
        elements = self.store.weights(self.model.name).element_count()
        return "parameters" if elements == self.computation.compute.parameters else "elements"

    @cached_property
    def kv_cache(self) -> SizedCache | None:
        return described_cache(self.model)

    @cached_property
    def is_graphless(self) -> bool:
        """Whether the file is of a kind that holds no inputs, outputs or operators.

        It holds weights alone, or leaves the graph to its engine, as many language models do.
        """
        model, store = self.model, self.store
        if not self.members or model.inputs or model.outputs:
            return False
        if self.computation.operators is not None:
            return False
        shows_all = store.program_format(model.name).lists_all_weights
        is_read_in_full = shows_all and store.is_described_by_program(model.name)
        return is_read_in_full or store.has_weights_alone(model.name) or self.kv_cache is not None


def group_models(store: Store, names: Sequence[str]) -> list[ModelGroup]:
    """Return the named models in groups of identical ones. No weight's bytes are read."""
    groups = defaultdict(list)
    for name in names:
        key = _grouping_key(store, name) if len(names) > 1 else None
        groups[key].append(store.model(name))
    return [ModelGroup(store, members[0], members, MODEL_SECTIONS) for members in groups.values()]


def _grouping_key(store: Store, name: str) -> object:
    model = store.model(name)
    info = {key: value for key, value in model.info.items() if key not in _IDENTITY_KEYS}
    description = vars(model) | dict.fromkeys((*_IDENTITY_KEYS, "device")) | {"info": info}
    # The description is compared as text, because a value's hash ignores the maps inside it.
    computation = store.computation(name)
    operators = None if computation.operators is None else tuple(computation.operators)
    return repr(description), tuple(weight_rows(store, name)), operators, computation.compute


def outline_group(store: Store, name: str) -> ModelGroup:
    """Return a group of one model, for a view that does not show its inner quantization."""
    model = store.outline(name)
    return ModelGroup(store, model, [model], MODEL_SECTIONS)


def overview_groups(store: Store) -> list[ModelGroup]:
    """Return one group for the file's overview, or an empty list if it has none."""
    overview = store.overview
    return [ModelGroup(store, overview.model, (), overview.sections)] if overview else []


def members_of(groups: Iterable[ModelGroup]) -> list[Model]:
    return [member for group in groups for member in group.members]


def or_unknown(value: object) -> str:
    return UNKNOWN if value is None else str(value)


def format_count(count: int | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"


def format_percent(part: float, whole: float) -> str:
    """Return a percentage, or "" if there is none. Rounding never produces 0% or 100%."""
    if not 0 <= part <= whole < math.inf or whole == 0:
        return ""
    text = f"{part / whole:.0%}"
    return {"0%": "<1%", "100%": ">99%"}.get(text, text) if 0 < part < whole else text


def format_dims(values: Sequence[int] | None, names: Sequence[str | None] | None = None) -> str:
    """Return a shape or a stride as text. A dynamic dimension is its name, or a question mark."""
    if values is None:
        return UNKNOWN
    pairs = zip(values, names or [None] * len(values), strict=True)
    return f"[{', '.join(str(value) if value >= 0 else name or '?' for value, name in pairs)}]"


def truncate(text: str, limit: int = _MAX_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[:limit]}... ({len(text):,} characters; the JSON has them all)"


def not_shown(number: int, noun: str, flag: str) -> str:
    """Return the sentence that ends a shortened list, and names the flag that prints all of it."""
    return f"{pluralize(number, f'more {noun}')} not shown; the JSON of `readmodel {flag}` has all."


def file_summary(store: Store) -> list[str]:
    """Return the phrases that introduce a file: its format, its size and its number of models."""
    label = {CONTAINER: "modelfmt container", REPORT: "JSON report"}.get(store.format, store.format)
    return [label, format_size(total_size(store)), pluralize(len(store.names), "model")]


def total_size(store: Store) -> int:
    """Return the bytes of a file together with its data files, or of a model that is a folder."""
    if store.format in (CONTAINER, REPORT):  # The files that it lists do not lie beside it.
        return store.source.size
    return sum(file.size or 0 for file in store.files().values())


def io_summary(model: Model) -> str:
    if not model.inputs and not model.outputs:
        return "none listed"
    return f"{len(model.inputs):,} in, {len(model.outputs):,} out"


def tensor_remarks(tensor: Tensor) -> list[str]:
    """Return what there is to say about a tensor besides its name, dtype, shape and size."""
    remarks = [f"stride {format_dims(tensor.stride)}"]
    if tensor.block_layout and max(tensor.block_layout) > 1:
        remarks.append(f"blocks {format_dims(tensor.block_layout)}")
    if tensor.upper_bound:
        remarks.append(f"up to {format_dims(tensor.upper_bound)}")
    if tensor.format and tensor.format != "FMT_ND":
        remarks.append(tensor.format)
    if tensor.runtime_format:
        remarks.append(f"runs as {tensor.runtime_format}")
    if tensor.mem_type:
        remarks.append(tensor.mem_type)
    if tensor.alias not in (None, tensor.name):
        remarks.append(f"alias {tensor.alias}")
    if tensor.sharing_tag:
        remarks.append(f"shared as {tensor.sharing_tag}")
    if quant := tensor.quant:
        row = quant_row(quant)
        if quant.axis is not None or quant.scheme is not None:
            remarks.append(row.granularity)
        remarks += [f"scale {row.scale}", f"zero point {row.zero_point}"]
    return remarks


class OutlineNode(NamedTuple):
    """One line of an outline. A leaf has text, and a branch has children."""

    key: str
    text: str
    children: Sequence[OutlineNode] = ()


def section_outline(key: str, model: Model, *, is_brief: bool = False) -> list[OutlineNode]:
    """Return the outline of a section of the report that has no view of its own."""
    values = SECTIONS[key].render(model)
    if key == "calibration" and model.calibration:
        values = _with_a_line_per_output(values, model.calibration)
    return outline(values, is_brief=is_brief)


def _with_a_line_per_output(values: dict[str, Any], calibration: Calibration) -> dict[str, Any]:
    """Join all the figures of each output, and put them before the quantizer's options."""
    cosines, outputs = calibration.cosine, calibration.outputs
    lines = {
        name: _describe_accuracy(outputs.get(name, OutputAccuracy()), cosines.get(name))
        for name in {**outputs, **cosines}
    }
    counts = {k: v for k, v in values.items() if k not in ("cosine", "outputs", "options")}
    branches = {"outputs": lines, "options": values.get("options")}
    return counts | {key: branch for key, branch in branches.items() if branch}


def _describe_accuracy(output: OutputAccuracy, cosine: float | None) -> str:
    top1, top5 = (
        None if share is None else format_percent(share, 1)
        for share in (output.top1_agreement, output.top5_agreement)
    )
    figures = {
        "top-1 agreement {}": top1,
        "top-5 agreement {}": top5,
        "SNR {:.1f} dB": output.snr_db,
        "cosine {:.6f}": cosine,
        "centered cosine {:.6f}": output.centered_cosine,
        "not compared, as {}": output.problem,
        "worst input {}": output.worst_input,
        "worst SNR {:.1f} dB": output.worst_snr_db,
    }
    phrases = [form.format(value) for form, value in figures.items() if value is not None]
    if output.identical:
        phrases.insert(0, "identical")
    return ", ".join(phrases) or UNKNOWN


def outline(
    value: Any, *, none_as: str = UNKNOWN, is_brief: bool = False, flag: str = "--all"
) -> list[OutlineNode]:
    """Return any JSON value as a tree of bounded size, in which None reads as `none_as`.

    If the tree had to be cut, a last node without a key says so, and names the `flag`. A brief tree
    has fewer nodes and shorter values.
    """
    node_counter, limit = count(), _BRIEF_OUTLINE_NODES if is_brief else _MAX_OUTLINE_NODES

    def nodes_of(branch: Any, depth: int) -> Iterator[OutlineNode]:
        items = branch.items() if isinstance(branch, Mapping) else enumerate(branch)
        for index, (key, item) in enumerate(items):
            if next(node_counter) >= limit:
                yield OutlineNode("", not_shown(len(branch) - index, "value", flag))
                return
            if _is_branch(item) and depth < _MAX_OUTLINE_DEPTH:
                yield OutlineNode(str(key), "", list(nodes_of(item, depth + 1)))
            else:
                text = none_as if item is None else _leaf_text(item)
                yield OutlineNode(str(key), truncate(text, _BRIEF_CHARACTERS) if is_brief else text)

    value = as_json(value)
    if _is_branch(value):
        return list(nodes_of(value, 1))
    return [OutlineNode("", _leaf_text(value))] if value else []


def _is_branch(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Mapping) for item in value)
    return isinstance(value, Mapping) and bool(value)


def _leaf_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


class WeightRow(NamedTuple):
    name: str
    dtype: str
    shape: str
    size: int
    elements: int | None


def weight_rows(store: Store, model: str) -> list[WeightRow]:
    # A model has many weights, but few distinct shapes.
    text_of, elements_of = cache(format_dims), cache(_count_elements)
    rows = []
    for name, weight in store.weights(model).items():
        dtype, shape = or_unknown(weight.tensor.dtype), weight.tensor.shape
        rows.append(WeightRow(name, dtype, text_of(shape), weight.size, elements_of(shape)))
    return rows


def _count_elements(shape: Sequence[int] | None) -> int | None:
    count = element_count(shape)
    return None if count is None or count > MAX_INT64 else count


class QuantRow(NamedTuple):
    """A tensor's quantization as text, with one field for each of `QUANT_HEADERS`."""

    dtype: str
    granularity: str
    scale: str
    zero_point: str


def quant_row(quant: Quant) -> QuantRow:
    scale = _format_range(quant.scale, quant.scale_from, ".6g")
    zero_point = _format_range(quant.zero_point, quant.zero_point_from, "d")
    return QuantRow(or_unknown(quant.dtype), _granularity(quant), scale, zero_point)


def count_quantizations(quants: Iterable[Quant]) -> list[tuple[str, str, int]]:
    """Return each dtype and kind of granularity with its number of tensors, the most first."""
    counts: Counter[tuple[str, str]] = Counter()
    for quant in quants:
        is_per_axis = quant.axis is not None and quant.scheme is None and quant.block_size is None
        counts[or_unknown(quant.dtype), "per axis" if is_per_axis else _granularity(quant)] += 1
    return [(dtype, granularity, number) for (dtype, granularity), number in counts.most_common()]


def _granularity(quant: Quant) -> str:
    if quant.scheme is not None:
        return ", ".join([quant.scheme, *(f"{k}={v}" for k, v in quant.parameters.items())])
    if quant.block_size is not None:
        return f"blocks of {quant.block_size} on axis {quant.axis}"
    if quant.axis is not None:
        return f"{len(quant.scale):,} on axis {quant.axis}" if quant.scale else f"axis {quant.axis}"
    return "per tensor" if quant.scale else UNKNOWN


def _format_range(values: Sequence[float] | None, stored_in: str | None, spec: str) -> str:
    """Return the range of the values, or else the name of the tensor that stores them."""
    if not values:
        return UNKNOWN if stored_in is None else f"in {stored_in}"
    low, high = min(values), max(values)
    return f"{low:{spec}}" if low == high else f"{low:{spec}} to {high:{spec}}"


def file_users(store: Store) -> dict[str, str]:
    """Return, for each file's name, a phrase that lists the models that use the file."""
    users = defaultdict(list)
    for model in store.names:
        for file in store.files(model):
            users[file].append(model)
    return {file: join_names(models) for file, models in users.items()}


class MemoryAmount(NamedTuple):
    """A number of bytes, and how well it is known.

    Attributes:
        size: The bytes that are known.
        is_complete: Whether those are all. If not, `size` is a lower bound.
        is_estimate: Whether any of them were estimated.
        basis: A phrase that says how the size is known, or "" if there is nothing to say.
    """

    size: int
    is_complete: bool = True
    is_estimate: bool = False
    basis: str = ""

    @property
    def is_known(self) -> bool:
        return self.is_complete or self.size > 0

    @property
    def figure(self) -> str:
        """The size as text. `str()` also says whether it is an estimate."""
        if not self.is_known:
            return UNKNOWN
        return format_size(self.size) if self.is_complete else f"at least {format_size(self.size)}"

    def __str__(self) -> str:
        return f"{self.figure} (estimated)" if self.is_estimate else self.figure


class MemoryBreakdown(NamedTuple):
    """The memory of one or more models. Its parts are `PARTS`, and maybe `NOT_ITEMIZED`."""

    total: MemoryAmount
    parts: dict[str, MemoryAmount]

    @property
    def sum_of_parts(self) -> int:
        """The length of its bar. That is not `total`, since a declared total may be too small."""
        return sum(part.size for part in self.parts.values())


class MemoryRow(NamedTuple):
    """The memory of a group of models or of a device, with the text that goes beside its bar."""

    title: str
    remark: str
    total: str
    memory: MemoryBreakdown


def model_memory(model: Model) -> MemoryBreakdown:
    usage = model.mem_usage
    parts = {part: _part_amount(usage, part) for part in PARTS}
    declared = declared_total(usage)
    total = _add(parts.values()) if declared is None else MemoryAmount(declared)
    if rest := beyond_parts(usage):
        parts[NOT_ITEMIZED] = MemoryAmount(rest, basis="the rest of the stated total")
    return MemoryBreakdown(total, parts)


def _part_amount(usage: MemUsage, part: str) -> MemoryAmount:
    size, basis = part_bytes(usage, part), usage.basis[part]
    phrase = "" if basis == "unknown" else basis
    if part == "workspace" and (areas := len(usage.workspace or ())) > 1:
        phrase += f", in {areas:,} areas"
    return MemoryAmount(size or 0, size is not None, basis == "estimated", phrase)


def group_memory(group: ModelGroup) -> MemoryRow:
    """Return the memory that each model of a group needs."""
    memory = model_memory(group.model)
    each = " each" if len(group.members) > 1 and memory.total.is_known else ""
    return MemoryRow(group.title, ", ".join(group.remarks), f"{memory.total}{each}", memory)


def memory_by_device(models: Sequence[Model]) -> list[MemoryRow]:
    """Return each device's memory. The list is empty for one model, or if none states a device."""
    if len(models) == 1 or all(model.device is None for model in models):
        return []
    by_title = defaultdict(list)
    for model in sorted(models, key=lambda model: (model.device is None, model.device)):
        title = "no device stated" if model.device is None else f"device {model.device}"
        by_title[title].append(model_memory(model))
    return [_device_row(title, memories) for title, memories in by_title.items()]


def _device_row(title: str, memories: Sequence[MemoryBreakdown]) -> MemoryRow:
    """Add up the memory of a device's models, as if they shared nothing."""
    total, parts = _add(memory.total for memory in memories), {}
    for part in (*PARTS, NOT_ITEMIZED):
        if amounts := [memory.parts[part] for memory in memories if part in memory.parts]:
            parts[part] = _add(amounts)
    model_count = pluralize(len(memories), "model")
    return MemoryRow(title, model_count, str(total), MemoryBreakdown(total, parts))


def _add(amounts: Iterable[MemoryAmount]) -> MemoryAmount:
    sizes, are_complete, are_estimates, _ = zip(*amounts, strict=True)
    basis = "estimated" if any(are_estimates) else ""
    return MemoryAmount(sum(sizes), all(are_complete), any(are_estimates), basis)


class Timing(NamedTuple):
    """The time of one layer, or of all the layers of one operator."""

    name: str
    detail: str
    time_us: float | None

    @property
    def duration(self) -> str:
        return format_duration(self.time_us)

    def percent_of(self, total_us: float | None) -> str:
        return "" if self.time_us is None else format_percent(self.time_us, total_us or 0)

    def bar_length(self, longest_us: float) -> float:
        """Return a length from 0 to 1. It is clamped, because a file may state any number."""
        if self.time_us and self.time_us > 0 and longest_us > 0:
            return min(self.time_us / longest_us, 1)
        return 0


def layer_timings(profile: Profile) -> list[Timing]:
    """Return the time of each layer, in the order in which they ran."""
    timings = []
    for index, layer in enumerate(profile.layers):
        name = layer.name or f"#{index if layer.id is None else layer.id}"
        detail = or_unknown(layer.op) + (f" on {layer.target}" if layer.target else "")
        timings.append(Timing(name, detail, layer.time_us))
    return timings


def operator_timings(profile: Profile) -> list[Timing]:
    """Return the time of each operator's layers together, slowest first."""
    by_operator = defaultdict(list)
    for layer in profile.layers:
        by_operator[or_unknown(layer.op)].append(layer)
    return slowest_first(
        Timing(operator, pluralize(len(layers), "layer"), layers_us(layers))
        for operator, layers in by_operator.items()
    )


def slowest_first(timings: Iterable[Timing]) -> list[Timing]:
    return sorted(timings, key=lambda timing: -(timing.time_us or 0))


def format_duration(time_us: float | None) -> str:
    if time_us is None:
        return UNKNOWN
    return f"{time_us / 1000:,.2f} ms" if time_us >= 1000 else f"{format_us(time_us)} us"


def total_time(profile: Profile) -> str:
    """Return the time of one run as text, and say if it is an estimate or a sum of layers."""
    if is_estimate(profile) and run_us(profile) is not None:
        return f"{format_duration(run_us(profile))} (estimate)"
    is_sum = profile.total_us is None and run_us(profile) is not None
    return format_duration(run_us(profile)) + (" (sum of layers)" if is_sum else "")


def profile_remarks(profile: Profile) -> list[str]:
    """Return a phrase for each of a profile's conditions and statistics."""
    entries = {**profile.context, **profile.statistics}
    return [f"{key} {format_fact(value)}" for key, value in entries.items()]
