"""Finds the quantization of each tensor.

An IR does not store a tensor's scale and zero point with it, but spells out the arithmetic as
layers:

- An integer tensor goes through `Convert`, perhaps `Subtract`, and `Multiply`. Or else it
  goes through `Convert` and a `FakeQuantize` that maps each integer to a real number.
- A `FakeQuantize` rounds an activation to one of its `levels`, and leaves it a float. If the levels
  are whole numbers, a `Convert` may then make an integer output of it.

`find_quantized` matches these patterns, and `decode_quants` reads their constants from the `.bin`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.limits import MAX_INLINE_SCALES, WorkBudget
from modelfmt.model import dtypes
from modelfmt.model.contents import Repairs
from modelfmt.model.quant import FLOAT_ZERO_POINT, Quant, scale_layout, zero_point_fields
from modelfmt.model.tensor import element_count
from modelfmt.vendors.openvino.graph import REARRANGING, Body, Layer, Port
from modelfmt.wire.source import Source

# A language model has millions of scales. Past this number, we name the weights that hold them.
MAX_LISTED_SCALES = 4 * MAX_INLINE_SCALES
_NEVER_QUANTIZED = (None, "BOOL", "INT64", "UINT64", "STRING")
# A zero point that follows from rounded limits may miss a whole number by this much.
_FLOAT16_TOLERANCE, _FLOAT32_TOLERANCE = 0.125, 0.01


class Rule(NamedTuple):
    """How a tensor is quantized, in terms of the constants that hold the numbers."""

    constants: Sequence[Port]
    """A scale and perhaps a zero point, or the four limits of a `FakeQuantize`."""
    levels: int | None = None
    """The levels of that `FakeQuantize`."""
    is_result: bool = False
    """Whether the tensor is computed from real numbers, rather than the other way round."""


def find_quantized(main: Body) -> dict[Port, Rule]:
    """Return the rule of each quantized tensor. If several apply to one, the first counts."""
    rules: dict[Port, Rule] = {}
    layers = [layer for body in main.all_graphs() for layer in body.nodes]
    for layer in layers:
        if match := _MATCHERS.get(layer.op):
            for port, rule in match(layer):
                rules.setdefault(port, rule)
    # The same layers also normalize an image, or scale a length. So they count only in a model
    # that is quantized in some other way too.
    if not any(rule.levels or _is_narrow_weight(port) for port, rule in rules.items()):
        return {}
    # An input or an output that is a float holds real numbers, even if they have been rounded.
    for port in (*main.inputs, *main.outputs):
        if dtypes.is_wide_float(port.dtype):
            rules.pop(port, None)
    return rules


def _is_narrow_weight(port: Port) -> bool:
    return port.extent is not None and port.dtype != "INT32"


def _match_multiply(layer: Layer) -> Iterator[tuple[Port, Rule]]:
    operand, settings = layer.input(0), [layer.input(1)]
    if operand and operand.layer.op == "Subtract":
        settings.append(operand.layer.input(1))
        operand = operand.layer.input(0)
    if (constants := _constants(settings)) and (stored := _stored_form(operand, constants)):
        yield stored, Rule(constants)


def _match_fake_quantize(layer: Layer) -> Iterator[tuple[Port, Rule]]:
    if (rule := _rule_of(layer)) is None:
        return
    if stored := _stored_form(layer.input(0), rule.constants):
        yield stored, rule
    if not (stored and stored.extent):
        yield from ((result, rule) for result in layer.outputs)


def _match_convert(layer: Layer) -> Iterator[tuple[Port, Rule]]:
    operand, result = layer.input(0), layer.output()
    if operand and result and dtypes.is_integer(result.dtype) and (rule := _rule_of(operand.layer)):
        yield result, rule._replace(is_result=True)


def _match_rearranging(layer: Layer) -> Iterator[tuple[Port, Rule]]:
    """A converter may change an output's layout after it has been quantized."""
    operand, result = layer.input(0), layer.output()
    if operand and result and operand.layer.op == "Convert":
        rules = (rule for _, rule in _match_convert(operand.layer))
        yield from ((result, rule) for rule in rules if _are_single(rule.constants))


