"""The comparison of two runs, whichever tools measured them.

`compare` matches the layers of one run with those of the other, and checks whether both were
measured under the same conditions. The `Comparison` that it returns explains the gap, which is
always run B's time minus run A's. What is particular to a tool comes from that tool's `Parser`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

from modelfmt.model.computation import GraphLayer
from modelfmt.model.measurements import Layer, Profile, is_estimate
from modelfmt.model.values import thaw
from modelfmt.runtime.profiles import parser_of
from modelfmt.runtime.profiles.joining import Join, join, same_operator
from modelfmt.runtime.profiles.times import format_fact, format_us, layers_us, run_us
from modelfmt.wording import join_names, pluralize

_SOURCE_LABELS = {"simulator": "the simulator", "device": "the board", "host": "the host"}
_SOURCE_DESCRIPTIONS = {
    "simulator": "a simulator's estimate",
    "device": "measured on a device",
    "host": "measured on a host",
}
_KEYS_WITH_OWN_CHECKS = ("source", "debug", "tool", "excludes")
_MAIN_SHARE = 0.75
_MAX_MAIN_LAYERS = 5


def compare(
    profile_a: Profile,
    profile_b: Profile,
    graph_a: Sequence[GraphLayer] | None = None,
    graph_b: Sequence[GraphLayer] | None = None,
) -> Comparison:
    """Compare two profiles, whose times must be above zero. Each may have a graph to join to."""
    label_a = _SOURCE_LABELS.get(str(profile_a.context.get("source")))
    label_b = _SOURCE_LABELS.get(str(profile_b.context.get("source")))
    if not label_a or not label_b or label_a == label_b:
        label_a, label_b = "run A", "run B"
    a, b = Run.of(profile_a, graph_a, label_a), Run.of(profile_b, graph_b, label_b)
    matching = _match_layers(a, b)
    caveats = [
        *_check_debug_mode(a, b),
        *_check_source(a, b),
        *_check_tools(a, b),
        *_check_clocks(a, b),
        *_check_cpu_fallback(a, b),
        *_check_settings(a, b),
        *_check_mixed_versions(a, b),
        *_check_graph(matching),
        *_check_totals(a, b),
    ]
    return Comparison(a, b, matching, sorted(caveats, key=lambda caveat: not caveat.unfair))


class Run(NamedTuple):
    """A profile, with the label that messages give it and its join to a model's layers."""

    label: str
    profile: Profile
    join: Join | None = None

    @classmethod
    def of(cls, profile: Profile, graph: Sequence[GraphLayer] | None, label: str = "") -> Run:
        """Return a run that is joined to the graph, if both have layers."""
        if not graph or not profile.layers:
            return cls(label, profile)
        found = join(profile, graph, parser_of(profile).locate)
        return cls(label, found.profile, found)

    @property
    def time_us(self) -> float:
        return run_us(self.profile) or 0

    @property
    def debug_option(self) -> str:
        """The name of the setting that times each layer."""
        is_on_host = self.setting("source") == "host"
        return "per-layer profiling" if is_on_host else parser_of(self.profile).debug_option

    @property
    def tool(self) -> str:
        """What messages call the tool that made the run."""
        if self.setting("tool"):
            return str(self.setting("tool"))
        return "modelfmt bench" if self.setting("engine") else "another tool"

    def setting(self, key: str) -> Any:
        """Return a value from the run's context, or None if the run does not state it."""
        return self.profile.context.get(key)

    def to_json(self) -> dict[str, Any]:
        context = thaw(self.profile.context)
        result = {"name": self.profile.name, "total_us": self.time_us, "context": context}
        return result | ({"joined": self.join.to_json()} if self.join else {})

    def macs(self, layers: Sequence[Layer]) -> int | None:
        """Return the MACs that the model gives these layers, or None unless all are known."""
        counts = [self.join.macs(layer) if self.join else None for layer in layers]
        return None if None in counts else sum(filter(None, counts))

    def layer_to_json(self, layer: Layer) -> dict[str, Any]:
        result = {key: getattr(layer, key) for key in ("name", "op", "time_us", "id", "uid")}
        return result | ({"macs": self.macs([layer]), "target": layer.target} if self.join else {})


