"""`modelfmt check`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.cli.verify import each_warning_once
from modelfmt.errors import warn
from modelfmt.gates.check import FileCheck, check
from modelfmt.terminal import (
    BAD_FILE,
    GATE_SAID_NO,
    OK,
    complain,
    print_json,
    print_line,
    print_wrapped,
    progress_bar,
)
from modelfmt.wording import pluralize


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--policy", metavar="JSON", help="a file of rules for every model")
    parser.add_argument(
        "--target",
        action="append",
        metavar="T",
        help="the chip to be built for; repeat for any of several",
    )
    parser.add_argument("--max-memory", metavar="SIZE", help="the most a file may need on a device")
    options.add_json(parser)


@each_warning_once()
def run(args: Namespace) -> int:
    with progress_bar("check") as progress:
        result = check(
            args.files,
            policy=args.policy,
            target=args.target,
            max_memory=args.max_memory,
            progress=progress,
        )
    for file in result.files:
        for warning in file.warnings:
            warn(f"{file.file}: {warning}")
        for problem in file.problems:
            complain("modelfmt", f"{file.file}: {problem}")
        if not args.json:
            _print_file(file)
    if args.json:
        print_json(result.to_json())
    if any(file.problems for file in result.files):
        return BAD_FILE
    return OK if result.ok else GATE_SAID_NO


def _print_file(file: FileCheck) -> None:
    if file.ok:
        is_bare = file.checked == "structure" and not file.digests
        summary = "only its structure was checked" if is_bare else file.summary
        print_line(f"{file.file}: ok; {summary}")
    elif file.failures:
        print_line(f"{file.file}: {pluralize(len(file.failures), 'failure')}")
        width = max(len(failure.rule) for failure in file.failures)
        for model, rule, message in file.failures:
            print_wrapped(
                f"  {rule:{width}}  ", message if model is None else f"{model}: {message}"
            )
