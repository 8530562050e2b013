"""`modelfmt run`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import closing

from modelfmt.cli import options
from modelfmt.runtime.running.inference import Inference, infer
from modelfmt.runtime.running.outputs import Output
from modelfmt.terminal import OK, print_json, print_line, print_table

_MAX_PRINTED_VALUES = 10


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a container, or an ONNX, TFLite or MNN file")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="a photo or a .npy of real values, by position or as NAME=FILE",
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="save the outputs in an .npz, a .npy or a folder"
    )
    parser.add_argument(
        "--spec", metavar="JSON", help="adds to the model, such as its preprocessing: file or text"
    )
    parser.add_argument("--labels", metavar="FILE", help="the names of the classes, one a line")
    options.add_model(parser, "to run")
    options.add_json(parser)


def run(args: Namespace) -> int:
    inferences = infer(
        args.file,
        args.inputs,
        model=args.model,
        spec=args.spec,
        labels=args.labels,
        output=args.output,
    )
    with closing(inferences):
        for number, inference in enumerate(inferences):
            if args.json:
                print_json(inference.to_json(), one_line=inference.is_one_of_several)
                continue
            if number:
                print_line()
            _print_inference(inference)
    return OK


def _print_inference(inference: Inference) -> None:
    if inference.is_one_of_several:
        print_line(f"{inference.inputs[0].file}:")
    for output in inference.outputs:
        print_line(_summary(output))
        if output.top:
            _print_top(output)
    for path in inference.saved:
        print_line(f"saved {path}")


def _summary(output: Output) -> str:
    values = output.values
    if values.size <= _MAX_PRINTED_VALUES and not output.top:
        facts = [_shown(value) for value in values.ravel().tolist()]
    else:
        statistics = output.statistics().items()
        facts = [f"{key} {_shown(value)}" for key, value in statistics if value is not None]
    head = f"{output.name}: {output.dtype} {list(values.shape)}"
    return f"{head}  {', '.join(facts)}".rstrip()


def _print_top(output: Output) -> None:
    columns = 3 if any(guess.label for guess in output.top) else 2
    rows = [(guess.number, _shown(guess.score), guess.label)[:columns] for guess in output.top]
    print_table(("class", "score", "label")[:columns], rows, right=(0, 1))


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
