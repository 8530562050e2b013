"""What an open file offers to the commands, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from modelfmt.errors import UnsupportedFileError, unknown_name
from modelfmt.loading.meter import Progress
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.wire.source import Buffer, Source


class FileFacts(NamedTuple):
    name: str
    role: str
    format: str | None
    size: int | None
    """None for a data file that is missing."""
    offset: int | None
    digest: str | None


class WeightFacts(NamedTuple):
    kind: Tensor
    """Its description, whose own `name` is not to be relied on."""
    size: int
    file: str | None
    """The file of which it is a part, if any."""
    offset: int | None
    """Where it starts in that file, or 0 without one. None where it is not stored plainly."""


class CheckedDigest(NamedTuple):
    """A digest that a vendor's file states, and whether the bytes that it covers match it."""

    subject: str
    algorithm: str
    file: str
    offset: int
    size: int
    ok: bool

    def mismatch(self) -> str:
        return (
            f"damaged: the {self.algorithm} of {self.subject} differs from the one that the model "
            "states; download or copy it again"
        )


class WeightTable(ABC):
    """One model's weights, by row."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self) -> Mapping[str, int]:
        """Each name with its row, in order."""

    def find(self, name: str) -> int | None:
        return self.rows().get(name)

    @abstractmethod
    def kind(self, row: int) -> Tensor: ...

    @abstractmethod
    def facts(self, row: int) -> WeightFacts: ...

    @abstractmethod
    def read(self, row: int) -> memoryview:
        """The bytes as stored. An error from here does not yet say which weight it is about."""

    def digest(self, row: int) -> bytes:
        from modelfmt.container.digests import digest

        # Any number of weights may lie on one range of a file.
        _, size, file, offset = self.facts(row)
        place = row if file is None else (file, offset, size)
        if place not in self._digests:
            self._digests[place] = digest(self.read(row))
        return self._digests[place]

    @cached_property
    def _digests(self) -> dict[object, bytes]:
        return {}


class Store(ABC):
    source: Source
    format: str
    names: Sequence[str]
    """Of its models; the first is the default."""
    warnings: Sequence[str] = ()
    """What its reader repaired or assumed. Opening the file has already warned of each."""

    @property
    def overview(self) -> Overview | None:
        return None

    @abstractmethod
    def model(self, name: str) -> Model: ...

    @abstractmethod
    def weights(self, model: str) -> WeightTable: ...

    @abstractmethod
    def files(self, model: str | None = None) -> Mapping[str, FileFacts]:
        """Every file, or one model's with its program first."""

    @abstractmethod
    def read_file(self, name: str) -> memoryview: ...

    @abstractmethod
    def file_blocks(self, name: str) -> Iterator[Buffer]:
        """A file's bytes in bounded memory. Damage may be raised only after the last block."""

    def check_stated_digests(
        self, files: Collection[str | None], progress: Progress | None = None
    ) -> list[CheckedDigest]:
        """Check the digests that a vendor's program states for these files, or parts of them.

        A container has none of these: its own digests are checked by every read.
        """
        return []

    def program(self, model: str) -> FileFacts | None:
        return next((file for file in self.files(model).values() if file.role == "program"), None)

    def local_paths(self) -> list[str]:
        """The files on this machine that it reads."""
        return [self.source.path] if self.source.path else []

    def has_model(self, name: object) -> bool:
        return name in self._name_set

    @cached_property
    def _name_set(self) -> frozenset[str]:
        return frozenset(self.names)

    def choose(self, name: str | None) -> str:
        """The name of the model that was asked for, or of the default."""
        if name is not None and not self.has_model(name):
            raise unknown_name(f"model of {self.source.name}", name, self.names)
        return self.names[0] if name is None else name

    def close(self) -> None:
        self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def not_plain() -> UnsupportedFileError:
    return UnsupportedFileError("its file stores it encoded or elsewhere, not as a plain array")
