"""The description of one compiled model, whatever file it came from.

Most of this module serves the facts that a model holds in two places, such as its name, which is
both `name` and `info["name"]`. The constructor fills in the place that was not given. A copy made
by `dataclasses.replace` must let the changed place overrule the other, which still has the old
value; `_arguments_of_copy` sees to that.

A field that depends on no other, such as `calibration`, is only declared, with a default. Its
keyword argument and its type check follow from the declaration. They are read while the program
runs, so this module does not postpone its annotations.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, is_dataclass, replace
from functools import cached_property, wraps
from inspect import Parameter, Signature, signature
from itertools import takewhile
from typing import Any, TypeVar, cast

from modelfmt.errors import SpecError, at_json_path, json_step
from modelfmt.model import build_options as options
from modelfmt.model.measurements import Calibration, Profile
from modelfmt.model.memory import MemUsage
from modelfmt.model.preprocess import Preprocess, preprocess_from_custom_msg, without_inputs
from modelfmt.model.quant import Quant, check_against_shape
from modelfmt.model.tensor import Tensor, Tensors
from modelfmt.model.values import (
    EMPTY,
    FrozenMap,
    freeze,
    integer,
    known_values,
    split_annotation,
    text,
)

DEFAULT_NAME = "main"
PARTIAL_OPTIONS = "build_option_is_partial"
"""The key of `info` that marks the options as only those which a program happens to record."""
PREPROCESS_FROM = "preprocess_from"
"""The key of `info` that marks the preprocessing as the author's, which a spec replaces."""

# The fields that are also in `info`, each with its key there.
_KEYS_IN_INFO = {"name": "name", "entry": "entry", "build_options": "build_option"}

Init = TypeVar("Init", bound=Callable[..., None])


def _aware_of_replace(init: Init) -> Init:
    """Let `Model.__init__` tell a caller's changes from the values that `replace` fills in.

    `replace(model, name="n")` calls `Model(name="n", _original=model, info=model.info, ...)`: the
    changes come first, and then the other fields in their order, of which `_original` is the first.
    """

    @wraps(init)
    def construct(self: "Model", **arguments: Any) -> None:
        if "_original" in arguments:
            changed_names = takewhile(lambda name: name != "_original", arguments)
            changes = {name: arguments[name] for name in changed_names}
            arguments = _arguments_of_copy(arguments["_original"], changes)
        init(self, **arguments)

    return cast(Init, construct)


def _derived(getter: object) -> Any:
    """Declare a field whose value is not stored, but comes from a property."""
    return field(default=getter, repr=False, compare=False)


