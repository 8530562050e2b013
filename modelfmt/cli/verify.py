"""Check that files are intact, and name what is damaged.

Every byte of a container is checked. A vendor's file is checked for its
structure, the sizes of its data files, and any digests that it states. The
exit code is 3 if any file is damaged, cannot be read or is not signed by --key.
A folder that is not one model stands for all the models in and below it.

examples:
  modelfmt verify llm.bin model.onnx models/
  modelfmt verify model.bin --key public.pem
"""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterable

from modelfmt import terminal
from modelfmt.cli import options
from modelfmt.container.keys import trusted_keys
from modelfmt.errors import describe_error, warn
from modelfmt.gates.verify import verify_file
from modelfmt.loading.collection import Entry, expand
from modelfmt.loading.store import Verification
from modelfmt.wire.locations import display_name

_TRUST = {True: "a given key", False: "not a given key", None: "not checked"}


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_key(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    code, keys = terminal.OK, trusted_keys(args.key)
    for entry in expand(args.files):
        with warnings.catch_warnings(record=True) as raised:
            result = _verify(entry, keys)
        warn_once(raised, [f"{result.file}: {warning}" for warning in result.warnings])
        for problem in result.problems:
            terminal.complain("modelfmt", f"{result.file}: {problem}")
        if args.json:
            is_one_of_several = entry.in_collection or len(args.files) > 1
            terminal.print_json(result.to_json(), one_line=is_one_of_several)
        elif result.ok:
            terminal.print_line(f"{result.file}: ok; {result.summary}")
            for fingerprint, trusted in result.signers:
                terminal.print_line(f"  signed by {fingerprint} ({_TRUST[trusted]})")
        if not result.ok:
            code = terminal.BAD_FILE
    return code


def warn_once(raised: Iterable[warnings.WarningMessage], listed: Iterable[str]) -> None:
    """Print each warning once. A reader's warning is both raised and listed in the result."""
    for message in dict.fromkeys([*(str(warning.message) for warning in raised), *listed]):
        warn(message)


def _verify(entry: Entry, keys: Collection[bytes] | None) -> Verification:
    """Verify a file. An error becomes its result, so that the other files are still checked."""
    name = display_name(entry.location)
    try:
        with terminal.progress_bar(f"verify {name}") as progress:
            return verify_file(entry.require(), keys, progress)
    except terminal.FILE_ERRORS as error:
        problem = describe_error(error, known_file=name)
        return Verification(file=name, format=None, checked="nothing", problems=(problem,))