_MATCHERS = {
    **dict.fromkeys(REARRANGING, _match_rearranging),
    "Convert": _match_convert,
    "FakeQuantize": _match_fake_quantize,
    "Multiply": _match_multiply,
}


def _rule_of(layer: Layer) -> Rule | None:
    """Return the rule of a `FakeQuantize` whose limits are constants, or else None."""
    limits = _constants(layer.inputs[1:]) if layer.op == "FakeQuantize" else None
    if limits is None or len(limits) != 4:
        return None
    if (levels := layer.integer("levels")) < 2:
        raise layer.fault("has fewer than 2 levels")
    return Rule(limits, levels)


def _stored_form(port: Port | None, constants: Sequence[Port]) -> Port | None:
    """Return the quantized tensor behind a float one, if these constants may be its scales."""
    is_per_tensor = _are_single(constants)
    if port and port.layer.op in REARRANGING and is_per_tensor:
        port = port.layer.input(0)
    if port is None or not dtypes.is_wide_float(port.dtype):
        return None
    stored = port.before_conversion()
    if stored.dtype in _NEVER_QUANTIZED or dtypes.is_wide_float(stored.dtype):
        return None
    # If it is not a weight, it could also be a length, or an image with a mean for each channel.
    may_be_activation = is_per_tensor and dtypes.bits(stored.dtype) in (8, 16)
    return stored if stored.extent or may_be_activation else None


def _constants(ports: Iterable[Port | None]) -> list[Port] | None:
    """Return the `Const` behind each of these tensors, or None if any of them is computed."""
    constants = []
    for port in ports:
        if port is None or not (constant := port.before_conversion()).extent:
            return None
        constants.append(constant)
    return constants


def _are_single(constants: Iterable[Port]) -> bool:
    return all(element_count(constant.shape) == 1 for constant in constants)


# Reading the numbers


class _Spread(NamedTuple):
    """How the scales lie over a tensor, as in `Quant`."""

    scales: int
    axis: int | None = None
    block_size: int | None = None


def decode_quants(
    rules: Mapping[Port, Rule], weights: Source | None, repairs: Repairs
) -> dict[str, Quant]:
    """Return each tensor's quantization by its name. Without `weights`, no number is listed."""
    spreads = {port: _spread(port, rule.constants) for port, rule in rules.items()}
    budget = WorkBudget(0, free=MAX_LISTED_SCALES)
    listed = {
        port
        for port, spread in spreads.items()
        if spread
        and spread.scales <= MAX_INLINE_SCALES
        and (spread.scales == 1 or budget.try_charge(spread.scales))
    }
    wanted = {constant for port in listed for constant in rules[port].constants}
    numbers = _read_numbers(wanted, weights) if weights else {}
    quants = {}
    for port, rule in rules.items():
        operands = [numbers.get(each) if port in listed else None for each in rule.constants]
        if not all(math.isfinite(number) for each in operands if each for number in each):
            repairs.add("a scale is not finite, so the scales are left out", port.name)
            operands = [None] * len(operands)
        spread = spreads[port] or _Spread(0)
        if rule.levels:
            fields = _from_limits(port, rule, rule.levels, operands, spread.scales)
        else:
            fields = _from_scale(port, rule, operands, spread.scales)
        if fields is not None:
            quants[port.name] = Quant(axis=spread.axis, block_size=spread.block_size, **fields)
    return quants


