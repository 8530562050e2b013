"""`modelfmt.fit`: count the memory that models need on each device, and compare it with a limit.

A model's memory has four parts: kernel, weights, inout and workspace. Each device gets two figures.
The unshared one is the sum over its models. The shared one counts equal weights and shared tensors
once, and only the largest workspace. Whatever the count assumes is listed in the result, and a
figure that is unknown is never a pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from modelfmt.errors import UsageError, closest_match, warn
from modelfmt.gates.verify import (
    flag_that_infers,
    is_remote,
    lacks_its_graph,
    locations,
    open_verified,
    shape_caveat,
    with_build_info,
)
from modelfmt.loading.revision import (
    RevisedStore,
    Reviser,
    Revision,
    inferred_shapes,
    list_shapes,
    revisions_from_programs,
)
from modelfmt.loading.store import Progress, Store
from modelfmt.model.kv_cache import CONTEXT_FLAG, described_cache
from modelfmt.model.memory import (
    LOADING_BYTES,
    PARTS,
    MemUsage,
    beyond_parts,
    declared_total,
    part_bytes,
    take_parts,
)
from modelfmt.model.model import Model, changed
from modelfmt.model.tensor import Tensor, allocated_bytes, dense_bytes
from modelfmt.model.values import python_literal, result_to_json
from modelfmt.vendors import registry
from modelfmt.wire.locations import Location
from modelfmt.wording import format_size, join_names, parse_size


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
    """Count the memory that all the models of some files need, if they are deployed together.

    Args:
        files: A path, a URL or a file's bytes, or several of those.
        memory: What each device has: a number of bytes, or a size such as `"512MB"` or `"2GiB"`.
            Without it there is no verdict.
        shared: Whether to judge the shared figure rather than the unshared one.
        same_weights: Whether a device's models are known to have the same weights. The shared
            figure then counts only the largest model's.
        shared_io: Glob patterns for the names of inputs and outputs. In the shared figure, tensors
            of one name that matches are one buffer on a device.
        parts: The parts that count, as a list or between commas: some of `kernel`, `weights`,
            `inout` and `workspace`. By default all do.
        progress: Called with the bytes of a file that are verified so far, and its bytes in all.

    Returns:
        The figures and the verdict for each device, and what was assumed.

    Raises:
        ModelError: A file is damaged, or this release cannot read it.
        OSError: A file cannot be opened or fetched.
        ValueError: `files` is empty, `memory` is not a size, or a part is unknown.
    """
    options = FitOptions(memory, shared, same_weights, shared_io, parts)
    return fit_files(files, options, progress)


def fit_files(
    files: Location | Iterable[Location],
    options: FitOptions,
    progress: Progress | None,
    revise: Reviser | None = None,
) -> Fit:
    """Do the work of `fit`, and count each file's models as `revise` describes them."""
    with ExitStack() as cleanup:
        stores = []
        for file in locations(files):
            store = cleanup.enter_context(open_verified(file, progress))
            if revise:
                store = cleanup.enter_context(revise(store))
            corrected, warnings = correct_memory(store, may_download=False)
            stores.append(corrected)
            for warning in warnings:
                warn(f"{store.name}: {warning}")
        return fit_stores(stores, options)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The result of `fit`. It is true if the models are known to fit, or if no limit was given.

    Attributes:
        memory: The limit for each device in bytes, or None.
        counted: The figure that is compared with the limit: `unshared` or `shared`.
        parts: The parts of memory that count.
        devices: The figures and the verdict for each device, in the order of their numbers.
        assumptions: What the count assumed, in words.
        problems: A message for each device that is over the limit, and for each missing fact.
    """

    memory: int | None
    counted: str
    parts: Sequence[str]
    devices: Sequence[DeviceFit]
    assumptions: Sequence[str]
    problems: Sequence[str]

    @property
    def fits(self) -> bool | None:
        """False if any device is over the limit, True if all are within it, and otherwise None."""
        if any(device.fits is False for device in self.devices):
            return False
        return True if all(device.fits for device in self.devices) else None

    @property
    def ok(self) -> bool:
        """Whether the models are known to fit. Without a limit there is nothing to fail."""
        return self.memory is None or self.fits is True

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt fit --json` prints."""
        return result_to_json(self, "ok", "fits")


