"""Time models on their engines, and compare each with the first.

The models take turns, so that a busy machine slows them all alike. A speed-up
is a ratio of medians, and is marked if it is within the noise. A folder stands
for the models in and below it. The exit code is 3 if a file that was named
cannot be timed, or if nothing can.

examples:
  modelfmt bench float.onnx int8.onnx --loops 200
  modelfmt bench model.onnx --fusion on,off --shape image=1,3,640,640
  modelfmt bench model.bin --layers --into model.bin
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from modelfmt import markdown, terminal
from modelfmt.cli import options
from modelfmt.errors import UsageError, warn
from modelfmt.model.measurements import Layer
from modelfmt.runtime.bench import Benchmark, Plan, Result, benchmark
from modelfmt.runtime.engines import DEFAULT_BACKEND
from modelfmt.runtime.inputs import parse_shape
from modelfmt.runtime.timing import DEFAULT_LOOPS, DEFAULT_WARMUP
from modelfmt.wording import pluralize

_FIGURE_COLUMNS = range(2, 9)
_LAYER_HEADERS = ("id", "median us", "share", "op", "name")
_LAYER_FIGURE_COLUMNS = range(3)
_SWITCH = {"on": True, "off": False}
_VERDICTS = {True: "exceeds the noise", False: "within the noise", None: "too few loops to judge"}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE-OR-DIR", help="the first model is the baseline")
    add("--warmup", type=int, default=DEFAULT_WARMUP, metavar="N", help="untimed runs (default: 5)")
    add("--loops", type=int, default=DEFAULT_LOOPS, metavar="N", help="timed runs (default: 50)")
    add("--threads", type=int, metavar="N", help="the engine's threads (default: 1)")
    add("--backend", default=DEFAULT_BACKEND, metavar="A,B", help="the backends (default: cpu)")
    add("--fusion", metavar="on,off", help="time with the engine's graph fusion on, off or both")
    add("--layers", action="store_true", help="time each layer too")
    options.add_repeatable(parser, "--shape", "NAME=1,3,...", "the shape of a dynamic input")
    add("--into", metavar="FILE", help="store the result as a profile in this container")
    options.add_model(parser, "to time, and to store the result with")
    markdown.add_output_flags(parser)


def run(args: Namespace) -> int:
    with markdown.summarize("bench", wanted=args.markdown) as summary:
        plan = _plan(args)
        with terminal.progress_bar("bench", counts_bytes=False) as progress:
            outcome = benchmark(args.files, plan, progress)
        for warning in outcome.warnings:
            warn(warning)
        failures = _failures(outcome)
        for failure in failures:
            terminal.complain("modelfmt", failure)
        if args.json:
            terminal.print_json(outcome.to_json())
        elif args.markdown:
            _summarize(outcome, plan, failures, summary)
        elif outcome.results:
            _print_benchmark(outcome, plan)
    return terminal.BAD_FILE if failures else terminal.OK


def _plan(args: Namespace) -> Plan:
    return Plan(
        loops=args.loops,
        warmup=args.warmup,
        threads=args.threads,
        backends=_split_commas(args.backend),
        fusions=None if args.fusion is None else _parse_fusions(args.fusion),
        layers=args.layers,
        shapes=dict(map(parse_shape, args.shape)),
        model=args.model,
        into=args.into,
    )


def _split_commas(listing: str) -> list[str]:
    return list(dict.fromkeys(word.strip().lower() for word in listing.split(",")))


def _parse_fusions(listing: str) -> list[bool]:
    if not all(word in _SWITCH for word in _split_commas(listing)):
        raise UsageError(f"--fusion takes on, off or on,off, not {listing!r}")
    return [_SWITCH[word] for word in _split_commas(listing)]


def _failures(outcome: Benchmark) -> list[str]:
    """Return a message for each file that fails the command, rather than only being skipped."""
    failed = [entry for entry in outcome.skipped if entry.was_named or not outcome.results]
    return [f"{entry.file}: {entry.reason}" for entry in failed]


def _print_benchmark(outcome: Benchmark, plan: Plan) -> None:
    terminal.print_table(*_table(outcome), right=_FIGURE_COLUMNS)
    for line in _notes(outcome, plan):
        terminal.print_line(line)
    for result in outcome.results:
        if result.layers:
            terminal.print_line()
            terminal.print_line(f"Layers of {result.name}:")
            rows = _layer_rows(result.layers)
            terminal.print_table(_LAYER_HEADERS, rows, right=_LAYER_FIGURE_COLUMNS)
    if plan.into is not None:
        terminal.print_line(_stored(outcome, plan))


def _summarize(
    outcome: Benchmark, plan: Plan, failures: Sequence[str], summary: markdown.Summary
) -> None:
    if failures:
        summary.verdict(pluralize(len(failures), "failure"), passed=False)
        summary.bullets(failures)
    else:
        summary.verdict(_headline(outcome), passed=None)
    if not outcome.results:
        return
    summary.table(*_table(outcome), right=_FIGURE_COLUMNS)
    summary.bullets(_notes(outcome, plan))
    if plan.into is not None:
        summary.paragraph(_stored(outcome, plan))
    for result in outcome.results:
        rows = _layer_rows(sorted(result.layers, key=lambda layer: -(layer.time_us or 0)))
        fold = summary.fold(f"Layers of {result.name}, slowest first")
        fold.table(_LAYER_HEADERS, rows, right=_LAYER_FIGURE_COLUMNS)


def _headline(outcome: Benchmark) -> str:
    """State the time of a single result. Of several, compare the first with its fastest rival."""
    first, *others = outcome.results
    if not others:
        return f"{first.name} takes a median of {_milliseconds(first.timing.median_us)} ms"
    best = min(others, key=lambda result: result.timing.median_us)
    ratio, noise = _verdict(outcome, best)
    if ratio is None:
        return "the speed-up is unknown"
    name = best.name if len(others) == 1 else f"{best.name}, the best of {len(others):,} others,"
    return f"{name} runs at {ratio} the speed of {first.name} ({noise})"


def _table(outcome: Benchmark) -> tuple[list[str], list[list[object]]]:
    """Return the headers, and a row for each result."""
    times = (f"{statistic} ms" for statistic in ("mean", "min", "max", "median", "p95"))
    headers = ["model", "engine", *times, "FPS"]
    rows = [_row(result) for result in outcome.results]
    if len(rows) > 1:
        headers += ["speed-up", ""]
        rows = [[*row, *_verdict(outcome, r)] for row, r in zip(rows, outcome.results, strict=True)]
    return headers, rows


def _row(result: Result) -> list[object]:
    timing = result.timing
    times = (timing.mean_us, timing.min_us, timing.max_us, timing.median_us, timing.p95_us)
    fps = None if timing.fps is None else f"{timing.fps:,.1f}"
    engine = result.runnable.engine.name
    return [result.name, engine, *map(_milliseconds, times), fps]


def _milliseconds(time_us: float) -> str:
    return f"{time_us / 1000:,.3f}"


def _verdict(outcome: Benchmark, result: Result) -> list[str | None]:
    """Return the two cells that compare a result with the first."""
    ratio, is_significant = outcome.against_baseline(result)
    verdict = None if result is outcome.results[0] else _VERDICTS[is_significant]
    return [None if ratio is None else f"{ratio:.{2 if ratio >= 0.1 else 4}f}x", verdict]


def _notes(outcome: Benchmark, plan: Plan) -> list[str]:
    """Return the lines that say how the times were taken, and what was skipped."""
    threads = pluralize(plan.threads or 1, "thread")
    counts = f"{pluralize(plan.loops, 'loop')} after {plan.warmup} to warm up, on {threads}"
    skipped = [f"skipped {s.file}: {s.reason}" for s in outcome.skipped if not s.was_named]
    return [counts, *outcome.notes, *skipped]


def _stored(outcome: Benchmark, plan: Plan) -> str:
    return f"{plan.into}: stored {pluralize(len(outcome.results), 'profile')}"


def _layer_rows(layers: Sequence[Layer]) -> list[Sequence[object]]:
    total = sum(layer.time_us or 0 for layer in layers)
    return [
        (layer.id, f"{us:,.1f}", f"{us / total:.1%}" if total else None, layer.op, layer.name)
        for layer in layers
        if (us := layer.time_us) is not None
    ]
