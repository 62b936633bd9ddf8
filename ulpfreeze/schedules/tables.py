"""Read CSV, JSON or JSON Lines as a table of text, however a tool or a spreadsheet saved it."""

import csv
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict, as_count
from ulpfreeze.support.files import MAX_HEADER, decode_text, open_input, parse_json

_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.I)

# For an export with no header, by its number of columns. TensorBoard's JSON has three.
_DEFAULT_HEADERS = {1: ["lr"], 2: ["step", "lr"], 3: ["wall time", "step", "value"]}


@dataclass
class Table:
    header: list[str]
    rows: list[tuple[str, list[str]]]  # each row's place ("line 7"), and its cells
    total_steps: int | None = None  # the length of the run, if the file states it


def read_table(path: Path, is_lr_column: Callable[[str], bool]) -> Table:
    """Read the file. `is_lr_column` tests a column's name, and so tells a header from a title."""
    if "tfevents" in path.name or (path.is_dir() and any(path.rglob("*tfevents*"))):
        raise InputError(
            f"{path} is a TensorBoard event log, which cannot be read directly. Open it in "
            "TensorBoard, choose the learning rate "
            "under Scalars, tick `Show data download links`, and give that CSV."
        )
    with open_input(path) as file:
        data = file.read(MAX_HEADER + 1)
        if len(data) > MAX_HEADER:
            raise InputError(
                f"{path} is over {MAX_HEADER:,} bytes. Export the learning rate alone."
            )
        if (text := decode_text(data)) is None:
            raise InputError(f"{path} is not text. Export the learning rate as CSV or JSON.")
        text = re.sub(r"(?m)^(```|//).*", "", text)  # Markdown fences and comments
        if not text.strip():
            raise InputError(f"{path} is empty. Export the learning rate again.")
        if re.match(r'\s*(\{|\[\s*[-\d\[\]{"])', text):
            return _json_table(path, text)
        try:
            return _csv_table(path, text, is_lr_column)
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV ({error}). Export it again.") from None


def _csv_table(path: Path, text: str, is_lr_column: Callable[[str], bool]) -> Table:
    tables: list[tuple[str, Table]] = []  # one for each separator, with its header's line
    split_lines = set()  # header lines that some separator splits into several names
    for separator in ("\t", ";", ",", "|", " "):
        reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        rows = [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
        rows = [(place, row) for place, row in rows if any(row) and not re.match("#.", row[0])]
        # The header is the last row that names a learning rate before the numbers begin.
        header = None
        for i, (_, row) in enumerate(rows):
            if any(_NUMBER.fullmatch(cell) for cell in row):
                if header is not None:
                    break
            elif any(map(is_lr_column, row)) and (
                header is None or len(row) >= len(rows[header][1])
            ):
                header = i
        if header is not None:
            line, names = rows[header]
            if separator == " " and "," in "".join(names):  # a CSV whose names hold spaces
                continue
            if separator != " " and len(names) > 1:
                split_lines.add(line)
            tables.append((line, Table(names, rows[header + 1 :])))
        elif rows and all(_NUMBER.fullmatch(cell) for _, row in rows for cell in row):
            # A single column with decimal commas.
            if all(re.fullmatch(r"0,\d+|\d,\d+e-\d+|0", ",".join(row), re.I) for _, row in rows):
                return Table(["lr"], [(place, [",".join(row)]) for place, row in rows])
            if len(rows[0][1]) <= 2:
                tables.append(("", Table(_DEFAULT_HEADERS[len(rows[0][1])], rows)))
    if not tables:
        raise InputError(
            f"{path} has no column of learning rates. Name that column lr, and name the column of "
            "steps step."
        )

    def plausibility(table: Table) -> tuple[bool, int]:
        lr_columns = [i for i, name in enumerate(table.header) if is_lr_column(name)]
        cells = [row[i] for _, row in table.rows for i in lr_columns if i < len(row)]
        return any(map(_NUMBER.fullmatch, cells)), min(len(table.header), 2)

    # Under the wrong separator, `step,lr` is one name, and the row `7,` is a number.
    readings = [table for line, table in tables if len(table.header) > 1 or line not in split_lines]
    return max(readings, key=plausibility)


def _json_table(path: Path, text: str) -> Table:
    try:
        value = parse_json(path, text)
    except json.JSONDecodeError as error:
        try:
            value = [parse_json(path, line) for line in text.splitlines() if line.strip()]
        except json.JSONDecodeError:
            raise InputError(f"{path} is not valid JSON ({error}). Export it again.") from None
    records = _records(value)
    if not records:
        raise InputError(
            f"{path} holds no table of learning rates. "
            f'Give a list such as [{{"step": 1, "lr": 0.001}}].'
        )
    header = list({str(key): None for record in records for key in record})
    rows = [["" if r.get(key) is None else str(r[key]) for key in header] for r in records]
    entries = [(f"entry {i}", row) for i, row in enumerate(rows, 1)]
    total = as_count(value.get("max_steps")) if isinstance(value, dict) else None
    return Table([key.strip() for key in header], entries, total)


def _records(value: object) -> list[StateDict]:
    """Return any common JSON layout of a table as one dict for each row; [] if it is no table."""
    if isinstance(value, list):
        if all(isinstance(item, dict) for item in value):
            return value
        rows = [item if isinstance(item, list) else [item] for item in value]
        header = _DEFAULT_HEADERS.get(len(rows[0]), [])
        if all(isinstance(cell, str) and not _NUMBER.fullmatch(cell) for cell in rows[0]):
            header, rows = rows[0], rows[1:]
        same_length = all(len(row) == len(header) for row in rows)
        return [dict(zip(header, row, strict=True)) for row in rows] if same_length else []
    if not isinstance(value, dict) or not value:
        return []
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _records([value["columns"], *value["data"]])
    if all(key.isdigit() for key in value):
        return [{"step": step, "lr": lr} for step, lr in value.items()]
    columns = {
        key: list(item.values()) if isinstance(item, dict) else item
        for key, item in value.items()
        if isinstance(item, list) or (isinstance(item, dict) and all(map(str.isdigit, item)))
    }
    nested = [item for item in columns.values() if item and isinstance(item[0], dict | list)]
    if nested:  # such as log_history in trainer_state.json
        return _records(nested[0]) if len(nested) == 1 else []
    if len({len(item) for item in columns.values()}) != 1:
        return []
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
