"""Import a device's timings from its log, or explain why two runs differ.

`import` prints the runs and the memory figures in a log, or stores them in a
container. `compare` matches the layers of two runs, names those that make up
the gap, and says if the runs were measured under different conditions.
`modelfmt profile ACTION --help` lists an action's arguments.

examples:
  modelfmt profile import board.log --into model.bin
  modelfmt profile compare simulator.log board.log
  modelfmt profile compare model.bin --runs 1 3
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from heapq import nlargest

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.model.measurements import Layer, Profile
from modelfmt.report.sections import memory_to_json, profile_to_json
from modelfmt.runtime.profiles import Log, tool_titles
from modelfmt.runtime.profiles.comparison import Comparison, compare
from modelfmt.runtime.profiles.runs import pick_runs, read_log, store_log
from modelfmt.runtime.profiles.times import format_fact, format_us
from modelfmt.terminal import OK, print_json, print_line, print_table
from modelfmt.wording import format_size

_MAX_COMPARED_LAYERS = 10
_TEXT_COLUMNS = ("op", "target", "name")


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    summary = f"read the timings and memory figures in a log of {tool_titles()}"
    importing = actions.add_parser("import", help=summary, description=summary)
    importing.add_argument("log", metavar="LOG", help="the path of the log")
    importing.add_argument("--into", metavar="FILE", help="store them in this container")
    options.add_model(importing, "to store them with")
    options.add_json(importing)

    summary = "explain the difference between two runs"
    comparing = actions.add_parser("compare", help=summary, description=summary)
    comparing.add_argument("a", metavar="A", help="a log, a container or a report")
    # With nargs="?", argparse would refuse a flag between A and B.
    second = comparing.add_argument("b", metavar="[B]", help="another; without it, A has both runs")
    second.required = False
    summary = "which two runs to take, counting from 1"
    comparing.add_argument("--runs", nargs=2, type=int, metavar=("I", "J"), help=summary)
    options.add_model(comparing, "whose runs to take from a container")
    options.add_json(comparing)


def run(args: Namespace) -> int:
    if args.action == "import":
        _import(args)
    else:
        comparison = compare(*pick_runs(args.a, args.b, args.runs, args.model))
        options.print_result(args, comparison, _print_comparison)
    return OK


def _import(args: Namespace) -> None:
    if args.model is not None and args.into is None:
        raise UsageError("--model needs --into FILE")
    log = read_log(args.log)
    additions = None if args.into is None else store_log(log, args.into, args.model)
    if args.json:
        print_json(_log_to_json(log))
    elif additions is not None:
        summary = "; ".join(additions) or "the log adds nothing to what it holds"
        print_line(f"{args.into}: {summary}")
    else:
        _print_log(log)


def _log_to_json(log: Log) -> dict[str, object]:
    memory = None
    if log.mem_usage is not None:
        memory = {**memory_to_json(log.mem_usage), "reported": log.memory_figures}
    profiles = [profile_to_json(profile) for profile in log.profiles]
    return {"profiles": profiles, "mem_usage": memory, "warnings": log.warnings}


def _print_log(log: Log) -> None:
    for profile in log.profiles:
        print_line(_headline(profile))
        if profile.layers:
            _print_layers(profile.layers)
        print_line()
    if log.memory_figures:
        rows = [(key, format_size(size), f"{size:,}") for key, size in log.memory_figures.items()]
        print_table(("memory", "size", "bytes"), rows, right=(1, 2))


def _headline(profile: Profile) -> str:
    total = "no total" if profile.total_us is None else f"{format_us(profile.total_us)} us"
    context = ", ".join(f"{key} {format_fact(value)}" for key, value in profile.context.items())
    return f"{profile.name or 'unnamed'}: {total}" + (f" ({context})" if context else "")


def _print_layers(layers: Sequence[Layer]) -> None:
    columns: dict[str, Sequence[object]] = {
        "id": [layer.id for layer in layers],
        "uid": [layer.uid for layer in layers],
        "us": [None if layer.time_us is None else format_us(layer.time_us) for layer in layers],
        "op": [layer.op for layer in layers],
        "target": [layer.target for layer in layers],
        "name": [layer.name for layer in layers],
    }
    _print_columns(columns)


def _print_comparison(comparison: Comparison) -> None:
    for caveat in comparison.caveats:
        print_line(f"{'Unfair' if caveat.unfair else 'Note'}: {caveat.message}.")
    if comparison.caveats:
        print_line()
    for sentence in comparison.summary():
        print_line(sentence)
    print_line()
    print_line(f"A is {_headline(comparison.a.profile)}")
    print_line(f"B is {_headline(comparison.b.profile)}")
    matching = comparison.matching
    if matching.pairs:
        print_line()
        _print_pairs(comparison)
    for side, layers in (("A", matching.only_a), ("B", matching.only_b)):
        if layers and matching.by:
            print_line()
            print_line(f"Unmatched in {side}:")
            _print_layers(nlargest(_MAX_COMPARED_LAYERS, layers, lambda layer: layer.time_us or 0))
            _print_omitted_count(len(layers))


def _print_pairs(comparison: Comparison) -> None:
    pairs = comparison.ranked_pairs()[:_MAX_COMPARED_LAYERS]
    shares = [comparison.share(pair.gap_us) for pair in pairs]
    columns: dict[str, Sequence[object]] = {
        str(comparison.matching.by): [pair.key for pair in pairs],
        "A us": [format_us(pair.a_us) for pair in pairs],
        "B us": [format_us(pair.b_us) for pair in pairs],
        "B - A": [format_us(pair.gap_us, signed=True) for pair in pairs],
        "B / A": [None if pair.ratio is None else f"{pair.ratio:.2f}" for pair in pairs],
        "of gap": [None if share is None else f"{share:z.0%}" for share in shares],
        "op": [pair.representative.op for pair in pairs],
        "name": [pair.representative.name for pair in pairs],
    }
    _print_columns(columns)
    _print_omitted_count(len(comparison.matching.pairs))


def _print_omitted_count(count: int) -> None:
    if count > _MAX_COMPARED_LAYERS:
        print_line(f"and {count - _MAX_COMPARED_LAYERS} more, which --json lists")


def _print_columns(columns: dict[str, Sequence[object]]) -> None:
    """Print a table without its empty columns. Those that hold numbers are right-aligned."""
    shown = {key: cells for key, cells in columns.items() if any(c is not None for c in cells)}
    right = [index for index, key in enumerate(shown) if key not in _TEXT_COLUMNS]
    print_table(list(shown), zip(*shown.values(), strict=True), right=right)