class Comparison(NamedTuple):
    """Two runs, their matched layers, and the caveats, of which the unfair ones come first."""

    a: Run
    b: Run
    matching: Matching
    caveats: Sequence[Caveat]

    @property
    def gap_us(self) -> float:
        return self.b.time_us - self.a.time_us

    def share(self, part_us: float) -> float | None:
        """Return a part of the gap as a fraction, which is negative if it goes the other way."""
        return part_us / self.gap_us if self.gap_us else None

    def ranked_pairs(self) -> list[LayerPair]:
        """Return the matched layers, starting with those that add most to the gap."""
        return sorted(self.matching.pairs, key=lambda pair: pair.gap_us, reverse=self.gap_us >= 0)

    def main_layers(self) -> list[LayerPair]:
        """Return the few layers that make up most of the gap, or none if it is spread widely."""
        main = []
        covered = 0.0
        for pair in self.ranked_pairs()[:_MAX_MAIN_LAYERS]:
            share = self.share(pair.gap_us) or 0
            if share > 0 and covered < _MAIN_SHARE:
                main.append(pair)
                covered += share
        return main if covered > 0.5 else []

    def summary(self) -> list[str]:
        """Return sentences that say which run was slower, and where the time went."""
        if not self.gap_us:
            has_estimate = is_estimate(self.a.profile) or is_estimate(self.b.profile)
            return [f"Both {'come to' if has_estimate else 'took'} {format_us(self.a.time_us)} us."]
        slow, fast = (self.b, self.a) if self.gap_us > 0 else (self.a, self.b)
        took = "is estimated to take" if is_estimate(slow.profile) else "took"
        time = "estimated time" if is_estimate(fast.profile) else "time"
        ratio = (
            f"{slow.label[0].upper()}{slow.label[1:]} {took} {slow.time_us / fast.time_us:.2f}x "
            f"{fast.label}'s {time} "
            f"({format_us(slow.time_us)} against {format_us(fast.time_us)} us)."
        )
        return [ratio, *self._explain_gap()]

    def to_json(self) -> dict[str, Any]:
        only_a = list(map(self.a.layer_to_json, self.matching.only_a))
        only_b = list(map(self.b.layer_to_json, self.matching.only_b))
        return {
            "fair": not any(caveat.unfair for caveat in self.caveats),
            "caveats": [caveat._asdict() for caveat in self.caveats],
            "summary": self.summary(),
            "a": self.a.to_json(),
            "b": self.b.to_json(),
            "ratio": self.b.time_us / self.a.time_us,
            "gap_us": self.gap_us,
            "matched_by": self.matching.by,
            "main_layers": [pair.key for pair in self.main_layers()],
            "layers": [self._pair_to_json(pair) for pair in self.ranked_pairs()],
            "unmatched": {"a": only_a, "b": only_b},
        }

    def _explain_gap(self) -> list[str]:
        matching = self.matching
        if not matching.pairs:
            reason = "no layer is in both runs"
            if not matching.by:
                reason = "a run lists no layers"
            elif None in (layers_us(matching.only_a), layers_us(matching.only_b)):
                reason = "a run's layers have no times"
            return [f"The gap cannot be traced to layers: {reason}."]
        sentences = []
        if main := self.main_layers():
            noun = "Uid" if matching.by == "uid" else "Layer"
            keys = join_names(sorted(pair.key for pair in main))
            subject = f"{noun} {keys} is" if len(main) == 1 else f"{noun}s {keys} are"
            sentences.append(f"{subject} {self._describe_part(sum(p.gap_us for p in main))}.")
        unmatched_us = (layers_us(matching.only_b) or 0) - (layers_us(matching.only_a) or 0)
        if unmatched_us / self.gap_us > 0.5:
            sentences.append(f"The unmatched layers are {self._describe_part(unmatched_us)}.")
        outside_us = self.gap_us - sum(pair.gap_us for pair in matching.pairs) - unmatched_us
        if outside_us / self.gap_us > 0.5:
            has_untimed = any(x.time_us is None for x in (*matching.only_a, *matching.only_b))
            layers = "timed layers" if has_untimed else "layers"
            sentences.append(f"Time outside the {layers} is {self._describe_part(outside_us)}.")
        return sentences or ["The gap is spread over many layers."]

    def _describe_part(self, part_us: float) -> str:
        part, whole = format_us(abs(part_us)), format_us(abs(self.gap_us))
        if part_us / self.gap_us > 1:
            figures = f"{part} against {whole} us"
            return f"more than the whole gap ({figures}); the rest goes the other way"
        return f"most of the gap ({part} of {whole} us, {part_us / self.gap_us:.0%})"

    def _pair_to_json(self, pair: LayerPair) -> dict[str, Any]:
        result = {
            "name": pair.representative.name,
            str(self.matching.by): pair.key,
            "op": pair.representative.op,
            "a_us": pair.a_us,
            "b_us": pair.b_us,
            "gap_us": pair.gap_us,
            "ratio": pair.ratio,
            "share": self.share(pair.gap_us),
        }
        if self.a.join or self.b.join:
            result |= {"a_macs": self.a.macs(pair.a), "b_macs": self.b.macs(pair.b)}
            result |= {"a_target": target_of(pair.a), "b_target": target_of(pair.b)}
        return result


