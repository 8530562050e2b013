"""Run a model on photos or arrays, and print or save its outputs as real values.

An INPUT is a photo, or a .npy file of real values. It is given by position or
as NAME=FILE. A photo is prepared as the model's preprocessing says. If the
file has none, a spec can state it: a path, or the JSON itself. A model with
one input runs once for each INPUT. For a classifier, the five best classes
are printed.

examples:
  modelfmt run model.bin cat.jpg dog.jpg
  modelfmt run model.onnx cat.jpg --spec preprocess.json --labels labels.txt
  modelfmt run model.tflite ids=ids.npy mask=mask.npy -o outputs.npz
"""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from modelfmt.cli import options
from modelfmt.runtime.engines.catalog import ENGINES, list_formats
from modelfmt.runtime.run import Output, RunResult, run_model
from modelfmt.terminal import OK, print_json, print_line, print_table

_MAX_PRINTED_VALUES = 10


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help=f"a container, or an {list_formats(ENGINES, 'or')} file")
    add("inputs", nargs="*", default=[], metavar="INPUT", help="a photo or a .npy file")
    add("-o", "--output", metavar="OUT", help="save the outputs in an .npz, a .npy or a folder")
    add("--spec", metavar="JSON", help="add to the model's description, such as its preprocessing")
    add("--labels", metavar="FILE", help="the names of the classes, one a line; or a locale")
    options.add_model(parser, "to run")
    options.add_json(parser)


def run(args: Namespace) -> int:
    results = run_model(
        args.file,
        args.inputs,
        model=args.model,
        spec=args.spec,
        labels=args.labels,
        output=args.output,
    )
    with closing(results):
        for number, result in enumerate(results):
            if args.json:
                print_json(result.to_json(), one_line=result.is_one_of_several)
                continue
            if number:
                print_line()
            _print_run(result)
    return OK


def _print_run(result: RunResult) -> None:
    if result.is_one_of_several:
        print_line(f"{result.inputs[0].file}:")
    for output in result.outputs:
        print_line(_summary(output))
        if output.top:
            _print_top(output)
    for path in result.saved:
        print_line(f"saved {path}")


def _summary(output: Output) -> str:
    """Return a line with an output's type, and its values if they are few, or else their range."""
    values = output.values
    if values.size <= _MAX_PRINTED_VALUES and not output.top:
        details = [_format_value(value) for value in values.ravel().tolist()]
    else:
        known = {key: value for key, value in output.statistics().items() if value is not None}
        details = [f"{key} {_format_value(value)}" for key, value in known.items()]
    head = f"{output.name}: {output.dtype} {list(values.shape)}"
    return f"{head}  {', '.join(details)}".rstrip()


def _print_top(output: Output) -> None:
    columns = 3 if any(best.label for best in output.top) else 2
    rows = [
        (best.class_index, _format_value(best.score), best.label)[:columns] for best in output.top
    ]
    print_table(("class", "score", "label")[:columns], rows, right=(0, 1))


def _format_value(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
