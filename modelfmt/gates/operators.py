"""The changes in what a model computes, and in what it needs in order to run.

A caller breaks if the new model needs an accelerator or a custom operator that the old one did not.
Any other change of operators, of their placement or of the totals is only listed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from modelfmt.gates.changes import Address, Change
from modelfmt.gates.verify import chips, is_remote, with_build_info
from modelfmt.loading.revision import RevisedStore, Revision, revisions_from_programs
from modelfmt.loading.store import Store
from modelfmt.model.computation import NPU, Compute, Operator, count_nodes, qualified_name
from modelfmt.vendors import registry

# The names under which some chips are sold, by the start of the target that their compilers state.
_CHIP_TITLES = {"ethos-u": "an Ethos-U", "edgetpu": "an Edge TPU"}


class _Hardware(NamedTuple):
    """What a file shows of the accelerator that one of its models needs."""

    title: str | None
    """The accelerator in words, or None if the file shows none."""
    has_target: bool
    format: str | None
    """The name of the program's format, or None if we do not read it."""
    backends: frozenset[str]
    """What hands the work to the accelerator, in a format that serves many kinds."""
    is_complete: bool
    """Whether the file would show an accelerator if the model needed one."""
    has_operators: bool
    producer: object


def with_operators(old: Store, new: Store) -> tuple[Store, Store]:
    """Return both files, with the operators of the programs that release 1.0 or `Writer` stored.

    They are returned as they are if their programs are equal, or if one would still have none.
    """
    old_digests, new_digests = (
        {file.digest for file in store.files().values() if file.role == "program"}
        for store in (old, new)
    )
    if old_digests == new_digests:
        return old, new
    before, after = _with_graphs(old), _with_graphs(new)
    return (before, after) if _has_operators(before) and _has_operators(after) else (old, new)


def _with_graphs(store: Store) -> Store:
    """The descriptions stay as they are stored, and no program is downloaded."""
    read = {} if is_remote(store) else revisions_from_programs(store)
    graphs = {name: Revision(store.model(name), found.graph) for name, found in read.items()}
    return RevisedStore(store, graphs) if graphs else store


def _has_operators(store: Store) -> bool:
    return any(store.computation(name).operators is not None for name in store.names)


def compare_accelerators(
    old: Store, new: Store, old_model: str, new_model: str
) -> Iterator[Change]:
    """Yield the change of accelerator, unless both models state targets, which `info` compares."""
    before, after = _hardware(old, old_model), _hardware(new, new_model)
    at = Address(old_model, "accelerator")
    if before.has_target and after.has_target:
        return
    if before.title and after.title:
        is_other_format = before.format and after.format and before.format != after.format
        if is_other_format or (before.backends and after.backends - before.backends):
            yield at.change("changed", before.title, after.title, breaking=True)
    elif after.title and before.is_complete and not _may_be_unnoticed(before, after):
        yield at.change("added", new=after.title, breaking=True)
    elif before.title and after.is_complete:
        yield at.change("removed", old=before.title)
    elif not (before.has_target or after.has_target):
        yield from at.compare(before.title, after.title)


def _may_be_unnoticed(before: _Hardware, after: _Hardware) -> bool:
    """Return whether the old file may need the new one's accelerator without saying so.

    Release 1.0 stored no target for Axera's ONNX files, but it did record their compiler. So if the
    same compiler's new file has a target, the old file had one too.
    """
    is_same_compiler = after.producer is not None and after.producer == before.producer
    return is_same_compiler and after.has_target and not before.has_operators


