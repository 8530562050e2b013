"""Change a container's metadata in place, without copying its payload.

An edit that is interrupted leaves either the old content or the new. An edit
drops any signatures. To change what is known about a vendor's file, put it into
a container with `pack`. A spec is a JSON report, whole or in part, given as a
path, as -, or inline.

example:
  modelfmt edit llm.bin --model decode --set device=0 --unset version
"""

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.packing.editing import edit
from modelfmt.terminal import OK


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the container's path")
    options.add_set(parser)
    options.add_repeatable(parser, "--unset", "KEY", "remove such a key")
    parser.add_argument("--spec", metavar="JSON", help="merge this spec first")
    options.add_model(parser, "to change")


def run(args: Namespace) -> int:
    if not (args.set or args.unset or args.spec):
        raise UsageError("nothing to change; give --set, --unset or --spec")
    edit(args.file, set=options.settings(args), unset=args.unset, spec=args.spec, model=args.model)
    return OK