@dataclass(frozen=True, init=False, kw_only=True)
class Model:
    """Everything that is known about a model, except its program and its weights.

    A model is immutable, hashable and picklable. Each attribute is also an optional keyword
    argument. Use `dataclasses.replace` to make a changed copy.

    Some facts can be given in either of two places, and are then found in both. `name`, `entry` and
    `build_options` are also in `info`, and a tensor's `quant` is also in `quant_info`. If both are
    given, the first of the two wins. In a copy, the place that was passed to `replace` wins.

    Attributes:
        name: Its name, which is unique in its file. The default is `main`.
        info: Free-form facts as JSON values, such as `target`. An unknown fact has no key.
        build_options: The compiler's options, or None if they are unknown or are not a dict.
            `info["build_option"]` holds them as a Python literal.
        inputs: Its input tensors, in order.
        outputs: Its output tensors, in order.
        quant_info: The quantization of inputs, outputs and inner tensors, by tensor name.
        vendor_quant_info: A spec's `quant_info` that has a form other than ours, kept as it came.
        mem_usage: The device memory that it needs.
        preprocess: How an image becomes an input, by input name. A Houmo model's
            `info["custom_msg"]` supplies the entries that are not given.
        calibration: How its quantization was chosen, or None if that is unknown.
        profiles: Its stored timings, oldest first.
        device: The index of the device that runs it, or None if that is unknown.
        entry: The signature, method or net by which its program knows it, or None.

    Raises:
        SpecError: A value has the wrong type, two tensors have the same name, or a quantization
            does not fit its tensor's shape.
    """

    _original: InitVar["Model"] = _derived(property(lambda self: self))  # noqa: RUF009
    name: str
    info: Mapping[str, Any]
    build_options: Mapping[str, Any] | None = _derived(
        cached_property(lambda self: options.parse(self.info.get("build_option")))
    )
    inputs: Tensors
    outputs: Tensors
    quant_info: Mapping[str, Quant]
    vendor_quant_info: Any
    mem_usage: MemUsage
    preprocess: Mapping[str, Preprocess]
    calibration: Calibration | None = None
    profiles: tuple[Profile, ...] = ()
    device: int | None
    entry: str | None

    @_aware_of_replace
    def __init__(
        self,
        *,
        name: str | None = None,
        info: Mapping[str, Any] = EMPTY,
        build_options: Mapping[str, Any] | None = None,
        inputs: Iterable[Tensor] = (),
        outputs: Iterable[Tensor] = (),
        quant_info: Mapping[str, Quant] = EMPTY,
        vendor_quant_info: Any = None,
        mem_usage: MemUsage | None = None,
        preprocess: Mapping[str, Preprocess] = EMPTY,
        device: int | None = None,
        entry: str | None = None,
        **independent_fields: Any,
    ) -> None:
        info = _complete_info(info, name, entry, build_options)
        inputs, outputs = tuple(inputs), tuple(outputs)
        mem_usage = MemUsage() if mem_usage is None else mem_usage
        _require_type("inputs", Tensor, inputs)
        _require_type("outputs", Tensor, outputs)
        _require_type("quant_info", Quant, quant_info.values())
        _require_type("mem_usage", MemUsage, [mem_usage])
        _check_names(inputs, outputs)
        quants = {text("quant_info", key): quant for key, quant in quant_info.items()}
        quants |= _quants_of(inputs + outputs)
        inputs = Tensors(_with_quant(tensor, quants) for tensor in inputs)
        outputs = Tensors(_with_quant(tensor, quants) for tensor in outputs)
        quants |= _quants_of(inputs + outputs)  # A tensor fills in its quantization's dtype.
        stated = _read_only("preprocess", Mapping[str, Preprocess], preprocess)
        vars(self).update(
            name=info["name"],
            info=info,
            inputs=inputs,
            outputs=outputs,
            quant_info=FrozenMap(quants),
            vendor_quant_info=_read_only("quant_info", Any, vendor_quant_info),
            mem_usage=mem_usage,
            preprocess=FrozenMap(preprocess_from_custom_msg(info.get("custom_msg")) | stated),
            device=None if device is None else integer("device", device),
            entry=info["entry"] if isinstance(info.get("entry"), str) else None,
        )
        for key, declared in _INDEPENDENT_FIELDS.items():
            given = independent_fields.pop(key, None)
            value = declared.default if given is None else _read_only(key, declared.type, given)
            vars(self)[key] = value
        if unknown := next(iter(independent_fields), None):
            raise TypeError(f"Model.__init__() got an unexpected keyword argument {unknown!r}")


def _signature_with_every_field() -> Signature:
    """Return the signature that `help` shows, which spells out `**independent_fields`."""
    parameters = [
        _WRITTEN_PARAMETERS.get(f.name)
        or Parameter(f.name, Parameter.KEYWORD_ONLY, default=f.default, annotation=f.type)
        for f in fields(Model)
    ]
    return Signature([_WRITTEN_PARAMETERS["self"], *parameters], return_annotation=None)


_WRITTEN_PARAMETERS = signature(Model.__init__).parameters
_INDEPENDENT_FIELDS = {f.name: f for f in fields(Model) if f.name not in _WRITTEN_PARAMETERS}
Model.__init__.__signature__ = _signature_with_every_field()  # type: ignore[attr-defined]


# Making a model.


def _complete_info(
    info: Mapping[str, Any],
    name: str | None,
    entry: str | None,
    build_options: Mapping[str, Any] | None,
) -> FrozenMap[Any]:
    """Return `info` with the three facts that are also arguments. The arguments win."""
    complete = dict(info) if "name" in info else {"name": None, **info}
    name = complete["name"] if name is None else name
    complete["name"] = DEFAULT_NAME if name is None else text("info.name", name)
    if entry is not None:
        complete["entry"] = text("entry", entry)
    literal = complete.get("build_option")
    if build_options is not None:
        given = options.to_literal(build_options)
        # A literal that means the same keeps its spelling. `repr` tells 1 from 1.0 and True.
        if given != literal and repr(options.parse(given)) != repr(options.parse(literal)):
            complete["build_option"] = given
    elif isinstance(literal, Mapping):
        complete["build_option"] = options.to_literal(literal)
    return known_values("info", complete)


def _read_only(path: str, annotation: Any, value: Any) -> Any:
    """Return a read-only copy of a field's value, and check it against the field's type."""
    container, item_type = split_annotation(annotation)
    if container is Mapping:
        return FrozenMap({text(path, k): _read_only(path, item_type, v) for k, v in value.items()})
    if container is Sequence:
        return tuple(_read_only(path, item_type, item) for item in value)
    if is_dataclass(item_type):
        _require_type(path, cast(type, item_type), [value])
        return value
    with at_json_path(path):
        return freeze(value)


