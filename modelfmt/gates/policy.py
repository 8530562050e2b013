"""A release policy, and the rules that it can hold a model to.

`schema/policy.schema.json` defines a policy's keys. A rule is a function that takes the value of
its key, a model and the model's open file, and yields a message for each thing that is wrong. If
the file does not state what the rule is about, that is wrong too. To add a rule, write its
function, give it a row in `RULES` at the end of this module, and define its key in the schema.
"""

from __future__ import annotations

import json
import math
import operator
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from modelfmt import errors
from modelfmt.errors import SpecError, UsageError, at_json_path, unknown_name
from modelfmt.gates.fit import FitOptions, correct_memory, fit_stores
from modelfmt.gates.verify import chips, flag_that_infers, shape_caveat, with_build_info
from modelfmt.loading.store import CONTAINER, REPORT, Store
from modelfmt.model.build_options import as_json
from modelfmt.model.computation import (
    CPU,
    NPU,
    Operator,
    count_nodes,
    list_operators,
    qualified_name,
    uncounted_operators,
)
from modelfmt.model.dtypes import is_wide_float, kind
from modelfmt.model.kv_cache import CONTEXT_FLAG, SizedCache, described_cache
from modelfmt.model.model import PARTIAL_OPTIONS, Model
from modelfmt.model.values import freeze, python_literal, thaw
from modelfmt.report.schemas import conform
from modelfmt.vendors import registry
from modelfmt.wire.text import read_json
from modelfmt.wording import parse_size, pluralize, shorten

_DEFAULT_DOMAIN = "ai.onnx"  # ONNX's name for its own operators, whose rows have no domain.

PolicyLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

