"""Write out a container's files, its weights or its metadata.

Files come out byte for byte as they were packed. Each is checked against its
digest, and its path is printed. Nothing is written outside the folder.
A NAME is that of a file, a folder or a model in the container. With --weights,
it is that of a model or a weight.

examples:
  modelfmt extract llm.bin -o everything
  modelfmt extract llm.bin decode tokenizer -o some
  modelfmt extract model.onnx --weights -o weights
"""

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.packing.extract import METADATA_NAME, extract
from modelfmt.terminal import OK, print_json, print_line, progress_bar


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a model's path or URL")
    add("names", nargs="*", metavar="NAME", help="what to write (default: everything)")
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write into")
    add("--weights", action="store_true", help="write the weights instead, as safetensors")
    add("--metadata", action="store_true", help=f"write the FlatBuffer instead, as {METADATA_NAME}")
    options.add_key(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    with progress_bar("extract") as progress:
        extracted = extract(
            args.file,
            args.output,
            names=args.names or (),
            weights=args.weights,
            metadata=args.metadata,
            key=args.key,
            progress=progress,
        )
    if args.json:
        print_json(extracted.to_json())
    else:
        for path in extracted.files:
            print_line(path)
    return OK
