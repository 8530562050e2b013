"""Drawing with rich, such that text from a model stays text on any stream."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, NoReturn

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from modelfmt.terminal import encodable
from readmodel.facts.outline import Node
from readmodel.facts.wording import UNKNOWN, clipped

_NARROWEST, _IN_A_PIPE, _WIDEST = 40, 80, 120
_INDENT = _GAP = 2
_NARROWEST_NAMES = 12
_ASCII = str.maketrans("─·█▓▒░▪▲", "-|#=+:.!")

Cell = str | Text


class Row(NamedTuple):
    cells: Sequence[Cell]
    notes: Sequence[Sequence[Cell]] = ()
    """Lists of remarks under the row, as wide as the screen."""


class _Console(Console):
    def on_broken_pipe(self) -> NoReturn:
        raise BrokenPipeError  # rich would exit with 1, which here means that a gate said no


class Screen:
    """No `str` reaches rich, which would read markup and emoji codes in it."""

    def __init__(self) -> None:
        widest = _WIDEST if sys.stdout.isatty() else _IN_A_PIPE
        self.width = max(_NARROWEST, min(shutil.get_terminal_size().columns, widest))
        colors = None if os.environ.get("NO_COLOR") else "auto"
        self._console = _Console(width=self.width, color_system=colors)  # type: ignore[arg-type]

    def text(self, value: Cell, style: str = "") -> Text:
        if isinstance(value, Text):
            return value
        # Escaped before the layout, so that columns are measured as they will be printed.
        inert = encodable(clipped(value), sys.stdout)
        return Text(inert, style or ("dim" if value == UNKNOWN else ""), overflow="fold")

    def glyphs(self, drawing: str, style: str = "") -> Text:
        is_ascii = self._console.options.ascii_only
        return Text(drawing.translate(_ASCII) if is_ascii else drawing, style, overflow="fold")

    def show(self, drawing: RenderableType, indent: int = _INDENT) -> None:
        lines = self._console.render_lines(Padding(drawing, (0, 0, 0, indent)), pad=False)
        for line in lines:
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            self._console.print(text, soft_wrap=True)

    def flow(self, items: Iterable[Cell], indent: int = _INDENT, style: str = "dim") -> None:
        """Items side by side. A line breaks between two of them, rather than within one."""
        separator = self.glyphs(" · ", "dim")
        lines: list[Text] = []
        for item in (self.text(item, style) for item in items):
            if lines and (longer := lines[-1] + separator + item).cell_len <= self.width - indent:
                lines[-1] = longer
            else:
                lines.append(Text.assemble(item, overflow="fold"))
        for line in lines:
            self.show(line, indent)

    def blank(self) -> None:
        self._console.print()

    def title(self, name: str, remarks: Sequence[Cell]) -> None:
        self.flow([self.text(name, "bold"), *remarks], 0)

    def banner(self, name: str, remarks: Sequence[Cell]) -> None:
        self.blank()
        self.title(name, remarks)
        self.show(self.glyphs("─" * self.width, "dim"), 0)

    def heading(self, name: str, *remarks: Cell) -> None:
        self.blank()
        self.flow([self.text(name, "bold cyan"), *remarks], 0, "")

    def note(self, words: str) -> None:
        self.show(self.text(words, "dim"))

    def table(
        self, headers: Sequence[str], rows: Iterable[Row], *, right: Collection[int] = ()
    ) -> None:
        """Each row is a grid of its own, since rich has no cell that spans columns for a note."""
        head = [Row([self.text(header, "dim") for header in headers])] if headers else []
        lines = [([*map(self.text, cells)], notes) for cells, notes in (*head, *rows)]
        widths = self._fit(zip(*(cells for cells, _ in lines), strict=True))
        for cells, notes in lines:
            if cells[0].cell_len > widths[0]:  # better whole, above its row, than cut to ribbons
                self.show(cells[0])
                cells[0] = Text()
            columns = [
                Column(width=width, justify="right" if i in right else "left", overflow="fold")
                for i, width in enumerate(widths)
            ]
            grid = Table.grid(*columns, padding=(0, _GAP, 0, 0))
            grid.add_row(*cells)
            self.show(grid)
            for note in notes:
                self.flow(note, 2 * _INDENT)

    def pairs(self, entries: Sequence[tuple[str, str]]) -> None:
        keys = Column(overflow="fold", max_width=self.width // 2)
        grid = Table.grid(keys, Column(overflow="fold"), padding=(0, _GAP, 0, 0))
        for key, value in entries:
            grid.add_row(self.text(key, "dim"), self.text(value))
        self.show(grid)

    def tree(self, nodes: Sequence[Node], label: str | None = None) -> None:
        root = Tree(self.text(label or "", "dim"), guide_style="dim")
        self._grow(root, nodes)
        root.hide_root = label is None
        self.show(root)

    def _grow(self, parent: Tree, nodes: Sequence[Node]) -> None:
        for key, text, children in nodes:
            parts = (self.text(key, "dim"), self.text(text))
            label = self.text(": ").join(filter(None, parts))
            self._grow(parent.add(label), children)

    def _fit(self, columns: Iterable[Sequence[Text]]) -> list[int]:
        """Names give way first, and then the widest column, so that figures stay whole."""
        widths = [min(max(1, *(cell.cell_len for cell in cells)), self.width) for cells in columns]
        while sum(widths) + _GAP * (len(widths) - 1) > self.width - _INDENT:
            widths[0 if widths[0] > _NARROWEST_NAMES else widths.index(max(widths))] -= 1
        return widths