def _spread(port: Port, constants: Sequence[Port]) -> _Spread | None:
    """Return how constants broadcast over a tensor, or None if `Quant` cannot say that."""
    if _are_single(constants):
        return _Spread(1)
    shape = tuple(port.shape or ())
    grids = {
        (1,) * (len(shape) - len(each.shape)) + tuple(each.shape)
        for each in constants
        if each.shape and not _are_single([each])
    }
    grid = grids.pop()
    if grids or any(n not in (1, length) for n, length in zip(grid, shape, strict=False)):
        return None
    # Weights in groups have the shape [rows, groups, group size], and a scale for each group.
    layout = scale_layout(grid, shape)
    return _Spread(math.prod(grid), layout.axis, layout.block_size) if layout else None


def _read_numbers(constants: Iterable[Port], weights: Source) -> dict[Port, Sequence[Any] | None]:
    """Return the elements of each constant whose type we decode. A server gets few requests."""
    extents = {
        constant: constant.extent._replace(size=constant.size)
        for constant in constants
        if constant.extent and constant.size
    }
    ordered = sorted(extents, key=extents.__getitem__)
    blocks = weights.gather(extents[constant] for constant in ordered)
    return {
        constant: dtypes.decode(constant.dtype, data, math.prod(constant.shape or ()))
        for constant, data in zip(ordered, blocks, strict=True)
    }


def _from_scale(
    port: Port, rule: Rule, operands: Sequence[Sequence[float] | None], count: int
) -> dict[str, Any]:
    """Return the fields of a `Quant` for a scale and an optional zero point."""
    scale = operands[0]
    zero_point = operands[1] if len(operands) > 1 else [0]
    fields: dict[str, Any] = {"dtype": port.dtype}
    if scale:
        fields["scale"] = _repeated(scale, count)
    else:
        fields["scale_from"] = rule.constants[0].name
    fields |= zero_point_fields(zero_point, rule.constants[-1].name)
    if port.dtype == "NF4":  # Its codes are indices into a table of 16 values.
        fields["scheme"] = "nf4"
    return fields


def _from_limits(
    port: Port, rule: Rule, levels: int, operands: Sequence[Sequence[float] | None], count: int
) -> dict[str, Any] | None:
    """Return the fields of a `Quant` for a `FakeQuantize`, or None if it gives `port` none."""
    is_float = dtypes.is_wide_float(port.dtype)
    bits = next((bits for bits in (4, 8, 16) if levels <= 1 << bits), 32)
    fields: dict[str, Any] = {"dtype": f"UINT{bits}" if is_float else port.dtype}
    limits = [_repeated(each, count) for each in operands if each]
    if len(limits) < len(operands):
        return fields if is_float or port.extent else None
    before, after = limits[:2], limits[2:]  # the range of its input, and that of its output
    codes, reals = (after, before) if rule.is_result else (before, after)
    if is_float:
        lowest_codes: Sequence[float] = [0] * count
    elif all(high - low == levels - 1 for low, high in zip(*codes, strict=True)):
        lowest_codes = codes[0]
    else:
        return None  # Its levels are not the tensor's integers.
    scales = [(high - low) / (levels - 1) for low, high in zip(*reals, strict=True)]
    zero_points = [
        code - low / scale if scale else code
        for code, low, scale in zip(lowest_codes, reals[0], scales, strict=True)
    ]
    if not all(abs(number) < 2**62 for number in (*scales, *zero_points)):
        return fields
    is_coarse = any(constant.dtype == "FLOAT16" for constant in rule.constants)
    tolerance = _FLOAT16_TOLERANCE if is_coarse else _FLOAT32_TOLERANCE
    if all(abs(point - round(point)) <= tolerance for point in zero_points):
        return fields | {"scale": scales, "zero_point": list(map(round, zero_points))}
    parameters = {"zero_point": zero_points}
    return fields | {"scale": scales, "scheme": FLOAT_ZERO_POINT, "parameters": parameters}


def _repeated(numbers: Sequence[float], count: int) -> Sequence[float]:
    """Return `count` numbers, given either that many or one for all."""
    return numbers if len(numbers) == count else [numbers[0]] * count