@dataclass(frozen=True, kw_only=True)
class DeviceFit:
    """What the models on one device need, and whether that is within the limit.

    Attributes:
        device: The device's number, or None for the models whose device is unknown.
        models: The models on it.
        unshared: The memory that they need if they share nothing.
        shared: The memory that they need if they share all that they can.
        headroom: The bytes left, which are negative over the limit. It is None if they are unknown
            or if there is no limit.
        fits: The verdict. It is None if it is unknown or if there is no limit.
    """

    device: int | None
    models: Sequence[DeployedModel]
    unshared: Footprint
    shared: Footprint
    headroom: int | None
    fits: bool | None

    def to_json(self) -> dict[str, Any]:
        """Return this device's entry in what `modelfmt fit --json` prints."""
        return result_to_json(self)


class DeployedModel(NamedTuple):
    """A model on a device.

    Attributes:
        file: The path or URL of its file, without credentials.
        name: Its name in that file.
    """

    file: str
    name: str


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The bytes that are needed on one device. A figure is None if it is unknown for any model.

    Attributes:
        total: The sum of the parts that count. If all count, it includes whatever a model's
            declared total has beyond its parts.
        at_least: The same sum, without what is unknown.
        kernel: The compiled code.
        weights: The weights.
        inout: The buffers of the inputs and outputs.
        workspace: The intermediate tensors and other scratch memory.
    """

    total: int | None
    at_least: int
    kernel: int | None
    weights: int | None
    inout: int | None
    workspace: int | None

    def to_json(self) -> dict[str, Any]:
        """Return the figures by their names."""
        return result_to_json(self)


class FitOptions:
    """The arguments of `fit` that give the limit and say how to count, once they are checked."""

    def __init__(
        self,
        memory: int | str | None = None,
        shared: bool = False,
        same_weights: bool = False,
        shared_io: str | Iterable[str] = (),
        parts: str | Iterable[str] | None = None,
    ) -> None:
        self.limit = None if memory is None else parse_size(memory)
        self.shared, self.same_weights = shared, same_weights
        self.shared_io = (shared_io,) if isinstance(shared_io, str) else tuple(shared_io)
        self.parts = PARTS if parts is None else _parse_parts(parts)


def _parse_parts(parts: str | Iterable[str]) -> tuple[str, ...]:
    words = parts.split(",") if isinstance(parts, str) else parts
    names = [word.strip().lower() for word in words]
    for name in names or [""]:  # an empty list is refused as an empty name is
        if name not in PARTS:
            meant = closest_match(name, PARTS)
            hint = f"did you mean {meant!r}?" if meant else f"expected some of {', '.join(PARTS)}"
            raise UsageError(f"{name!r} is not a part of memory; {hint}")
    return tuple(part for part in PARTS if part in names)


def correct_memory(store: Store, *, may_download: bool) -> tuple[Store, list[str]]:
    """Return a file with the memory that its programs show today, and a warning for each change.

    Release 1.0's estimates may be too low, so they count as unknown if the program is not at hand.
    Only a program's structure is read, but one that is cut or compressed must be fetched whole,
    which is done only if the caller `may_download` it.
    """
    old = {name: store.program(name) for name in store.names if lacks_its_graph(store, name)}
    are_in_place = old and all(each and each.offset is not None for each in old.values())
    may_read = may_download or are_in_place or not is_remote(store)
    read = revisions_from_programs(store) if may_read else {}
    revisions, warnings = {}, []
    for name in store.names:
        if name in read:
            stored = store.outline(name).mem_usage
            if changes := _memory_changes(stored, read[name].model.mem_usage):
                revisions[name] = Revision(read[name].model)
                warnings.append(
                    f"the memory stored for {name!r} is out of date, so its program was read again "
                    f"({', '.join(changes)}); pack it again"
                )
        elif name in old or _is_old_report(store, name):
            advice = "pack it again" if name in old else "save the model's report again"
            revisions[name] = Revision(_without_estimate(store.model(name)))
            warnings.append(f"release 1.0 may have counted too little memory for it; {advice}")
    return RevisedStore(store, revisions), list(dict.fromkeys(warnings))


def _memory_changes(stored: MemUsage, read: MemUsage) -> list[str]:
    return [
        f"{part} {format_size(old)} -> {format_size(new)}"
        for part in PARTS
        if (old := part_bytes(stored, part)) != (new := part_bytes(read, part))
    ]


def _is_old_report(store: Store, name: str) -> bool:
    """Return whether a model without a program has a workspace that release 1.0 may undercount."""
    model = store.outline(name)
    info, memory = model.info, model.mem_usage
    format_ = registry.by_name(info.get("format"))
    if store.program(name) or not (format_.read_by_release_1_0 and format_.lists_all_weights):
        return False
    if memory.workspace is None or store.stated_computation(name).operators is not None:
        return False
    is_estimate = memory.basis["workspace"] == "estimated"
    if format_.needs_inference:  # Release 1.0 was wrong only in the 0 that it gave Axera's files.
        return is_estimate and memory.workspace == (0,)
    # Release 1.0 estimated an arena as one entry, and left the CPU's share out of a declared one.
    return len(memory.workspace) == 1 if is_estimate else "target" in info


def _without_estimate(model: Model) -> Model:
    if model.mem_usage.basis["workspace"] != "estimated":
        return model
    return changed(model, mem_usage=take_parts(model.mem_usage, MemUsage(), ["workspace"]))


class _Entry(NamedTuple):
    """A model that is counted, with its open file, and the label that messages give it."""

    store: Store
    model: Model
    label: str


def fit_stores(stores: Sequence[Store], options: FitOptions) -> Fit:
    """Do the work of `fit` on files that are open already."""
    entries = [entry for store in stores for entry in _entries(store, len(stores) == 1)]
    by_device: dict[int | None, list[_Entry]] = {}
    for entry in entries:
        by_device.setdefault(_device_of(entry.model), []).append(entry)
    numbers = sorted(by_device, key=lambda device: (device is None, device))
    devices = tuple(_fit_device(device, by_device, options) for device in numbers)
    return Fit(
        memory=options.limit,
        counted="shared" if options.shared else "unshared",
        parts=options.parts,
        devices=devices,
        assumptions=tuple(_assumptions(by_device, options)),
        problems=tuple(_problems(devices, entries, options)),
    )


def _entries(store: Store, is_only_file: bool) -> Iterator[_Entry]:
    for model in map(_with_room_to_load, _counted_models(store)):
        label = f"{store.name} {model.name!r}" if len(store.names) > 1 else store.name
        yield _Entry(store, model, repr(model.name) if is_only_file else label)


def _counted_models(store: Store) -> list[Model]:
    """Return a file's models, without any that is a part of another, whose memory includes it.

    Packing may have renamed the whole model, so it is found by the program that the two share.
    """

    def is_part(model: Model) -> bool:
        return "part_of" in model.info and registry.by_name(model.info.get("format")).lists_parts

    def programs(model: Model) -> frozenset[str]:
        return frozenset(f.name for f in store.files(model.name).values() if f.role == "program")

    models = [with_build_info(store, store.outline(name)) for name in store.names]
    whole = {programs(model) for model in models if not is_part(model)}
    return [model for model in models if not (is_part(model) and programs(model) in whole)]


def _with_room_to_load(model: Model) -> Model:
    """Add to an estimated workspace what the engine needs beyond it while it loads the model."""
    memory, extra = model.mem_usage, model.info.get(LOADING_BYTES)
    if memory.basis["workspace"] != "estimated" or type(extra) is not int or extra <= 0:
        return model
    workspace = [*(memory.workspace or ()), extra]
    memory = replace(memory, workspace=workspace, total=declared_total(memory))
    return changed(model, mem_usage=memory)


def _device_of(model: Model) -> int | None:
    """Return a model's device. The default is 0, or None if it was built for several devices."""
    if model.device is not None:
        return model.device
    for stated in ((model.build_options or {}).get("ndevice"), model.info.get("device_num")):
        count = python_literal(stated) if isinstance(stated, str) else stated  # `--set` gives text
        if isinstance(count, int | float) and count > 1:
            return None
    return 0


