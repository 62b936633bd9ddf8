"""Learning rates as TensorBoard, Weights & Biases, Lightning or a spreadsheet exports them."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import MAX_HEADER, decode_text, open_input, parse_json

_RATE = re.compile(r"(?<![a-z])(lrs?|learning ?rates?)(?![a-z])")
_NOT_RATE = re.compile(r"(?<![a-z])(momentum|weight decay)|  (min|max)$")
# Best first: W&B's own `_step` counts calls to log, which need not be optimizer steps.
_STEPS = (
    r"(.* )?(global|optimizer|train(ing)?) ?steps?",
    r"((train|trainer) )?(steps?|iter(ation)?s?|iter num|updates?)( .*)?",
    r" step",
)
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.I)
# Columns of an export that has no header: TensorBoard's JSON has three.
_IMPLIED = {1: ["lr"], 2: ["step", "lr"], 3: ["wall time", "step", "value"]}


@dataclass
class Table:
    header: list[str]
    rows: list[tuple[str, list[str]]]  # where the row is, for messages; its cells


def read_lr_file(path: str | os.PathLike[str], column: str | None = None) -> Schedule:
    path = Path(path)

    def is_rate(name: str) -> bool:
        return name == column or _words(name) == "value" or _names_rate(name)

    table = read_table(path, is_rate)
    table.rows = [(at, row) for at, row in table.rows if row != table.header]
    for at, row in table.rows:
        if any(row[len(table.header) :]):
            raise InputError(
                f"{path}, {at}, has more cells than the header. If its decimals are commas, "
                "separate the cells with semicolons."
            )
        row += [""] * (len(table.header) - len(row))
    _keep_rate_rows(path, table)
    rate = _rate_column(path, table, column)
    rows = [(at, row) for at, row in table.rows if row[rate].lower() not in _MISSING]
    if not rows:
        raise InputError(f"{path} has no rates under {table.header[rate]!r}. Export it again.")
    rates = np.array([_number(path, at, row[rate], "learning rate") for at, row in rows])
    if not rates.any():
        raise InputError(f"{path} has only rates of 0. Export them with more decimal places.")
    if _words(table.header[rate]) == "value" and rates.max() > 1 and column is None:
        raise InputError(
            f"{path} has values up to {rates.max():g}, more like a loss than a learning rate. "
            "If they are rates, name the column lr."
        )
    step = _step_column(path, table, rate)
    if step is None:
        steps, how = np.arange(1.0, rates.size + 1), ", a row for each step"
    else:
        steps, how = _steps(path, [(at, row[step]) for at, row in rows]), ""
        if _counts_from_zero(steps):
            steps, how = steps + 1, ", whose steps count from 0"
    steps, rates = _one_run(path, steps, rates, [at for at, _ in rows])
    return Schedule.from_points(steps, rates, source=f"{path.name}{how}")


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]", " ", name.lower()).rstrip()


def _names_rate(name: str) -> bool:
    return bool(_RATE.search(_words(name))) and not _NOT_RATE.search(_words(name))


def _keep_rate_rows(path: Path, table: Table) -> None:
    """A long export has a row for each run and metric."""
    for i, name in enumerate(table.header):
        if _words(name) in ("tag", "metric", "key"):
            rows = [(at, row) for at, row in table.rows if _names_rate(row[i])]
            if rows or "value" in map(_words, table.header):
                table.rows = rows
    for i, name in enumerate(table.header):
        runs = dict.fromkeys(repr(row[i]) for _, row in table.rows if row[i])
        if re.fullmatch("run( ?(id|name))?", _words(name)) and len(runs) > 1:
            names = abbreviate_names(runs)
            raise InputError(f"{path} holds several runs ({names}). Export one of them.")


def _rate_column(path: Path, table: Table, column: str | None) -> int:
    header, listed = table.header, abbreviate_names(map(repr, table.header), 8)
    if column is not None:
        if column not in header:
            raise InputError(f"{path} has no column {column!r}. It has {listed}.")
        return header.index(column)
    columns = [i for i, name in enumerate(header) if _names_rate(name)]
    columns = columns or [i for i, name in enumerate(header) if _words(name) == "value"]
    if not columns:
        raise InputError(f"{path} has no column of rates among {listed}. Name it lr.")
    cells = {i: tuple(row[i] for _, row in table.rows) for i in columns}
    filled = [i for i in columns if any(cells[i])] or columns[:1]
    if len({cells[i] for i in filled}) > 1:
        names = abbreviate_names(repr(header[i]) for i in filled)
        raise InputError(
            f"{path} has several columns of rates ({names}), for several runs or parameter groups. "
            "Keep the first group's alone; the other groups' rates follow from the checkpoints."
        )
    return filled[0]


def _step_column(path: Path, table: Table, rate: int) -> int | None:
    others = {i: _words(name) for i, name in enumerate(table.header) if i != rate}
    for pattern in _STEPS:
        columns = [i for i, name in others.items() if re.fullmatch(pattern, name)]
        columns = [i for i in columns if not re.search("  (min|max)$|time|per sec|loss", others[i])]
        if len({tuple(row[i] for _, row in table.rows) for i in columns}) > 1:
            names = abbreviate_names(repr(table.header[i]) for i in columns)
            raise InputError(f"{path} has several columns of steps ({names}). Keep one.")
        if columns:
            return columns[0]
    for i in others:
        cells = [row[i] for _, row in table.rows]
        row_numbers = not others[i] and cells == [str(n) for n in range(len(cells))]
        if any(cells) and not row_numbers and not _names_rate(table.header[i]):
            cause = "counts epochs" if "epoch" in others.values() else "has no column of steps"
            raise InputError(f"{path} {cause}. Add a column named step, with the optimizer step.")
    return None


def _number(path: Path, at: str, cell: str, what: str) -> float:
    text = cell.replace("\u2212", "-").replace(",", ".").removeprefix("'")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 2**53:
        raise InputError(
            f"{path}, {at}: {cell[:40]!r} is not a {what}. Correct or remove that row."
        )
    return value


def _steps(path: Path, cells: list[tuple[str, str]]) -> np.ndarray:
    texts = [re.sub(r"[\s'\u2019]", "", cell) for _, cell in cells]
    if all(re.fullmatch(r"\d{1,3}[.,]000", text) for text in texts):
        at, cell = cells[-1]
        raise InputError(
            f"{path}, {at}: step {cell!r} may have a decimal or a thousands separator. "
            "Write the steps as plain whole numbers."
        )
    if not any(re.fullmatch(r"(0|\d{4,})[.,]000", text) for text in texts):
        texts = [re.sub("[.,]", "", t) if _GROUPED.fullmatch(t) else t for t in texts]
    steps = [_number(path, at, text, "step") for (at, _), text in zip(cells, texts, strict=True)]
    for (at, cell), step in zip(cells, steps, strict=True):
        if not step.is_integer():
            raise InputError(f"{path}, {at}: step {cell!r} is not whole. Give optimizer steps.")
    return np.array(steps)


def _counts_from_zero(steps: np.ndarray) -> bool:
    """Step 0 is there, or they run 49, 99, 149 as Lightning's do."""
    unique = np.unique(steps).astype(np.int64)
    gap = np.gcd.reduce(np.diff(unique)) if unique.size > 2 else 1
    return bool(unique[0] == 0 or (gap > 2 and unique[0] == gap - 1))


