"""Calibrate a float model to int8 on a folder of photos, and measure the cost.

The engine's own quantizer does the work. Some photos are held out, and on those
each output is compared with the float model's by cosine similarity. If one does
not reach --min-cosine, nothing is written and the exit code is 1.

examples:
  modelfmt quantize model.onnx int8.bin config.json --min-cosine 0.99
  modelfmt quantize model.mnn int8.mnn config.json

A config is a JSON object such as {"path": "photos", "format": "RGB",
"mean": [127.5], "normal": [0.007843], "width": 224, "height": 224}.
"""

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.runtime.engines.calibration import CONFIG_HELP
from modelfmt.runtime.engines.catalog import QUANTIZING_ENGINES, list_formats
from modelfmt.runtime.quantize import Quantization, quantize
from modelfmt.terminal import GATE_SAID_NO, OK, complain, print_line, print_table, progress_bar
from modelfmt.wording import format_size, join_names, pluralize


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    formats = list_formats(QUANTIZING_ENGINES.values(), "or")
    suffixes = " or ".join(sorted(QUANTIZING_ENGINES))
    add("source", metavar="SRC", help=f"a float {formats} model, or a container of one")
    add("destination", metavar="DST", help=f"a container, unless it ends in {suffixes}")
    add("config", metavar="CONFIG", help=CONFIG_HELP)
    add("--min-cosine", type=float, metavar="X", help="the least cosine that an output may have")
    options.add_model(parser, "to quantize")
    options.add_json(parser)


def run(args: Namespace) -> int:
    with progress_bar("quantize", counts_bytes=False) as progress:
        result = quantize(
            args.source,
            args.destination,
            args.config,
            model=args.model,
            min_cosine=args.min_cosine,
            progress=progress,
        )
    options.print_result(args, result, _print_quantization)
    if not result.failures:
        return OK
    outputs = join_names([repr(name) for name in result.failures])
    verdict = f"the cosine of {outputs} does not reach {result.min_cosine}"
    complain("modelfmt", f"{verdict}, so {result.destination} is not written")
    return GATE_SAID_NO


def _print_quantization(result: Quantization) -> None:
    photos = pluralize(result.sample_count, "photo")
    print_line(f"calibrated by {result.engine} with {result.method} on {photos}")
    ratio = result.size_before / result.size_after
    change = f"{ratio:.2f}x smaller" if ratio >= 1 else f"{1 / ratio:.2f}x larger"
    before, after = format_size(result.size_before), format_size(result.size_after)
    print_line(f"size: {before} -> {after}, {change}")
    rows = [(name, "unknown" if c is None else f"{c:.6f}") for name, c in result.cosine.items()]
    heading = f"cosine on {pluralize(result.held_out_count, 'held-out photo')}"
    print_table(("output", heading), rows)
    if not result.failures:
        print_line(f"wrote {result.destination}")