def _fit_device(
    device: int | None, by_device: dict[int | None, list[_Entry]], options: FitOptions
) -> DeviceFit:
    entries = by_device[device]
    memories = [entry.model.mem_usage for entry in entries]
    sizes = {part: [part_bytes(memory, part) or 0 for memory in memories] for part in PARTS}
    sums = {part: sum(sizes[part]) for part in PARTS}
    with_sharing = {
        "weights": max(sizes["weights"]) if options.same_weights else _shared_weights(entries),
        "inout": _shared_inout(entries, options.shared_io),
        "workspace": _shared_workspace(entries),
    }
    unshared = _footprint(memories, sums, options)
    shared = _footprint(memories, sums | with_sharing, options)
    needed = shared if options.shared else unshared
    headroom = fits = None
    if (limit := options.limit) is not None and device is not None:
        # A model whose device is unknown may turn out to be on this one. Then only a no is certain.
        if needed.total is not None and None not in by_device:
            headroom, fits = limit - needed.total, needed.total <= limit
        elif needed.at_least > limit:
            fits = False
        # A KV cache that is only an upper bound may be smaller, so a no must hold without it.
        uncertain = sum(_bounded_bytes(entry, options) for entry in entries)
        if fits is False and needed.at_least - uncertain <= limit:
            headroom = fits = None
    models = tuple(DeployedModel(entry.store.name, entry.model.name) for entry in entries)
    return DeviceFit(
        device=device, models=models, unshared=unshared, shared=shared, headroom=headroom, fits=fits
    )


