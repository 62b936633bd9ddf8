"""Finding the checkpoints under some paths, and their steps, from their names or contents."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint, Saves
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
_DEEPEST = 3  # Lightning's is lightning_logs/version_0/checkpoints
_COUNT = r"(\d+)(k(?![a-z]))?"
_STEP = re.compile(rf"(?:step|(?<![a-z])(?:iter(?:ation|_num)?|it|update))s?[-_= ]?{_COUNT}")
_STEP_AFTER = re.compile(rf"(?<![\d.a-z]){_COUNT}[-_]?(?:steps|iters)$")
_SAVE = re.compile(rf"(?:^|(?:checkpoint|ckpt|chkpt|snapshot|^model|^weights)[-_= .]?){_COUNT}$")
EPOCH = re.compile(r"(?:epoch|(?<![a-z])(?:ep|e))s?[-_= ]?\d+|\d+[-_]?epochs?(?![-_= ]?\d)")
# A version, a metric, a rate, a date, or a labelled number that counts something else.
_OTHER = re.compile(
    r"-v\d+$|\d+(?:\.\d+)?e-\d+|\d+\.\d+|\d{4}-\d\d-\d\d|(?:seed|rank|fold|run|trial|version)[-_=]?\d+"
)


class Finder:
    """Collects checkpoints, with the files that were passed over and those that are broken."""

    def __init__(self) -> None:
        self.skipped: list[Path] = []
        self.broken: list[InputError] = []

    def find(self, paths: Sequence[Path]) -> Saves:
        saves = []
        for path in sorted(set(paths)):
            if not path.exists():
                raise InputError(f"{path} does not exist. Check the path.")
            before = len(self.broken)
            try:
                here = self.folder(path, _DEEPEST) if path.is_dir() else [read_file(path)]
            except _SeveralRuns:
                raise
            except InputError as error:
                self.broken.append(error)
                continue
            if not here and len(self.broken) == before:
                empty = "is empty" if not any(path.iterdir()) else "holds no checkpoints"
                kinds = "checkpoint folders or .safetensors, .pt, .ckpt, .npy or .npz files"
                remedy = f"Give the folder that the run saved into, with {kinds}."
                self.broken.append(InputError(f"{path} {empty}. {remedy}"))
            saves += here
        return saves

    def folder(self, path: Path, depth: int) -> Saves:
        with as_input_error(path):
            entries = sorted(p for p in path.iterdir() if not p.name.startswith("."))
        # Such as lost+found. One that is named for a step is reported.
        folders = [
            p for p in entries if p.is_dir() and (os.access(p, os.R_OK | os.X_OK) or is_numbered(p))
        ]
        files = [p for p in entries if p.name.endswith(SUFFIXES) and not p.is_dir()]
        side = [p for p in files if SIDE_FILE.fullmatch(p.name)]
        files = [p for p in files if not SIDE_FILE.fullmatch(p.name)]
        # Trainer saves the final model into the run's own folder, so numbered saves come first.
        saves = [p for p in (*folders, *files) if not SHARD.search(p.name)]
        numbered = sum(step is not None for step in named_steps(saves))
        is_run, is_step = numbered > 0, numbered == 1 and is_numbered(path)
        if (is_step or not is_run) and (saved := read_folder(path)):
            return [saved]
        self.skipped += side
        if is_run:
            files = [p for p in files if not SHARD.search(p.name)]
        checkpoints = self.entries([*folders, *files])
        if not checkpoints and is_run and (saved := read_folder(path)):
            return [saved]
        if checkpoints or not depth:
            return checkpoints
        before = len(self.broken)
        below = {p: inner for p in folders if (inner := self.folder(p, depth - 1))}
        if len(below) > 1:
            runs = abbreviate_names(below)
            raise _SeveralRuns(f"{path} holds several runs: {runs}. Give one of them.")
        if below:
            del self.broken[:before]
        return next(iter(below.values()), [])

    def entries(self, paths: list[Path]) -> Saves:
        saves: Saves = []
        unread: list[tuple[Path, InputError | None]] = []
        for path in paths:
            try:
                saved = self.step_folder(path) if path.is_dir() else read_file(path)
            except NotACheckpoint as error:
                unread.append((path, error))
            except InputError as error:
                self.broken.append(error)
            else:
                saves.append(saved) if saved else unread.append((path, None))
        saves = self.without_side_arrays(saves)
        families = {family(saved.path) for saved in saves}
        for path, cause in unread:
            if family(path) in families or (cause and not saves and is_numbered(path)):
                empty = f"{path} holds no weights: its save was cut short. Copy it again."
                self.broken.append(cause or InputError(empty))
            elif cause and len(paths) == 1:
                self.broken.append(cause)
            elif cause:
                self.skipped.append(path)
        return saves

    def without_side_arrays(self, saves: Saves) -> Saves:
        """Arrays such as losses.npy: named unlike the run's saves, with none of their tensors."""
        counts = Counter(family(saved.path) for saved in saves)
        usual = max(
            saves,
            key=lambda s: (counts[family(s.path)] > 1, len(s.tensors), is_numbered(s.path)),
            default=None,
        )
        if usual is None or not (usual.step is not None or is_numbered(usual.path)):
            return saves
        unlike = [saved for saved in saves if family(saved.path) != family(usual.path)]
        side = [saved.path for saved in unlike if usual.tensors.keys().isdisjoint(saved.tensors)]
        self.skipped += side
        return [saved for saved in saves if saved.path not in side]

    def step_folder(self, path: Path) -> RawCheckpoint | None:
        if saved := read_folder(path):
            return saved
        files = [p for p in path.iterdir() if p.name.endswith(SUFFIXES)]
        files = [p for p in files if not SIDE_FILE.match(p.name)]
        if not is_numbered(path) or len(files) != 1:
            return None
        return replace(read_file(files[0]), path=path)


