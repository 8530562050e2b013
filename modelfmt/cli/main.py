"""Pack, check and run compiled neural-network models.

`modelfmt COMMAND --help` explains a command. To see what a file holds, use
`readmodel FILE`. The exit code is 0 for success, 1 if the models fail a
comparison, a rule or a limit, 2 for wrong arguments, and 3 for a file that is
damaged or cannot be read or written.
"""

import sys
from collections.abc import Sequence
from importlib import import_module

from modelfmt.terminal import Parser, run_command
from modelfmt.version import VERSION

COMMAND_NAME = "modelfmt"

COMMANDS = {
    "pack": "put models, their specs and other files into one container",
    "extract": "write out a container's files, weights or metadata",
    "verify": "check that files are intact, and name what is damaged",
    "edit": "change a container's metadata without copying its payload",
    "sign": "sign a container, so that a public key can prove who made it",
    "pull": "copy a container from a URL, fetching only what local files lack",
    "diff": "list what changed, and fail where a caller of the old model would break",
    "check": "check that files meet a release policy",
    "fit": "count the memory that models need on each device",
    "run": "run a model on photos or arrays, on a real engine",
    "compare": "run two models on the same inputs, and measure how well they agree",
    "quantize": "calibrate an ONNX or MNN model to int8, and measure what that costs",
    "bench": "time models on their engines, and compare them",
    "profile": "import timings from a tool's log, or compare two runs",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit code."""
    return run_command(COMMAND_NAME, lambda: _run(sys.argv[1:] if arguments is None else arguments))


def command_parser(name: str) -> Parser:
    """Import a subcommand's module, and return the parser of its arguments."""
    module = import_module(f"modelfmt.cli.{name}")
    parser = Parser(f"{COMMAND_NAME} {name}", description=module.__doc__)
    module.configure(parser)
    return parser


def _run(arguments: Sequence[str]) -> int:
    # This parser sees only the first word, so that no command pays for another's imports.
    parser = Parser(prog=COMMAND_NAME, description=__doc__)
    parser.add_argument("-v", "--version", action="version", version=f"{COMMAND_NAME} {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(arguments[:1]).command
    args = command_parser(name).parse(arguments[1:])
    args.words = arguments[1:]  # `pack` needs their order, which argparse does not keep
    code: int = import_module(f"modelfmt.cli.{name}").run(args)
    return code
