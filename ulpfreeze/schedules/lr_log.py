"""Read learning rate logs from TensorBoard, Weights & Biases, Lightning or a spreadsheet."""

import itertools
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.schedules import log_steps
from ulpfreeze.schedules.tables import Table, read_table
from ulpfreeze.support.arrays import as_count, as_number

_LR_NAME = re.compile(r"(?<![a-z])(lrs?|learning ?rates?)(?![a-z])")
_NOT_LR_NAME = re.compile(r"(?<![a-z])(momentum|weight decay)|  (min|max)$")
# Best first: W&B's own `_step` counts calls to log, which need not be optimizer steps.
_STEP_NAMES = (
    r"(.* )?(global|optimizer|current|train(ing)?) ?steps?",
    r"((train|trainer) )?(steps?|iter(ation)?s?|iter num|updates?)( .*)?",
    r" step",
)
_EPOCH_NAME = re.compile(r"((train|trainer|current) )?epochs?( (num|number|idx|index))?")
_CODE_PAGES = ("cp1252", "cp932", "gbk")  # of Excel's plain CSV
_SPIKE_FACTOR = 20  # a value this many times the next highest is taken for a damaged line
_MAX_PLAUSIBLE_LR = 0.25
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_WITH_THOUSANDS_SEPARATORS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


@dataclass(frozen=True)
class LrLog:
    """The learning rates that a file gives for one run."""

    steps: np.ndarray  # optimizer steps from 1, in increasing order
    lrs: np.ndarray
    total_steps: int | None  # the length of the run, if the file states it
    source: str  # the file's name, and how its steps were interpreted


def read_lr_log(path: Path, column: str | None) -> LrLog:
    """Read a log. `column` names its learning rate column, if the user chose one."""
    table = _read_lr_rows(path, column)
    lr_column = _lr_column(path, table, column)
    rows = [(place, row) for place, row in table.rows if row[lr_column].lower() not in _MISSING]
    if not rows:
        raise InputError(
            f"{path} has no learning rates under {table.header[lr_column]!r}: that column is "
            "empty. Export it again, with the learning rate."
        )
    places = [place for place, _ in rows]
    lrs = np.array(
        [_parse_number(path, place, row[lr_column], "learning rate") for place, row in rows]
    )
    if not lrs.any():
        raise InputError(
            f"{path} has only learning rates of 0. Export them with more decimal places."
        )
    # TensorBoard calls the column "Value" whichever metric was exported.
    is_unnamed = column is None and _normalized(table.header[lr_column]) == "value"
    if is_unnamed and lrs.max() > 1:
        raise InputError(
            f"{path} has values up to {lrs.max():g}, more like a loss than a learning rate. "
            "If they are learning rates, name the column lr."
        )

    source = path.name
    step_column = _step_column(path, table, lr_column)
    if step_column is None:
        _check_not_steps(path, lrs)
        steps = np.arange(1.0, lrs.size + 1)
        source += ", a row for each step"
    else:
        steps = _parse_steps(path, [(place, row[step_column]) for place, row in rows])
        if log_steps.counts_from_zero(steps):
            steps = steps + 1
            source += ", whose steps count from 0"
        epochs = _parse_epochs(table.header, [row for _, row in rows])
        if epochs is None:
            log_steps.check_not_repeated(path, steps, lrs, places)
        elif (global_steps := log_steps.global_steps(path, steps, epochs, places)) is not None:
            steps = global_steps
            source += ", with the steps of its epochs added up"
    _check_no_spike(path, lrs, places)

    kept = log_steps.rows_kept_after_resumes(steps, lrs)
    if kept is not None:
        source += f", where a resumed run's rows replace {np.count_nonzero(~kept):,} earlier ones"
        steps, lrs, places = steps[kept], lrs[kept], list(itertools.compress(places, kept))
    steps, lrs = log_steps.one_lr_per_step(path, steps, lrs, places)
    if is_unnamed and (doubt := _why_implausible(lrs)):
        source += f", which may not hold learning rates: {doubt}"
        warnings.warn(f"{path} may not hold learning rates: {doubt}.", RuntimeWarning, stacklevel=3)
    return LrLog(steps, lrs, _total_steps(table), source)


