"""Verify files, and check that every model in them meets a release policy.

A rule on something that a file does not state fails. --target and --max-memory
must hold as well as the policy. The exit code is 1 if a rule fails, and 3 if a
file is damaged or cannot be read, or if the policy is not valid.

examples:
  modelfmt check model.rknn --target rk3588 --max-memory 64MiB
  modelfmt check *.bin --policy release.json

A policy is a JSON object such as {"targets": ["xh2"], "quantized": true}.
"""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.cli.verify import warn_once
from modelfmt.gates.check import FileCheck, check
from modelfmt.gates.policy import RULES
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
    options.set_description(parser, __doc__)
    options.add_files(parser)
    add = parser.add_argument
    keys = ", ".join([*RULES, "max_memory", "fit", "models"])
    add("--policy", metavar="JSON", help=f"the path of a policy, which may have the keys {keys}")
    add(
        "--target",
        action="append",
        metavar="CHIP",
        help="the chip that the models must be built for; repeat it to allow several",
    )
    add(
        "--max-memory",
        metavar="SIZE",
        help="the most that a file may need on a device, as `fit` counts it: bytes, 512MB, 2GiB",
    )
    options.add_json(parser)


def run(args: Namespace) -> int:
    with warnings.catch_warnings(record=True) as raised, progress_bar("check") as progress:
        result = check(
            args.files,
            policy=args.policy,
            target=args.target,
            max_memory=args.max_memory,
            progress=progress,
        )
    warn_once(raised, [f"{file.file}: {text}" for file in result.files for text in file.warnings])
    for file in result.files:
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
    """Print a file's verdict and its failures. Its problems have gone to standard error."""
    if file.ok:
        has_no_digests = file.checked == "structure" and not file.digests
        summary = "only its structure was checked" if has_no_digests else file.summary
        print_line(f"{file.file}: ok; {summary}")
    elif file.failures:
        print_line(f"{file.file}: {pluralize(len(file.failures), 'failure')}")
        width = max(len(failure.rule) for failure in file.failures)
        for model, rule, message in file.failures:
            text = message if model is None else f"{model}: {message}"
            print_wrapped(f"  {rule:{width}}  ", text)
