"""Printing text and tables to a terminal, within one screen unless the output is verbose."""

import io
from collections.abc import Callable
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console, JustifyMethod
from rich.text import Text

from ulpfreeze.errors import printable
from ulpfreeze.report.tables import Table

_MAX_COLUMNS, _MAX_LINES = 100, 30
_RESERVED_LINES = 4  # for the two closing lines, the typed command and the next prompt
_PIPE_COLUMNS = 240
HARM_COLOURS = {"none": "green", "minor": "yellow", "severe": "red", "undetermined": "default"}


def console(file: io.StringIO | None = None) -> Console:
    """Make a console that reads no markup in tensor names, and is wide enough for them if piped."""
    out = Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not out.is_terminal:
        out.width = _PIPE_COLUMNS
    return out


def rich_table(table: Table) -> rich.table.Table:
    converted = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, title in enumerate(table.header):
        justify: JustifyMethod = "left" if i < table.text_columns else "right"
        converted.add_column(title, justify=justify, overflow="fold")
    for row in table.rows:
        converted.add_row(*(Text(printable(cell)) for cell in row))
    return converted


class _Block(NamedTuple):
    content: Text | rich.table.Table
    wrap: bool


class Screen:
    """Collects text for 100 columns by 30 lines. Optional text is added only while it fits.

    `omitted` counts the optional texts that did not fit. Verbose output has no limit.
    """

    def __init__(self, out: Console, verbose: bool) -> None:
        self.omitted = 0
        self._out, self._verbose = out, verbose
        self._width = out.width if verbose else min(out.width, _MAX_COLUMNS)
        self._blocks: list[_Block] = []
        self._lines_used = _RESERVED_LINES

    def add_text(self, text: str | None, style: str = "", optional: bool = False) -> None:
        """Add a paragraph, unless `text` is None or empty."""
        if text:
            is_verbose_pipe = self._verbose and not self._out.is_terminal
            self._add(_Block(Text(printable(text), style), wrap=not is_verbose_pipe), optional)

    def add_code(self, code: str) -> None:
        """Add indented code. It is never wrapped, so that it can be copied."""
        for line in code.splitlines():
            self._add(_Block(Text(printable(f"    {line}"), "cyan"), wrap=False))

    def add_table(self, table: Table | None) -> None:
        if table is not None:
            self.add_blank_line()
            self._add(_Block(rich_table(table), wrap=True))
            self.add_blank_line()

    def add_blank_line(self) -> None:
        """Add a blank line, unless it would be the first line or follow another."""
        if self._blocks and self._blocks[-1].content != Text():
            self._add(_Block(Text(), wrap=True))

    def print(self) -> None:
        for content, wrap in self._blocks:
            lines = [content] if isinstance(content, Text) and not wrap else self._wrap(content)
            for line in lines:
                line.rstrip()
                self._out.print(line, soft_wrap=True)

    def _add(self, block: _Block, optional: bool = False) -> None:
        height = len(self._wrap(block.content))
        if optional and not self._verbose and self._lines_used + height > _MAX_LINES:
            self.omitted += 1
        else:
            self._blocks.append(block)
            self._lines_used += height

    def _wrap(self, content: Text | rich.table.Table) -> list[Text]:
        options = self._out.options.update(width=self._width)
        lines = self._out.render_lines(content, options, pad=False)
        return [
            Text.assemble(*((segment.text, segment.style or "") for segment in line))
            for line in lines
        ]


def as_text(show: Callable[[Console], None]) -> str:
    """Return what `show` prints to a console."""
    text = io.StringIO()
    show(console(text))
    return text.getvalue().rstrip()
