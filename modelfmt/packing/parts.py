"""The inputs of `pack`: each is opened and described, and its models and files get their names."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path, PurePath

from modelfmt.errors import UsageError, warn
from modelfmt.loading.detection import open_store
from modelfmt.loading.revision import RevisedStore, Reviser, Revision, revisions_from_programs
from modelfmt.loading.store import Store, WeightTable
from modelfmt.model.computation import Computation
from modelfmt.model.contents import Overview, StoredFile
from modelfmt.model.model import changed
from modelfmt.model.names import folders_of, name_on_disk
from modelfmt.packing.precedence import let_spec_win
from modelfmt.packing.safeguards import warn_of_mistakes
from modelfmt.report.spec import DescribedModel, Spec, SpecLike
from modelfmt.vendors import file_names, registry
from modelfmt.wire.locations import Location, display_name, first_same_file, is_same_file

_MAX_FOLDER_CHARS = 60  # at four bytes each, a name that every file system takes


@dataclass(frozen=True, kw_only=True)
class Part:
    """One input of `pack`: a file, a spec, or a file with its spec.

    Attributes:
        file: A path, a URL or bytes.
        spec: A JSON report, as a mapping, a path or text. It describes a file that modelfmt
            cannot read, or adds to one that it can.
        name: A name for its model. If it has several, each is named `<name>/<its own name>`.
    """

    file: Location | None = None
    spec: SpecLike | None = None
    name: str | None = None

    def __repr__(self) -> str:
        file = None if self.file is None else display_name(self.file)
        return f"Part(file={file!r}, spec={self.spec!r}, name={self.name!r})"


@dataclass
class OpenPart:
    """A `Part` whose file is open and whose spec has been applied."""

    store: Store | None
    models: list[DescribedModel]
    """Each has an `origin`, which is its name in the store, or None if only the spec knows it."""
    overview: Overview | None
    name: str | None
    stem: str | None
    """The file's name without its extension, or the spec's if there is no file."""
    left_out: Sequence[str] = ()
    """If its file is a folder: what lies there, but is no part of the model."""
    spec_wins: bool = False
    """Whether its spec was allowed to contradict what a reader found."""
    folder: str | None = None
    """Where its files go in the container, if their names clash with another part's."""

    def packed_name(self, file: str) -> str:
        return file if self.folder is None else f"{self.folder}/{file}"

    @cached_property
    def weight_tables(self) -> dict[str, WeightTable]:
        """The weights of the store's models that are packed, by origin."""
        origins = [found.origin for found in self.models if found.origin is not None]
        return {origin: self.store.weights(origin) for origin in origins} if self.store else {}

    @cached_property
    def files(self) -> list[StoredFile]:
        """The files of the models that are packed, and those that belong to no model."""
        if self.store is None:
            return []
        kept = {file for found in self.models for file in self.store.files(found.origin)}
        kept.update(self._attachments)
        return [file for file in self.store.files().values() if file.name in kept]

    def files_of(self, origin: str | None) -> list[str]:
        """Return one model's files. If the part has a folder, they include its attachments.

        Otherwise its labels would belong to no model, and other parts' models would use them too.
        """
        own = list(self.store.files(origin)) if self.store else []
        return own if self.folder is None else list(dict.fromkeys(own + self._attachments))

    def described_by_program(self, origin: str | None) -> bool | None:
        """Return whether a model was read from its program, or None if that need not be recorded.

        It is left out where a reader would infer the same answer. A container of wrapped
        programs then stays at format 1.0, which release 1.0 can still edit.
        """
        if self.store is None:
            return None
        was_read = origin is not None and self.store.is_described_by_program(origin)
        value = was_read and not self.spec_wins
        value_if_absent = self.store.was_read_by_release_1_0(self.store.program(origin))
        return None if value == value_if_absent else value

    def computation(self, found: DescribedModel) -> Computation:
        """Return what a model computes. A spec cannot overrule the graph of its program."""
        if self.store is None or found.origin is None:
            return found.computation
        stored = self.store.stated_computation(found.origin)
        if stored.operators is not None and self.store.is_described_by_program(found.origin):
            return stored
        return found.computation if found.computation.is_known else stored

    @cached_property
    def _attachments(self) -> list[str]:
        store = self.store
        owned = {file for name in store.names for file in store.files(name)} if store else set()
        return [name for name in (store.files() if store else ()) if name not in owned]


def open_parts(
    parts: Sequence[Part], attached: Mapping[str, Path], cleanup: ExitStack, revise: Reviser | None
) -> list[OpenPart]:
    """Open the parts. An attachment may serve as the file of weights that a model does not name.

    It serves no file that has a namesake among the parts, since it could be meant for either.
    """
    names = [PurePath(display_name(part.file or "")).name for part in parts]
    counts = Counter(names)
    return [
        _open_part(part, attached if counts[name] == 1 else {}, cleanup, revise)
        for part, name in zip(parts, names, strict=True)
    ]


