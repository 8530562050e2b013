"""Charts of where a profile's time goes."""

from __future__ import annotations

from collections.abc import Sequence

from modelfmt.model.measurements import Profile
from modelfmt.runtime.profiles.times import layers_us
from modelfmt.wording import pluralize
from readmodel.facts import timings
from readmodel.facts.subjects import Subject
from readmodel.facts.timings import Slice, duration
from readmodel.facts.wording import left_out, percent
from readmodel.html.markup import Html, Span, bar, chips, join, note, rect, tag, value

_MAX_PROFILES, _MAX_BARS, _MAX_COLUMNS = 12, 10, 240


def profile_charts(subject: Subject) -> Html | None:
    profiles = subject.model.profiles if "profiles" in subject.sections else ()
    hidden = len(profiles) - _MAX_PROFILES
    rest = note(left_out(hidden, "profile", "--profiles")) if hidden > 0 else None
    return join(map(_profile, profiles[:_MAX_PROFILES]), rest) or None


def _profile(profile: Profile) -> Html:
    name, total = tag("span.name", profile.name or "profile"), timings.total_time(profile)
    content = [tag("p.spread", name, " ", value(total, "b")), chips(timings.conditions(profile))]
    layers, layers_total = timings.by_layer(profile), layers_us(profile.layers)
    if layers_total is not None:
        is_long = len(layers) > _MAX_BARS
        if is_long:
            content.append(_in_order(layers))
            layers = timings.slowest_first(layers)
        each = _bars("Slowest layers" if is_long else "Layers", layers, layers_total)
        operators = _bars("By operator", timings.by_operator(profile), layers_total)
        content.append(tag("div.columns", each, operators))
    if untimed := sum(layer.time_us is None for layer in layers):
        content.append(note(f"The time of {pluralize(untimed, 'layer')} is unknown."))
    return tag("div.profile", content)


def _bars(title: str, slices: Sequence[Slice], total: float) -> Html:
    longest = max(piece.time_us or 0 for piece in slices)
    rows = []
    for name, detail, time in slices[:_MAX_BARS]:
        label = tag("span", tag("span.name", name), " ", tag("small", detail))
        share = tag("small", "" if time is None else percent(time, total))
        figure = tag("span.figure", value(duration(time)), " ", share)
        drawn = bar([Span("time", timings.filled(time, longest))], 1)
        rows.append(tag("div.slice", tag("p.spread", label, figure), drawn))
    return tag("div", tag("h4", title), rows)


def _in_order(layers: Sequence[Slice]) -> Html:
    """A column a layer; where they are too many, the slowest of each few neighbours."""
    step = -(-len(layers) // _MAX_COLUMNS)
    peaks = [timings.slowest_first([*layers[i : i + step]])[0] for i in range(0, len(layers), step)]
    longest, pitch = max(peak.time_us or 0 for peak in peaks), 1 / len(peaks)
    columns = []
    for index, (name, detail, time) in enumerate(peaks):
        height, tooltip = timings.filled(time, longest), f"{name} ({detail}): {duration(time)}"
        columns.append(rect("time", index * pitch, pitch * 0.8, 1 - height, height, tooltip))
    caption = f"{pluralize(len(layers), 'layer')} in the order in which they ran"
    if step > 1:
        caption += f"; a column is the slowest of {step:,}"
    return join(
        tag("svg.timeline", columns, role="img", aria_label=caption),
        tag("p.spread.axis", tag("span", caption), tag("span", f"tallest {duration(longest)}")),
    )