def target_of(layers: Sequence[Layer]) -> str | None:
    """Return the unit that ran these layers, or None unless it is known and the same for all."""
    targets = {layer.target for layer in layers}
    return targets.pop() if len(targets) == 1 else None


# Matching the layers of the two runs


class LayerPair(NamedTuple):
    """A layer that is in both runs. A compiler may split a layer, so each side is a list."""

    key: int | str
    a: Sequence[Layer]
    b: Sequence[Layer]

    @property
    def a_us(self) -> float:
        return layers_us(self.a) or 0

    @property
    def b_us(self) -> float:
        return layers_us(self.b) or 0

    @property
    def gap_us(self) -> float:
        return self.b_us - self.a_us

    @property
    def ratio(self) -> float | None:
        return self.b_us / self.a_us if self.a_us else None

    @property
    def representative(self) -> Layer:
        """The row to show for the pair. One that names its operator is preferred."""
        return next((layer for layer in (*self.b, *self.a) if layer.op), self.b[0])


class Matching(NamedTuple):
    """The layers that are in both runs, and those that are in only one."""

    by: str | None
    """The field that was matched: `uid`, `id` or `name`. It is None if a run has no layers."""
    pairs: Sequence[LayerPair]
    only_a: Sequence[Layer]
    only_b: Sequence[Layer]


def _match_layers(a: Run, b: Run) -> Matching:
    """Match the layers by number if both runs number them, and otherwise by name.

    One run's uids may be matched with the other's ids. A run without uids, such as a simulator's,
    gives its layers the numbers that they have in the source graph, and that is what a uid is.
    """
    field_a, field_b = _key_field(a.profile), _key_field(b.profile)
    if "name" in (field_a, field_b):
        field_a = field_b = "name"
    keys_a, keys_b = _layer_keys(a, field_a, b), _layer_keys(b, field_b, a)
    groups_a, groups_b = _group_layers(a.profile, keys_a), _group_layers(b.profile, keys_b)
    pairs = [LayerPair(key, groups_a[key], groups_b[key]) for key in groups_a if key in groups_b]
    if parser_of(a.profile).names_by_output or parser_of(b.profile).names_by_output:
        pairs = [pair for pair in pairs if same_operator(pair.a[0].op, pair.b[0].op)]
    matched = {pair.key for pair in pairs}
    by = "uid" if "uid" in (field_a, field_b) else field_a
    return Matching(
        by=by if a.profile.layers and b.profile.layers else None,
        pairs=pairs,
        only_a=list(compress(a.profile.layers, (key not in matched for key in keys_a))),
        only_b=list(compress(b.profile.layers, (key not in matched for key in keys_b))),
    )


def _key_field(profile: Profile) -> str:
    """Return the field that best identifies the run's layers."""
    # A host's ids only count the nodes that the engine ran, so fusion or quantization shifts them.
    fields = ("name", "id") if profile.context.get("source") == "host" else ("uid", "id")
    for field in fields:
        if any(_layer_key(layer, field) is not None for layer in profile.layers):
            return field
    return "name"


