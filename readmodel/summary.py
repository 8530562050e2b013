"""What both views open with: the few facts that say what a model is, and the warnings.

The NPU's share is a count of operators, never a share of MACs. A compiler replaces all that it can
accelerate with one operator, such as `ethos-u`, and the file does not say what that one computes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modelfmt.gates.verify import flag_that_infers, lacks_its_graph, shape_caveat
from modelfmt.loading.store import Store
from modelfmt.model.computation import (
    CPU,
    NPU,
    Computation,
    Compute,
    Operator,
    count_nodes,
    list_operators,
    uncounted_operators,
)
from modelfmt.model.kv_cache import SizedCache
from modelfmt.model.memory import PARTS, part_bytes
from modelfmt.model.tensor import Tensor
from modelfmt.wording import format_size, join_names, pluralize, shorten
from readmodel import viewmodel
from readmodel.viewmodel import UNKNOWN, ModelGroup, format_count, or_unknown

_PLACEMENT = "Placement"
_MAX_NAME_LENGTH = 60
_MAX_TYPES_LISTED = 6
_MAX_WARNINGS = 6  # about the models, and as many about the file


class Fact(NamedTuple):
    """One line of the summary, or one tile of the page."""

    label: str
    figure: str
    remark: str = ""

    @property
    def suffix(self) -> str:
        """The remark, punctuated to follow the figure on the same line."""
        if not self.remark:
            return ""
        return f"; {self.remark}" if self.label == _PLACEMENT else f" ({self.remark})"


def facts(group: ModelGroup) -> list[Fact]:
    """Return the facts of a group's summary, in the order in which they are shown."""
    model, computation = group.model, group.computation
    parameters = Fact("Parameters", format_count(computation.compute.parameters))
    total = viewmodel.model_memory(model).total
    memory = Fact("Memory", total.figure, "estimated" if total.is_estimate else "")
    if group.is_graphless:
        found = [*_architecture_facts(group), parameters, *_weights_facts(group)]
    else:
        found = [
            _tensors_fact("Input", model.inputs),
            _tensors_fact("Output", model.outputs),
            parameters,
            _macs_fact(computation),
        ]
    if group.kv_cache:
        found.append(_kv_cache_fact(group.kv_cache))
    found.append(memory)
    if (target := model.info.get("target")) is not None:
        found.append(Fact("Target", _short(str(target))))
    if not group.is_graphless:
        found.append(placement(computation.operators) or _operators_fact(computation.operators))
    if model.profiles:
        latest = model.profiles[-1]
        found.append(Fact("Time", viewmodel.total_time(latest), _short(latest.name or "")))
    return found


def _architecture_facts(group: ModelGroup) -> Iterator[Fact]:
    if (architecture := group.model.info.get("architecture")) is not None:
        yield Fact("Architecture", _short(str(architecture)))


def _weights_facts(group: ModelGroup) -> Iterator[Fact]:
    if group.weights:
        is_alone = group.store.has_weights_alone(group.model.name)
        size = format_size(sum(weight.size for weight in group.weights))
        yield Fact("Weights", f"{len(group.weights):,}", "no program" if is_alone else size)


def _kv_cache_fact(sized: SizedCache) -> Fact:
    bound = "at most " if sized.cache.is_upper_bound and sized.size is not None else ""
    return Fact("KV cache", bound + format_size(sized.size), sized.context_phrase())


def _tensors_fact(label: str, tensors: Sequence[Tensor]) -> Fact:
    if not tensors:
        return Fact(label, "none listed")
    first = tensors[0]
    if first.shape is None:
        figure = f"{first.dtype}, shape {UNKNOWN}" if first.dtype else UNKNOWN
    else:
        figure = f"{or_unknown(first.dtype)} {viewmodel.format_dims(first.shape, first.dim_names)}"
    others = f", the first of {len(tensors):,}" if len(tensors) > 1 else ""
    return Fact(label, _short(figure), _short(first.name) + others)


def format_macs(compute: Compute) -> str:
    """Return a model's MACs as text. A lower bound of 0 says nothing, so it reads as unknown."""
    if compute.macs is None and compute.macs_at_least:
        return f"at least {compute.macs_at_least:,}"
    return format_count(compute.macs)


def _macs_fact(computation: Computation) -> Fact:
    """Return the MACs, and if they are not all known, which operators are the cause."""
    figure = format_macs(computation.compute)
    uncounted = uncounted_operators(computation.operators or ())
    if computation.compute.macs is not None or not uncounted:
        return Fact("MACs", figure)
    types = [*dict.fromkeys(_short(row.op) for row in uncounted)]
    return Fact("MACs", figure, f"no total for {join_names(types)}")


