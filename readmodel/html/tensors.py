"""Inputs and outputs, each with a picture of its buffer."""

from __future__ import annotations

from collections.abc import Sequence

from modelfmt.model.tensor import Tensor
from modelfmt.wording import pluralize
from readmodel.facts.listings import quant_traits
from readmodel.facts.padding import Padding, buffer_size, padding_of
from readmodel.facts.subjects import Subject
from readmodel.facts.wording import dimensions, known, left_out, traits
from readmodel.html.markup import Html, chips, join, key, note, rect, tag, value

_OPEN, _MAX_TENSORS = 6, 200
_THINNEST = 0.03  # of the picture, so that neither data nor padding is too thin to see

LEGEND = join(key("elements", "data"), key("gap", "padding"))


def inputs_and_outputs(subject: Subject) -> Html | None:
    sides = {"input": subject.model.inputs, "output": subject.model.outputs}
    shown = [_side(side, tensors) for side, tensors in sides.items() if side in subject.sections]
    return tag("div.columns", shown) if shown else None


def _side(side: str, tensors: Sequence[Tensor]) -> Html:
    cards = [_card(tensor) for tensor in tensors[:_MAX_TENSORS]]
    content = [tag("h4", f"{side.capitalize()}s"), *(cards[:_OPEN] or [note("None listed.")])]
    if len(cards) > _OPEN:
        summary = tag("summary", pluralize(len(tensors) - _OPEN, f"more {side}"))
        hidden = len(tensors) - len(cards)
        rest = note(left_out(hidden, side, f"--{side}")) if hidden else None
        content.append(tag("details", summary, cards[_OPEN:], rest))
    return tag("div", content)


def _card(tensor: Tensor) -> Html:
    padding = padding_of(tensor)
    shape = dimensions(tensor.shape, tensor.dim_names)
    facts = [value(known(tensor.dtype)), " ", value(shape), " ", value(buffer_size(tensor), "b")]
    if padding is None:
        remark = tag("p.unknown", "padding unknown")
    elif padding.size:
        gaps = (tag("span", gap.words) for gap in padding.gaps)
        remark = tag("p.padded", tag("b", f"{padding.words} is padding"), gaps)
    else:
        remark = None
    details = chips([*traits(tensor), *quant_traits(tensor.quant)])
    words = tag("div", tag("p.name", tensor.name), tag("p.type", facts), remark, details)
    return tag("div.tensor", _picture(tensor, padding), words)


def _picture(tensor: Tensor, padding: Padding | None) -> Html:
    """The innermost padding lies to the right of each row, and all the rest below the rows."""
    if padding is None:
        mark = tag("text", "?", x="50%", y="50%")
        return tag("svg.buffer.unknown", mark, role="img", aria_label="padding unknown")
    filled = padding.dense / padding.allocated if padding.size else 1
    width = max(padding.gaps[0].filled, filled) if padding.gaps else 1
    has_rows = sum(length > 1 for length in tensor.shape or ()) > 1
    return tag(
        "svg.buffer",
        rect("gap", 0, 1),
        rect("elements", 0, _visible(width), 0, _visible(filled / width)),
        rect("rows", 0, 1) if has_rows else None,
        role="img",
        aria_label=f"padding: {padding.words}",
    )


def _visible(share: float) -> float:
    is_exact = round(share, 12) in (0, 1)
    return share if is_exact else min(max(share, _THINNEST), 1 - _THINNEST)