def _one_run(
    path: Path, steps: np.ndarray, rates: np.ndarray, places: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    unique, first_row, inverse = np.unique(steps, return_index=True, return_inverse=True)
    clash = np.flatnonzero(~np.isclose(rates, rates[first_row][inverse], rtol=1e-6, atol=0))
    if clash.size:
        i = clash[0]
        raise InputError(
            f"{path}, {places[i]}, gives another rate for the step of "
            f"{places[first_row[inverse[i]]]}. It may hold several runs or parameter groups: "
            "export one."
        )

    def turns(values: np.ndarray) -> int:
        slopes = np.sign(np.diff(values))
        return int(np.count_nonzero(np.diff(slopes[slopes != 0])))

    if turns(rates[first_row]) > max(2, turns(rates)):
        back = places[int(np.argmax(np.diff(steps) < 0)) + 1]
        raise InputError(f"{path}, {back}: the steps start again, as in a second run. Export one.")
    return unique, rates[first_row]


def read_table(path: Path, is_rate: Callable[[str], bool]) -> Table:
    """`is_rate` tells a column of rates by its name, and so the header from a title."""
    with open_input(path) as file:
        data = file.read(MAX_HEADER + 1)
        if len(data) > MAX_HEADER:
            raise InputError(
                f"{path} is over {MAX_HEADER:,} bytes. Export the learning rate alone."
            )
        if (text := decode_text(data)) is None:
            raise InputError(f"{path} is not text. Export the learning rate as CSV or JSON.")
        text = re.sub(r"(?m)^(```|//).*", "", text)  # pasted from a page, or commented
        if not text.strip():
            raise InputError(f"{path} is empty. Export the learning rate again.")
        if re.match(r'\s*(\{|\[\s*[-\d\[\]{"])', text):
            return _json_table(path, text)
        try:
            return _csv_table(path, text, is_rate)
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV ({error}). Export it again.") from None


def _csv_table(path: Path, text: str, is_rate: Callable[[str], bool]) -> Table:
    tables = []
    for separator in ("\t", ";", ",", "|", " "):
        reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        rows = [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
        rows = [(at, row) for at, row in rows if any(row) and not re.match("#.", row[0])]
        # The header is the last row that names a rate before the numbers begin.
        header = None
        for i, (_, row) in enumerate(rows):
            if any(_NUMBER.fullmatch(cell) for cell in row):
                if header is not None:
                    break
            elif any(map(is_rate, row)) and (header is None or len(row) >= len(rows[header][1])):
                header = i
        if header is not None:
            tables.append(Table(rows[header][1], rows[header + 1 :]))
        elif rows and all(_NUMBER.fullmatch(cell) for _, row in rows for cell in row):
            if all(re.fullmatch(r"0,\d+|\d,\d+e-\d+|0", ",".join(row), re.I) for _, row in rows):
                return Table(["lr"], [(at, [",".join(row)]) for at, row in rows])
            if len(rows[0][1]) <= 2:
                tables.append(Table(_IMPLIED[len(rows[0][1])], rows))
    if not tables:
        raise InputError(
            f"{path} has no column of learning rates. Name it lr, and the steps' column step."
        )

    def fit(table: Table) -> tuple[bool, int]:
        rates = [i for i, name in enumerate(table.header) if is_rate(name)]
        cells = [row[i] for _, row in table.rows for i in rates if i < len(row)]
        return any(map(_NUMBER.fullmatch, cells)), min(len(table.header), 2)

    return max(tables, key=fit)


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
            f'{path} holds no table of rates. Give a list such as [{{"step": 1, "lr": 0.001}}].'
        )
    header = list({str(key): None for record in records for key in record})
    rows = [["" if r.get(key) is None else str(r[key]) for key in header] for r in records]
    entries = [(f"entry {i}", row) for i, row in enumerate(rows, 1)]
    return Table([key.strip() for key in header], entries)


def _records(value: object) -> list[StateDict]:
    if isinstance(value, list):
        if all(isinstance(item, dict) for item in value):
            return value
        rows = [item if isinstance(item, list) else [item] for item in value]
        header = _IMPLIED.get(len(rows[0]), [])
        if all(isinstance(cell, str) and not _NUMBER.fullmatch(cell) for cell in rows[0]):
            header, rows = rows[0], rows[1:]
        even = all(len(row) == len(header) for row in rows)
        return [dict(zip(header, row, strict=True)) for row in rows] if even else []
    if not isinstance(value, dict) or not value:
        return []
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _records([value["columns"], *value["data"]])
    if all(key.isdigit() for key in value):
        return [{"step": step, "lr": rate} for step, rate in value.items()]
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
