"""Learning rates as TensorBoard, Weights & Biases, Lightning or a spreadsheet exports them."""

import itertools
import math
import os
import re
import warnings
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.schedules.completion import completed
from ulpfreeze.schedules.epochs import check_not_repeated, global_steps
from ulpfreeze.schedules.schedule import Overrides, Schedule
from ulpfreeze.schedules.tables import Table, read_table
from ulpfreeze.support.arrays import as_count, as_number
from ulpfreeze.support.checks import check_steps

_RATE = re.compile(r"(?<![a-z])(lrs?|learning ?rates?)(?![a-z])")
_NOT_RATE = re.compile(r"(?<![a-z])(momentum|weight decay)|  (min|max)$")
# Best first: W&B's own `_step` counts calls to log, which need not be optimizer steps.
_STEPS = (
    r"(.* )?(global|optimizer|current|train(ing)?) ?steps?",
    r"((train|trainer) )?(steps?|iter(ation)?s?|iter num|updates?)( .*)?",
    r" step",
)
_EPOCH = re.compile(r"((train|trainer|current) )?epochs?( (num|number|idx|index))?")
_CODE_PAGES = ("cp1252", "cp932", "gbk")  # of Excel's plain CSV
_SPIKE, _LIKELY = 20, 0.25  # times the next highest rate; the highest of a usual schedule
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


def read_lr_file(path: str | os.PathLike[str], column: str | None, given: Overrides) -> Schedule:
    """`given` completes a log that covers only a part of its run."""
    path = Path(path)
    if given.steps is not None:
        check_steps("steps", given.steps, least=1)

    def is_rate(name: str) -> bool:
        return _is_chosen(name, column) or _words(name) == "value" or _names_rate(name)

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
        raise InputError(
            f"{path} has no rates under {table.header[rate]!r}: that column is empty. "
            "Export it again, with the learning rate."
        )
    rates = np.array([_number(path, at, row[rate], "learning rate") for at, row in rows])
    if not rates.any():
        raise InputError(f"{path} has only rates of 0. Export them with more decimal places.")
    if _words(table.header[rate]) == "value" and rates.max() > 1 and column is None:
        raise InputError(
            f"{path} has values up to {rates.max():g}, more like a loss than a learning rate. "
            "If they are rates, name the column lr."
        )
    step = _step_column(path, table, rate)
    places = [at for at, _ in rows]
    if step is None:
        _check_not_steps(path, rates)
        steps, how = np.arange(1.0, rates.size + 1), ", a row for each step"
    else:
        steps, how = _steps(path, [(at, row[step]) for at, row in rows]), ""
        if _counts_from_zero(steps):
            steps, how = steps + 1, ", whose steps count from 0"
        epochs = _epochs(table.header, [row for _, row in rows])
        if epochs is None:
            check_not_repeated(path, steps, rates, places)
        elif (counted := global_steps(path, steps, epochs, places)) is not None:
            steps = counted
            how += ", with the steps of its epochs added up"
    _check_no_spike(path, rates, places)
    if (live := _after_resumes(steps, rates)) is not None:
        how += f", where a resumed run's rows replace {np.count_nonzero(~live):,} earlier ones"
        steps, rates, places = steps[live], rates[live], list(itertools.compress(places, live))
    steps, rates = _one_run(path, steps, rates, places)
    if _words(table.header[rate]) == "value" and column is None and (why := _unlikely(rates)):
        how += f", which is no likely rate: {why}"
        warnings.warn(f"{path} is no likely learning rate: {why}.", RuntimeWarning, stacklevel=3)
    logged = Schedule.from_points(steps, rates, source=f"{path.name}{how}")
    return completed(logged, steps, given._replace(steps=given.steps or _total_steps(table)), path)


def _total_steps(table: Table) -> int | None:
    lengths = (
        i for i, name in enumerate(table.header) if _words(name) in ("total steps", "max steps")
    )
    cells = (row[i] for i in lengths for _, row in reversed(table.rows))
    return table.total_steps or next(filter(None, map(as_count, cells)), None)


