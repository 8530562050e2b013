"""Read-only containers, and the checks that turn a caller's arguments into plain values.

Each check, such as `text` or `integers`, takes the JSON path of a value and the value. It returns
the value in a plain Python type, or raises a `SpecError` that names the path. A value type applies
them to its fields with `coerce_field`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import NoneType
from typing import Any, NoReturn, TypeVar, get_args, get_origin

from modelfmt.errors import SpecError, at_json_path, json_step
from modelfmt.limits import MAX_DIGITS, MAX_INT64, MAX_NESTING

V = TypeVar("V")


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("a model's values are read-only; make a copy to change one")


class FrozenMap(dict[str, V]):
    """A dict that cannot change. It is still a dict, so it compares and serializes as one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class FrozenList(list[V]):
    """A list that cannot change. Unlike a tuple, it equals the JSON array that it came from."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


EMPTY: FrozenMap[Any] = FrozenMap()


def freeze(value: Any, depth: int = 0) -> Any:
    """Return a read-only copy of anything that strict JSON can hold."""
    if hasattr(value, "tolist"):  # a numpy scalar or array
        value = value.tolist()
    if isinstance(value, int) and abs(value) > MAX_INT64 and abs(value) >= 10**MAX_DIGITS:
        raise SpecError("", f"expected a number of at most {MAX_DIGITS} digits")
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return real("", value)
    if isinstance(value, str):
        return text("", value)
    if depth >= MAX_NESTING:
        raise SpecError("", f"expected at most {MAX_NESTING} levels of nesting")
    if isinstance(value, list | tuple):
        return FrozenList(freeze(item, depth + 1) for item in value)
    if not isinstance(value, Mapping):
        raise SpecError("", f"expected a JSON value, found {type(value).__name__}")
    frozen = {}
    for key, item in value.items():
        with at_json_path(json_step(text("", key))):
            frozen[key] = freeze(item, depth + 1)
    return FrozenMap(frozen)


def thaw(value: Any) -> Any:
    """Return a copy that is made of ordinary dicts and lists."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [thaw(item) for item in value]
    return value


def result_to_json(result: object, *first: str) -> dict[str, Any]:
    """Return the fields of a result as JSON, in their order, after the attributes in `first`."""

    def convert(value: Any) -> Any:
        if hasattr(value, "to_json"):
            return value.to_json()
        if hasattr(value, "_asdict"):
            return value._asdict()
        return list(map(convert, value)) if isinstance(value, tuple | list) else thaw(value)

    return {key: convert(getattr(result, key)) for key in (*first, *vars(result))}


def known_values(path: str, values: Mapping[str, Any]) -> FrozenMap[Any]:
    """Return a read-only copy of a map, without the keys whose values are None."""
    with at_json_path(path):
        return FrozenMap(freeze({key: item for key, item in values.items() if item is not None}))


def python_literal(source: str) -> Any:
    """Return the value of a Python literal, or None if `source` is not one."""
    from modelfmt.model import literals  # Few runs need it.

    return literals.parse(source)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def text(path: str, value: Any) -> str:
    """Check that a value is a string that UTF-8 can encode."""
    if not isinstance(value, str):
        raise SpecError(path, f"expected text, found {value!r}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise SpecError(path, f"expected valid Unicode, found {value!a}") from error
    return str(value)


def integer(path: str, value: Any, minimum: int = 0) -> int:
    """Check that a value is a whole number of at least `minimum` that fits in 64 bits."""
    if type(value) is int and minimum <= value <= MAX_INT64:
        return value
    if isinstance(value, float) and value.is_integer():  # JSON does not tell 2 from 2.0
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError as error:
        raise SpecError(path, f"expected a whole number, found {value!r}") from error
    if not minimum <= number <= MAX_INT64:
        bound = f"at least {minimum}" if number < minimum else "a number below 2**63"
        raise SpecError(path, f"expected {bound}, found {number}")
    return number


def real(path: str, value: Any) -> float:
    """Check that a value is a finite number."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise SpecError(path, f"expected a finite number, found {value!r}")
    return number


def integers(path: str, values: Iterable[Any], minimum: int = 0) -> tuple[int, ...]:
    if _is_long_tuple_of(int, values) and minimum <= min(values) and max(values) <= MAX_INT64:
        return tuple(values)
    return tuple([integer(path, value, minimum) for value in _flat(values)])


def reals(path: str, values: Iterable[Any]) -> tuple[float, ...]:
    if _is_long_tuple_of(float, values) and math.isfinite(sum(values)):
        return tuple(values)
    return tuple([real(path, value) for value in _flat(values)])


def _is_long_tuple_of(item_type: type, values: Iterable[Any]) -> bool:
    """Whether a list can be checked as a whole. A quantized model may have millions of scales."""
    return type(values) is tuple and len(values) > 8 and set(map(type, values)) == {item_type}


def _flat(values: Any) -> Iterable[Any]:
    """Return the elements of a list or a numpy array. A single number counts as a list of one."""
    if hasattr(values, "ravel"):
        return list(values.ravel().tolist())
    return values if hasattr(values, "__iter__") else (values,)


def coerce_field(instance: object, name: str, convert: Any, *bounds: int) -> None:
    """Replace a frozen dataclass's field by `convert(name, value, *bounds)`, unless it is None."""
    value = getattr(instance, name)
    if value is not None:
        object.__setattr__(instance, name, convert(name, value, *bounds))


@cache
def split_annotation(annotation: Any) -> tuple[Any, Any]:
    """Return a type's container (`Mapping`, `Sequence` or None) and the type of what it holds.

    An optional type counts as the type itself, so `Quant | None` gives None and `Quant`.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Mapping:
        return Mapping, arguments[1]
    if origin in (Sequence, tuple):
        return Sequence, arguments[0]
    if NoneType in arguments:
        return split_annotation(next(other for other in arguments if other is not NoneType))
    return None, annotation
