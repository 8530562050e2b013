"""Sign a container in place, so that --key can prove who made it.

No payload is read, so verify the file first. Several keys may sign one file.
An edit or a repack drops the signatures, so sign last. The password of an
encrypted key is taken from MODELFMT_KEY_PASSWORD, or else is asked for.

example:
  openssl genpkey -algorithm ed25519 -out private.pem
  openssl pkey -in private.pem -pubout -out public.pem
  modelfmt sign model.bin --key private.pem
  modelfmt verify model.bin --key public.pem
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from getpass import getpass

from modelfmt.cli import options
from modelfmt.errors import UsageError
from modelfmt.packing.signing import Signed, sign_file
from modelfmt.terminal import OK, print_line

_PASSWORD_VARIABLE = "MODELFMT_KEY_PASSWORD"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the container's path")
    summary = "an Ed25519 private key, or - for standard input"
    add("--key", action="append", required=True, metavar="PRIVATE.pem", help=summary)
    options.add_json(parser)
    parser.set_defaults(takes_secrets=True)


def run(args: Namespace) -> int:
    if len(args.key) > 1:  # argparse would keep only the last, and say nothing.
        raise UsageError("give one --key, and run the command again for each other key")
    options.print_result(args, sign_file(args.file, args.key[0], _get_password), _print_signed)
    return OK


def _get_password() -> bytes:
    if password := os.environ.get(_PASSWORD_VARIABLE):
        return os.fsencode(password)
    problem = f"the key is encrypted; put its password in {_PASSWORD_VARIABLE}"
    if not sys.stdin.isatty():
        raise UsageError(problem)
    try:
        return os.fsencode(getpass("Password of the key: "))
    except EOFError as error:
        raise UsageError(problem) from error


def _print_signed(result: Signed) -> None:
    print_line(f"{result.file}: signed by {result.fingerprint}")
