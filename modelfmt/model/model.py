"""The description of one compiled model, whatever file it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass, field, fields, replace
from functools import cached_property, wraps
from itertools import takewhile
from typing import Any, TypeVar, cast

from modelfmt.errors import SpecError, at_json_path, json_step
from modelfmt.model import build_options as options
from modelfmt.model.measurements import Calibration, Profile
from modelfmt.model.memory import MemUsage
from modelfmt.model.preprocess import Preprocess, preprocess_from_custom_msg, without_inputs
from modelfmt.model.quant import Quant, check_against_shape
from modelfmt.model.tensor import Tensor, Tensors
from modelfmt.model.values import EMPTY, FrozenMap, freeze, integer, known_values, text

DEFAULT_NAME = "main"

_KEYS_IN_INFO = {"name": "name", "entry": "entry", "build_options": "build_option"}

Init = TypeVar("Init", bound=Callable[..., None])


def _aware_of_replace(init: Init) -> Init:
    """Let `Model.__init__` tell the caller's changes from what `dataclasses.replace` fills in.

    `replace` passes the changes first, and then the other fields in their order. The first of
    those is `_original`, which is the model being copied.
    """

    @wraps(init)
    def construct(self: Model, **arguments: Any) -> None:
        if "_original" in arguments:
            changes = dict(takewhile(lambda item: item[0] != "_original", arguments.items()))
            arguments = _arguments_of_copy(arguments["_original"], changes)
        init(self, **arguments)

    return cast(Init, construct)


def _computed(attribute: object) -> Any:
    """A field whose value comes from a property, and follows from the other fields."""
    return field(default=attribute, repr=False, compare=False)


@dataclass(frozen=True, init=False, kw_only=True)
class Model:
    """Everything that is known about a model but its payload.

    Some facts can be given in either of two places, and are then found in both: `name`, `entry` and
    `build_options` also in `info` (the last as `build_option`), and a tensor's `quant` also in
    `quant_info`. If both are given, the first place wins. `dataclasses.replace` makes a changed
    copy, in which the place that was passed wins and the other follows it.
    """

    _original: InitVar[Model] = _computed(property(lambda self: self))  # noqa: RUF009
    name: str
    info: Mapping[str, Any]
    build_options: Mapping[str, Any] | None = _computed(
        cached_property(lambda self: options.parse(self.info.get("build_option")))
    )
    inputs: Tensors
    outputs: Tensors
    quant_info: Mapping[str, Quant]
    vendor_quant_info: Any
    """A spec's `quant_info` that does not have our shape, kept as it came."""
    mem_usage: MemUsage
    preprocess: Mapping[str, Preprocess]
    """By input name. Houmo's `custom_msg` supplies what is not given."""
    calibration: Calibration | None
    profiles: tuple[Profile, ...]
    device: int | None
    entry: str | None
    """The signature, method or net by which the model's program knows it."""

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
        calibration: Calibration | None = None,
        profiles: Iterable[Profile] = (),
        device: int | None = None,
        entry: str | None = None,
    ) -> None:
        info = _complete_info(info, name, entry, build_options)
        inputs, outputs, profiles = tuple(inputs), tuple(outputs), tuple(profiles)
        _require("inputs", Tensor, inputs)
        _require("outputs", Tensor, outputs)
        _require("quant_info", Quant, quant_info.values())
        _require("mem_usage", MemUsage, [] if mem_usage is None else [mem_usage])
        _require("preprocess", Preprocess, preprocess.values())
        _require("calibration", Calibration, [] if calibration is None else [calibration])
        _require("profiles", Profile, profiles)
        _check_names(inputs, outputs)
        quants = {text("quant_info", key): quant for key, quant in quant_info.items()}
        quants |= {t.name: t.quant for t in inputs + outputs if t.quant is not None}
        inputs = Tensors(_with_quant(tensor, quants) for tensor in inputs)
        outputs = Tensors(_with_quant(tensor, quants) for tensor in outputs)
        quants |= {t.name: t.quant for t in inputs + outputs if t.quant is not None}
        steps = preprocess_from_custom_msg(info.get("custom_msg"))
        steps |= {text("preprocess", key): value for key, value in preprocess.items()}
        with at_json_path("quant_info"):
            vendor_quant_info = freeze(vendor_quant_info)
        vars(self).update(
            name=info["name"],
            info=info,
            inputs=inputs,
            outputs=outputs,
            quant_info=FrozenMap(quants),
            vendor_quant_info=vendor_quant_info,
            mem_usage=mem_usage or MemUsage(),
            preprocess=FrozenMap(steps),
            calibration=calibration,
            profiles=profiles,
            device=None if device is None else integer("device", device),
            entry=info["entry"] if isinstance(info.get("entry"), str) else None,
        )


