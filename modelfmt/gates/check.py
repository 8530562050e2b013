"""`modelfmt.check`: verify files, and hold their models against a release policy."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from modelfmt.container.keys import Keys, trusted_keys
from modelfmt.errors import ModelError, describe_error, in_file
from modelfmt.gates.policy import Failure, Policy, PolicyLike
from modelfmt.gates.verify import locations
from modelfmt.loading.collection import Entry, expand
from modelfmt.loading.detection import open_store
from modelfmt.loading.revision import Reviser
from modelfmt.loading.store import CheckedDigest, Progress, Verification
from modelfmt.model.values import result_to_json
from modelfmt.wire.locations import Location, display_name


def check(
    files: Location | Iterable[Location],
    *,
    policy: PolicyLike | None = None,
    target: str | Iterable[str] | None = None,
    max_memory: int | str | None = None,
    key: Keys | None = None,
    progress: Progress | None = None,
) -> Check:
    """Verify each file, and hold each of its models against a policy.

    A rule on something that a file does not state fails. `target` and `max_memory` must hold as
    well as the policy.

    Args:
        files: A path, a URL or a file's bytes, or several of those. Each is judged by itself. A
            folder that is not one model stands for all the models in and below it.
        policy: The path of a JSON file, or a mapping, with the keys of `policy.schema.json`.
        target: The chip that the models must be built for, or several of which any will do.
        max_memory: The most that one file's models may need on a device, as `fit` counts it. It is
            a number of bytes, or a size such as `"512MB"` or `"2GiB"`.
        key: A public key, or several, of which one must have signed each file. Each is the path of
            a PEM file, or the PEM itself.
        progress: Called with the bytes of a file that are checked so far, and its bytes in all.

    Returns:
        The findings for every file. A file that is damaged, cannot be read or lacks its signature
        is listed there, and does not raise.

    Raises:
        ModelError: The policy or a key is not valid. A `SpecError` gives the JSON path of the
            wrong value.
        OSError: The policy's file or a key's cannot be read.
        ValueError: `files`, `target` or `key` is empty, or `max_memory` is not a size.
    """
    entries, rules = expand(locations(files)), Policy(policy, target, max_memory)
    return check_files(entries, rules, trusted_keys(key), progress)


def check_files(
    entries: Iterable[Entry],
    policy: Policy,
    keys: Collection[bytes] | None,
    progress: Progress | None,
    revise: Reviser | None = None,
) -> Check:
    """Do the work of `check`, and judge each file's models as `revise` describes them."""
    checks = (_check_file(entry, policy, keys, progress, revise) for entry in entries)
    return Check(files=tuple(checks))


@dataclass(frozen=True, kw_only=True)
class Check:
    """The result of `check`. It is true if every file passed.

    Attributes:
        files: The findings for each file, in the order in which the files were given.
    """

    files: Sequence[FileCheck]

    @property
    def ok(self) -> bool:
        """Whether every file passed."""
        return all(self.files)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt check --json` prints."""
        return result_to_json(self, "ok")


@dataclass(frozen=True, kw_only=True)
class FileCheck:
    """What `check` found in one file. It is true if the file passed.

    Attributes:
        file: The path or URL, without credentials.
        checked: How much was verified: `every byte`, the `structure`, or `nothing`.
        digests: The digests that a vendor's file states, which were checked too.
        summary: What was verified, in words, or None if that could not be completed.
        problems: One message for each piece of damage, or the reason why the file is unreadable.
        failures: The rules that it breaks.
        warnings: What deserves a look, such as a forbidden option that seems to be misspelt.
    """

    file: str
    checked: str
    digests: Sequence[CheckedDigest] = ()
    summary: str | None = None
    problems: Sequence[str] = ()
    failures: Sequence[Failure] = ()
    warnings: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether there are neither problems nor failures."""
        return not (self.problems or self.failures)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """Return this file's entry in what `modelfmt check --json` prints."""
        return result_to_json(self, "file", "ok")


def _check_file(
    entry: Entry,
    policy: Policy,
    keys: Collection[bytes] | None,
    progress: Progress | None,
    revise: Reviser | None,
) -> FileCheck:
    name = display_name(entry.location)
    verification = Verification(file=name, format=None, checked="nothing")
    findings: list[Failure | str] = []
    errors = []
    try:
        with ExitStack() as cleanup, in_file(name):
            store = cleanup.enter_context(open_store(entry.require(), keys=keys))
            verification = store.verify(progress)
            if revise and not verification.problems:
                store = cleanup.enter_context(revise(store))
            findings.extend(policy.apply(store))  # what is found before an error is kept
    except (ModelError, OSError) as error:
        errors.append(describe_error(error, known_file=name))
    unique = dict.fromkeys([*verification.warnings, *findings])
    return FileCheck(
        file=name,
        checked=verification.checked,
        digests=verification.digests,
        summary=verification.summary,
        problems=tuple(verification.problems or errors),  # a rule may trip over the same damage
        failures=tuple(finding for finding in unique if isinstance(finding, Failure)),
        warnings=tuple(finding for finding in unique if isinstance(finding, str)),
    )
