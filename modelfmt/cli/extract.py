"""`modelfmt extract`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.packing.extract import METADATA_NAME, extract
from modelfmt.terminal import OK, print_json, print_line, progress_bar


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a file, a folder or a model; with --weights, a model or a weight (default: all)",
    )
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to fill")
    parser.add_argument("--weights", action="store_true", help="write the weights as safetensors")
    parser.add_argument(
        "--metadata", action="store_true", help=f"write the raw FlatBuffer as {METADATA_NAME}"
    )
    options.add_json(parser)


def run(args: Namespace) -> int:
    with progress_bar("extract") as progress:
        extracted = extract(
            args.file,
            args.output,
            names=args.names or (),
            weights=args.weights,
            metadata=args.metadata,
            progress=progress,
        )
    if args.json:
        print_json(extracted.to_json())
    else:
        for path in extracted.files:
            print_line(path)
    return OK