def _bounded_bytes(entry: _Entry, options: FitOptions) -> int:
    """Return the counted bytes of a model's KV cache and workspace, if they are only bounds."""
    sized = described_cache(entry.model)
    if not (sized and sized.cache.is_upper_bound):
        return 0
    bounded = ("inout", "workspace") if sized.cache.workspace_peaks else ("inout",)
    memory = entry.model.mem_usage
    return sum(part_bytes(memory, part) or 0 for part in bounded if part in options.parts)


def _footprint(memories: list[MemUsage], known: dict[str, int], options: FitOptions) -> Footprint:
    """Return a device's footprint, given the bytes that are `known` to be needed for each part."""
    at_least = sum(known[part] for part in options.parts)
    if options.parts == PARTS:
        at_least += sum(map(beyond_parts, memories))
    is_complete = not any(_unknown_parts(memory, options) for memory in memories)
    unknown = {part for memory in memories for part in PARTS if part_bytes(memory, part) is None}
    parts = {part: None if part in unknown else known[part] for part in PARTS}
    return Footprint(total=at_least if is_complete else None, at_least=at_least, **parts)


def _unknown_parts(memory: MemUsage, options: FitOptions) -> list[str]:
    """Return the parts that count but are unknown. If all count, a declared total is enough."""
    if options.parts == PARTS and memory.total is not None:
        return []
    return [part for part in options.parts if part_bytes(memory, part) is None]


class _Usage(NamedTuple):
    """One model's bytes for one part of memory.

    Attributes:
        size: The model's own figure.
        buffers: The key and the size of each buffer within it that other models may hold too.
    """

    size: int
    buffers: Sequence[tuple[Hashable, int]]