class _SeveralRuns(InputError):
    """Not a broken checkpoint, so `skip_broken` does not pass over it."""


def without_averages(saves: Saves, notes: list[str]) -> Saves:
    """Those that their names call averages go, where others are there."""
    own = [saved for saved in saves if not AVERAGE.search(saved.path.name)]
    if own and len(own) < len(saves):
        names = abbreviate_names(s.path.name for s in saves if AVERAGE.search(s.path.name))
        notes.append(f"Passed over as averages of the weights: {names}.")
    return own or saves


def is_numbered(path: Path) -> bool:
    return named_step(path) is not None


def stem(path: Path) -> str:
    name = path.name or path.resolve().name
    return next((name[: -len(s)] for s in SUFFIXES if name.endswith(s)), name).lower()


def family(path: Path) -> str:
    """The name with its numbers blanked: the same for all the saves of one script."""
    return re.sub(r"\d+(\.\d+)?", "#", path.name)


def labelled_step(path: Path) -> int | None:
    """A number that the name itself calls a step."""
    name = stem(path)
    match = _STEP.search(name) or _STEP_AFTER.search(name)
    return _value(*match.groups()) if match else None


def named_step(path: Path) -> int | None:
    """The step that a name gives by itself. `gpt2` and `resnet-50` give none."""
    if (step := labelled_step(path)) is not None:
        return step
    match = _SAVE.search(_OTHER.sub("", stem(path)).rstrip("-_"))
    return _value(*match.groups()) if match else None


def named_steps(paths: list[Path]) -> list[int | None]:
    """Each name's step: the labelled one, else the one number that differs between like names."""
    steps = [named_step(path) for path in paths]
    families: dict[str, list[int]] = {}
    for i, path in enumerate(paths):
        if steps[i] is None:
            families.setdefault(family(path), []).append(i)
    for members in families.values():
        names = [_OTHER.sub("#", EPOCH.sub("#", stem(paths[i]))) for i in members]
        numbers = [[_value(*parts) for parts in re.findall(_COUNT, name)] for name in names]
        if len({len(row) for row in numbers}) > 1:
            continue
        varying = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
        if len(varying) == 1:
            for i, step in zip(members, varying[0], strict=True):
                steps[i] = step
    return steps


def _value(digits: str, thousands: str | None) -> int:
    return int(digits) * (1000 if thousands else 1)