def _read_lr_rows(path: Path, column: str | None) -> Table:
    """Read the table, without repeated headers and the rows of other metrics."""

    def is_lr_column(name: str) -> bool:
        return _is_chosen(name, column) or _normalized(name) == "value" or _is_lr_name(name)

    table = read_table(path, is_lr_column)
    table.rows = [(place, row) for place, row in table.rows if row != table.header]
    for place, row in table.rows:
        if any(row[len(table.header) :]):
            raise InputError(
                f"{path}, {place}, has more cells than the header. If it uses decimal commas, "
                "separate the cells with semicolons."
            )
        row += [""] * (len(table.header) - len(row))
    _keep_lr_rows(path, table)
    return table


def _total_steps(table: Table) -> int | None:
    if table.total_steps:
        return table.total_steps
    for i, name in enumerate(table.header):
        if _normalized(name) in ("total steps", "max steps"):
            for _, row in reversed(table.rows):
                if total := as_count(row[i]):
                    return total
    return None


def _parse_epochs(header: list[str], rows: list[list[str]]) -> np.ndarray | None:
    """Return each row's epoch, also from a cell such as `2/4`. None unless every row has one."""
    for i, name in enumerate(header):
        if _EPOCH_NAME.fullmatch(_normalized(name)):
            epochs = [as_number(row[i].partition("/")[0].replace(",", ".")) for row in rows]
            if None not in epochs:
                return np.array(epochs)
    return None


def _check_not_steps(path: Path, lrs: np.ndarray) -> None:
    """Refuse a log whose only column of numbers holds its steps, not its learning rates."""
    if len(lrs) > 1 and (lrs % 1 == 0).all() and (np.diff(lrs) > 0).all():
        raise InputError(
            f"{path} has only whole numbers that count up, so its learning rate column is empty or "
            "missing. Export it again, with the learning rate."
        )


def _check_no_spike(path: Path, lrs: np.ndarray, places: list[str]) -> None:
    """Refuse a line that was cut within its exponent: it still parses, as a far larger number."""
    if len(lrs) <= 3 or lrs.argmax() == 0:
        return
    second_highest = np.partition(lrs, -2)[-2]
    if 0 < _SPIKE_FACTOR * second_highest < lrs.max():
        raise InputError(
            f"{path}, {places[lrs.argmax()]}: {lrs.max():g} is far above every other learning "
            "rate, as if the line were cut short. Correct or remove it."
        )


