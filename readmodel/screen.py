"""The terminal that `--pretty` draws on: headings, tables and trees, made with rich.

A model's names may hold anything, and they must stay text on any stream. So control codes and
characters that the stream cannot encode are escaped, and rich is given only `Text`, because it
would read markup and emoji codes in a `str`. Long text wraps, unless a table asks to clip it.
"""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, NoReturn

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from modelfmt.terminal import encodable, printable
from readmodel.viewmodel import UNKNOWN, OutlineNode, truncate

_MIN_WIDTH, _MAX_WIDTH, _PIPE_WIDTH = 40, 120, 80
_INDENT = _COLUMN_GAP = 2
_MIN_NAME_WIDTH, _MIN_CLIPPED_WIDTH = 12, 7
_TO_ASCII = str.maketrans("─·█▓▒░▪▲", "-|#=+:.!")

Cell = str | Text


class Row(NamedTuple):
    """A row of a table. Each of its notes is a list of phrases that is printed below it."""

    cells: Sequence[Cell]
    notes: Sequence[Sequence[Cell]] = ()


class _Console(Console):
    def on_broken_pipe(self) -> NoReturn:
        raise BrokenPipeError  # rich would exit with 1, which is our code for a failed gate


class Screen:
    """Standard output. `text` and `glyphs` make a `Text`, and the other methods print."""

    def __init__(self) -> None:
        max_width = _MAX_WIDTH if sys.stdout.isatty() else _PIPE_WIDTH
        self.width = max(_MIN_WIDTH, min(shutil.get_terminal_size().columns, max_width))
        colors = None if os.environ.get("NO_COLOR") else "auto"
        self._console = _Console(width=self.width, color_system=colors)  # type: ignore[arg-type]

    def text(self, value: Cell, style: str = "") -> Text:
        """Return a string as text that is safe to print. A `Text` is returned unchanged."""
        if isinstance(value, Text):
            return value
        # Escaping comes before the layout, so that columns are measured as they will be printed.
        escaped = encodable(truncate(value), sys.stdout)
        return Text(escaped, style or ("dim" if value == UNKNOWN else ""), overflow="fold")

    def glyphs(self, glyphs: str, style: str = "") -> Text:
        """Return our own drawing characters, or their ASCII stand-ins if the stream needs those."""
        is_ascii = self._console.options.ascii_only
        return Text(glyphs.translate(_TO_ASCII) if is_ascii else glyphs, style, overflow="fold")

    def print(self, renderable: RenderableType, indent: int = _INDENT) -> None:
        """Print anything that rich can render, without the spaces that it adds to a line's end."""
        for line in self._console.render_lines(Padding(renderable, (0, 0, 0, indent)), pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            if (escaped := printable(text.plain)) != text.plain:  # wrapping put `::` at its start
                text = Text(escaped)
            self._console.print(text, soft_wrap=True)

    def phrases(self, phrases: Iterable[Cell], indent: int = _INDENT, style: str = "dim") -> None:
        """Print phrases side by side. A line breaks between two of them rather than within one."""
        separator = self.glyphs(" · ", "dim")
        lines: list[Text] = []
        for phrase in phrases:
            text = self.text(phrase, style)
            if lines and (joined := lines[-1] + separator + text).cell_len <= self.width - indent:
                lines[-1] = joined
            else:
                lines.append(Text.assemble(text, overflow="fold"))
        for line in lines:
            self.print(line, indent)

    def blank_line(self) -> None:
        self._console.print()

    def title(self, name: str, remarks: Sequence[Cell]) -> None:
        self.phrases([self.text(name, "bold"), *remarks], indent=0)

    def underlined_title(self, name: str, remarks: Sequence[Cell]) -> None:
        self.blank_line()
        self.title(name, remarks)
        self.print(self.glyphs("─" * self.width, "dim"), indent=0)

    def heading(self, name: str, *remarks: Cell) -> None:
        self.blank_line()
        self.phrases([self.text(name, "bold cyan"), *remarks], indent=0, style="")

    def note(self, sentence: str) -> None:
        self.print(self.text(sentence, "dim"))

    def table(
        self,
        headers: Sequence[str],
        rows: Iterable[Row],
        *,
        right: Collection[int] = (),
        clipped: int | None = None,
    ) -> None:
        """Print a table. `right` lists the right-aligned columns.

        Its names are in the first column and are printed whole. If they are in the column
        `clipped` instead, each keeps as much of its end as there is room for.
        """
        head = [Row([self.text(header, "dim") for header in headers])] if headers else []
        lines = [([*map(self.text, row.cells)], row.notes) for row in (*head, *rows)]
        by_column = zip(*(cells for cells, _ in lines), strict=True)
        widths = self._column_widths(by_column, clipped)
        # Each row is a grid of its own, because rich has no cell that spans columns for a note.
        for cells, notes in lines:
            if clipped is not None:
                cells[clipped] = _keep_end(cells[clipped], widths[clipped])
            elif cells[0].cell_len > widths[0]:  # a long name reads better on a line of its own
                self.print(cells[0])
                cells[0] = Text()
            columns = [
                Column(width=width, justify="right" if i in right else "left", overflow="fold")
                for i, width in enumerate(widths)
            ]
            grid = Table.grid(*columns, padding=(0, _COLUMN_GAP, 0, 0))
            grid.add_row(*cells)
            self.print(grid)
            for note in notes:
                self.phrases(note, indent=2 * _INDENT)

    def _column_widths(self, columns: Iterable[Sequence[Text]], clipped: int | None) -> list[int]:
        """Return widths that fit the screen. Names shrink first, so that figures stay whole."""
        widths = [min(max(1, *(cell.cell_len for cell in cells)), self.width) for cells in columns]
        names, least = (0, _MIN_NAME_WIDTH) if clipped is None else (clipped, _MIN_CLIPPED_WIDTH)
        while sum(widths) + _COLUMN_GAP * (len(widths) - 1) > self.width - _INDENT:
            column = names if widths[names] > least else widths.index(max(widths))
            widths[column] -= 1
        return widths

    def key_values(self, pairs: Iterable[tuple[Cell, Cell]]) -> None:
        keys = Column(overflow="fold", max_width=self.width // 2)
        grid = Table.grid(keys, Column(overflow="fold"), padding=(0, _COLUMN_GAP, 0, 0))
        for key, value in pairs:
            grid.add_row(self.text(key, "dim"), self.text(value))
        self.print(grid)

    def tree(self, nodes: Sequence[OutlineNode], label: str | None = None) -> None:
        root = Tree(self.text(label or "", "dim"), guide_style="dim", hide_root=label is None)
        self._add_nodes(root, nodes)
        self.print(root)

    def _add_nodes(self, parent: Tree, nodes: Sequence[OutlineNode]) -> None:
        for node in nodes:
            parts = (self.text(node.key, "dim"), self.text(node.text))
            label = self.text(": ").join(part for part in parts if part)
            self._add_nodes(parent.add(label), node.children)


def _keep_end(text: Text, width: int) -> Text:
    """Return text that fits a width, with three dots in place of its start if it is too long."""
    if text.cell_len <= width:
        return text
    end = text.plain[-width:]
    while end and cell_len(f"...{end}") > width:
        end = end[1:]
    return Text(f"...{end}", text.style, overflow="fold")
