"""Put models, their descriptions and other files into one container.

A model file brings its data files or shards with it. A Hugging Face folder
brings its weights, config and tokenizer, but no caches or checkpoints. The
container appears whole or not at all.

A file in a format that modelfmt does not read is stored as it is, and needs a
spec to describe it. A spec is a JSON report, whole or in part, as `readmodel`
or `readhmm` prints it. It is given as a path, as -, or inline. Without any
FILE, each spec is packed by itself.

With --share or --compress, the files still extract byte for byte, but a runtime
can no longer map them in place. --compress implies --share.

--infer stores the memory, the MACs and the layers' shapes. A dynamic input
stays dynamic, and the container records the --shape that they are for.

examples:
  modelfmt pack model.tflite --attach labels.txt --set owner=vision -o model.bin
  modelfmt pack det=a/model.onnx cls=b/model.onnx --compress -o both.bin
  modelfmt pack model.onnx --shape image=1,3,640,640 -o model.bin
  modelfmt pack model.hmm --spec model.json -o model.bin
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.packing.pack import pack_parts
from modelfmt.packing.parts import Part
from modelfmt.terminal import OK, Parser, add_sizing_flags, print_json, print_line, progress_bar
from modelfmt.wire.locations import is_url
from modelfmt.wording import format_size, pluralize


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="[NAME=]FILE", help="a model's path or URL; NAME renames it")
    add("-o", "--output", required=True, metavar="OUT", help="the container to write")
    options.add_repeatable(parser, "--spec", "JSON", "a spec for the FILE before it")
    options.add_repeatable(parser, "--attach", "PATH", "add a file or a folder, such as labels")
    options.add_set(parser)
    options.add_model(parser, "that --set changes")
    add("--share", action="store_true", help="store equal weights once")
    add("--compress", action="store_true", help="compress programs, weights and attachments")
    add_sizing_flags(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    if args.shape and not args.files:
        raise UsageError("--shape needs a FILE whose shapes can be inferred")
    with progress_bar("pack") as progress:
        packed = pack_parts(
            _parts(args),
            args.output,
            revise=options.reviser(args, len(args.files), keep_dynamic=True),
            attach=args.attach,
            settings=options.settings(args),
            model=args.model,
            share=args.share,
            compress=args.compress,
            progress=progress,
        )
    if args.json:
        print_json(packed.to_json())
    else:
        counts = f"{pluralize(len(packed.models), 'model')}, {pluralize(len(packed.files), 'file')}"
        print_line(f"{packed.file}: {counts}, {format_size(packed.size)}")
    return OK


def _parts(args: Namespace) -> list[Part]:
    """Return the files to pack, each with its name and its spec."""
    if not args.files:
        return [Part(spec=spec) for spec in args.spec]
    parts = [_named_file(word) for word in args.files]
    # If there is only one file, a spec belongs to it wherever the spec stands.
    indices = [0] * len(args.spec) if len(parts) == 1 else _file_before_each_spec(args.words)
    for index, spec in zip(indices, args.spec, strict=True):
        if index < 0 or parts[index].spec is not None:
            raise UsageError("a --spec has no FILE of its own before it")
        parts[index] = replace(parts[index], spec=spec)
    return parts


def _file_before_each_spec(words: Sequence[str]) -> list[int]:
    """Return the index of the last file before each `--spec`, or -1 if there is none.

    argparse does not keep that order. So the command line is split before each `--spec`, and each
    piece is parsed by itself to count its files.
    """
    parser = Parser()
    configure(parser)
    flags = takewhile(lambda word: word != "--", words)
    splits = [index for index, word in enumerate(flags) if word.partition("=")[0] == "--spec"]
    pieces = (words[start:end] for start, end in pairwise([0, *splits]))
    counts = (len(parser.parse(["-o", "", *piece]).files) for piece in pieces)  # -o is required
    return [count - 1 for count in accumulate(counts)]


def _named_file(word: str) -> Part:
    """Read `NAME=FILE`, unless the `=` is part of a URL or of an existing file's name."""
    name, equals, file = word.partition("=")
    if not (equals and name and file) or is_url(word) or os.path.exists(word):
        return Part(file=word)
    return Part(file=file, name=name)