def _open_part(
    part: Part, attached: Mapping[str, Path], cleanup: ExitStack, revise: Reviser | None
) -> OpenPart:
    """Open a part's file, which `cleanup` will close. Apply its spec, and then `revise`."""
    spec = None if part.spec is None else Spec.load(part.spec)
    if part.file is None:
        if spec is None:
            raise UsageError("a part needs a file or a spec")
        opened = OpenPart(None, [], None, part.name, spec.file and PurePath(spec.file).stem)
    else:
        needs_model = spec is not None and spec.needs_model()
        store = open_store(
            part.file, may_wrap=spec is not None, spec_needs_model=needs_model, attached=attached
        )
        cleanup.enter_context(store)
        _warn_of_replaced_files(store, attached)
        store.check_structure(to_rewrite=True)
        left_out = store.left_out()
        store = RevisedStore(store, revisions_from_programs(store))
        models = [DescribedModel(name, store.model(name)) for name in store.names]
        opened = OpenPart(store, models, store.overview, part.name, _stem(store), left_out)
    if spec is not None:
        _apply_spec(opened, spec)
    if revise and opened.store:
        # The spec comes first, so that it is held against the file and not against what is added.
        described = {f.origin: Revision(f.model) for f in opened.models if f.origin is not None}
        opened.store = store = cleanup.enter_context(revise(RevisedStore(opened.store, described)))
        opened.models = [
            found if found.origin is None else found._replace(model=store.model(found.origin))
            for found in opened.models
        ]
    return opened


def _warn_of_replaced_files(store: Store, attached: Mapping[str, Path]) -> None:
    if store.source.path is None:
        return
    for name in attached.keys() & store.files().keys():
        beside = Path(store.source.path).parent / name
        is_used = first_same_file([attached[name]], store.non_container_paths())
        if is_used and beside.exists() and not is_same_file(beside, attached[name]):
            warn(f"{store.name}: the attachment {attached[name]} is packed in place of {beside}")


def _stem(store: Store) -> str:
    """Return a name without its extension. The dot in a folder such as `Qwen2.5` starts none."""
    is_plain_folder = os.path.isdir(store.name) and not file_names.is_package(store.base_name)
    return store.base_name if is_plain_folder else PurePath(store.base_name).stem


def _apply_spec(part: OpenPart, spec: Spec) -> None:
    store, known = part.store, {found.origin: found.model for found in part.models}
    format_ = registry.by_name(store.format if store else None)
    if store and known and format_.has_reader and not format_.read_by_release_1_0:
        part.spec_wins = True
        described = let_spec_win(spec, known, store.name)
    else:
        described = spec.describe([*known.values()], store.described_by_programs() if store else ())
    part.models, part.overview = list(described.models), described.overview or part.overview
    for found in part.models:
        warn_of_mistakes(found.model, known.get(found.origin))


def name_models(parts: Sequence[OpenPart]) -> None:
    """Give each model its name. If two models have the same name, file names are used instead."""
    for part in parts:
        _rename(part, part.name)
    if _repeated_names(parts):
        for part in parts:
            _rename(part, None if part.name else part.stem)
    if repeated := _repeated_names(parts):
        raise UsageError(f"two models are named {repeated[0]!r}; name each as NAME=FILE")


def _rename(part: OpenPart, name: str | None) -> None:
    if not name:
        return
    for index, found in enumerate(part.models):
        new_name = f"{name}/{found.model.name}" if len(part.models) > 1 else name
        part.models[index] = found._replace(model=changed(found.model, name=new_name))


def _repeated_names(parts: Sequence[OpenPart]) -> list[str]:
    counts = Counter(found.model.name for part in parts for found in part.models)
    return [name for name, times in counts.items() if times > 1]


def separate_clashing_files(parts: Sequence[OpenPart], attached: Iterable[str]) -> None:
    """Give a part its own folder if one of its files clashes by name with another part's.

    All of a part's files move together, since a program finds its data by relative names.
    """
    clashing = _clashing_parts(parts)
    staying = (f.name for i, part in enumerate(parts) if i not in clashing for f in part.files)
    taken = {name_on_disk(name.partition("/")[0]) for name in staying}
    taken.update(map(name_on_disk, attached))
    for part in (parts[index] for index in sorted(clashing)):
        first_model = part.models[0].model
        name = part.name or (part.stem if len(part.models) > 1 else None) or first_model.name
        stem = re.sub(r"[^\w#+.-]", "_", name)[:_MAX_FOLDER_CHARS].strip(".") or "model"
        candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
        part.folder = next(folder for folder in candidates if name_on_disk(folder) not in taken)
        taken.add(name_on_disk(part.folder))


def _clashing_parts(parts: Sequence[OpenPart]) -> set[int]:
    """Return the positions of the parts whose files cannot all lie in one folder."""
    owners: dict[str, dict[int, tuple[Store, StoredFile]]] = defaultdict(dict)
    for index, part in enumerate(parts):
        for file in part.files:
            assert part.store is not None
            owners[name_on_disk(file.name)][index] = (part.store, file)
    clashing: set[int] = set()
    for name, namesakes in owners.items():
        if len(namesakes) > 1 and (
            len({(f.name, f.size, f.role == "program") for _, f in namesakes.values()}) > 1
            or len({store.file_digest(file.name) for store, file in namesakes.values()}) > 1
        ):
            clashing.update(namesakes)
        for folder in folders_of(name):
            if folder in owners:  # it is a file in one part, and a folder in another
                clashing.update(namesakes, owners[folder])
    return clashing
