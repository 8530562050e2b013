"""Import timings from a tool's log, or explain why two runs differ.

`import` prints the runs and the memory figures in a log, or stores them in a
container. `compare` matches the layers of two runs, names those that make up
the gap, and says if the runs were measured under different conditions.
Given the model's layers, both show each time beside its MACs and placement.

examples:
  modelfmt profile import board.log --into model.bin
  modelfmt profile import output/*.csv --graph model.tflite
  modelfmt profile compare simulator.log board.log
  modelfmt profile compare model.bin --runs 1 3
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from heapq import nlargest

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.model.measurements import Layer, is_estimate
from modelfmt.report.sections import memory_to_json, profile_to_json
from modelfmt.runtime.profiles import Log, tool_titles
from modelfmt.runtime.profiles.comparison import Comparison, Run, compare, target_of
from modelfmt.runtime.profiles.runs import pick_runs, read_graph, read_log, store_log
from modelfmt.runtime.profiles.times import format_fact, format_us
from modelfmt.terminal import OK, print_json, print_line, print_table
from modelfmt.wording import format_size

_MAX_COMPARED_LAYERS = 10
_TEXT_COLUMNS = ("op", "target", "A target", "B target", "name")


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    summary = f"read the timings and memory figures in a log of {tool_titles()}"
    importing = actions.add_parser("import", help=summary, description=__doc__)
    importing.add_argument("logs", nargs="+", metavar="LOG", help=f"a log of {tool_titles()}")
    importing.add_argument("--into", metavar="FILE", help="store them in this container")
    summary = "join the times to the layers of the model in this file"
    importing.add_argument("--graph", metavar="FILE", help=summary)
    options.add_model(importing, "to store them with, or to join them to")
    options.add_json(importing)

    summary = "explain the difference between two runs"
    comparing = actions.add_parser("compare", help=summary, description=__doc__)
    comparing.add_argument("a", metavar="A", help="a log, a container or a report")
    # With nargs="?", argparse would refuse a flag between A and B.
    second = comparing.add_argument("b", metavar="[B]", help="another; without it, A has both runs")
    second.required = False
    summary = "which two runs to take, counting from 1"
    comparing.add_argument("--runs", nargs=2, type=int, metavar=("I", "J"), help=summary)
    summary = "join the times to this model's layers; give it twice if A and B ran different models"
    comparing.add_argument("--graph", action="append", default=[], metavar="FILE", help=summary)
    options.add_model(comparing, "whose runs or layers to take from a container")
    options.add_json(comparing)


def run(args: Namespace) -> int:
    if args.action == "import":
        _import(args)
    else:
        _compare(args)
    return OK


def _import(args: Namespace) -> None:
    if args.model is not None and args.into is None and args.graph is None:
        raise UsageError("--model needs --into FILE or --graph FILE")
    log = read_log(*args.logs)
    graph = None if args.graph is None else read_graph(args.graph, args.model)
    runs = [Run.of(profile, graph) for profile in log.profiles]
    additions = None if args.into is None else store_log(log, args.into, args.model)
    if args.json:
        print_json(_log_to_json(log, runs))
    elif additions is not None:
        summary = "; ".join(additions) or "the log adds nothing to what it holds"
        print_line(f"{args.into}: {summary}")
    else:
        _print_log(log, runs)


def _compare(args: Namespace) -> None:
    if len(args.graph) > 2:
        raise UsageError("give --graph once for both runs, or once for each")
    a, b = pick_runs(args.a, args.b, args.runs, args.model)
    if graphs := [read_graph(file, args.model) for file in args.graph]:
        a, b = a._replace(graph=graphs[0]), b._replace(graph=graphs[-1])
    comparison = compare(a.profile, b.profile, a.graph, b.graph)
    options.print_result(args, comparison, _print_comparison)


def _log_to_json(log: Log, runs: Sequence[Run]) -> dict[str, object]:
    memory = None
    if log.mem_usage is not None:
        memory = {**memory_to_json(log.mem_usage), "reported": log.memory_figures}
    profiles = [profile_to_json(run.profile) for run in runs]
    for run, profile in zip(runs, profiles, strict=True):
        if run.join:
            profile["joined"] = run.join.to_json()
            for layer, entry in zip(run.profile.layers, profile["layers"], strict=True):
                entry["macs"] = run.macs([layer])
    return {"profiles": profiles, "mem_usage": memory, "warnings": log.warnings}


def _print_log(log: Log, runs: Sequence[Run]) -> None:
    for run in runs:
        _print_headline(run)
        if run.profile.layers:
            _print_layers(run, run.profile.layers)
        print_line()
    if log.memory_figures:
        rows = [(key, format_size(size), f"{size:,}") for key, size in log.memory_figures.items()]
        print_table(("memory", "size", "bytes"), rows, right=(1, 2))


def _print_headline(run: Run, opening: str = "") -> None:
    """Print a run's name, its total and its context, and how much of it was joined to a model."""
    profile = run.profile
    totals = [] if profile.total_us is None else [f"{format_us(profile.total_us)} us"]
    if cycles := _format_count(profile.statistics.get("cycles") or None):
        totals.append(f"{cycles} cycles")
    total = ", ".join(totals) or "no total"
    if totals and is_estimate(profile):
        total = f"estimated at {total}"
    context = ", ".join(f"{key} {format_fact(value)}" for key, value in profile.context.items())
    name = profile.name or "unnamed"
    print_line(f"{opening}{name}: {total}" + (f" ({context})" if context else ""))
    if run.join:
        print_line(f"  {run.join.describe()}")