def _layer_keys(run: Run, field: str, other: Run) -> list[int | str | None]:
    """Return each layer's key. If both runs are joined, a renamed layer has the model's name."""
    layers = run.profile.layers
    if field == "name" and run.join and other.join:
        layers = [replace(layer, name=run.join.name(layer)) for layer in layers]
    return [_layer_key(layer, field) for layer in layers]


def _layer_key(layer: Layer, field: str) -> int | str | None:
    """Return the value to match a layer by, or None if it has no time or no number (-1)."""
    key: int | str | None = getattr(layer, field)
    return None if key == -1 or layer.time_us is None else key


def _group_layers(
    profile: Profile, keys: Sequence[int | str | None]
) -> dict[int | str, list[Layer]]:
    groups: dict[int | str, list[Layer]] = {}
    for layer, key in zip(profile.layers, keys, strict=True):
        if key is not None:
            groups.setdefault(key, []).append(layer)
    return groups


# Checking that the two runs were measured under the same conditions


class Caveat(NamedTuple):
    """A condition that a reader of the comparison should know about."""

    rule: str
    message: str
    unfair: bool = True
    """This is False if the condition holds in both runs, or is not known to differ."""


def _check_debug_mode(a: Run, b: Run) -> Iterator[Caveat]:
    advice = "which slows a run; measure again with it off"
    if a.setting("debug") and b.setting("debug"):
        yield Caveat("debug", f"both ran with {a.debug_option} on, {advice}", unfair=False)
        return
    for run, other in ((a, b), (b, a)):
        if run.setting("debug"):
            yield Caveat("debug", f"{run.label} ran with {run.debug_option} on, {advice}")
        elif run.setting("debug") is None and other.setting("debug") is not None:
            message = f"{run.label} does not say whether {run.debug_option} was on"
            yield Caveat("debug", message, unfair=False)


def _check_source(a: Run, b: Run) -> Iterator[Caveat]:
    if estimates := [run.label for run in (a, b) if is_estimate(run.profile)]:
        if len(estimates) == 2:
            yield Caveat("source", "both times are estimates, and not measurements", unfair=False)
        else:
            yield Caveat("source", f"{estimates[0]} is a compiler's estimate, and was never run")
        return
    source_a = _SOURCE_DESCRIPTIONS.get(str(a.setting("source")), a.setting("source"))
    source_b = _SOURCE_DESCRIPTIONS.get(str(b.setting("source")), b.setting("source"))
    if source_a and source_b and source_a != source_b:
        yield Caveat("source", f"one time is {source_a}, and the other is {source_b}")
    elif source_a != source_b:
        unknown = b if source_a else a
        yield Caveat("source", f"{unknown.label} does not say where it was measured", unfair=False)


def _check_tools(a: Run, b: Run) -> Iterator[Caveat]:
    if a.setting("tool") != b.setting("tool"):
        message = f"{a.label} comes from {a.tool}, and {b.label} from {b.tool}"
        yield Caveat("tool", f"{message}; each tool times and names the layers in its own way")


def _check_clocks(a: Run, b: Run) -> Iterator[Caveat]:
    for key in _differing_keys(a, b):
        if not key.endswith("_clock_mhz"):
            continue
        known = [run for run in (a, b) if run.setting(key) is not None]
        rates = [f"{format_fact(run.setting(key))} MHz for {run.label}" for run in known]
        message = f"the {key.removesuffix('_clock_mhz').upper()} clock is {join_names(rates)}"
        if len(known) == 2 and is_estimate(a.profile) and is_estimate(b.profile):
            yield Caveat("clock", message)
        elif len(known) == 2:
            yield Caveat("clock", f"{message}; fix it at one rate and measure again")
        else:
            unknown = a if a.setting(key) is None else b
            yield Caveat("clock", f"{message}, and unknown for {unknown.label}", unfair=False)