def _operators_fact(operators: Sequence[Operator] | None) -> Fact:
    if operators is None:
        return Fact("Operators", UNKNOWN)
    remark = "the file does not say what runs where" if operators else ""
    return Fact("Operators", f"{count_nodes(operators):,}", remark)


def placement(operators: Sequence[Operator] | None) -> Fact | None:
    """Return where the operators run, or None if the file does not show that for any of them."""
    by_target = defaultdict(list)
    for row in operators or ():
        by_target[row.target].append(row)
    if not operators or set(by_target) == {None}:
        return None
    total = pluralize(count_nodes(operators), "operator")
    if set(by_target) == {CPU}:
        return Fact(_PLACEMENT, f"all {total} on the CPU", "none on the NPU")
    figure = f"{count_nodes(by_target.pop(NPU, ())):,} of {total} on the NPU"
    elsewhere = []
    for target, rows in by_target.items():
        place = f"on the {_short(target)}" if target else "not stated"
        elsewhere.append(f"{place}: {list_operators(rows, _MAX_TYPES_LISTED)}")
    return Fact(_PLACEMENT, figure, "; ".join(elsewhere) or "none on the CPU")


def compute_remarks(computation: Computation) -> list[str]:
    """Return a phrase for each of the parameters, the MACs and the placement that is known."""
    compute, remarks = computation.compute, []
    if compute.parameters is not None:
        remarks.append(pluralize(compute.parameters, "parameter"))
    if (macs := format_macs(compute)) != UNKNOWN:
        remarks.append(f"{macs} MACs")
    if where := placement(computation.operators):
        remarks.append(where.figure)
    return remarks


def _short(name: str) -> str:
    return shorten(name, _MAX_NAME_LENGTH)


def warnings(groups: Sequence[ModelGroup], *, about_file: bool = True) -> list[str]:
    """Return the warnings about some groups of a file's models, and about the file itself.

    If there are several groups, each warning starts with the models to which it applies.
    """
    names: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        for warning in _model_warnings(group):
            names[warning] += (_short(member.name) for member in group.members)
    found = [f"{join_names(names[text])}: {text}" if len(groups) > 1 else text for text in names]
    of_file = _file_warnings(groups[0].store) if about_file else []
    return _first(found, "`--model NAME` shows") + _first(of_file, "`modelfmt verify` lists")


def _first(warnings: list[str], remedy: str) -> list[str]:
    """Return the first few warnings, and then a line that says how to see any others."""
    if len(warnings) <= _MAX_WARNINGS:
        return warnings
    more = pluralize(len(warnings) - _MAX_WARNINGS, "more warning")
    return [*warnings[:_MAX_WARNINGS], f"{more} not shown; {remedy} them"]


def _file_warnings(store: Store) -> list[str]:
    """Return which data files are missing, and what the reader repaired or assumed."""
    missing = [repr(file.name) for file in store.files().values() if file.size is None]
    if not missing:
        return list(store.warnings())
    count = pluralize(len(missing), "data file")
    return [f"{count} missing: {join_names(missing)}", *store.warnings()]


def _model_warnings(group: ModelGroup) -> Iterator[str]:
    """Yield what could surprise someone who deploys a group's model."""
    operators = group.computation.operators or ()
    total = count_nodes(operators)
    on_cpu = count_nodes(row for row in operators if row.target == CPU)
    if 0 < on_cpu == total:
        yield "nothing is accelerated: every operator stayed on the CPU"
    elif on_cpu:
        is_compiled = any(row.target == NPU and row.custom for row in operators)
        caveat = "; an NPU operator may hold many layers" if is_compiled else ""
        yield f"{on_cpu:,} of {total:,} operators stayed on the CPU{caveat}"
    # An NPU's own operator is custom too, but the placement has said all there is to say of it.
    if custom := [row for row in operators if row.custom and row.target != NPU]:
        listed = list_operators(custom, _MAX_TYPES_LISTED)
        yield f"the runtime must provide custom operators: {listed}"
    if about_shapes := shape_caveat(group.model):
        yield about_shapes
    if group.members and lacks_its_graph(group.store, group.model.name):
        yield "its operators are not stored, and its memory may be too low; pack it again"
    usage = group.model.mem_usage
    is_only_weights = group.is_graphless and group.store.has_weights_alone(group.model.name)
    if usage.total is None and not is_only_weights:
        parts = [part for part in PARTS if part_bytes(usage, part) is None]
        flag = flag_that_infers(group.store, group.model)
        advice = f"; try `{flag}`" if flag else ""
        yield f"the total memory is unknown: there is no figure for {join_names(parts)}{advice}"
