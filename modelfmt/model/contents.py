"""What a file holds beside each model's description: weights, files and digests.

`ReadResult` is what a vendor's reader returns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.model.computation import Computation
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import EMPTY
from modelfmt.wording import join_names, shorten

if TYPE_CHECKING:
    from modelfmt.model.graph import Graph

ROLES = ("other", "program", "data", "labels")
MEMBER = "member"
"""The role of a `Member` in a listing. As a key of `info`, it says which member a model is."""
_LONGEST_NAME_SHOWN = 80


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    """A file in a container, or a vendor's file or data file as it would be packed.

    Attributes:
        name: Its relative name, with `/` between folders.
        role: `program`, `data`, `labels` or `other`. A file that lies inside a program, as in an
            archive, is a `member`.
        format: Its format, such as `tflite`, or None if that is unknown.
        size: Its length in bytes, or None for a data file that is missing.
        offset: Where a runtime can map it in place, or None if it is cut or compressed.
        digest: Its BLAKE3 in hexadecimal, or None outside a container.
    """

    name: str
    role: str
    format: str | None
    size: int | None
    offset: int | None = None
    digest: str | None = None
    _read: Callable[[], memoryview] = field(repr=False, compare=False)

    def read(self) -> memoryview:
        """Read the whole file.

        Returns:
            Its bytes, read-only. If it has an `offset`, they are a view and not a copy.

        Raises:
            DamagedFileError: It does not match its digest, or it is a missing data file.
        """
        return self._read()


def role_of(name: str, otherwise: str = "data") -> str:
    """Return the role of a file that is not a program, which follows from its name."""
    base_name = name.rpartition("/")[2].lower()
    lists_labels = any(word in base_name for word in ("label", "synset", "classes"))
    return "labels" if lists_labels and base_name.endswith(".txt") else otherwise


class Member(NamedTuple):
    """A file that lies plainly inside a program, such as a model or a tokenizer in a bundle."""

    name: str
    """A relative name that has passed `data_file_name`."""
    offset: int
    size: int
    format: str | None = None


def check_members(members: Iterable[Member], file_size: int) -> None:
    """Raise if members overlap, which could make a small file extract to a huge one."""
    end = 0
    for member in sorted(members, key=lambda member: (member.offset, member.size)):
        if member.offset < end or member.offset + member.size > file_size:
            raise DamagedFileError(f"its member {member.name!r} overlaps another, or its end")
        end = member.offset + member.size


class Weight(NamedTuple):
    """A constant of a model: what it is, and where its bytes lie."""

    tensor: Tensor
    """Its dtype, shape and layout. A container shares one among many weights, without a name."""
    size: int
    """Its bytes as stored."""
    offset: int | None
    """Where they start in their file. None if they are encoded or scattered rather than plain."""
    file: str | None = None
    """The name of the file that holds it.

    A reader leaves this None for the program itself, and the store fills in the program's name. So
    in a `WeightTable`, None means a weight that a container holds outside any file.
    """


def blob_weight(name: str, size: int, offset: int | None) -> Weight:
    """Return weights in a form that only their device understands, listed as bytes."""
    return Weight(Tensor(name=name, dtype="UINT8", shape=[size]), size, offset)


@dataclass(frozen=True, slots=True)
class Overview:
    """Sections that describe a file of several models as a whole, in place of the default's."""

    sections: tuple[str, ...]
    """Their keys in a report."""
    model: Model
    """Holds their values. It is never counted as a model."""


class Submodel(NamedTuple):
    """One of the models in a vendor's file, such as a signature or a compiled shape."""

    model: Model
    weights: Sequence[Weight] = ()
    graph: Callable[[], Graph] | None = None
    """Returns its graph when one is asked for. None if the file does not store its operators."""
    computation: Computation = Computation()
    """What a file without a graph states of the model's operators and totals."""


class Digest(NamedTuple):
    """A checksum that a vendor's file states for a range of itself, or of a data file.

    A reader only reports it. The bytes are hashed when the file is verified or copied.
    """

    subject: str
    """What the range holds, for messages: `the weights of 'net'`."""
    algorithm: str
    """`CRC-32`, `XXH3-64`, or an algorithm of hashlib as it is usually written: `SHA-256`."""
    value: bytes
    """A CRC or an XXH3 has its most significant byte first."""
    offset: int = 0
    size: int | None = None
    """None for all the rest of the file."""
    file: str | None = None
    """The data file's name, or None for the program itself."""
    zeroed: tuple[int, int] = (0, 0)
    """The offset and size of its own field, if that lies in the range and is hashed as zeros."""


class ReadResult(NamedTuple):
    """What a reader finds in a vendor's file."""

    submodels: Sequence[Submodel]
    """At least one, with unique names. The first is the default."""
    data_files: Mapping[str, int] = EMPTY
    """The other files that it needs, by relative name, each with its least possible size."""
    warnings: Sequence[str] = ()
    """What the reader repaired or assumed. Each is shown once, with the file's name."""
    digests: Sequence[Digest] = ()
    """Every checksum that it states for bytes as they are stored. Repeats do no harm."""
    data_files_cover_weights: bool = False
    """Whether the sizes in `data_files` reach past every weight, so the store need not check."""
    data_format: str | None = None
    """The format of the data files, if each is a whole file of a format, as a shard is."""
    other_files: Sequence[str] = ()
    """The files that belong with it but hold no weights, such as a tokenizer. They must exist."""
    members: Sequence[Member] = ()
    """The files inside the program. A model that is one of them names it in `info["member"]`."""
    left_out: Sequence[str] = ()
    """For a folder: what else lies in it, apart from caches. A subfolder's name ends in `/`."""
    problems: Sequence[str] = ()
    """Faults that fail `verify`, but do not stop reading or packing. Each is also a warning."""


class Repairs:
    """Collects what a reader repaired or assumed, as one warning for each kind of repair."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, repair: str, name: str) -> None:
        """Record that `repair`, a clause, applies to the tensor, model or file of this name."""
        self._names.setdefault(repair, {})[repr(shorten(name, _LONGEST_NAME_SHOWN))] = None

    def warnings(self) -> list[str]:
        return [f"{join_names([*names])}: {repair}" for repair, names in self._names.items()]
