"""A release policy: `schema/policy.schema.json`, and the checks that a schema cannot make."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from modelfmt.errors import (
    SpecError,
    UsageError,
    at_json_path,
    closest_match,
    in_file,
    json_step,
    unknown_name,
)
from modelfmt.gates.fit import counting
from modelfmt.gates.opening import chips
from modelfmt.loading.store import WeightTable
from modelfmt.model import dtypes
from modelfmt.model.build_options import as_json
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensors
from modelfmt.model.values import freeze, thaw
from modelfmt.report.schemas import conform
from modelfmt.vendors import registry
from modelfmt.wire.text import read_json
from modelfmt.wording import parse_size, shorten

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


_BOUNDS = {
    "min": (operator.ge, "at least"),
    "max": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_SWITCHES = {"true": True, "on": True, "yes": True, "1": True}
_SWITCHES |= {"false": False, "off": False, "no": False, "0": False}
_IN_ANY_CASE = ("dtype", "format", "runtime_format", "mem_type")
_SURELY_A_SLIP = 0.9
_SHOWN_CHARS = 60


def breaches(
    rules: Mapping[str, Any], model: Model, weights: WeightTable
) -> Iterator[tuple[str, str]]:
    """Each rule that the model breaks, by its key, with the reason."""
    judges: dict[str, Callable[[Any], Iterator[str]]] = {
        "targets": lambda allowed: _target(allowed, model.info.get("target")),
        "compiler_version": lambda bounds: _version(bounds, model.info.get("version")),
        "input": lambda required: _tensors("input", required, model.inputs),
        "output": lambda required: _tensors("output", required, model.outputs),
        "required_options": lambda required: _required_options(required, model),
        "forbidden_options": lambda forbidden: _forbidden_options(forbidden, model),
        "quantized": lambda wanted: _quantized(wanted, is_quantized(model, weights)),
    }
    for key, judge in judges.items():
        if key in rules:
            yield from ((key, reason) for reason in judge(rules[key]))


def _target(allowed: str | Sequence[str], target: object) -> Iterator[str]:
    names = [allowed] if isinstance(allowed, str) else allowed
    expected = " or ".join(names)
    if target is None:
        yield f"the file does not state its target; expected {expected}"
    elif chips(target).isdisjoint(chips(",".join(names))):
        yield f"the target is {target}; expected {expected}"


def _version(bounds: Mapping[str, str], stated: object) -> Iterator[str]:
    version = parse_version(str(stated))
    if stated is None:
        yield "the file does not state its compiler's version"
    elif version is None:
        yield f"the version {_shown(stated)} is not a number such as 1.4.0"
    else:
        for key, bound in bounds.items():
            holds, words = _BOUNDS[key]
            if not holds(version, parse_version(bound) or ()):
                yield f"the version is {stated}; expected {words} {bound}"


def _tensors(side: str, required: Sequence[Mapping[str, Any]], tensors: Tensors) -> Iterator[str]:
    for entry in required:
        name = entry["name"]
        if not tensors:
            yield f"the file does not state its {side}s; expected {name!r}"
        elif name not in tensors:
            yield str(unknown_name(side, name, (tensor.name for tensor in tensors)))
        else:
            for key, wanted in entry.items():
                found = getattr(tensors[name], key)
                if key == "name" or wanted is None or _matches(key, wanted, found):
                    continue
                state = "is not stated" if found is None else f"is {_shown(found)}"
                yield f"the {key} of {name!r} {state}; expected {_shown(wanted)}"


def _matches(key: str, wanted: Any, found: Any) -> bool:
    if key in _IN_ANY_CASE and found is not None:
        return bool(wanted.casefold() == found.casefold())
    if isinstance(found, tuple) and len(wanted) == len(found):
        return all(w in (None, f) for w, f in zip(wanted, found, strict=True))
    return bool(wanted == found)


def _required_options(required: Mapping[str, Any], model: Model) -> Iterator[str]:
    values = _leaves(required)
    options = _options(model, values)
    for key, wanted in values.items():
        if options is None:
            yield _without_options(model, key)
        elif key not in options:
            yield f"the build options do not state {key}; expected {_shown(wanted)}"
        elif not _same(wanted, options[key]):
            yield f"{key} is {_shown(options[key])}; expected {_shown(wanted)}"


def _forbidden_options(forbidden: Mapping[str, Any] | Sequence[str], model: Model) -> Iterator[str]:
    """A list forbids options to be on; a map forbids values. True and 1 are one to a compiler."""
    values = _leaves(forbidden) if isinstance(forbidden, Mapping) else {}
    options = _options(model, values or forbidden)
    for key in values or forbidden:
        if options is None:
            yield _without_options(model, key)
        elif key in options:
            found = _switch(options[key])
            if found == _switch(values[key]) if values else found:
                yield f"built with {key} = {_shown(options[key])}, which is forbidden"


def near_misses(rules: Mapping[str, Any], model: Model) -> Iterator[str]:
    """A forbidden option that is misspelt would never be found, and pass for ever."""
    forbidden = rules.get("forbidden_options", ())
    keys = _leaves(forbidden) if isinstance(forbidden, Mapping) else forbidden
    options = _options(model, keys) or {}
    for key in keys:
        if key not in options and (meant := closest_match(key, options, cutoff=_SURELY_A_SLIP)):
            yield f"the policy forbids {key!r}, which is no build option; did you mean {meant!r}?"


def _options(model: Model, keys: Collection[str]) -> dict[str, Any] | None:
    """The options by their dotted keys, but for those far too long to be meant by one of `keys`."""
    if not keys or model.build_options is None:
        return None
    return dict(_walk(as_json(model.build_options), max_chars=2 * max(map(len, keys))))


def _leaves(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _walk(options) if not (value and isinstance(value, dict))}


def _walk(
    options: Mapping[str, Any], prefix: str = "", max_chars: float = math.inf
) -> Iterator[tuple[str, Any]]:
    """Every option at every depth, by its keys joined with dots."""
    for key, value in options.items():
        if len(prefix) + len(key) <= max_chars:
            yield prefix + key, value
            if isinstance(value, Mapping):
                yield from _walk(value, f"{prefix}{key}.", max_chars)


def _without_options(model: Model, key: str) -> str:
    if "build_option" in model.info:
        return f"the build options are no Python literal, so {key} is unknown"
    return f"the file does not state its build options, so {key} is unknown"


def _same(wanted: Any, found: Any) -> bool:
    """JSON does not tell 2 from 2.0, but it does tell 1 from true."""
    return bool(wanted == found) and isinstance(wanted, bool) == isinstance(found, bool)


def _switch(value: Any) -> Any:
    return _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def _quantized(wanted: bool, found: bool | None) -> Iterator[str]:
    if found is None:
        yield "the file gives no scales and not every weight's type, so it cannot tell"
    elif found != wanted:
        yield "the model is quantized" if found else "the model is not quantized"


def _shown(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), _SHOWN_CHARS)


_INDICES_AND_MASKS = ("INT32", "INT64", "BOOL", "STRING")


def is_quantized(model: Model, weights: WeightTable) -> bool | None:
    """True where any tensor is; False only where every weight is seen not to be; else None."""
    quantized_dtypes = (quant.dtype for quant in model.quant_info.values())
    if model.calibration or not all(map(dtypes.is_wide_float, quantized_dtypes)):
        return True
    types = {weight.tensor.dtype for weight in weights.values()}
    format_ = registry.traits(model.info.get("format"))
    if format_.weights_only:  # with no graph to say so, even INT32 may be packed 4-bit values
        return False if types and all(map(dtypes.is_wide_float, types)) else None
    # A compiled program may compute in integers behind float inputs and outputs.
    size = model.mem_usage.weights
    shows_all = format_.lists_all_weights and size is not None and (bool(types) or size == 0)
    if not shows_all or "delegates" in model.info or model.vendor_quant_info:
        return None
    return False if all(dtypes.is_wide_float(t) or t in _INDICES_AND_MASKS for t in types) else None


# Whatever follows dotted numbers names a build. A lone number must stand alone, since a commit's
# hash or a date may start with one.
_VERSION = re.compile(
    r"\s*v?\.?(\d{1,18}(?:\.\d{1,18})++(?!\d)|\d{1,18}(?=\s|$))", re.ASCII | re.IGNORECASE
)


def parse_version(text: str) -> tuple[int, ...] | None:
    """`v1.4.0` and `1.4 (c949ad8)` are both (1, 4). None where `text` starts with no version."""
    match = _VERSION.match(text)
    if not match:
        return None
    numbers = [int(number) for number in match[1].split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)
