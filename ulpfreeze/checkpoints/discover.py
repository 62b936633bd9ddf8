"""Find and read the checkpoints under some paths, and put them in step order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints import naming
from ulpfreeze.checkpoints.files import SUFFIXES
from ulpfreeze.checkpoints.files.tensor import NotACheckpoint
from ulpfreeze.checkpoints.layouts import read_file, read_folder
from ulpfreeze.checkpoints.layouts.folder import SHARD
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.support.lazy import FLOATS
from ulpfreeze.support.reading import as_input_error
from ulpfreeze.support.text import abbreviate_names

# What trainers save beside the weights.
_SIDE_FILE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|rng_state|random_states|training_args)(?![a-z]).*"
)
_DEEPEST = 3  # Lightning's is lightning_logs/version_0/checkpoints


class Finder:
    """Collects checkpoints, with the files that were passed over and those that are broken."""

    def __init__(self) -> None:
        self.strays: list[Path] = []
        self.broken: list[InputError] = []

    def find(self, paths: Sequence[Path]) -> list[RawCheckpoint]:
        found = []
        for path in dict.fromkeys(paths):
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
                self.broken.append(
                    InputError(
                        f"{path} {empty}. Give the folder that the run saved into, with "
                        "checkpoint folders or .safetensors, .pt, .ckpt, .npy or .npz files."
                    )
                )
            found += here
        return found

    def folder(self, path: Path, depth: int) -> list[RawCheckpoint]:
        with as_input_error(path):
            entries = sorted(p for p in path.iterdir() if not p.name.startswith("."))
        folders = [p for p in entries if p.is_dir()]
        files = [p for p in entries if p.name.endswith(SUFFIXES) and not p.is_dir()]
        side = [p for p in files if _SIDE_FILE.fullmatch(p.name)]
        files = [p for p in files if not _SIDE_FILE.fullmatch(p.name)]
        # Trainer saves the final model into the run's own folder, so numbered saves come first.
        saves = [p for p in (*folders, *files) if not SHARD.search(p.name)]
        numbered = sum(step is not None for step in naming.named_steps(saves))
        is_run, is_step = numbered > 0, numbered == 1 and _numbered(path)
        if (is_step or not is_run) and (saved := read_folder(path)):
            return [saved]
        self.strays += side
        if is_run:
            files = [p for p in files if not SHARD.search(p.name)]
        found = self.entries([*folders, *files])
        if not found and is_run and (saved := read_folder(path)):
            return [saved]
        if found or not depth:
            return found
        before = len(self.broken)
        below = {p: inner for p in folders if (inner := self.folder(p, depth - 1))}
        if len(below) > 1:
            raise _SeveralRuns(
                f"{path} holds several runs: {abbreviate_names(below)}. Give one of them."
            )
        if below:
            del self.broken[:before]
        return next(iter(below.values()), [])

    def entries(self, paths: list[Path]) -> list[RawCheckpoint]:
        found: list[RawCheckpoint] = []
        unread: list[tuple[Path, InputError | None]] = []
        for path in paths:
            try:
                saved = self.step_folder(path) if path.is_dir() else read_file(path)
            except NotACheckpoint as error:
                unread.append((path, error))
            except InputError as error:
                self.broken.append(error)
            else:
                found.append(saved) if saved else unread.append((path, None))
        found = self.without_strangers(found)
        families = {naming.family(saved.path) for saved in found}
        for path, cause in unread:
            if naming.family(path) in families or (cause and not found and _numbered(path)):
                empty = f"{path} holds no weights: its save was cut short. Copy it again."
                self.broken.append(cause or InputError(empty))
            elif cause and len(paths) == 1:
                self.broken.append(cause)
            elif cause:
                self.strays.append(path)
        return found

    def without_strangers(self, found: list[RawCheckpoint]) -> list[RawCheckpoint]:
        """Arrays such as losses.npy: named unlike the run's saves, with none of their tensors."""
        counts = Counter(naming.family(saved.path) for saved in found)
        usual = max(
            found,
            key=lambda s: (counts[naming.family(s.path)] > 1, len(s.tensors), _numbered(s.path)),
            default=None,
        )
        if usual is None or not (usual.step is not None or _numbered(usual.path)):
            return found
        kept = []
        for saved in found:
            alike = naming.family(saved.path) == naming.family(usual.path)
            if alike or not usual.tensors.keys().isdisjoint(saved.tensors):
                kept.append(saved)
            else:
                self.strays.append(saved.path)
        return kept

    def step_folder(self, path: Path) -> RawCheckpoint | None:
        if saved := read_folder(path):
            return saved
        files = [
            p for p in path.iterdir() if p.name.endswith(SUFFIXES) and not _SIDE_FILE.match(p.name)
        ]
        if not _numbered(path) or len(files) != 1:
            return None
        saved = read_file(files[0])
        saved.path = path
        return saved


class _SeveralRuns(InputError):
    pass


def _numbered(path: Path) -> bool:
    return naming.named_step(path) is not None


def in_step_order(found: list[RawCheckpoint], notes: list[str]) -> list[RawCheckpoint]:
    """Settle each step, and pass over what has none or repeats another."""
    for saved, named in zip(found, naming.named_steps([s.path for s in found]), strict=True):
        saved.step = _step(saved, named)
    if len(found) == 1:
        return found
    placed = [saved for saved in found if saved.step is not None]
    unplaced = [saved.path for saved in found if saved.step is None]
    families = [naming.family(path) for path in unplaced]
    if not placed or len(set(families)) < len(families):
        by_epoch = any(naming.counts_epochs(s.path) or s.epoch is not None for s in found)
        cause = "count epochs, not optimizer steps" if by_epoch else "do not say their step"
        raise InputError(
            f"{abbreviate_names(unplaced)} {cause}. Name each by its optimizer step, such as "
            "step_1000, or save that under the key 'step'."
        )
    if unplaced:
        names = abbreviate_names(unplaced)
        notes.append(f"Passed over, since neither name nor contents give a step: {names}.")
    by_step: dict[int, RawCheckpoint] = {}
    repeats = []
    # Of two saves of one step, keep the one with optimizer state, then the one named for it.
    for saved in sorted(placed, key=lambda s: (not s.optimizers, not _numbered(s.path))):
        kept = by_step.setdefault(saved.step or 0, saved)
        if kept is not saved:
            if not _same_weights(kept, saved):
                raise InputError(
                    f"{kept.path} and {saved.path} are both of step {saved.step}, but their "
                    "weights differ. Give the checkpoints of one run only."
                )
            repeats.append(saved.path.name)
    if repeats:
        notes.append(
            f"Passed over as duplicates of another checkpoint: {abbreviate_names(repeats)}."
        )
    return [by_step[step] for step in sorted(by_step)]


def _step(saved: RawCheckpoint, named: int | None) -> int | None:
    counts = [count for o in saved.optimizers if (count := o.count()) is not None]
    count = max(counts, default=None)
    if saved.step is not None:
        # A loop's index, saved after its step, is one short of the steps taken.
        return count if count == saved.step + 1 else saved.step
    if count:
        return count
    if saved.epoch is not None and naming.labelled_step(saved.path) is None:
        return None if named in (saved.epoch - 1, saved.epoch, saved.epoch + 1) else named
    return named


def _same_weights(a: RawCheckpoint, b: RawCheckpoint) -> bool:
    shared = [name for name in a.tensors if name in b.tensors and a.tensors[name].dtype in FLOATS]
    return bool(shared) and all(
        np.array_equal(a.tensors[name].peek(), b.tensors[name].peek(), equal_nan=True)
        for name in shared
    )
