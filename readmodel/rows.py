"""A table with one row for each file, which `--pretty` prints and `--markdown` builds on."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from modelfmt.errors import in_file
from modelfmt.loading.store import Store
from modelfmt.model.model import Model
from modelfmt.terminal import print_line, print_table
from modelfmt.wording import format_size, pluralize, shorten
from readmodel import viewmodel

FIGURE_COLUMNS = (2, 3, 4)
_MAX_REMARK_LENGTH = 40


class Row(NamedTuple):
    """The cells of a row. The fields' names are the table's headers."""

    file: str
    format: str = ""
    size: str = ""
    parameters: str = ""
    memory: str = ""
    about: str = ""


class ModelTable:
    """Collects a row from each file while it is open, and then prints them all."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self.errors: list[str] = []

    def add(self, store: Store, model_name: str | None) -> None:
        """Add a row for a file. Its figures are those of the named model, or of the default."""
        with in_file(store.name):
            model = store.outline(store.choose(model_name))
            row = Row(
                file=store.name,
                format=store.format,
                size=format_size(viewmodel.total_size(store)),
                parameters=viewmodel.format_count(store.computation(model.name).compute.parameters),
                memory=viewmodel.model_memory(model).total.figure,
                about="; ".join(_remarks(store, model)),
            )
        self._rows.append(row)

    def add_failure(self, file: str, error: str) -> None:
        self._rows.append(Row(file, about="cannot be read"))
        self.errors.append(error)

    def print(self) -> None:
        """Print the title and the rows. Each row stays whole, on one line."""
        title, rows = self.title_and_rows()
        print_line(title)
        print_table(Row._fields, rows, right=FIGURE_COLUMNS)

    def title_and_rows(self) -> tuple[str, list[Row]]:
        """Return a title that names the folder which all files are in, and the rows without it."""
        common = os.path.commonprefix([row.file for row in self._rows])  # noqa: RUF071
        folder = common[: common.rfind(os.sep) + 1]
        counts = pluralize(len(self._rows) - len(self.errors), "model")
        if self.errors:
            counts += f", and {len(self.errors):,} that cannot be read"
        rows = [row._replace(file=row.file.removeprefix(folder)) for row in self._rows]
        return f"{folder}: {counts}" if folder else counts, rows


def _remarks(store: Store, model: Model) -> Iterator[str]:
    for key in ("architecture", "target"):
        if value := model.info.get(key):
            yield shorten(str(value), _MAX_REMARK_LENGTH)
    if len(store.names) > 1:
        yield f"{shorten(model.name, _MAX_REMARK_LENGTH)}, one of {len(store.names):,}"
    if viewmodel.model_memory(model).total.is_estimate:
        yield "memory estimated"
    if missing := sum(file.size is None for file in store.files().values()):
        yield f"{pluralize(missing, 'file')} missing"