def _check_cpu_fallback(a: Run, b: Run) -> Iterator[Caveat]:
    """Report the layers that fell back to the CPU. It is unfair if they are known to differ."""
    ops_a, ops_b = (Counter(layer.op for layer in _fallback_layers(run)) for run in (a, b))
    both_have_targets = all(any(layer.target for layer in run.profile.layers) for run in (a, b))
    for run in (a, b):
        if layers := _fallback_layers(run):
            count = pluralize(len(layers), "layer")
            ops = list(dict.fromkeys(layer.op or "unnamed" for layer in layers))
            message = f"in {run.label}, {count} fell back to the CPU ({join_names(ops)})"
            if (time := layers_us(layers)) is not None:
                message += f" and took {format_us(time)} us"
            yield Caveat("cpu_fallback", message, unfair=both_have_targets and ops_a != ops_b)


def _fallback_layers(run: Run) -> list[Layer]:
    layers = [layer for layer in run.profile.layers if layer.target]
    on_cpu = [layer for layer in layers if str(layer.target).upper() == "CPU"]
    may_choose_cpu = run.setting("source") == "host" or run.setting("tool") is not None
    if may_choose_cpu and len(on_cpu) == len(layers):
        return []  # The whole model was meant to run on the CPU.
    cpu_only_ops = parser_of(run.profile).cpu_only_ops
    return [layer for layer in on_cpu if layer.op not in cpu_only_ops]


def _check_settings(a: Run, b: Run) -> Iterator[Caveat]:
    """Report every other setting that both runs state differently, such as threads or versions."""
    keys = _differing_keys(a, b)
    for key in keys:
        has_own_check = key in _KEYS_WITH_OWN_CHECKS or key.endswith("_clock_mhz")
        if has_own_check or a.setting(key) is None or b.setting(key) is None:
            continue
        if key.endswith("_version") and key.removesuffix("_version") in keys:
            continue  # These are the versions of two different things, such as two engines.
        value_a, value_b = format_fact(a.setting(key)), format_fact(b.setting(key))
        rule = "version" if key.endswith("_version") else key
        yield Caveat(rule, f"{key} is {value_a} for {a.label} and {value_b} for {b.label}")


def _check_mixed_versions(a: Run, b: Run) -> Iterator[Caveat]:
    mix_a, mix_b = _mixed_versions(a), _mixed_versions(b)
    advice = "use the parts of one release"
    if mix_a and mix_a == mix_b:
        yield Caveat("version", f"both mix versions ({mix_a}); {advice}", unfair=False)
        return
    for run, mix in ((a, mix_a), (b, mix_b)):
        if mix:
            yield Caveat("version", f"{run.label} mixes versions ({mix}); {advice}")


def _mixed_versions(run: Run) -> str | None:
    """List the versions of the components that are released together, unless they all agree."""
    components = parser_of(run.profile).released_together(run.profile.context)
    stated = {name: run.setting(f"{name}_version") for name in components}
    versions = {name: str(version) for name, version in stated.items() if version}
    releases = {tuple(re.findall(r"\d+", version)[:3]) for version in versions.values()}
    if len(releases) < 2:
        return None
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _check_graph(matching: Matching) -> Iterator[Caveat]:
    """Report ids that stand for one operator in run A and for another in run B."""
    changed = [p for p in matching.pairs if p.a[0].op and p.b[0].op and p.a[0].op != p.b[0].op]
    if changed and matching.by == "id":
        first = changed[0]
        yield Caveat(
            "graph",
            "the graphs differ, so an id may not mean one layer: the operator changes at "
            f"{pluralize(len(changed), 'id')}, first at {first.key} "
            f"({first.a[0].op} against {first.b[0].op})",
        )


def _check_totals(a: Run, b: Run) -> Iterator[Caveat]:
    for run in (a, b):
        if run.profile.total_us is None:
            message = f"{run.label} states no total, so the sum of its layers is used"
            yield Caveat("total", message, unfair=False)
        if excluded := run.setting("excludes"):
            message = f"{run.label}'s time leaves out {excluded}"
            yield Caveat("total", message, unfair=run.profile.total_us is None)


def _differing_keys(a: Run, b: Run) -> list[str]:
    keys = {**a.profile.context, **b.profile.context}
    return [key for key in keys if a.setting(key) != b.setting(key)]