def _why_implausible(values: np.ndarray) -> str | None:
    """Say why the values of an unnamed column do not look like learning rates, or return None."""
    if values.max() > _MAX_PLAUSIBLE_LR:
        return f"its values reach {values.max():.2g}, like a loss"
    if log_steps.count_reversals(values) > max(10, len(values) // 3):
        return "its values jump up and down"
    return None


def _normalized(name: str) -> str:
    """Return a column's name in lower case, with a space for each other character."""
    # Weights & Biases puts the run's name before the metric's.
    run, _, metric = name.lower().rpartition(" - ")
    return re.sub(r"[^a-z0-9]", " ", name.lower() if _LR_NAME.fullmatch(run) else metric).rstrip()


def _is_lr_name(name: str) -> bool:
    return bool(_LR_NAME.search(_normalized(name))) and not _NOT_LR_NAME.search(_normalized(name))


def _is_chosen(name: str, column: str | None) -> bool:
    """True if `name` is the user's --lr-column, as UTF-8 or as Excel saves it."""
    if column is None:
        return False
    saved = (column.encode(page, "replace").decode(errors="replace") for page in _CODE_PAGES)
    return name == column or name in saved


def _keep_lr_rows(path: Path, table: Table) -> None:
    """In an export with a row for each run and metric, keep the learning rate. Allow one run."""
    for i, name in enumerate(table.header):
        if _normalized(name) in ("tag", "metric", "key"):
            rows = [(place, row) for place, row in table.rows if _is_lr_name(row[i])]
            if rows or "value" in map(_normalized, table.header):
                table.rows = rows
    for i, name in enumerate(table.header):
        runs = dict.fromkeys(repr(row[i]) for _, row in table.rows if row[i])
        if re.fullmatch("run( ?(id|name))?", _normalized(name)) and len(runs) > 1:
            names = abbreviate_names(runs)
            raise InputError(f"{path} holds several runs ({names}). Export one of them.")


def _lr_column(path: Path, table: Table, column: str | None) -> int:
    header, listed = table.header, abbreviate_names(map(repr, table.header), 8)
    if column is not None:
        if column in header:
            return header.index(column)
        chosen = [i for i, name in enumerate(header) if _is_chosen(name, column)]
        if len(chosen) != 1:
            raise InputError(f"{path} has no column {column!r}. It has {listed}.")
        return chosen[0]
    columns = [i for i, name in enumerate(header) if _is_lr_name(name)]
    columns = columns or [i for i, name in enumerate(header) if _normalized(name) == "value"]
    if not columns:
        raise InputError(f"{path} has no column of learning rates among {listed}. Name it lr.")
    cells = {i: tuple(row[i] for _, row in table.rows) for i in columns}
    filled = [i for i in columns if any(cells[i])] or columns[:1]
    if len({cells[i] for i in filled}) > 1:
        names = abbreviate_names(repr(header[i]) for i in filled)
        raise InputError(
            f"{path} has several columns of learning rates ({names}), for several runs or "
            "parameter groups. Keep only the first group's column; the other groups' learning "
            "rates are read from the checkpoints."
        )
    return filled[0]


def _step_column(path: Path, table: Table, lr_column: int) -> int | None:
    others = {i: _normalized(name) for i, name in enumerate(table.header) if i != lr_column}
    for pattern in _STEP_NAMES:
        columns = [i for i, name in others.items() if re.fullmatch(pattern, name)]
        columns = [i for i in columns if not re.search("  (min|max)$|time|per sec|loss", others[i])]
        if len({tuple(row[i] for _, row in table.rows) for i in columns}) > 1:
            names = abbreviate_names(repr(table.header[i]) for i in columns)
            raise InputError(f"{path} has several columns of steps ({names}). Keep one.")
        if columns:
            return columns[0]
    for i in others:
        cells = [row[i] for _, row in table.rows]
        is_row_index = not others[i] and cells == [str(n) for n in range(len(cells))]
        if any(cells) and not is_row_index and not _is_lr_name(table.header[i]):
            cause = "counts epochs" if "epoch" in others.values() else "has no column of steps"
            raise InputError(f"{path} {cause}. Add a column named step, with the optimizer step.")
    return None


def _parse_number(path: Path, place: str, cell: str, what: str) -> float:
    text = cell.replace("\u2212", "-").replace(",", ".").removeprefix("'")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 2**53:
        raise InputError(
            f"{path}, {place}: {cell[:40]!r} is not a {what}. Correct or remove that row."
        )
    return value


def _parse_steps(path: Path, cells: list[tuple[str, str]]) -> np.ndarray:
    # U+FFFD is what a code page's no-break space or apostrophe becomes.
    texts = [re.sub(r"[\s'\u2019\ufffd]", "", cell) for _, cell in cells]
    if all(re.fullmatch(r"\d{1,3}[.,]000", text) for text in texts):
        place, cell = cells[-1]
        raise InputError(
            f"{path}, {place}: step {cell!r} may have a decimal or a thousands separator. "
            "Write the steps as plain whole numbers."
        )
    if not any(re.fullmatch(r"(0|\d{4,})[.,]000", text) for text in texts):
        texts = [
            re.sub("[.,]", "", t) if _WITH_THOUSANDS_SEPARATORS.fullmatch(t) else t for t in texts
        ]
    steps = [
        _parse_number(path, place, text, "step")
        for (place, _), text in zip(cells, texts, strict=True)
    ]
    for (place, cell), step in zip(cells, steps, strict=True):
        if not step.is_integer():
            raise InputError(
                f"{path}, {place}: step {cell!r} is not a whole number. Give optimizer steps."
            )
    return np.array(steps)
