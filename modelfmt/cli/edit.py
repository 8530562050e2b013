"""`modelfmt edit`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.packing.editing import edit
from modelfmt.terminal import OK


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    options.add_set(parser)
    parser.add_argument(
        "--unset", action="append", default=[], metavar="KEY", help="remove an info key or device"
    )
    parser.add_argument("--spec", metavar="JSON", help="a report to merge, before --set")
    options.add_model(parser, "to change")


def run(args: Namespace) -> int:
    if not (args.set or args.unset or args.spec):
        raise UsageError("nothing to change; give --set, --unset or --spec")
    edit(args.file, set=options.settings(args), unset=args.unset, spec=args.spec, model=args.model)
    return OK
