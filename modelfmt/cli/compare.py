"""Run two models on the same inputs, and measure how closely B follows A.

The models may be of different formats. An INPUT is a photo, a .npy or .npz file
of real values, or a folder of them. Each output gets its top-1 and top-5
agreement if it is a classifier's, its cosine, plain and centered, its
signal-to-noise ratio and its worst input. If the inputs lie in folders that
are named by class, each model's accuracy is measured too. The exit code is 1
if --min-agreement or --min-snr is not met, or cannot be checked.

examples:
  modelfmt compare float.bin int8.bin photos --min-agreement 0.95 --min-snr 20
  modelfmt compare a.onnx b.tflite val --spec preprocess.json --labels names.txt
  modelfmt compare float.onnx int8.onnx sentences.npz --layers
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from modelfmt import markdown
from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.report.spec import Spec
from modelfmt.runtime.accuracy import Gates, figures_table, format_share, format_snr
from modelfmt.runtime.compare import Choice, Compared, Comparison, compare
from modelfmt.runtime.engines.catalog import ENGINES, list_formats
from modelfmt.runtime.grading import Accuracy
from modelfmt.runtime.layer_errors import LayerError
from modelfmt.terminal import GATE_SAID_NO, OK, complain, print_line, print_table, progress_bar
from modelfmt.wording import pluralize

_WORST_LAYERS = 10  # The text shows these, and the JSON all.
_ONCE_OR_TWICE = "once for both models, or twice for A and B"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    formats = list_formats(ENGINES, "or")
    add("a", metavar="A", help=f"the reference: a container, or an {formats} file")
    add("b", metavar="B", help="the model to judge")
    add("inputs", nargs="+", metavar="INPUT", help="a photo, a .npy, an .npz or a folder")
    add_gates(parser)
    add("--layers", action="store_true", help="rank B's quantized layers by the error each adds")
    add("--labels", metavar="FILE", help="the names of the classes, one a line; or a locale")
    for flag, metavar, summary in (
        ("--spec", "JSON", "add to a model's description, such as its preprocessing"),
        ("--model", "NAME", "the model of the file to run"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{summary}; {_ONCE_OR_TWICE}")
    markdown.add_output_flags(parser)


def add_gates(parser: ArgumentParser) -> None:
    """Add `--min-agreement` and `--min-snr`, which `quantize` takes too."""
    add = parser.add_argument
    add("--min-agreement", type=float, metavar="X", help="the least top-1 agreement, from 0 to 1")
    add("--min-snr", type=float, metavar="DB", help="the least SNR that an output may have")


def gates(args: Namespace) -> Gates:
    """Return the limits that the flags of `add_gates` set."""
    return Gates(min_agreement=args.min_agreement, min_snr=args.min_snr)


def run(args: Namespace) -> int:
    with markdown.summarize("compare", wanted=args.markdown) as summary:
        limits = gates(args)
        models, specs = _for_each("--model", args.model), _for_each("--spec", args.spec)
        loaded = {spec: Spec.load(spec) for spec in dict.fromkeys(specs) if spec}
        a, b = (
            Choice(file, model or None, loaded.get(spec))
            for file, model, spec in zip((args.a, args.b), models, specs, strict=True)
        )
        with progress_bar("compare", counts_bytes=False) as progress:
            result = compare(
                a, b, args.inputs, limits, labels=args.labels, layers=args.layers, progress=progress
            )
        if args.markdown:
            _summarize(result, summary)
        else:
            options.print_result(args, result, _print_comparison)
    for failure in result.failures:
        complain("modelfmt", failure)
    return GATE_SAID_NO if result.failures else OK


def _for_each(flag: str, values: Sequence[str]) -> tuple[str, str]:
    """Return a flag's values for A and for B. An empty one stands for none."""
    if len(values) > 2:
        raise UsageError(f"give {flag} {_ONCE_OR_TWICE}")
    return (values[0], values[-1]) if values else ("", "")


def _print_comparison(result: Comparison) -> None:
    a, b = _model_names(result)
    print_line(f"{b} against {a}, on {pluralize(result.sample_count, 'input')}")
    print_table(*figures_table(result.outputs))
    if result.accuracy:
        print_line()
        print_table(*_accuracy_table(result.accuracy, a, b), right=(1, 2))
    if result.layers is not None:
        print_line()
        print_line(f"{_layers_title(result.layers, result.layer_sample_count)}:")
        print_table(*_layers_table(result.layers), right=(2, 3, 4))


def _summarize(result: Comparison, summary: markdown.Summary) -> None:
    a, b = _model_names(result)
    passed = not result.failures if result.gates.are_set else None
    relation = {True: "is close enough to", False: "falls short of", None: "against"}[passed]
    inputs = pluralize(result.sample_count, "input")
    summary.verdict(f"{b} {relation} {a} on {inputs}", passed=passed)
    summary.bullets(result.failures)
    headers, rows = figures_table(result.outputs)
    summary.table(headers, _with_names_as_code(rows))
    if result.accuracy:
        summary.table(*_accuracy_table(result.accuracy, a, b), right=(1, 2))
    if result.layers is not None:
        headers, rows = _layers_table(result.layers)
        fold = summary.fold(_layers_title(result.layers, result.layer_sample_count))
        fold.table(headers, _with_names_as_code(rows), right=(2, 3, 4))
    details = summary.fold("Engines and limits")
    details.table(("model", "engine"), [(a, _engine(result.a)), (b, _engine(result.b))])
    limits = {"top-1 agreement": result.gates.min_agreement, "SNR in dB": result.gates.min_snr}
    details.table(("figure", "at least"), [row for row in limits.items() if row[1] is not None])


def _with_names_as_code(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[markdown.Code(name), *cells] for name, *cells in rows]


def _model_names(result: Comparison) -> tuple[str, str]:
    """Return what to call A and B: their files, with their models' names if that is one file."""
    a, b = result.a, result.b
    if a.file == b.file and a.model != b.model:
        return f"{a.file} ({a.model})", f"{b.file} ({b.model})"
    return a.file, b.file


def _engine(model: Compared) -> str:
    return f"{model.engine} {model.engine_version}"


def _accuracy_table(accuracy: Accuracy, a: str, b: str) -> tuple[list[str], list[list[str]]]:
    headers = [f"accuracy on {pluralize(accuracy.sample_count, 'input')}", "top-1", "top-5"]
    rows = [[a, *map(format_share, accuracy.a)], [b, *map(format_share, accuracy.b)]]
    columns = 2 if accuracy.a.top5 is None and accuracy.b.top5 is None else 3
    return headers[:columns], [row[:columns] for row in rows]


def _layers_title(layers: Sequence[LayerError], sample_count: int) -> str:
    quantized, inputs = pluralize(len(layers), "quantized layer"), pluralize(sample_count, "input")
    return f"The worst of {quantized}, by the output's SNR with each alone, on {inputs}"


def _layers_table(layers: Sequence[LayerError]) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows for the worst layers, and for any that were not measured."""
    shown = [each for rank, each in enumerate(layers) if rank < _WORST_LAYERS or each.problem]
    rows = [
        [
            layer.name,
            layer.op,
            *map(format_snr, (layer.snr_db, layer.weight_snr_db, layer.activation_snr_db)),
            f"(not measured: {layer.problem})" if layer.problem else ", ".join(layer.skip[1:]),
        ]
        for layer in shown
    ]
    return ["layer", "op", "output", "weights", "activations", "skip with it"], rows
