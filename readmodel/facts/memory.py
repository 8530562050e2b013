"""Memory as parts of a bar, for one model or for all that share a device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from modelfmt.model.memory import PARTS, MemUsage, beyond_parts, declared_total, part_bytes
from modelfmt.model.model import Model
from modelfmt.wording import format_size, pluralize
from readmodel.facts.wording import UNKNOWN

NOT_ITEMIZED = "other"
UNSHARED = "Sums count nothing as shared; `modelfmt fit` counts what models share once."


class Amount(NamedTuple):
    size: int
    """The bytes that are known."""
    is_complete: bool = True
    is_estimate: bool = False

    @property
    def is_known(self) -> bool:
        return self.is_complete or self.size > 0

    @property
    def figure(self) -> str:
        if not self.is_known:
            return UNKNOWN
        return f"{'' if self.is_complete else 'at least '}{format_size(self.size)}"

    def for_each(self, models: int) -> str:
        return f"{self} each" if models > 1 and self.is_known else str(self)

    def __str__(self) -> str:
        return self.figure + (" (estimated)" if self.is_estimate else "")


class Breakdown(NamedTuple):
    total: Amount
    parts: dict[str, Amount]
    """Each of `PARTS`, and what a declared total holds beyond them."""

    @property
    def extent(self) -> int:
        """The length of its bar: a declared total may be less than the parts."""
        return sum(part.size for part in self.parts.values())


def breakdown(usages: Sequence[MemUsage]) -> Breakdown:
    parts = {part: _sum(_part(usage, part) for usage in usages) for part in PARTS}
    if rest := sum(map(beyond_parts, usages)):
        parts[NOT_ITEMIZED] = Amount(rest)
    return Breakdown(_sum(map(_total, usages)), parts)


def how_known(usage: MemUsage, part: str) -> str:
    if part == NOT_ITEMIZED:
        return "the rest of the stated total"
    if usage.basis[part] == "unknown":
        return ""
    areas = len(usage.workspace or ()) if part == "workspace" else 0
    return usage.basis[part] + (f", in {areas:,} areas" if areas > 1 else "")


def by_device(models: Sequence[Model]) -> list[tuple[str, str, Breakdown]]:
    """Each device's name, how many models it holds, and their memory; none if no model has one."""
    usages = defaultdict(list)
    for model in sorted(models, key=lambda model: (model.device is None, model.device)):
        label = "no device stated" if model.device is None else f"device {model.device}"
        usages[label].append(model.mem_usage)
    if all(model.device is None for model in models):
        return []
    return [
        (label, pluralize(len(held), "model"), breakdown(held)) for label, held in usages.items()
    ]


def _part(usage: MemUsage, part: str) -> Amount:
    size = part_bytes(usage, part)
    return Amount(size or 0, size is not None, usage.basis[part] == "estimated")


def _total(usage: MemUsage) -> Amount:
    declared = declared_total(usage)
    return _sum(_part(usage, part) for part in PARTS) if declared is None else Amount(declared)


def _sum(amounts: Iterable[Amount]) -> Amount:
    sizes, complete, estimates = zip(*amounts, strict=True)
    return Amount(sum(sizes), all(complete), any(estimates))
