"""The arguments that several subcommands share, and the printing that `--json` chooses."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from modelfmt.errors import ModelError, UsageError
from modelfmt.terminal import print_json
from modelfmt.wire.text import parse_json

if TYPE_CHECKING:
    from modelfmt.loading.revision import Reviser

# `--set` reads the values of these keys as integers, and all others as text.
_INTEGER_KEYS = ("device", "core_num", "args_num", "batch_num", "tile_num")


def add_files(parser: ArgumentParser) -> None:
    """Add one or more files to read."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="a model's path or URL")


def add_json(parser: ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def print_result(args: Namespace, result: Any, print_text: Callable[[Any], None]) -> None:
    """Print a result as JSON if `--json` was given, and otherwise with `print_text`."""
    if args.json:
        print_json(result.to_json())
    else:
        print_text(result)


def add_repeatable(parser: ArgumentParser, flag: str, metavar: str, summary: str) -> None:
    """Add a flag whose values are collected in a list."""
    text = f"{summary}; may be repeated"
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def add_key(parser: ArgumentParser) -> None:
    """Add `--key`. Its value is None, and not an empty list, if it is not given."""
    summary = "refuse a file unless this key signed it; if it is repeated, any one key will do"
    parser.add_argument("--key", action="append", metavar="PUBLIC.pem", help=summary)


def add_model(parser: ArgumentParser, purpose: str) -> None:
    """Add `--model`. `purpose` continues the words "the model" in its help."""
    parser.add_argument("--model", metavar="NAME", help=f"the model {purpose} (default: the first)")


def reviser(args: Namespace, file_count: int, *, keep_dynamic: bool = False) -> Reviser | None:
    """Return what the flags of `terminal.add_sizing_flags` ask for, or None if none is given."""
    revise: Reviser | None = None
    if args.infer or args.shape:
        from modelfmt.runtime.inference import Inference, parse_shapes  # it imports numpy

        revise = Inference(parse_shapes(args.shape), file_count, keep_dynamic=keep_dynamic)
    if args.context:
        from modelfmt.loading.context import ContextLength

        revise = ContextLength(args.context, file_count, revise)
    return revise


def add_set(parser: ArgumentParser) -> None:
    """Add `--set`, whose values `settings` returns."""
    summary = "set a key of the model's info, or its device; use KEY:=JSON if it is not text"
    add_repeatable(parser, "--set", "KEY=VALUE", summary)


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