def _hardware(store: Store, name: str) -> _Hardware:
    info, program = with_build_info(store, store.outline(name)).info, store.program(name)
    operators = store.computation(name).operators
    format_ = stated_format = registry.by_name(info.get("format"))
    if program and not stated_format.has_reader:
        format_ = registry.by_name(program.format)
    backends = set()
    if provider := info.get("execution_provider"):
        backends = {str(provider)}
    elif not format_.chip:
        backends = {row.op for row in operators or () if row.target == NPU}
    title = format_.chip
    if backends:
        title = f"the accelerator behind {' and '.join(sorted(backends))}"
    if (target := info.get("target")) and chips(target) != {"cpu"}:
        sold_as = [words for start, words in _CHIP_TITLES.items() if str(target).startswith(start)]
        family = sold_as[0] if sold_as else format_.chip
        title = f"{family} ({target})" if family else str(target)
    # Only a model's operators say whether its delegates run on the CPU.
    shows_delegates = operators is not None or "delegates" not in info
    return _Hardware(
        title=title,
        has_target=target is not None,
        format=format_.name if format_.has_reader else None,
        backends=frozenset(backends),
        is_complete=stated_format.has_reader and shows_delegates,
        has_operators=operators is not None,
        producer=info.get("producer"),
    )


def compare_computations(
    old: Store, new: Store, old_model: str, new_model: str
) -> Iterator[Change]:
    """Yield the changes of operators, placement and totals."""
    before, after = old.computation(old_model), new.computation(new_model)
    at = Address(old_model, "operators")
    if before.operators is not None and after.operators is not None:
        yield from _compare_operators(at, before.operators, after.operators)
    elif before.operators is not None or after.operators is not None:
        yield at.change("only_new" if before.operators is None else "only_old")
    yield from _compare_totals(Address(old_model, "compute"), before.compute, after.compute)


def compare_added_models(old: Store, new: Store, names: Sequence[str]) -> Iterator[Change]:
    """Yield each custom operator that these added models need, and that no old model did."""
    if not names or any(old.computation(name).operators is None for name in old.names):
        return
    before = _by_type(row for name in old.names for row in old.computation(name).operators or ())
    after = _by_type(row for name in names for row in new.computation(name).operators or ())
    for key, rows in after.items():
        if key.is_custom and key not in before:
            at = Address(None, "operators", key.name)
            yield at.change("added", new=_summary(rows), breaking=True)


class _Type(NamedTuple):
    """A type of operator. A custom one is not the format's own one of the same name."""

    name: str
    is_custom: bool


def _by_type(operators: Iterable[Operator]) -> dict[_Type, list[Operator]]:
    groups = defaultdict(list)
    for row in operators:
        groups[_Type(qualified_name(row), row.custom)].append(row)
    return groups


def _compare_operators(
    at: Address, old: Sequence[Operator], new: Sequence[Operator]
) -> Iterator[Change]:
    before, after = _by_type(old), _by_type(new)
    for key in {**before, **after}:
        here = at.with_name(key.name)
        if key not in after:
            yield here.change("removed", old=_summary(before[key]))
        elif key not in before:
            yield here.change("added", new=_summary(after[key]), breaking=key.is_custom)
        else:
            was, now = before[key], after[key]
            yield from here.with_key("count").compare(count_nodes(was), count_nodes(now))
            yield from here.with_key("version").compare(_version(was), _version(now))
            # If all of a type's nodes stay on one target, the count has said everything.
            old_targets, new_targets = _placement(was), _placement(now)
            if old_targets and new_targets and len(old_targets | new_targets) > 1:
                yield from here.with_key("target").compare(old_targets, new_targets)


def _summary(rows: Sequence[Operator]) -> dict[str, object]:
    return {
        "count": count_nodes(rows),
        "custom": rows[0].custom,
        "target": _placement(rows) or None,
    }


def _version(rows: Iterable[Operator]) -> int | None:
    return max((row.version for row in rows if row.version), default=None)


def _placement(rows: Iterable[Operator]) -> dict[str, int]:
    """Return the number of nodes on each target, without those that have none."""
    counts: Counter[str] = Counter()
    for row in rows:
        if row.target:
            counts[row.target] += row.count
    return dict(counts)


def _compare_totals(at: Address, old: Compute, new: Compute) -> Iterator[Change]:
    if (old == Compute()) != (new == Compute()):
        yield at.change("only_new" if old == Compute() else "only_old")
        return
    yield from at.with_key("parameters").compare(old.parameters, new.parameters)
    yield from at.with_key("macs").compare(old.macs, new.macs)
    if old.macs is None and new.macs is None:
        yield from at.with_key("macs_at_least").compare(old.macs_at_least, new.macs_at_least)
