"""Find the checkpoints under some paths, and read their steps from their names."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.files import SUFFIXES
from ulpfreeze.checkpoints.files.tensor import NotACheckpoint
from ulpfreeze.checkpoints.layouts import read_file, read_folder
from ulpfreeze.checkpoints.layouts.folder import SHARD
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.stream.non_weights import AVERAGE
from ulpfreeze.support.files import as_input_error

# What trainers save beside the weights.
SIDE_FILE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|rng_state|random_states|training_args)(?![a-z]).*"
)
_MAX_DEPTH = 3  # Lightning saves under lightning_logs/version_0/checkpoints
_COUNT = r"(\d+)(k(?![a-z]))?"
_STEP = re.compile(rf"(?:step|(?<![a-z])(?:iter(?:ation|_num)?|it|update))s?[-_= ]?{_COUNT}")
_STEP_AFTER = re.compile(rf"(?<![\d.a-z]){_COUNT}[-_]?(?:steps|iters)$")
_CHECKPOINT_NUMBER = re.compile(
    rf"(?:^|(?:checkpoint|ckpt|chkpt|snapshot|^model|^weights)[-_= .]?){_COUNT}$"
)
EPOCH = re.compile(r"(?:epoch|(?<![a-z])(?:ep|e))s?[-_= ]?\d+|\d+[-_]?epochs?(?![-_= ]?\d)")
# A version, a metric, a learning rate, a date, or a labelled number that counts something else.
_NOT_A_STEP = re.compile(
    r"-v\d+$|\d+(?:\.\d+)?e-\d+|\d+\.\d+|\d{4}-\d\d-\d\d|(?:seed|rank|fold|run|trial|version)[-_=]?\d+"
)


class Finder:
    """Finds checkpoints, and keeps a list of the files that it skipped and of the broken ones."""

    def __init__(self) -> None:
        self.skipped: list[Path] = []
        self.broken: list[InputError] = []

    def find(self, paths: Sequence[Path]) -> list[RawCheckpoint]:
        checkpoints = []
        for path in sorted(set(paths)):
            if not path.exists():
                raise InputError(f"{path} does not exist. Check the path.")
            broken_before = len(self.broken)
            try:
                found = self._in_folder(path, _MAX_DEPTH) if path.is_dir() else [read_file(path)]
            except _SeveralRuns:
                raise
            except InputError as error:
                self.broken.append(error)
                continue
            if not found and len(self.broken) == broken_before:
                problem = "holds no checkpoints" if any(path.iterdir()) else "is empty"
                self.broken.append(
                    InputError(
                        f"{path} {problem}. Give the folder that the run saved into, with "
                        "checkpoint folders or .safetensors, .pt, .ckpt, .npy or .npz files."
                    )
                )
            checkpoints += found
        return checkpoints

    def _in_folder(self, path: Path, depth: int) -> list[RawCheckpoint]:
        """Read a folder as one checkpoint or as a run, or else search `depth` levels below it."""
        with as_input_error(path):
            entries = sorted(p for p in path.iterdir() if not p.name.startswith("."))
        # Ignore unreadable folders such as lost+found, unless they are named for a step.
        folders = [
            p for p in entries if p.is_dir() and (os.access(p, os.R_OK | os.X_OK) or is_numbered(p))
        ]
        files = [p for p in entries if p.name.endswith(SUFFIXES) and not p.is_dir()]
        side_files = [p for p in files if SIDE_FILE.fullmatch(p.name)]
        files = [p for p in files if not SIDE_FILE.fullmatch(p.name)]
        # Trainer saves the final model into the run's own folder, so numbered checkpoints take
        # priority over weights that lie in the folder itself.
        candidates = [p for p in (*folders, *files) if not SHARD.search(p.name)]
        numbered = sum(step is not None for step in named_steps(candidates))
        is_run = numbered > 0
        is_step = numbered == 1 and is_numbered(path)
        if (is_step or not is_run) and (saved := read_folder(path)):
            return [saved]
        self.skipped += side_files
        if is_run:
            files = [p for p in files if not SHARD.search(p.name)]
        checkpoints = self._read_entries([*folders, *files])
        if not checkpoints and is_run and (saved := read_folder(path)):
            return [saved]
        if checkpoints or not depth:
            return checkpoints
        broken_before = len(self.broken)
        below = {p: inner for p in folders if (inner := self._in_folder(p, depth - 1))}
        if len(below) > 1:
            runs = abbreviate_names(below)
            raise _SeveralRuns(f"{path} holds several runs: {runs}. Give one of them.")
        if below:
            del self.broken[:broken_before]
        return next(iter(below.values()), [])

    def _read_entries(self, paths: list[Path]) -> list[RawCheckpoint]:
        """Read a run's entries. One with no weights is broken if named like the others."""
        checkpoints: list[RawCheckpoint] = []
        unread: list[tuple[Path, InputError | None]] = []
        for path in paths:
            try:
                saved = self._read_step_folder(path) if path.is_dir() else read_file(path)
            except NotACheckpoint as error:
                unread.append((path, error))
            except InputError as error:
                self.broken.append(error)
            else:
                if saved:
                    checkpoints.append(saved)
                else:
                    unread.append((path, None))
        checkpoints = self._without_side_arrays(checkpoints)
        patterns = {name_pattern(saved.path) for saved in checkpoints}
        for path, cause in unread:
            if name_pattern(path) in patterns or (cause and not checkpoints and is_numbered(path)):
                empty = f"{path} holds no weights: its save was cut short. Copy it again."
                self.broken.append(cause or InputError(empty))
            elif cause and len(paths) == 1:
                self.broken.append(cause)
            elif cause:
                self.skipped.append(path)
        return checkpoints

    def _without_side_arrays(self, checkpoints: list[RawCheckpoint]) -> list[RawCheckpoint]:
        """Skip arrays such as losses.npy, which share neither a name pattern nor any tensor."""
        counts = Counter(name_pattern(saved.path) for saved in checkpoints)
        typical = max(
            checkpoints,
            key=lambda s: (counts[name_pattern(s.path)] > 1, len(s.tensors), is_numbered(s.path)),
            default=None,
        )
        if typical is None or not (typical.step is not None or is_numbered(typical.path)):
            return checkpoints
        unlike = [
            saved for saved in checkpoints if name_pattern(saved.path) != name_pattern(typical.path)
        ]
        side_arrays = [
            saved.path for saved in unlike if typical.tensors.keys().isdisjoint(saved.tensors)
        ]
        self.skipped += side_arrays
        return [saved for saved in checkpoints if saved.path not in side_arrays]

    def _read_step_folder(self, path: Path) -> RawCheckpoint | None:
        if saved := read_folder(path):
            return saved
        files = [p for p in path.iterdir() if p.name.endswith(SUFFIXES)]
        files = [p for p in files if not SIDE_FILE.match(p.name)]
        if not is_numbered(path) or len(files) != 1:
            return None
        return replace(read_file(files[0]), path=path)


