"""Lightning's .ckpt files."""

from __future__ import annotations

from pathlib import Path

from ulpfreeze.checkpoints.layouts import dicts
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import as_count


def read(path: Path, contents: object) -> RawCheckpoint | None:
    if not isinstance(contents, dict) or "pytorch-lightning_version" not in contents:
        return None
    saved = dicts.read(path, contents, "Lightning")
    saved.optimizers = dicts.find_optimizers(contents.get("optimizer_states"))
    saved.every_optimizer = True
    if len(saved.optimizers) > 1 and saved.step is not None:  # global_step sums their steps
        counts = [optimizer.count() or 0 for optimizer in saved.optimizers]
        saved.step = max(counts) or saved.step // len(counts)
    schedulers = list(contents.get("lr_schedulers") or ())
    for optimizer in saved.optimizers:
        optimizer.unscheduled = not schedulers
        rates = [group.options.get("lr") for group in optimizer.groups]
        own = [s for s in schedulers if len(saved.optimizers) == 1 or s.get("_last_lr") == rates]
        optimizer.scheduler = own[0] if len(own) == 1 else None
        if len(saved.optimizers) == 1:
            optimizer.periods = _periods(contents)
    return saved


def _periods(contents: StateDict) -> list[int] | None:
    """A scheduler is stepped after each step or after each epoch; the file does not say which."""
    try:
        loop = contents["loops"]["fit_loop"]
        steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        total, current = steps["total"]["completed"], steps["current"]["completed"]
        batches = loop["epoch_loop.batch_progress"]
        epochs = as_count(loop["epoch_progress"]["total"]["started"])
    except (KeyError, TypeError):
        return None
    if not total or not epochs:  # manual optimization counts elsewhere
        return None
    if epochs == 1:
        return [1, total] if batches.get("is_last_batch") else None
    length, rest = divmod(total - current, epochs - 1)
    return [1, length] if length and not rest else None