def _print_layers(run: Run, layers: Sequence[Layer]) -> None:
    columns: dict[str, Sequence[object]] = {
        "id": [layer.id for layer in layers],
        "uid": [layer.uid for layer in layers],
        "us": [None if layer.time_us is None else format_us(layer.time_us) for layer in layers],
        "cycles": [_format_count(layer.details.get("cycles")) for layer in layers],
        "MACs": [_format_count(run.macs([layer])) for layer in layers],
        "op": [layer.op for layer in layers],
        "target": [layer.target for layer in layers],
        "name": [layer.name for layer in layers],
    }
    _print_columns(columns)


def _format_count(count: object) -> str | None:
    return f"{round(count):,}" if isinstance(count, int | float) else None


def _print_comparison(comparison: Comparison) -> None:
    for caveat in comparison.caveats:
        print_line(f"{'Unfair' if caveat.unfair else 'Note'}: {caveat.message}.")
    if comparison.caveats:
        print_line()
    for sentence in comparison.summary():
        print_line(sentence)
    print_line()
    a, b, matching = comparison.a, comparison.b, comparison.matching
    _print_headline(a, "A is ")
    _print_headline(b, "B is ")
    if matching.pairs:
        print_line()
        _print_pairs(comparison)
    for side, run, layers in (("A", a, matching.only_a), ("B", b, matching.only_b)):
        if layers and matching.by:
            print_line()
            print_line(f"Unmatched in {side}:")
            slowest = nlargest(_MAX_COMPARED_LAYERS, layers, lambda layer: layer.time_us or 0)
            _print_layers(run, slowest)
            _print_omitted_count(len(layers))


def _print_pairs(comparison: Comparison) -> None:
    a, b, by = comparison.a, comparison.b, str(comparison.matching.by)
    pairs = comparison.ranked_pairs()[:_MAX_COMPARED_LAYERS]
    shares = [comparison.share(pair.gap_us) for pair in pairs]
    columns: dict[str, Sequence[object]] = {
        by: [pair.key for pair in pairs],
        "A us": [format_us(pair.a_us) for pair in pairs],
        "B us": [format_us(pair.b_us) for pair in pairs],
        "B - A": [format_us(pair.gap_us, signed=True) for pair in pairs],
        "B / A": [None if pair.ratio is None else f"{pair.ratio:.2f}" for pair in pairs],
        "of gap": [None if share is None else f"{share:z.0%}" for share in shares],
    }
    if a.join or b.join:
        macs_a = [_format_count(a.macs(pair.a)) for pair in pairs]
        macs_b = [_format_count(b.macs(pair.b)) for pair in pairs]
        columns |= _side_by_side("MACs", macs_a, macs_b)
        targets_a = [target_of(pair.a) for pair in pairs]
        columns |= _side_by_side("target", targets_a, [target_of(pair.b) for pair in pairs])
    columns["op"] = [pair.representative.op for pair in pairs]
    # Names may be very long, so they go last even if they are the key.
    columns["name"] = columns.pop("name", [pair.representative.name for pair in pairs])
    _print_columns(columns)
    _print_omitted_count(len(comparison.matching.pairs))


def _side_by_side(
    heading: str, a: Sequence[object], b: Sequence[object]
) -> dict[str, Sequence[object]]:
    """Return a column for each run, or a single one if the runs agree."""
    return {heading: a} if a == b else {f"A {heading}": a, f"B {heading}": b}


def _print_omitted_count(count: int) -> None:
    if count > _MAX_COMPARED_LAYERS:
        print_line(f"and {count - _MAX_COMPARED_LAYERS} more, which --json lists")


def _print_columns(columns: dict[str, Sequence[object]]) -> None:
    """Print a table without its empty columns. Those that hold numbers are right-aligned."""
    shown = {key: cells for key, cells in columns.items() if any(c is not None for c in cells)}
    right = [index for index, key in enumerate(shown) if key not in _TEXT_COLUMNS]
    print_table(list(shown), zip(*shown.values(), strict=True), right=right)
