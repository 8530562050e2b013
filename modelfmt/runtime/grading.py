"""A classifier's accuracy, on inputs that lie in folders named by their class.

Each model maps the folders to its own classes, so the two may number them differently. An input
counts only if its folder names exactly one class of each model, so both are graded on the same
inputs.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modelfmt.buffers.elements import Array
from modelfmt.loading.labels import Labels
from modelfmt.runtime.accuracy import class_ranks, score_rows

_WORDNET_ID = re.compile(r"(n\d{8})\b,? ?(.*)")
_INDEX = re.compile(r"\d{1,9}", re.A)


class Classes(NamedTuple):
    """How many classes an output has, and their labels if those are known."""

    number: int
    labels: Labels | None


class Grade(NamedTuple):
    """The shares of inputs whose class is a model's best, and among its five best.

    `top5` is None if the model has no more than five classes.
    """

    top1: float
    top5: float | None


class Accuracy(NamedTuple):
    """The grades of both models on one output, over `sample_count` inputs."""

    output: str
    sample_count: int
    a: Grade
    b: Grade
    unmatched_folders: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "a": self.a._asdict(), "b": self.b._asdict()}


def folder_of(file: str) -> str:
    """Return the name of the folder that a file lies in."""
    return os.path.basename(os.path.dirname(os.path.abspath(file)))


class Grader:
    """The running accuracy of two models on one output.

    Attributes:
        output: The output's name in the first model.
        is_labelled: Whether either model has labels for it.
        matched: For each folder that names a class, its index in each model.
        unmatched: The names of the other folders.
        may_count_otherwise: Whether the folders' names are taken for class indices although some
            classes have no folder. The models may then number their classes differently.
    """

    def __init__(self, output: str, folders: Collection[str], a: Classes, b: Classes) -> None:
        self.output = output
        self.is_labelled = bool(a.labels or b.labels)
        in_a, in_b = _match_labels(folders, a.labels), _match_labels(folders, b.labels)
        self.may_count_otherwise = False
        if not (in_a or in_b) and a.number == b.number:
            in_a = in_b = _match_indices(folders, a.number)
            self.may_count_otherwise = 0 < len(set(in_a.values())) < a.number
        self.matched = {name: (in_a[name], in_b[name]) for name in in_a.keys() & in_b.keys()}
        self.unmatched = sorted(set(folders) - self.matched.keys())
        self._classes = a.number, b.number
        self._count = 0
        self._hits = np.zeros((2, 2))  # There is a row for each model: its top-1 and top-5 hits.

    def add(self, file: str, outputs: Sequence[Array | None]) -> None:
        """Count both models' outputs for an input, if its file is in a class's folder."""
        if indices := self.matched.get(folder_of(file)):
            self._count += 1
            self._hits += [*map(_hits, outputs, indices, self._classes)]

    def accuracy(self) -> Accuracy:
        shares = (self._hits / self._count).tolist()
        a, b = (
            Grade(top1, top5 if classes > 5 else None)
            for (top1, top5), classes in zip(shares, self._classes, strict=True)
        )
        return Accuracy(self.output, self._count, a, b, self.unmatched)


def _hits(output: Array | None, index: int, classes: int) -> list[float]:
    """Return the top-1 and top-5 accuracy of a batch of the class `index`. NaN is a miss."""
    rows = None if output is None else score_rows(output)
    if rows is None or rows.shape[1] != classes or np.isnan(rows).any():
        return [0, 0]
    ranks = class_ranks(rows, index)
    return [np.mean(ranks < k).item() for k in (1, 5)]


def _match_labels(folders: Iterable[str], labels: Labels | None) -> dict[str, int]:
    """Return the class of each folder that names exactly one, by the strictest key that it has."""
    classes: dict[tuple[str, str], set[int]] = defaultdict(set)
    by_index: Mapping[int, str] = labels.by_index if labels else {}
    for index, label in by_index.items():
        for key in _keys(label):
            classes[key].add(index)
    matched = {}
    for folder in folders:
        found = next((classes[key] for key in _keys(folder) if key in classes), set())
        if len(found) == 1:
            [matched[folder]] = found
    return matched


def _keys(name: str) -> list[tuple[str, str]]:
    """Return the ways to know a name like `n01440764 tench, Tinca tinca`, the strictest first."""
    plain = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
    keys = [("exact", name)]
    if match := _WORDNET_ID.fullmatch(plain):
        keys.append(("WordNet id", match[1]))
        plain = match[2]
    if plain:
        keys += [("words", plain), *(("synonym", each.strip()) for each in plain.split(","))]
    return keys


def _match_indices(folders: Collection[str], classes: int) -> dict[str, int]:
    """Return the folders that are named by a class's index, counting from 0.

    One number alone may mean anything, and one out of range shows that they count something else.
    """
    numbered = {folder: int(folder) for folder in folders if _INDEX.fullmatch(folder)}
    return numbered if len(numbered) > 1 and max(numbered.values()) < classes else {}
