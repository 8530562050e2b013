"""The errors and warnings of modelfmt, and the one place where they are put into words.

Code that finds a fault raises only its reason. On the way up, `in_file`, `in_part` and
`at_json_path` record where it was found. The message is built from those when it is asked for.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class ModelError(Exception):
    """A model, or a file that describes one, cannot be used.

    Attributes:
        file: The path or URL of the file, without credentials, or None if no file is involved.
        cause: The message without the file's name.
    """

    _link = ": "  # what stands between the part and the reason

    def __init__(self, *reason: object, file: str | None = None, part: str | None = None) -> None:
        super().__init__(*reason)
        self.file = file
        self.part = part  # of the file, such as "the header" or "weight 'w'"

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}" if self.file else self.cause

    @property
    def cause(self) -> str:
        reason = str(self.args[0]) if self.args else ""
        return f"{self.part}{self._link}{reason}" if self.part else reason


class DamagedFileError(ModelError):
    """A file is not what was written: it is truncated or altered, or was never the model."""

    _link = " is damaged: "


class TruncatedFileError(DamagedFileError):
    """A file ends early. With `at_least`, its full length is unknown, or an offset is wrong."""

    _link = " is "

    def __init__(
        self, found: int, expected: int, at_least: bool = False, **context: str | None
    ) -> None:
        state, bound = ("truncated or damaged", "at least ") if at_least else ("truncated", "")
        reason = f"{state}: found {found} bytes, expected {bound}{expected}"
        super().__init__(f"{reason}; download or copy it again", **context)
        self._arguments = (found, expected, at_least)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments, vars(self)


class SignatureError(DamagedFileError):
    """A key was given, and the file is unsigned, is signed by other keys, or was changed since."""

    _link = " is refused: "


class UnsupportedFileError(ModelError):
    """A file may be intact, but this release cannot do what was asked with it."""

    _link = " cannot be read: "


WRAP_ADVICE = "'modelfmt pack FILE --spec JSON' can wrap it"


class UnknownFormatError(UnsupportedFileError):
    """A file is not a model that we can read. A spec may still describe it."""


class SpecError(ModelError, ValueError):
    """A description or a buffer breaks a rule.

    Attributes:
        path: The JSON path of the value, such as `input[0].shape`. It may be empty.
        problem: What is wrong with the value.
    """

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    @property
    def cause(self) -> str:
        """The path and the problem."""
        return f"{self.path}: {self.problem}" if self.path else self.problem


class ModelWarning(UserWarning):
    """The work was done, but something deserves a look."""


class UsageError(ValueError):
    """The arguments are wrong, whatever the files hold."""


class UnknownNameError(UsageError, KeyError):
    """A model, tensor, weight or file was asked for by a name that none has."""

    __str__ = ValueError.__str__  # KeyError would quote the message


@contextmanager
def in_file(file: str | None) -> Iterator[None]:
    """Record that errors from within are about `file`, unless they already name a file."""
    try:
        yield
    except ModelError as error:
        error.file = error.file or file
        raise


@contextmanager
def in_part(part: str) -> Iterator[None]:
    """Record that errors from within are about this part of a file, unless they name a smaller one.

    A file that describes something impossible is damaged, so a `SpecError` becomes that.
    """
    try:
        yield
    except SpecError as error:
        raise DamagedFileError(error.cause, file=error.file, part=part) from error
    except ModelError as error:
        error.part = error.part or part
        raise


@contextmanager
def at_json_path(path: str) -> Iterator[None]:
    """Put `path` before the JSON path of a `SpecError` from within."""
    try:
        yield
    except SpecError as error:
        dot = "." if path and error.path[:1] not in ("", "[") else ""
        error.path = f"{path}{dot}{error.path}"
        error.args = (error.path, error.problem)
        raise


def json_step(key: str) -> str:
    """Return a key as a step of a JSON path: `name`, or `['odd name']`."""
    return key if key.isidentifier() else f"[{key!r}]"


def unknown_name(noun: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """Return the error for a name that is not among the `known` names of some `noun`."""
    names = list(islice(known, 9))
    listing = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return UnknownNameError(f"no {noun} is named {name!r}; there is {listing or 'none'}")


def missing_extra(extra: str, purpose: str) -> UnsupportedFileError:
    """Return the error for work that needs one of the package's optional dependencies."""
    return UnsupportedFileError(
        f"{purpose} needs the '{extra}' extra; in modelfmt's checkout, run: "
        f"pip install '.[{extra}]'"
    )


def describe_error(error: BaseException, *, known_file: str | None = None) -> str:
    """Return an error's message for a user. It leaves out `known_file`, which they were told."""
    if isinstance(error, ModelError) and error.file == known_file:
        return error.cause
    if isinstance(error, OSError) and error.strerror:
        if error.filename in (None, known_file):
            return error.strerror
        return f"{error.filename or repr('')}: {error.strerror}"  # an unset variable gives ''
    return "not enough memory" if isinstance(error, MemoryError) else str(error)


def closest_match(word: str, choices: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """Return the choice that `word` most likely misspells, if any is similar enough."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def warn(message: str) -> None:
    """Give a `ModelWarning` that points at the line which called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("modelfmt."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ModelWarning, stacklevel=level)
