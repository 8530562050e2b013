"""`modelfmt pack`."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.packing.pack import pack
from modelfmt.packing.parts import Part
from modelfmt.terminal import OK, Parser, print_json, print_line, progress_bar
from modelfmt.wire.locations import is_url
from modelfmt.wording import format_size, pluralize


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="[NAME=]FILE", help="a model file or URL")
    parser.add_argument(
        "--spec",
        action="append",
        default=[],
        metavar="JSON",
        help="a report that describes the FILE before it, adds to it, or stands alone",
    )
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the container")
    parser.add_argument(
        "--attach", action="append", default=[], metavar="PATH", help="add a file or a folder"
    )
    options.add_set(parser)
    options.add_model(parser, "that --set changes")
    parser.add_argument(
        "--share",
        action="store_true",
        help="cut programs at their weights, to store those once; they then cannot be mapped",
    )
    parser.add_argument("--compress", action="store_true", help="compress; implies --share")
    options.add_json(parser)


def run(args: Namespace) -> int:
    with progress_bar("pack") as progress:
        packed = pack(
            _parts(args),
            args.output,
            attach=args.attach,
            set=options.settings(args),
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
    if not args.files:
        return [Part(spec=spec) for spec in args.spec]
    parts = [_named_file(word) for word in args.files]
    # The only file takes a spec wherever that stands.
    owners = [0] * len(args.spec) if len(parts) == 1 else _files_before_specs(args.words)
    for owner, spec in zip(owners, args.spec, strict=True):
        if owner < 0 or parts[owner].spec is not None:
            raise UsageError("a --spec has no FILE of its own before it")
        parts[owner] = replace(parts[owner], spec=spec)
    return parts


def _files_before_specs(words: Sequence[str]) -> list[int]:
    """For each `--spec`, the index of the last file before it. argparse does not keep that."""
    parser = Parser()
    configure(parser)
    flags = enumerate(takewhile(lambda word: word != "--", words))
    specs = [at for at, word in flags if word.partition("=")[0] == "--spec"]
    stretches = (words[start:end] for start, end in pairwise([0, *specs]))
    counts = (len(parser.parse(["-o", "", *stretch]).files) for stretch in stretches)
    return [count - 1 for count in accumulate(counts)]


def _named_file(word: str) -> Part:
    name, equals, file = word.partition("=")
    if not (equals and name and file) or is_url(word) or os.path.exists(word):
        return Part(file=word)
    return Part(file=file, name=name)
