"""Flags that several commands have."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from modelfmt.errors import ModelError, UsageError
from modelfmt.wire.text import parse_json

_WHOLE_NUMBERS = ("device", "core_num", "args_num", "batch_num", "tile_num")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_model(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--model", metavar="NAME", help=f"the model {purpose} (default: the first)")


def add_set(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set an info key or the device; KEY:=JSON gives a value of any type",
    )


def settings(args: Namespace) -> dict[str, Any]:
    return dict(map(parse_setting, args.set))


def parse_setting(setting: str) -> tuple[str, Any]:
    """`KEY=VALUE`, whose value is text but for a few counts, or `KEY:=JSON`."""
    key, equals, value = setting.partition("=")
    if not equals or not key.removesuffix(":"):
        raise UsageError(f"--set {setting}: expected KEY=VALUE or KEY:=JSON")
    try:
        if key.endswith(":"):
            return key[:-1], parse_json(value)
        return key, int(value) if key in _WHOLE_NUMBERS else value
    except ModelError as error:
        raise UsageError(f"--set {setting}: {error.cause}") from error
    except ValueError as error:
        raise UsageError(f"--set {setting}: expected a whole number") from error