def changed(model: Model, **changes: Any) -> Model:
    """As `dataclasses.replace`, which reads every field, but without parsing the build options."""
    return Model(**_arguments_of_copy(model, changes))


def with_info(model: Model, info: Mapping[str, Any]) -> Model:
    """A copy with just this info: an entry or build options that it lacks are gone."""
    return changed(model, info=info, entry=None, build_options=None)


def stated_preprocess(model: Model) -> dict[str, Preprocess]:
    """The preprocessing that does not merely follow from `custom_msg`."""
    implied = preprocess_from_custom_msg(model.info.get("custom_msg"))
    return {name: step for name, step in model.preprocess.items() if implied.get(name) != step}


def _arguments_of_copy(model: Model, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes, and as much of the model as does not contradict them."""
    kept = {f.name: getattr(model, f.name) for f in fields(model) if f.name not in _KEYS_IN_INFO}
    arguments = kept | changes
    info = arguments["info"] = _info_of_copy(model, changes)
    if "preprocess" not in changes:
        if info.get("custom_msg") != model.info.get("custom_msg"):
            arguments["preprocess"] = stated_preprocess(model)
    elif "info" not in changes:
        implied = preprocess_from_custom_msg(info.get("custom_msg"))
        if dropped := implied.keys() - changes["preprocess"].keys():
            info["custom_msg"] = without_inputs(info["custom_msg"], dropped)
    if changes.keys() & {"inputs", "outputs", "quant_info"}:
        unquantized: set[str] = set()
        for side in ("inputs", "outputs"):
            if side in changes:
                tensors = arguments[side] = tuple(changes[side])
                _require(side, Tensor, tensors)
                unquantized.update(tensor.name for tensor in tensors if tensor.quant is None)
            else:  # they take their quantization from `quant_info` again
                arguments[side] = [replace(tensor, quant=None) for tensor in kept[side]]
        if "quant_info" not in changes:
            cleared = unquantized.intersection(t.name for t in model.inputs + model.outputs)
            arguments["quant_info"] = {
                name: quant for name, quant in model.quant_info.items() if name not in cleared
            }
    return arguments


def _info_of_copy(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new info keeps the name, entry and options that it is silent on. None removes a fact."""
    info = dict(changes.get("info", model.info))
    if info.get("name") is None:
        info = {**info, "name": model.name} if "name" in info else {"name": model.name, **info}
    for name in ("entry", "build_options"):
        key = _KEYS_IN_INFO[name]
        if name not in changes:
            info.setdefault(key, model.info.get(key))
        elif changes[name] is None and "info" not in changes and getattr(model, name) is not None:
            del info[key]
    return info


def _complete_info(
    info: Mapping[str, Any],
    name: str | None,
    entry: str | None,
    build_options: Mapping[str, Any] | None,
) -> FrozenMap[Any]:
    complete = dict(info) if "name" in info else {"name": None, **info}
    name = complete["name"] if name is None else name
    complete["name"] = DEFAULT_NAME if name is None else text("info.name", name)
    if entry is not None:
        complete["entry"] = text("entry", entry)
    literal = complete.get("build_option")
    if build_options is not None:
        given = options.to_literal(build_options)
        # If the literal says the same, it keeps its own spelling.
        if given != literal and repr(options.parse(given)) != repr(options.parse(literal)):
            complete["build_option"] = given
    elif isinstance(literal, Mapping):
        complete["build_option"] = options.to_literal(literal)
    return known_values("info", complete)


def _require(path: str, kind: type, values: Iterable[object]) -> None:
    """A dict in a value's place would else fail only when a writer closes, its payload written."""
    for value in values:
        if not isinstance(value, kind):
            raise SpecError(path, f"expected a {kind.__name__}, found {type(value).__name__}")


def _check_names(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    """Names are unique, but an input that is passed through is an output too."""
    by_name = {tensor.name: tensor for tensor in inputs}
    for side, tensors in (("input", inputs), ("output", outputs)):
        seen = set()
        for index, tensor in enumerate(tensors):
            twin = by_name.get(tensor.name, tensor) if side == "output" else tensor
            differs = (twin.dtype, twin.shape) != (tensor.dtype, tensor.shape) or (
                twin.quant and tensor.quant and twin.quant != tensor.quant
            )
            if tensor.name in seen or differs:
                problem = f"expected a unique name, found a duplicate of {tensor.name!r}"
                raise SpecError(f"{side}[{index}].name", problem)
            seen.add(tensor.name)


def _with_quant(tensor: Tensor, quants: Mapping[str, Quant]) -> Tensor:
    quant = quants.get(tensor.name)
    if quant is None or quant == tensor.quant:
        return tensor
    with at_json_path("quant_info"), at_json_path(json_step(tensor.name)):
        check_against_shape(quant, tensor.shape)
    return replace(tensor, quant=quant)
