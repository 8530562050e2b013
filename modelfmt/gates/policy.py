"""A release policy: `schema/policy.schema.json`, and the checks that a schema cannot make."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from modelfmt.errors import SpecError, UsageError, at_json_path, in_file, json_step
from modelfmt.gates.counting import counting
from modelfmt.gates.versions import parse_version
from modelfmt.model.values import freeze, thaw
from modelfmt.report.schemas import conform
from modelfmt.wire.text import read_json
from modelfmt.wording import parse_size

PolicyLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


def load_policy(policy: PolicyLike) -> dict[str, Any]:
    """From a path or a mapping. `max_memory` comes back in bytes, and `fit` as a `Counting`."""
    with in_file(None if isinstance(policy, Mapping) else os.fspath(policy)):
        given = policy if isinstance(policy, Mapping) else read_json(policy)
        document: dict[str, Any] = thaw(freeze(given))
        conform(document, "policy")
        if (size := document.get("max_memory")) is not None:
            with _at("max_memory"):
                document["max_memory"] = parse_size(size if isinstance(size, str) else int(size))
        with _at("fit.parts"):
            document["fit"] = counting(**document.get("fit", {}))
        _check_versions(document)
        for name, rules in document.get("models", {}).items():
            with at_json_path("models"), at_json_path(json_step(name)):
                _check_versions(rules)
    return document


@contextmanager
def _at(path: str) -> Iterator[None]:
    """What would be a wrong flag is here a fault of the policy."""
    try:
        yield
    except UsageError as error:
        raise SpecError(path, str(error)) from error


def _check_versions(rules: Mapping[str, Any]) -> None:
    for bound, text in rules.get("compiler_version", {}).items():
        if parse_version(text) is None or "*" in text or text.lower().endswith(".x"):
            problem = f"expected a version such as '1.4.0', found {text!r}"
            raise SpecError(f"compiler_version.{bound}", problem)
