"""TFLite models that are members of a larger file, for the readers of such bundles.

Each member is read as the TFLite file that it is, and then described as a part of the bundle. Its
data files, if it has any, are the members beside it. So extracting the members gives files that
LiteRT can load.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, ModelError, TruncatedFileError, UnsupportedFileError
from modelfmt.limits import WorkBudget
from modelfmt.model.contents import MEMBER, Member, ReadResult, Submodel, Weight
from modelfmt.model.model import changed
from modelfmt.model.names import check_file_names, unique_names
from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, RangeSource, Source

TFLITE = registry.by_name("tflite")
MAX_MEMBERS = 256  # A real bundle has about ten.


class EmbeddedModel(NamedTuple):
    """A member that is a TFLite file."""

    name: str
    """The name of its model. If it has several signatures, each is `<name>/<signature>`."""
    member: Member
    found: ReadResult
    """What `read_member` returned for it."""
    info: Mapping[str, Any]
    """What the bundle states about it, beginning with the bundle's own `format`."""


def check_member_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise UnsupportedFileError(f"it holds more than the limit of {MAX_MEMBERS} members")


def read_member(source: Source, member: Member) -> ReadResult:
    """Describe a member of `source` that is a TFLite file, as if it were a file of its own."""
    bundle = Bundle(RangeSource(source, Extent(member.offset, member.size), member.name))
    with in_member(member.name):
        if not TFLITE.has_magic_of(bundle.head):
            raise DamagedFileError("it is not a TFLite model")
        found = registry.read(TFLITE, bundle)
    bundle.forget_parsing()
    return found


@contextmanager
def in_member(name: str) -> Iterator[None]:
    """Record that errors from within are about this member, which is no file of its own."""
    try:
        yield
    except ModelError as error:
        error.part = f"its member {name!r}"
        error.file = None if error.file == name else error.file
        raise


def describe(
    source: Source, models: Sequence[EmbeddedModel], members: Sequence[Member]
) -> ReadResult:
    """Return the description of a bundle, given its models and all of its members."""
    check_file_names(member.name for member in members)
    by_name = {member.name: member for member in members}
    budget = WorkBudget(source.size)
    submodels: list[Submodel] = []
    names, warnings = [], []
    for model in models:
        data_files = _data_files(model, by_name)
        own_warnings = [*model.found.warnings]
        for missing in (name for name in model.found.data_files if name not in data_files):
            own_warnings.append(f"its data file {missing!r} is missing from the bundle")
        warnings += [f"{model.member.name}: {warning}" for warning in own_warnings]
        for submodel in model.found.submodels:
            is_only = len(model.found.submodels) == 1
            names.append(model.name if is_only else f"{model.name}/{submodel.model.name}")
            budget.charge(len(repr(model.info)))  # Each signature repeats it.
            weights = [_moved(weight, model.member, data_files) for weight in submodel.weights]
            described = changed(submodel.model, info=_info(model, submodel.model.info))
            submodels.append(submodel._replace(model=described, weights=weights))
    renamed = [
        submodel._replace(model=changed(submodel.model, name=name))
        for submodel, name in zip(submodels, unique_names(names), strict=True)
    ]
    return ReadResult(renamed, warnings=warnings, members=members)


def _data_files(model: EmbeddedModel, members: Mapping[str, Member]) -> dict[str, Member]:
    """Return the members that hold a model's weights, by the names that the model gives them."""
    folder, found = posixpath.dirname(model.member.name), {}
    for name, least_size in model.found.data_files.items():
        if member := members.get(posixpath.join(folder, name)):
            if member.size < least_size:
                raise TruncatedFileError(
                    member.size, least_size, at_least=True, part=f"its member {member.name!r}"
                )
            found[name] = member
    return found


def _moved(weight: Weight, program: Member, data_files: Mapping[str, Member]) -> Weight:
    """Return a weight with its offset counted from the start of the bundle."""
    holder = program if weight.file is None else data_files.get(weight.file)
    if holder is None or weight.offset is None:
        return Weight(weight.tensor, weight.size, None)
    return Weight(weight.tensor, weight.size, holder.offset + weight.offset)


def _info(model: EmbeddedModel, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the bundle's facts, and then the member's. The format is now the bundle's."""
    info = {"name": own["name"], **model.info, MEMBER: model.member.name}
    info |= {key: value for key, value in own.items() if key not in (*info, "format_version")}
    metadata = {**(model.info.get("metadata") or {}), **own.get("metadata", {})}
    return info | {"metadata": metadata or None}