def _shared_weights(entries: Sequence[_Entry]) -> int:
    """Return the known bytes of weights. A weight that several models hold counts once."""
    entries = [entry for entry in entries if entry.model.mem_usage.weights]
    weight_sizes = [_weight_sizes(entry) for entry in entries]
    models_with_size = Counter(size for sizes in weight_sizes for size in set(sizes.values()))
    usages = []
    for entry, sizes in zip(entries, weight_sizes, strict=True):
        table, buffers = entry.store.weights(entry.model.name), []
        copies: Counter[bytes] = Counter()
        for name, size in sizes.items():
            # A weight need not be read if no other model has one of its size.
            if models_with_size[size] > 1 and (digest := table.digest(name)):
                copies[digest] += 1  # a model that holds two copies needs both
                buffers.append(((digest, copies[digest]), size))
        usages.append(_Usage(entry.model.mem_usage.weights or 0, buffers))
    return _count_buffers_once(usages)


def _weight_sizes(entry: _Entry) -> dict[str, int]:
    """Return each weight's size by its name. Two names for one range of a file are one weight."""
    by_range: dict[Hashable, tuple[str, int]] = {}
    for name, weight in entry.store.weights(entry.model.name).items():
        key = (weight.file, weight.offset, weight.size) if weight.file else name
        by_range.setdefault(key, (name, weight.size))
    return dict(by_range.values())


def _shared_workspace(entries: Sequence[_Entry]) -> int:
    """Return the largest workspace, and the state that language models keep between their turns."""
    largest = kept = 0
    for _, model, _ in entries:
        size, sized = part_bytes(model.mem_usage, "workspace") or 0, described_cache(model)
        state = 0
        if sized and sized.cache.workspace_peaks:
            state = min(sized.cache.state_bytes or 0, size)
        largest, kept = max(largest, size - state), kept + state
    return largest + kept


def _shared_inout(entries: Sequence[_Entry], globs: Sequence[str]) -> int:
    """Return the known bytes of IO, with one buffer for each sharing tag and each matched name."""
    shared = [_shared_tensors(entry.model, globs) for entry in entries]
    tags = {t.name: t.sharing_tag for tensors in shared for t in tensors if t.sharing_tag}

    def buffer(tensor: Tensor) -> tuple[Hashable, int]:
        tag = tensor.sharing_tag or tags.get(tensor.name)
        key = ("tag", tag) if tag else ("name", _matched_name(tensor, globs))
        return key, _buffer_bytes(tensor) or 0

    return _count_buffers_once(
        _Usage(entry.model.mem_usage.inout or 0, [buffer(tensor) for tensor in tensors])
        for entry, tensors in zip(entries, shared, strict=True)
    )


def _shared_tensors(model: Model, globs: Sequence[str]) -> list[Tensor]:
    """Return the inputs and outputs that have a sharing tag, or a name that a glob matches."""
    by_name = {tensor.name: tensor for tensor in model.outputs + model.inputs}
    return [t for t in by_name.values() if t.sharing_tag or _matched_name(t, globs)]


def _matched_name(tensor: Tensor, globs: Sequence[str]) -> str | None:
    """Return the alias or the name that a glob matches. Signatures give a buffer the same alias."""
    for name in (tensor.alias, tensor.name):
        if name and any(name == glob or fnmatchcase(name, glob) for glob in globs):
            return name
    return None


def _buffer_bytes(tensor: Tensor) -> int | None:
    return allocated_bytes(tensor) or dense_bytes(tensor.dtype, tensor.shape)


def _count_buffers_once(usages: Iterable[_Usage]) -> int:
    """Add up the models' bytes, counting each buffer once. No model adds more than its figure."""
    counted: dict[Hashable, int] = {}
    total = 0
    # The largest comes first, so that a small figure never stands in for a large one.
    for usage in sorted(usages, key=lambda usage: -usage.size):
        added = max(usage.size - sum(size for _, size in usage.buffers), 0)
        for key, size in usage.buffers:
            added += max(size - counted.get(key, 0), 0)
            counted[key] = max(size, counted.get(key, 0))
        total += min(added, usage.size)
    return total


