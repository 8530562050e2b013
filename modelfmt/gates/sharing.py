"""What one part of memory comes to when the models on a device share all that they can."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from modelfmt.loading.store import Store
from modelfmt.model.memory import part_bytes
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor, allocated_bytes, dense_bytes


class Resident(NamedTuple):
    """A model that is to be loaded."""

    store: Store
    model: Model
    label: str
    """Its name in messages."""


class _Claim(NamedTuple):
    """A model's figure for one part, and the buffers within it that others may hold too."""

    figure: int
    buffers: Sequence[tuple[Hashable, int]]


def largest(residents: Iterable[Resident], part: str) -> int:
    return max((part_bytes(r.model.mem_usage, part) or 0 for r in residents), default=0)


def weights_once(residents: Sequence[Resident]) -> int:
    """The known weights, with those of equal digest in several models counted once."""
    holders = [r for r in residents if r.model.mem_usage.weights]
    sizes = [_weight_sizes(resident) for resident in holders]
    models_by_size = Counter(size for by_name in sizes for size in set(by_name.values()))
    claims = []
    for (store, model, _), by_name in zip(holders, sizes, strict=True):
        table, buffers = store.weights(model.name), []
        copies: Counter[bytes] = Counter()
        for name, size in by_name.items():
            # A weight whose size no other model has need not be read.
            if models_by_size[size] > 1 and (digest := table.digest(name)):
                copies[digest] += 1  # a model that holds two copies needs both
                buffers.append(((digest, copies[digest]), size))
        claims.append(_Claim(model.mem_usage.weights or 0, buffers))
    return _once(claims)


def inout_once(residents: Sequence[Resident], globs: Sequence[str]) -> int:
    """The known IO, with one buffer for each sharing tag, and for each name that a glob matches."""
    shared = [shared_tensors(resident.model, globs) for resident in residents]
    tags = {t.name: t.sharing_tag for tensors in shared for t in tensors if t.sharing_tag}

    def buffer(tensor: Tensor) -> tuple[Hashable, int]:
        tag = tensor.sharing_tag or tags.get(tensor.name)
        key = ("tag", tag) if tag else ("name", matched_name(tensor, globs))
        return key, buffer_bytes(tensor) or 0

    return _once(
        _Claim(resident.model.mem_usage.inout or 0, [buffer(tensor) for tensor in tensors])
        for resident, tensors in zip(residents, shared, strict=True)
    )


def shared_tensors(model: Model, globs: Sequence[str]) -> list[Tensor]:
    tensors = {tensor.name: tensor for tensor in model.outputs + model.inputs}
    return [t for t in tensors.values() if t.sharing_tag or matched_name(t, globs)]


def matched_name(tensor: Tensor, globs: Sequence[str]) -> str | None:
    """The alias or name that a glob matches. Signatures give one buffer the same alias."""
    names = (name for name in (tensor.alias, tensor.name) if name)
    return next((n for n in names if any(n == g or fnmatchcase(n, g) for g in globs)), None)


def buffer_bytes(tensor: Tensor) -> int | None:
    return allocated_bytes(tensor) or dense_bytes(tensor.dtype, tensor.shape)


def _weight_sizes(resident: Resident) -> dict[str, int]:
    """By name. Two names for the same bytes of a file are one weight."""
    by_place: dict[Hashable, tuple[str, int]] = {}
    for name, weight in resident.store.weights(resident.model.name).items():
        place = (weight.file, weight.offset, weight.size) if weight.file else name
        by_place.setdefault(place, (name, weight.size))
    return dict(by_place.values())


def _once(claims: Iterable[_Claim]) -> int:
    """Each model adds what is not yet held: never less than nothing, nor more than its figure."""
    held: dict[Hashable, int] = {}
    total = 0
    # The largest first, so that a small figure never stands in for a large one.
    for figure, buffers in sorted(claims, key=lambda claim: -claim.figure):
        added = max(figure - sum(size for _, size in buffers), 0)
        for key, size in buffers:
            added += max(size - held.get(key, 0), 0)
            held[key] = max(size, held.get(key, 0))
        total += min(added, figure)
    return total
