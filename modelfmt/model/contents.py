"""What a file holds beside each model's description."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import EMPTY
from modelfmt.words import listed, shortened

ROLES = ("other", "program", "data", "labels")
_LONGEST_NAME_SHOWN = 80


def role_of(name: str, otherwise: str = "data") -> str:
    """The role of a file that is not a program, by its name."""
    base_name = name.rpartition("/")[2].lower()
    lists_labels = any(word in base_name for word in ("label", "synset", "classes"))
    return "labels" if lists_labels and base_name.endswith(".txt") else otherwise


class Weight(NamedTuple):
    """A named constant in a program or in one of its data files."""

    tensor: Tensor
    size: int
    """Bytes as stored."""
    offset: int | None
    """Where they start in the file; None where they are encoded or scattered, not plain."""
    file: str | None = None
    """The data file's name; None for the program itself."""


def blob_weight(name: str, size: int, offset: int | None) -> Weight:
    """Weights in a form that only their device understands, listed as bytes."""
    return Weight(Tensor(name=name, dtype="UINT8", shape=[size]), size, offset)


@dataclass(frozen=True, slots=True)
class Overview:
    """Sections that describe a file of several models as a whole, in place of the default's."""

    sections: tuple[str, ...]
    """Their keys in a report."""
    model: Model
    """Holds their values. It is never counted as a model."""


class Submodel(NamedTuple):
    model: Model
    weights: Sequence[Weight] = ()


class Digest(NamedTuple):
    """A checksum that a vendor's file states for a range of itself, or of a data file.

    A reader only reports it. The bytes are hashed when the file is verified or copied.
    """

    subject: str
    """What the range holds, for messages: `the weights of 'net'`."""
    algorithm: str
    """`CRC-32`, or an algorithm of hashlib as it is usually written: `SHA-256`, `MD5`."""
    value: bytes
    """A CRC has its most significant byte first."""
    offset: int = 0
    size: int | None = None
    """None for all the rest of the file."""
    file: str | None = None
    """The data file's name; None for the program itself."""


class Repairs:
    """Collects what a reader repaired or assumed, as one warning for each kind of repair."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, repair: str, name: str) -> None:
        """Record that `repair`, a clause, applies to the tensor, model or file of this name."""
        self._names.setdefault(repair, {})[repr(shortened(name, _LONGEST_NAME_SHOWN))] = None

    def warnings(self) -> list[str]:
        return [f"{listed([*names])}: {repair}" for repair, names in self._names.items()]


class Program(NamedTuple):
    """What a reader finds in a vendor's file."""

    submodels: Sequence[Submodel]
    """At least one, uniquely named; the first is the default."""
    data_files: Sequence[str] = ()
    """The files beside it that hold its weights, by their relative names."""
    data_file_sizes: Mapping[str, int] = EMPTY
    """The least size of a data file, where it holds more than the plain weights show."""
    warnings: Sequence[str] = ()
    """What the reader repaired or assumed. Each is shown once, with the file's name."""
    digests: Sequence[Digest] = ()
    """Every checksum that it states for bytes as they are stored. Repeats do no harm."""