def _epochs(header: list[str], rows: list[list[str]]) -> np.ndarray | None:
    """Each row's epoch, also from a cell such as `2/4`. None unless every row has one."""
    for i, name in enumerate(header):
        if _EPOCH.fullmatch(_words(name)):
            epochs = [as_number(row[i].partition("/")[0].replace(",", ".")) for row in rows]
            if None not in epochs:
                return np.array(epochs)
    return None


def _check_not_steps(path: Path, rates: np.ndarray) -> None:
    """Where the learning rates are missing, a log's one column of numbers is its steps."""
    if len(rates) > 1 and (rates % 1 == 0).all() and (np.diff(rates) > 0).all():
        raise InputError(
            f"{path} has only whole numbers that count up, so its learning rate column is empty or "
            "missing. Export it again, with the learning rate."
        )


def _check_no_spike(path: Path, rates: np.ndarray, places: list[str]) -> None:
    """A line that is cut within its exponent is still a number."""
    if len(rates) > 3 and 0 < _SPIKE * np.partition(rates, -2)[-2] < rates.max() and rates.argmax():
        raise InputError(
            f"{path}, {places[rates.argmax()]}: {rates.max():g} is far above every other rate, as "
            "if the line were cut short. Correct or remove it."
        )


def _after_resumes(steps: np.ndarray, rates: np.ndarray) -> np.ndarray | None:
    """The rows that no resume has replaced; None if the steps never go back as by a resume."""
    back = np.flatnonzero(np.diff(steps) <= 0) + 1
    if (
        not 0 < len(back) <= max(1, len(steps) // 10)
        or steps[back].min() <= np.sort(steps[: back[0]])[:2].max()
    ):
        return None
    live = steps < np.append(np.minimum.accumulate(steps[::-1])[-2::-1], np.inf)
    repeats = np.allclose(np.interp(steps, steps[live], rates[live]), rates, rtol=1e-6, atol=0)
    stray = steps[-1] < steps.max() and back[-1] == len(steps) - 1  # one row, out of order
    return None if repeats or stray else live


def _unlikely(rates: np.ndarray) -> str | None:
    """For values whose column has no name."""
    if rates.max() > _LIKELY:
        return f"its values reach {rates.max():.2g}, as a loss's do"
    return "its values jump up and down" if _turns(rates) > max(10, len(rates) // 3) else None


def _turns(values: np.ndarray) -> int:
    slopes = np.sign(np.diff(values))
    return int(np.count_nonzero(np.diff(slopes[slopes != 0])))


def _words(name: str) -> str:
    # Weights & Biases puts the run's name before the metric's.
    run, _, metric = name.lower().rpartition(" - ")
    return re.sub(r"[^a-z0-9]", " ", name.lower() if _RATE.fullmatch(run) else metric).rstrip()


def _names_rate(name: str) -> bool:
    return bool(_RATE.search(_words(name))) and not _NOT_RATE.search(_words(name))


def _is_chosen(name: str, column: str | None) -> bool:
    """True if `name` is the user's --lr-column, as UTF-8 or as Excel saves it."""
    if column is None:
        return False
    saved = (column.encode(page, "replace").decode(errors="replace") for page in _CODE_PAGES)
    return name == column or name in saved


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
        if column in header:
            return header.index(column)
        chosen = [i for i, name in enumerate(header) if _is_chosen(name, column)]
        if len(chosen) != 1:
            raise InputError(f"{path} has no column {column!r}. It has {listed}.")
        return chosen[0]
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
    # U+FFFD is what a code page's no-break space or apostrophe becomes.
    texts = [re.sub(r"[\s'\u2019\ufffd]", "", cell) for _, cell in cells]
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
            "export one. If its steps start again in each epoch, log the global step."
        )

    if _turns(rates[first_row]) > max(2, _turns(rates)):
        back = places[int(np.argmax(np.diff(steps) < 0)) + 1]
        raise InputError(
            f"{path}, {back}: the steps start again, as in a second run or a new epoch. "
            "Export one run, with its global step."
        )
    return unique, rates[first_row]
