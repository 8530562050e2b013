"""`modelfmt.check`: may these files be released?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelfmt.errors import ModelError, UsageError, describe_error, in_file, unknown_name
from modelfmt.gates.fit import Counting, counting, fit_stores
from modelfmt.gates.opening import locations, models_of
from modelfmt.gates.policy import PolicyLike, breaches, load_policy, near_misses
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import CheckedDigest, Progress, Store, Verification
from modelfmt.wire.locations import Location, display_name
from modelfmt.wording import parse_size


class Failure(NamedTuple):
    model: str | None
    """None for a rule on the file as a whole."""
    rule: str
    """Its key in a policy."""
    message: str


@dataclass(frozen=True, kw_only=True)
class FileCheck:
    file: str
    checked: str
    """How far its integrity was: `every byte`, the `structure`, or `nothing`."""
    digests: Sequence[CheckedDigest] = ()
    """Those that a vendor's file states, which were checked as well as its structure."""
    summary: str | None = None
    """What was checked of its integrity, in words."""
    problems: Sequence[str] = ()
    """Damage, or why it could not be read."""
    failures: Sequence[Failure] = ()
    warnings: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return not (self.problems or self.failures)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "ok": self.ok,
            "checked": self.checked,
            "digests": [digest._asdict() for digest in self.digests],
            "summary": self.summary,
            "problems": list(self.problems),
            "failures": [failure._asdict() for failure in self.failures],
            "warnings": list(self.warnings),
        }


@dataclass(frozen=True, kw_only=True)
class Check:
    files: Sequence[FileCheck]

    @property
    def ok(self) -> bool:
        return all(self.files)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "files": [file.to_json() for file in self.files]}


class _Demands(NamedTuple):
    """A policy and the flags that add to it."""

    of_all: Sequence[Mapping[str, Any]]
    by_model: Mapping[str, Mapping[str, Any]]
    limit: int | None
    how: Counting


def check(
    files: Location | Iterable[Location],
    *,
    policy: PolicyLike | None = None,
    target: str | Iterable[str] | None = None,
    max_memory: int | str | None = None,
    progress: Progress | None = None,
) -> Check:
    """Check each file's integrity, and hold each of its models against a policy.

    `target` and `max_memory` must hold as well as the policy. A file that is damaged or cannot be
    read is listed in the result; a policy that is not valid raises.
    """
    document = {} if policy is None else load_policy(policy)
    of_all = [document]
    if target is not None:
        targets = [target] if isinstance(target, str) else list(target)
        if not (targets and all(map(str.strip, targets))):  # as from a variable that is not set
            raise UsageError("the target is empty")
        of_all.append({"targets": targets})
    limits = [
        parse_size(size) for size in (document.get("max_memory"), max_memory) if size is not None
    ]
    how = document.get("fit") or counting()
    demands = _Demands(of_all, document.get("models", {}), min(limits, default=None), how)
    return Check(files=tuple(_check_file(file, demands, progress) for file in locations(files)))


def _check_file(location: Location, demands: _Demands, progress: Progress | None) -> FileCheck:
    name = display_name(location)
    verification = Verification(file=name, format=None, checked="nothing")
    problems: list[str] = []
    failures: list[Failure] = []
    warnings: list[str] = []
    try:
        with open_store(location) as store, in_file(name):
            verification = store.verify(progress)
            problems += verification.problems
            warnings += verification.warnings
            for finding in _apply(demands, store):
                if isinstance(finding, Failure):
                    failures.append(finding)
                else:
                    warnings.append(finding)
    except (ModelError, OSError) as error:
        problems = problems or [
            describe_error(error, known_file=name)
        ]  # known damage is met again by the rules
    return FileCheck(
        file=name,
        checked=verification.checked,
        digests=verification.digests,
        summary=verification.summary,
        problems=tuple(problems),
        failures=tuple(dict.fromkeys(failures)),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _apply(demands: _Demands, store: Store) -> Iterator[Failure | str]:
    """Every failure, and the warnings as text."""
    for name in demands.by_model:
        if name not in store.names:
            yield Failure(name, "models", str(unknown_name("model", name, store.names)))
    for model in models_of(store):
        for rules in (*demands.of_all, demands.by_model.get(model.name, {})):
            for rule, message in breaches(rules, model, store.weights(model.name)):
                yield Failure(model.name, rule, message)
            yield from near_misses(rules, model)
    if demands.limit is not None:
        for problem in fit_stores([store], demands.limit, demands.how).problems:
            yield Failure(None, "max_memory", problem)
