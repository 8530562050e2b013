"""The arguments that several subcommands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import Any

from modelfmt.errors import ModelError, UsageError
from modelfmt.wire.text import parse_json

# `--set` reads the values of these keys as integers, and all others as text.
_INTEGER_KEYS = ("device", "core_num", "args_num", "batch_num", "tile_num")


def set_description(parser: ArgumentParser, text: str | None) -> None:
    """Open a command's `--help` with its module's docstring, line for line as it is written."""
    parser.description = text
    parser.formatter_class = RawDescriptionHelpFormatter


def add_files(parser: ArgumentParser) -> None:
    """Add one or more files to read."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="a model's path or URL")


def add_json(parser: ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_model(parser: ArgumentParser, purpose: str) -> None:
    """Add `--model`. `purpose` continues the words "the model" in its help."""
    parser.add_argument("--model", metavar="NAME", help=f"the model {purpose} (default: the first)")


def add_set(parser: ArgumentParser) -> None:
    """Add `--set`, whose values `settings` returns."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set a key of the model's info, or its device; write KEY:=JSON for a value that is "
        "not text; may be repeated",
    )


def settings(args: Namespace) -> dict[str, Any]:
    """Return the values of `--set` by their keys."""
    return dict(map(_parse_setting, args.set))


def _parse_setting(setting: str) -> tuple[str, Any]:
    """Return the key and the value of `KEY=VALUE` or of `KEY:=JSON`."""
    key, equals, value = setting.partition("=")
    if not equals or not key.removesuffix(":"):
        raise UsageError(f"--set {setting}: expected KEY=VALUE or KEY:=JSON")
    try:
        if key.endswith(":"):
            return key[:-1], parse_json(value)
        return key, int(value) if key in _INTEGER_KEYS else value
    except ModelError as error:
        raise UsageError(f"--set {setting}: {error.cause}") from error
    except ValueError as error:
        raise UsageError(f"--set {setting}: expected a whole number") from error