def _require_type(path: str, expected: type, values: Iterable[object]) -> None:
    """Refuse a wrong type now. Otherwise a writer would fail after it had written the payload."""
    for value in values:
        if not isinstance(value, expected):
            raise SpecError(path, f"expected a {expected.__name__}, found {type(value).__name__}")


def _check_names(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Raise if a name is used twice, unless by an input that is passed through as an output."""
    inputs_by_name = {tensor.name: tensor for tensor in inputs}
    for side, tensors in (("input", inputs), ("output", outputs)):
        seen = set()
        for index, tensor in enumerate(tensors):
            twin = inputs_by_name.get(tensor.name, tensor) if side == "output" else tensor
            differs = (twin.dtype, twin.shape) != (tensor.dtype, tensor.shape) or (
                twin.quant and tensor.quant and twin.quant != tensor.quant
            )
            if tensor.name in seen or differs:
                problem = f"expected a unique name, found a duplicate of {tensor.name!r}"
                raise SpecError(f"{side}[{index}].name", problem)
            seen.add(tensor.name)


def _quants_of(tensors: Iterable[Tensor]) -> dict[str, Quant]:
    return {tensor.name: tensor.quant for tensor in tensors if tensor.quant is not None}


def _with_quant(tensor: Tensor, quants: Mapping[str, Quant]) -> Tensor:
    quant = quants.get(tensor.name)
    if quant is None or quant == tensor.quant:
        return tensor
    with at_json_path("quant_info"), at_json_path(json_step(tensor.name)):
        check_against_shape(quant, tensor.shape)
    return replace(tensor, quant=quant)


# Copying a model.


def changed(model: Model, **changes: Any) -> Model:
    """Do as `dataclasses.replace` does, but without reading, and so parsing, the build options."""
    return Model(**_arguments_of_copy(model, changes))


def with_info(model: Model, info: Mapping[str, Any]) -> Model:
    """Return a copy with exactly this info. An entry or build options that it lacks are removed."""
    return changed(model, info=info, entry=None, build_options=None)


def stated_preprocess(model: Model) -> dict[str, Preprocess]:
    """Return the model's preprocessing, without what merely follows from its `custom_msg`."""
    implied = preprocess_from_custom_msg(model.info.get("custom_msg"))
    return {name: step for name, step in model.preprocess.items() if implied.get(name) != step}


def _arguments_of_copy(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes, together with as much of the model as does not contradict them."""
    kept = {f.name: getattr(model, f.name) for f in fields(model) if f.name not in _KEYS_IN_INFO}
    info = _info_of_copy(model, changes)
    if "preprocess" in changes and "info" not in changes:
        # Preprocessing that was removed must leave `custom_msg` too, or it would come back.
        implied = preprocess_from_custom_msg(info.get("custom_msg"))
        if removed := implied.keys() - changes["preprocess"].keys():
            info["custom_msg"] = without_inputs(info["custom_msg"], removed)
    elif info.get("custom_msg") != model.info.get("custom_msg"):
        kept["preprocess"] = stated_preprocess(model)
    return {**kept, **changes, "info": info, **_tensors_of_copy(model, changes)}


def _info_of_copy(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy's info. A new info inherits the name, entry and options that it omits."""
    info = dict(changes.get("info", model.info))
    if info.get("name") is None:
        info = {**info, "name": model.name} if "name" in info else {"name": model.name, **info}
    for name in ("entry", "build_options"):
        key = _KEYS_IN_INFO[name]
        if name not in changes:
            info.setdefault(key, model.info.get(key))
        elif changes[name] is None and "info" not in changes and getattr(model, name) is not None:
            del info[key]  # Passing None removes the fact from both of its places.
    has_other_options = info.get("build_option") != model.info.get("build_option")
    if PARTIAL_OPTIONS in model.info and (has_other_options or changes.get("build_options")):
        info.pop(PARTIAL_OPTIONS, None)  # They no longer come from the program.
    return info


def _tensors_of_copy(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy's `inputs`, `outputs` and `quant_info`, as far as a change affects them."""
    if not changes.keys() & {"inputs", "outputs", "quant_info"}:
        return {}
    arguments: dict[str, Any] = {}
    unquantized: set[str] = set()
    for side in ("inputs", "outputs"):
        if side in changes:
            arguments[side] = tuple(changes[side])
            _require_type(side, Tensor, arguments[side])
            unquantized.update(tensor.name for tensor in arguments[side] if tensor.quant is None)
        else:  # The constructor gives these their quantization again, from `quant_info`.
            arguments[side] = [replace(tensor, quant=None) for tensor in getattr(model, side)]
    if "quant_info" not in changes:
        # A tensor that is replaced by one without quantization loses its entry too.
        removed = unquantized.intersection(tensor.name for tensor in model.inputs + model.outputs)
        arguments["quant_info"] = {k: v for k, v in model.quant_info.items() if k not in removed}
    return arguments