def _problems(
    devices: Sequence[DeviceFit], entries: Iterable[_Entry], options: FitOptions
) -> Iterator[str]:
    """Yield a message for each device that is over the limit, and then for each missing fact."""
    for device in devices:
        if (limit := options.limit) is not None and device.fits is False:
            needed = (device.shared if options.shared else device.unshared).at_least
            bound = "at least " if device.headroom is None else ""
            excess = f"{format_size(needed - limit)} over the limit of {format_size(limit)}"
            yield f"device {device.device} needs {bound}{format_size(needed)}, {excess}"
    is_undecided = options.limit is not None and any(device.fits is None for device in devices)
    for entry in entries:
        store, model, label = entry
        if is_undecided and _bounded_bytes(entry, options):
            yield f"only an upper bound is known for the KV cache of {label}"
        if parts := _unknown_parts(model.mem_usage, options):
            flag = flag_that_infers(store, model)
            if (sized := described_cache(model)) and sized.tokens is None:
                flag = f"{CONTEXT_FLAG} N"
            elif sized and not {"weights", "inout"} & set(parts):
                flag = "--parts weights,inout"
            advice = f"use {flag}, or state it in a spec" if flag else "state it in a spec"
            yield f"the memory of {label} is unknown ({', '.join(parts)}); {advice}"
        if _device_of(model) is None:
            yield f"{label} is built for several devices, but its own is unknown; set `device`"


def _assumptions(by_device: dict[int | None, list[_Entry]], options: FitOptions) -> Iterator[str]:
    """Yield, in words, everything that the figures rest on and that a reader might not expect."""
    entries = [entry for on_device in by_device.values() for entry in on_device]
    if unstated := [entry.label for entry in by_device.get(0, ()) if entry.model.device is None]:
        yield f"device 0 is assumed for {join_names(unstated)}"
    yield from _figure_assumptions(entries, options.parts)
    if any(len(on_device) > 1 for on_device in by_device.values()):
        if "weights" in options.parts and options.same_weights:
            yield "shared: a device's models have the same weights, so the largest count"
        elif "weights" in options.parts:
            yield "shared: weights count once where their digests are equal"
        if "workspace" in options.parts:
            yield "shared: a device's models run in turn, so the largest workspace counts"
    if "inout" in options.parts:
        yield from _tensor_assumptions(entries, options.shared_io)
    if len(by_device) > 1:
        yield "nothing is shared between devices"


def _figure_assumptions(entries: Sequence[_Entry], parts: Sequence[str]) -> Iterator[str]:
    if parts != PARTS:
        yield f"only these parts count: {', '.join(parts)}"
    for part in parts:
        if labels := [e.label for e in entries if e.model.mem_usage.basis[part] == "estimated"]:
            yield f"the {part} figure is estimated for {join_names(labels)}"
    for _, model, label in entries:
        if shapes := inferred_shapes(model):
            yield f"the figures of {label} are inferred for {list_shapes(shapes)}"
        elif caveat := shape_caveat(model):
            yield f"{label}: {caveat}"
        if (sized := described_cache(model)) and {"inout", "workspace"} & set(parts):
            yield f"{label}: {sized.caveat()}"
        total, known = declared_total(model.mem_usage), model.mem_usage.at_least
        if total is not None:
            choice = "the total counts" if total >= known and parts == PARTS else "those count"
            yield f"{label} states a total of {total} bytes, and parts of {known}: {choice}"


def _tensor_assumptions(entries: Sequence[_Entry], globs: Sequence[str]) -> Iterator[str]:
    tensors = [tensor for entry in entries for tensor in _shared_tensors(entry.model, globs)]
    if tags := sorted({repr(tensor.sharing_tag) for tensor in tensors if tensor.sharing_tag}):
        yield f"shared: tensors of one tag are one buffer on a device ({join_names(tags)})"
    for glob in globs:
        if any(_matched_name(tensor, [glob]) for tensor in tensors):
            yield f"shared: tensors of one name that matches {glob!r} are one buffer on a device"
        else:
            yield f"no input or output matches {glob!r}"
    if names := sorted({repr(tensor.name) for tensor in tensors if _buffer_bytes(tensor) is None}):
        yield f"tensors of unknown size are not shared ({join_names(names)})"