# Whatever follows dotted numbers names a build. A single number must stand alone, since a commit's
# hash or a date may start with one.
_VERSION = re.compile(
    r"\s*v?\.?(\d{1,18}(?:\.\d{1,18})++(?!\d)|\d{1,18}(?=\s|$))", re.ASCII | re.IGNORECASE
)
_VERSION_BOUNDS = {
    "min": (operator.ge, "at least"),
    "max": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_BOOLEAN_WORDS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_CASELESS_TENSOR_KEYS = ("dtype", "format", "runtime_format", "mem_type")
_INDEX_AND_MASK_DTYPES = {"INT32", "INT64", "BOOL", "STRING"}  # a float model has these too
_MISSPELLING_SIMILARITY = 0.9
_MAX_SHOWN_CHARS = 60


class Failure(NamedTuple):
    """A rule of a policy that a file breaks.

    Attributes:
        model: The name of the model, or None for a rule on the file as a whole.
        rule: The rule's key in a policy, such as `targets`.
        message: What was found, and what was expected.
    """

    model: str | None
    rule: str
    message: str


class Policy:
    """A valid policy, together with the `target` and `max_memory` that `check` adds to it."""

    def __init__(
        self,
        policy: PolicyLike | None,
        target: str | Iterable[str] | None,
        max_memory: int | str | None,
    ) -> None:
        document = {} if policy is None else _load(policy)
        self._rules_for_all = [document]
        self._rules_by_model = document.get("models", {})
        if target is not None:
            targets = [target] if isinstance(target, str) else list(target)
            if not (targets and all(map(str.strip, targets))):  # as from a variable that is not set
                raise UsageError("the target is empty")
            self._rules_for_all.append({"targets": targets})
        limits = (size for size in (document.get("max_memory"), max_memory) if size is not None)
        self._fit_options = document.get("fit") or FitOptions()
        self._fit_options.limit = min(map(parse_size, limits), default=None)

    def apply(self, store: Store) -> Iterator[Failure | str]:
        """Yield every failure of an open file, and every warning as text."""
        for name in self._rules_by_model:
            if name not in store.names:
                yield Failure(name, "models", str(unknown_name("model", name, store.names)))
        for model in (with_build_info(store, store.model(name)) for name in store.names):
            for rules in (*self._rules_for_all, self._rules_by_model.get(model.name, {})):
                for key, rule in RULES.items():
                    messages = rule(rules[key], model, store) if key in rules else ()
                    yield from (Failure(model.name, key, message) for message in messages)
                yield from _misspelt_options(rules.get("forbidden_options", ()), model)
                yield from _misspelt_ops(rules.get("forbidden_ops", ()), model, store)
                judges_figures = "max_macs" in rules or self._fit_options.limit is not None
                if judges_figures and (caveat := shape_caveat(model)):
                    yield f"model {model.name!r}: {caveat}"
                sized = None if self._fit_options.limit is None else described_cache(model)
                if sized and _rests_on_assumptions(sized):
                    yield f"model {model.name!r}: {sized.caveat()}"
        if self._fit_options.limit is not None:
            corrected, warnings = correct_memory(store, may_download=True)
            yield from warnings
            for problem in fit_stores([corrected], self._fit_options).problems:
                yield Failure(None, "max_memory", problem)


def _load(policy: PolicyLike) -> dict[str, Any]:
    """Read and validate a policy. Convert its `max_memory` to bytes and its `fit` to options."""
    with errors.in_file(None if isinstance(policy, Mapping) else os.fspath(policy)):
        given = policy if isinstance(policy, Mapping) else read_json(policy)
        document: dict[str, Any] = thaw(freeze(given))  # a copy that holds only JSON's types
        conform(document, "policy")
        if (size := document.get("max_memory")) is not None:
            with _option_at("max_memory"):
                document["max_memory"] = parse_size(size if isinstance(size, str) else int(size))
        with _option_at("fit.parts"):
            document["fit"] = FitOptions(**document.get("fit", {}))
        _prepare_rules(document)
        for name, rules in document.get("models", {}).items():
            with at_json_path("models"), at_json_path(errors.json_step(name)):
                _prepare_rules(rules)
    return document


@contextmanager
def _option_at(path: str) -> Iterator[None]:
    """Turn a `UsageError` from within into a `SpecError` at this path of the policy."""
    try:
        yield
    except UsageError as error:
        raise SpecError(path, str(error)) from error


def _prepare_rules(rules: dict[str, Any]) -> None:
    """Check what the schema cannot, and turn the operators' names into plain lists."""
    for key in rules.keys() & {"allowed_ops", "forbidden_ops"}:
        # No name has a comma, so "IF, WHILE" can only mean two operators.
        entries = [rules[key]] if isinstance(rules[key], str) else rules[key]
        rules[key] = [name.strip() for entry in entries for name in entry.split(",")]
        if not all(rules[key]):
            raise SpecError(key, "expected the name of an operator, found an empty one")
    for bound, text in rules.get("compiler_version", {}).items():
        if _parse_version(text) is None or "*" in text or text.lower().endswith(".x"):
            problem = f"expected a version such as '1.4.0', found {text!r}"
            raise SpecError(f"compiler_version.{bound}", problem)


def _targets(allowed: str | Sequence[str], model: Model, store: Store) -> Iterator[str]:
    """The model must be built for one of the allowed chips."""
    names = [allowed] if isinstance(allowed, str) else allowed
    target, expected = model.info.get("target"), " or ".join(names)
    if target is None:
        yield f"the file does not state its target; expected {expected}"
    elif chips(target).isdisjoint(chips(",".join(names))):
        yield f"the target is {target}; expected {expected}"


def _compiler_version(bounds: Mapping[str, str], model: Model, store: Store) -> Iterator[str]:
    """The compiler's version must be within the bounds."""
    if (stated := model.info.get("version")) is None:
        yield "the file does not state its compiler's version"
    elif (version := _parse_version(str(stated))) is None:
        yield f"the version {_show(stated)} is not a number such as 1.4.0"
    else:
        for key, bound in bounds.items():
            compare, words = _VERSION_BOUNDS[key]
            if not compare(version, _parse_version(bound) or ()):
                yield f"the version is {stated}; expected {words} {bound}"


def _parse_version(text: str) -> tuple[int, ...] | None:
    """Return (1, 4) for `v1.4.0` or `1.4 (c949ad8)`, or None if the text starts with no version."""
    if not (match := _VERSION.match(text)):
        return None
    numbers = [int(number) for number in match[1].split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)


def _tensors(side: str, required: Sequence[Any], model: Model, store: Store) -> Iterator[str]:
    """The model must have these inputs or outputs, as `side` says, with the given fields."""
    tensors = model.inputs if side == "input" else model.outputs
    for entry in required:
        name = entry["name"]
        if not tensors:
            yield f"the file does not state its {side}s; expected {name!r}"
        elif name not in tensors:
            yield str(unknown_name(side, name, (tensor.name for tensor in tensors)))
        else:
            for key, wanted in entry.items():
                found = getattr(tensors[name], key)
                if key != "name" and not _field_matches(key, wanted, found):
                    state = "is not stated" if found is None else f"is {_show(found)}"
                    yield f"the {key} of {name!r} {state}; expected {_show(wanted)}"


def _field_matches(key: str, wanted: Any, found: Any) -> bool:
    """Compare one field of a tensor. A null in the policy allows anything, also in a list."""
    if wanted is None or found is None:
        return wanted is None
    if key in _CASELESS_TENSOR_KEYS:
        return bool(wanted.casefold() == found.casefold())
    if isinstance(found, tuple) and len(wanted) == len(found):
        return all(item in (None, actual) for item, actual in zip(wanted, found, strict=True))
    return bool(wanted == found)


def _required_options(required: Mapping[str, Any], model: Model, store: Store) -> Iterator[str]:
    """The model must be built with these options, at these values."""
    values = _leaves(required)
    options = _build_options(model, values)
    for key, wanted in values.items():
        if options is None:
            yield _options_unknown(model, key)
        elif key not in options:
            yield f"the build options do not state {key}; expected {_show(wanted)}"
        # JSON does not tell 2 from 2.0, but it does tell 1 from true.
        elif options[key] != wanted or isinstance(options[key], bool) != isinstance(wanted, bool):
            yield f"{key} is {_show(options[key])}; expected {_show(wanted)}"


def _forbidden_options(forbidden: Collection[str], model: Model, store: Store) -> Iterator[str]:
    """The options in a list must be off or absent. Those in a mapping must not have its values."""
    keys = _leaves(forbidden) if isinstance(forbidden, Mapping) else forbidden
    options = _build_options(model, keys)
    for key in keys:
        if options is None:
            yield _options_unknown(model, key)
        elif key in options:
            found = _meaning(options[key])
            is_forbidden = found == _meaning(keys[key]) if isinstance(keys, dict) else found
            if is_forbidden:
                yield f"built with {key} = {_show(options[key])}, which is forbidden"
        elif model.info.get(PARTIAL_OPTIONS):
            yield f"the file states only some of its build options, so {key} is unknown"


def _misspelt_options(forbidden: Collection[str], model: Model) -> Iterator[str]:
    """Yield a warning for each forbidden option that seems misspelt, since it would always pass."""
    keys = _leaves(forbidden) if isinstance(forbidden, Mapping) else forbidden
    options = _build_options(model, keys) or {}
    for key in (key for key in keys if key not in options):
        if meant := errors.closest_match(key, options, cutoff=_MISSPELLING_SIMILARITY):
            yield f"the policy forbids {key!r}, which is no build option; did you mean {meant!r}?"


def _build_options(model: Model, keys: Collection[str]) -> dict[str, Any] | None:
    """Return a model's build options by their dotted keys, or None if they are unknown.

    An option is left out if its key is far longer than any of `keys`, which bounds the work.
    """
    if not keys or model.build_options is None:
        return None
    return dict(_walk(as_json(model.build_options), max_chars=2 * max(map(len, keys))))


def _leaves(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that hold no further options, by their dotted keys."""
    return {key: value for key, value in _walk(options) if not (value and isinstance(value, dict))}


def _walk(
    options: Mapping[str, Any], prefix: str = "", max_chars: float = math.inf
) -> Iterator[tuple[str, Any]]:
    """Yield every option at every depth, with its keys joined by dots."""
    for key, value in options.items():
        if len(prefix) + len(key) <= max_chars:
            yield prefix + key, value
            if isinstance(value, Mapping):
                yield from _walk(value, f"{prefix}{key}.", max_chars)


def _options_unknown(model: Model, key: str) -> str:
    if "build_option" in model.info:
        return f"the build options are no Python literal, so {key} is unknown"
    return f"the file does not state its build options, so {key} is unknown"


def _meaning(value: Any) -> Any:
    """Return a value as a compiler reads it: the text "on" is true, and "2" is the number 2."""
    if not isinstance(value, str):
        return value
    number = python_literal(value)
    return number if isinstance(number, int | float) else _BOOLEAN_WORDS.get(value.lower(), value)


def _quantized(wanted: bool, model: Model, store: Store) -> Iterator[str]:
    """The model must be quantized, or must not be."""
    if (found := _is_quantized(model, store)) is None:
        yield "the file gives no scales and not every weight's type, so it cannot tell"
    elif found != wanted:
        yield "the model is quantized" if found else "the model is not quantized"


def _rests_on_assumptions(sized: SizedCache) -> bool:
    """Whether a KV cache's size is only an upper bound, or is for a context nobody asked for."""
    return bool(sized.tokens) and (sized.context_from != CONTEXT_FLAG or sized.cache.is_upper_bound)


def _is_quantized(model: Model, store: Store) -> bool | None:
    """Return True if any tensor is quantized, False if no weight can be, and otherwise None."""
    scaled_dtypes = (quant.dtype for quant in model.quant_info.values())
    if model.calibration or not all(map(is_wide_float, scaled_dtypes)):
        return True
    weight_dtypes = {weight.tensor.dtype for weight in store.weights(model.name).values()}
    if any(kind(dtype) == "block" for dtype in weight_dtypes):  # each block holds its own scales
        return True
    format_ = registry.by_name(model.info.get("format"))
    if format_.weights_only:  # with no graph to say otherwise, INT32 may hold packed 4-bit values
        return False if weight_dtypes and all(map(is_wide_float, weight_dtypes)) else None
    # A compiled program may compute in integers behind float inputs and outputs.
    size = model.mem_usage.weights
    shows_all = format_.lists_all_weights and size is not None and (weight_dtypes or size == 0)
    if not shows_all or "delegates" in model.info or model.vendor_quant_info:
        return None
    return False if all(map(is_wide_float, weight_dtypes - _INDEX_AND_MASK_DTYPES)) else None


def _allowed_ops(allowed: Sequence[str], model: Model, store: Store) -> Iterator[str]:
    """Each of the model's operators must match one of these names."""
    if (operators := store.computation(model.name).operators) is None:
        yield _not_stated("operators", model, store)
    elif others := [row for row in operators if not _matches_any(row, allowed)]:
        yield f"it has operators that are not allowed: {list_operators(others)}"


def _forbidden_ops(forbidden: Sequence[str], model: Model, store: Store) -> Iterator[str]:
    """None of the model's operators may match one of these names."""
    operators = store.computation(model.name).operators
    if operators is None and forbidden:
        yield _not_stated("operators", model, store)
    elif found := [row for row in operators or () if _matches_any(row, forbidden)]:
        yield f"it has operators that are forbidden: {list_operators(found)}"


def _misspelt_ops(forbidden: Sequence[str], model: Model, store: Store) -> Iterator[str]:
    """Yield a warning for each forbidden operator that seems misspelt, as for an option."""
    operators = (store.computation(model.name).operators or ()) if forbidden else ()
    passing = [qualified_name(row) for row in operators if not _matches_any(row, forbidden)]
    for name in forbidden:
        without_domain = _fold(name).rpartition(".")[2]
        meant = errors.closest_match(without_domain, passing, cutoff=_MISSPELLING_SIMILARITY)
        if meant and not any(_matches_any(row, [name]) for row in operators):
            yield f"the policy forbids {name!r}, which matches no operator; did you mean {meant!r}?"


def _matches_any(row: Operator, patterns: Iterable[str]) -> bool:
    """Return whether a name or a glob matches an operator, with or without its domain.

    The overload may be left out too, so `aten::add` matches `aten::add.out`.
    """
    without_overload = row.op.partition(".")[0] if "::" in row.op else row.op
    names = set(map(_fold, (row.op, qualified_name(row), without_overload)))
    globs = [*map(_fold, patterns)]
    if row.domain is None:
        globs = [glob.removeprefix(f"{_DEFAULT_DOMAIN}.") for glob in globs]
    return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)


def _fold(name: str) -> str:
    """Return an operator's name in one spelling. Tools put `::`, `:` or `.` after a domain."""
    return re.sub(":+", ".", unicodedata.normalize("NFKC", name).casefold()).strip(".")


def _max_cpu_ops(limit: int, model: Model, store: Store) -> Iterator[str]:
    """At most this many operators may run on the CPU, as any may that has no target."""
    if (operators := store.computation(model.name).operators) is None:
        yield _not_stated("operators", model, store)
        return
    others = [row for row in operators if row.target != NPU]
    if (count := count_nodes(others)) > limit:
        is_certain = all(row.target == CPU for row in others)
        verb = "leaves" if is_certain else "names no accelerator for"
        place = " on the CPU" if is_certain else ", which may run on the CPU"
        found = f"the file {verb} {pluralize(count, 'operator')}{place}"
        yield f"{found}: {list_operators(others)}; expected at most {limit:,.0f}"


def _max_macs(limit: int, model: Model, store: Store) -> Iterator[str]:
    """One run may take at most this many MACs."""
    operators, compute, _ = store.computation(model.name)
    known = compute.macs_at_least if compute.macs is None else compute.macs
    if known is not None and known > limit:
        bound = "at least " if compute.macs is None else ""
        multiplying = [row for row in operators or () if row.macs != 0]
        source = f", in {list_operators(multiplying)}" if multiplying else ""
        yield f"it takes {bound}{pluralize(known, 'MAC')}{source}; expected at most {limit:,.0f}"
    elif compute.macs is None:
        if uncounted := uncounted_operators(operators or ()):
            reason = f"those of {list_operators(uncounted)} cannot be counted"
            flag = flag_that_infers(store, model)
            yield f"its MACs are unknown, since {reason}" + (f"; use {flag}" if flag else "")
        else:
            yield _not_stated("MACs", model, store)


def _max_parameters(limit: int, model: Model, store: Store) -> Iterator[str]:
    """The model may have at most this many parameters."""
    if (parameters := store.computation(model.name).compute.parameters) is None:
        yield _not_stated("parameters", model, store)
    elif parameters > limit:
        yield f"it has {pluralize(parameters, 'parameter')}; expected at most {limit:,.0f}"


def _not_stated(subject: str, model: Model, store: Store) -> str:
    """Return the message for a model whose operators, MACs or parameters are unknown."""
    if store.has_weights_alone(model.name):
        return f"the file holds weights alone, and does not state its {subject}"
    advice = "state them in a spec"
    was_read = store.is_described_by_program(model.name)
    is_complete = was_read and not store.program_format(model.name).read_by_release_1_0
    if store.computation(model.name).operators is None and not is_complete:
        if store.format == REPORT:
            advice = "save the report again with --all, or check the model itself"
        elif store.format == CONTAINER and store.program_format(model.name).has_reader:
            advice = "if its program shows them, pack it again"
    return f"the file does not state its {subject}; {advice}"


def _show(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), _MAX_SHOWN_CHARS)


# Each rule for one model, by its key in a policy. Failures are listed in this order.
RULES: dict[str, Callable[[Any, Model, Store], Iterable[str]]] = {
    "targets": _targets,
    "compiler_version": _compiler_version,
    "input": partial(_tensors, "input"),
    "output": partial(_tensors, "output"),
    "required_options": _required_options,
    "forbidden_options": _forbidden_options,
    "quantized": _quantized,
    "allowed_ops": _allowed_ops,
    "forbidden_ops": _forbidden_ops,
    "max_cpu_ops": _max_cpu_ops,
    "max_macs": _max_macs,
    "max_parameters": _max_parameters,
}
