"""Text and tables for a terminal, within one screen unless all is asked for."""

import io
from collections.abc import Callable

import rich.table
from rich import box
from rich.console import Console, JustifyMethod
from rich.text import Text

from ulpfreeze.errors import printable
from ulpfreeze.report.tables import Table

_COLUMNS, _ROWS = 100, 30
_RESERVED = 3  # rows: the command, the last line, and the next prompt
COLOURS = {"none": "green", "minor": "yellow", "severe": "red", "undetermined": "default"}


def console(file: io.StringIO | None = None) -> Console:
    """One that never reads markup into a name, and wraps none when the output is piped."""
    out = Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not out.is_terminal:
        out.width = 240
    return out


def draw(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, title in enumerate(table.header):
        justify: JustifyMethod = "left" if i < table.text_columns else "right"
        drawn.add_column(title, justify=justify, overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


class Screen:
    """Lines for a terminal of 100 by 30. What is optional is added only while it fits."""

    def __init__(self, out: Console, verbose: bool) -> None:
        self._out, self._verbose, self.dropped = out, verbose, 0
        self._width = out.width if verbose else min(out.width, _COLUMNS)
        self._parts: list[Text | rich.table.Table] = []
        self._used = _RESERVED

    def say(self, text: str | None, style: str = "", optional: bool = False) -> None:
        if text:
            self._add(Text(printable(text), style), optional)

    def code(self, code: str) -> None:
        for line in code.splitlines():
            self.say(f"    {line}", "cyan")

    def table(self, table: Table | None) -> None:
        if table is not None:
            self.gap()
            self._add(draw(table), optional=False)
            self.gap()

    def gap(self) -> None:
        if self._parts and self._parts[-1] != Text():
            self._add(Text(), optional=False)

    def _lines(self, part: Text | rich.table.Table) -> list[Text]:
        options = self._out.options.update(width=self._width)
        lines = self._out.render_lines(part, options, pad=False)
        return [Text.assemble(*((s.text, s.style or "") for s in line)) for line in lines]

    def _add(self, part: Text | rich.table.Table, optional: bool) -> None:
        height = len(self._lines(part))
        if optional and not self._verbose and self._used + height > _ROWS:
            self.dropped += 1
        else:
            self._parts.append(part)
            self._used += height

    def print(self) -> None:
        for part in self._parts:
            # Code stays on one line, so that it can be copied.
            whole = isinstance(part, Text) and (
                part.style == "cyan" or (self._verbose and not self._out.is_terminal)
            )
            for line in [part] if isinstance(part, Text) and whole else self._lines(part):
                line.rstrip()
                self._out.print(line, soft_wrap=True)


def as_text(show: Callable[[Console], None]) -> str:
    text = io.StringIO()
    show(console(text))
    return text.getvalue().rstrip()