class _SeveralRuns(InputError):
    """A folder holds several runs. Nothing is broken, so `skip_broken` does not apply."""


def without_averages(checkpoints: list[RawCheckpoint], notes: list[str]) -> list[RawCheckpoint]:
    """Drop the checkpoints that are named as weight averages (EMA, SWA), unless all of them are."""
    plain = [saved for saved in checkpoints if not AVERAGE.search(saved.path.name)]
    if plain and len(plain) < len(checkpoints):
        names = abbreviate_names(c.path.name for c in checkpoints if AVERAGE.search(c.path.name))
        notes.append(f"Skipped files that are named as weight averages (EMA or SWA): {names}.")
    return plain or checkpoints


def is_numbered(path: Path) -> bool:
    return named_step(path) is not None


def stem(path: Path) -> str:
    name = path.name or path.resolve().name
    return next((name[: -len(s)] for s in SUFFIXES if name.endswith(s)), name).lower()


def name_pattern(path: Path) -> str:
    """Return the name with its numbers blanked, which all checkpoints of one script share."""
    return re.sub(r"\d+(\.\d+)?", "#", path.name)


def labelled_step(path: Path) -> int | None:
    """Return the number that the name explicitly calls a step, as in `step_100`."""
    name = stem(path)
    match = _STEP.search(name) or _STEP_AFTER.search(name)
    return _parse_count(*match.groups()) if match else None


def named_step(path: Path) -> int | None:
    """Return the step that one name gives, as in `ckpt_100`. `gpt2` and `resnet-50` give none."""
    if (step := labelled_step(path)) is not None:
        return step
    match = _CHECKPOINT_NUMBER.search(_NOT_A_STEP.sub("", stem(path)).rstrip("-_"))
    return _parse_count(*match.groups()) if match else None


def named_steps(paths: list[Path]) -> list[int | None]:
    """Return each name's `named_step`, or else the one number that varies among similar names."""
    steps = [named_step(path) for path in paths]
    by_pattern: dict[str, list[int]] = {}
    for i, path in enumerate(paths):
        if steps[i] is None:
            by_pattern.setdefault(name_pattern(path), []).append(i)
    for members in by_pattern.values():
        names = [_NOT_A_STEP.sub("#", EPOCH.sub("#", stem(paths[i]))) for i in members]
        numbers = [[_parse_count(*groups) for groups in re.findall(_COUNT, name)] for name in names]
        if len({len(row) for row in numbers}) > 1:
            continue
        varying = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
        if len(varying) == 1:
            for i, step in zip(members, varying[0], strict=True):
                steps[i] = step
    return steps


def _parse_count(digits: str, thousands: str | None) -> int:
    return int(digits) * (1000 if thousands else 1)
