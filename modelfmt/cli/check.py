"""Verify files, and check that every model in them meets a release policy.

A rule on something that a file does not state fails. --target and --max-memory
must hold as well as the policy. The exit code is 1 if a rule fails, and 3 if a
file is damaged, cannot be read or is not signed by --key, or if the policy is
not valid. A folder that is not one model stands for all the models in and below
it.

examples:
  modelfmt check model.rknn --target rk3588 --max-memory 64MiB
  modelfmt check models/ --policy release.json

A policy is a JSON object such as {"targets": ["xh2"], "quantized": true}.
"""

import warnings
from argparse import ArgumentParser, Namespace

from modelfmt import markdown, terminal
from modelfmt.cli import options
from modelfmt.cli.verify import warn_once
from modelfmt.container.keys import trusted_keys
from modelfmt.gates.check import Check, FileCheck, check_files
from modelfmt.gates.policy import RULES, Policy
from modelfmt.loading.collection import expand
from modelfmt.markdown import Code
from modelfmt.wording import pluralize


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    add = parser.add_argument
    keys = ", ".join([*RULES, "max_memory", "fit", "models"])
    add("--policy", metavar="FILE", help=f"the path of a policy, which may have the keys {keys}")
    options.add_repeatable(parser, "--target", "CHIP", "a chip that the models may be built for")
    add("--max-memory", metavar="SIZE", help="a device's limit, as in `fit`: bytes, 512MB, 2GiB")
    options.add_key(parser)
    terminal.add_sizing_flags(parser)
    markdown.add_output_flags(parser)


def run(args: Namespace) -> int:
    with markdown.summarize("check", wanted=args.markdown) as summary:
        result = _check(args)
        for file in result.files:
            for problem in _problems(file):
                terminal.complain("modelfmt", problem)
            if not (args.json or args.markdown):
                _print_file(file)
        if args.json:
            terminal.print_json(result.to_json())
        elif args.markdown:
            _summarize(result, summary)
    if any(file.problems for file in result.files):
        return terminal.BAD_FILE
    return terminal.OK if result.ok else terminal.GATE_SAID_NO


def _check(args: Namespace) -> Check:
    with warnings.catch_warnings(record=True) as raised, terminal.progress_bar("check") as progress:
        policy = Policy(args.policy, args.target or None, args.max_memory)
        keys, entries = trusted_keys(args.key), expand(args.files)
        result = check_files(entries, policy, keys, progress, options.reviser(args, len(entries)))
    warn_once(raised, [f"{file.file}: {text}" for file in result.files for text in file.warnings])
    return result


def _print_file(file: FileCheck) -> None:
    """Print a file's verdict and its failures. Its problems have gone to standard error."""
    if file.ok:
        terminal.print_line(f"{file.file}: ok; {_what_was_checked(file)}")
    elif file.failures:
        terminal.print_line(f"{file.file}: {pluralize(len(file.failures), 'failure')}")
        width = max(len(failure.rule) for failure in file.failures)
        for model, rule, message in file.failures:
            text = message if model is None else f"{model}: {message}"
            terminal.print_wrapped(f"  {rule:{width}}  ", text)


def _summarize(result: Check, summary: markdown.Summary) -> None:
    summary.verdict(_verdict(result), passed=result.ok)
    summary.bullets(problem for file in result.files for problem in _problems(file))
    summary.table(("file", "model", "rule", "failure"), _failure_rows(result))
    rows = [(Code(file.file), _what_was_checked(file)) for file in result.files if file.ok]
    summary.fold(f"Passed ({len(rows):,})").table(("file", "checked"), rows)


def _verdict(result: Check) -> str:
    total, failed = len(result.files), sum(not file.ok for file in result.files)
    if total == 1:
        return f"{result.files[0].file} {'failed' if failed else 'passed'}"
    return f"{failed:,} of {total:,} files failed" if failed else f"all {total:,} files passed"


def _failure_rows(result: Check) -> list[tuple[str, ...]]:
    ranked = [
        (rank, (Code(file.file), Code(model or ""), Code(rule), message))
        for file in result.files
        for rank, (model, rule, message) in enumerate(file.failures)
    ]
    if len(ranked) > markdown.MAX_ROWS:  # One file's failures must not crowd out the other files.
        ranked.sort(key=lambda entry: entry[0])
    return [row for _, row in ranked]


def _problems(file: FileCheck) -> list[str]:
    return [f"{file.file}: {problem}" for problem in file.problems]


def _what_was_checked(file: FileCheck) -> str | None:
    has_no_digests = file.checked == "structure" and not file.digests
    return "only its structure was checked" if has_no_digests else file.summary
