"""Calibrate a float model to int8 on photos or arrays, and measure the cost.

The engine's own quantizer does the work. Some samples are held out, and on those
each output is compared with the float model's, as `compare` does it. If one
fails a gate, nothing is written and the exit code is 1.

examples:
  modelfmt quantize classifier.onnx int8.bin config.json --min-agreement 0.95
  modelfmt quantize model.mnn int8.mnn config.json --min-snr 20

A config is a JSON object such as {"path": "photos", "format": "RGB",
"mean": [127.5], "normal": [0.007843], "width": 224, "height": 224}.
For .npy or .npz files, the path is enough: {"path": "samples.npz"}.
"""

from argparse import ArgumentParser, Namespace

from modelfmt.cli import compare, options
from modelfmt.runtime.accuracy import figures_table
from modelfmt.runtime.engines.calibration import CONFIG_HELP
from modelfmt.runtime.engines.catalog import QUANTIZING_ENGINES, list_formats
from modelfmt.runtime.quantize import Quantization, quantize
from modelfmt.terminal import GATE_SAID_NO, OK, complain, print_line, print_table, progress_bar
from modelfmt.wording import format_size, pluralize


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    formats = list_formats(QUANTIZING_ENGINES.values(), "or")
    suffixes = " or ".join(sorted(QUANTIZING_ENGINES))
    add("source", metavar="SRC", help=f"a float {formats} model, or a container of one")
    add("destination", metavar="DST", help=f"a container, unless it ends in {suffixes}")
    add("config", metavar="CONFIG", help=CONFIG_HELP)
    compare.add_gates(parser)
    add("--min-cosine", type=float, metavar="X", help="the least cosine, which hides much error")
    options.add_model(parser, "to quantize")
    options.add_json(parser)


def run(args: Namespace) -> int:
    with progress_bar("quantize", counts_bytes=False) as progress:
        result = quantize(
            args.source,
            args.destination,
            args.config,
            gates=compare.gates(args),
            min_cosine=args.min_cosine,
            model=args.model,
            progress=progress,
        )
    options.print_result(args, result, _print_quantization)
    if not result.failures:
        return OK
    complain("modelfmt", f"{'; '.join(result.failures)}, so {result.destination} is not written")
    return GATE_SAID_NO


def _print_quantization(result: Quantization) -> None:
    samples = pluralize(result.sample_count, result.sample_noun)
    print_line(f"calibrated by {result.engine} with {result.method} on {samples}")
    if result.smoothing is not None:
        print_line("it is a transformer: only its layers with weights are int8, after SmoothQuant")
    ratio = result.size_before / result.size_after
    change = f"{ratio:.2f}x smaller" if ratio >= 1 else f"{1 / ratio:.2f}x larger"
    before, after = format_size(result.size_before), format_size(result.size_after)
    print_line(f"size: {before} -> {after}, {change}")
    held_out = pluralize(result.held_out_count, f"held-out {result.sample_noun}")
    print_line(f"compared with the float model on {held_out}:")
    print_table(*figures_table(result.outputs))
    if not result.failures:
        print_line(f"wrote {result.destination}")
