"""Reading what the watched processes report, and saying when there is a verdict."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ulpfreeze.watch import exchange
from ulpfreeze.watch.exchange import Settings

if TYPE_CHECKING:
    from ulpfreeze.results.prediction import Prediction
    from ulpfreeze.watch.verdict import WatchedRun

_NO_PYTHON = (
    "no Python process loaded the watcher. The command may clear PYTHONPATH, use python -I, -E or "
    "-S, or run in a container or on another machine"
)
_NO_TORCH = (
    "none of its Python processes imported torch. The training may run under python -I, in a "
    "container or on another machine"
)
_NO_STEP = (
    "torch was imported, but no torch optimizer took a step. The command may have ended first, or "
    "it updates its weights in another way or in workers that it did not start"
)


class Reporter:
    def __init__(self, folder: Path, settings: Settings, say: Callable[[str], None]) -> None:
        self._folder, self._settings, self._say = folder, settings, say
        self._runs: dict[str, WatchedRun] = {}
        self._last_verdicts: dict[str, object] = {}
        self._told: set[str] = set()
        self._has_failed = False

    def poll(self) -> None:
        """Give each process's first verdict, and another if its format or its finding changes."""
        if self._has_failed:
            return
        try:
            for process in self._read():
                run = self._runs[process]
                if run.status.steps != self._settings.stop_after:
                    self._give_early_verdict(process, run)
        except Exception:  # a fault of ours must not end the training
            self._has_failed = True
            self._say(f"no verdict until the end, after this fault:\n{traceback.format_exc()}")

    def _read(self) -> list[str]:
        """Return the processes that have new windows."""
        changed = []
        for process, status in exchange.read_statuses(self._folder).items():
            from ulpfreeze.watch.verdict import WatchedRun  # slow, and not every command trains

            run = self._runs.setdefault(process, WatchedRun(status))
            run.status = status
            for note in status.notes:
                self._tell_once(note)
            if status.failure:
                self._tell_once(f"watching ended early, and training goes on:\n{status.failure}")
            if run.received < status.windows:  # the status then names all of their tensors
                for window in exchange.take_windows(self._folder, process, before=status.steps):
                    run.add(window)
                    changed.append(process)
        return list(dict.fromkeys(changed))

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._say(text)

    def _give_early_verdict(self, process: str, run: "WatchedRun") -> None:
        from ulpfreeze.stream.windows import WINDOW_STEPS

        if not run.windows or len(run.windows[-1].steps) < WINDOW_STEPS:
            return
        prediction = self._judge(run, is_complete=False)
        assert prediction is not None
        ((name, result),) = prediction.items()
        verdict = name, prediction.rounding, result.gain_lost_interval is None
        if verdict != self._last_verdicts.get(process):
            self._last_verdicts[process] = verdict
            self._say(f"after {run.windows[-1].steps[-1]:,} steps:\n{prediction}")

    def _judge(self, run: "WatchedRun", is_complete: bool) -> "Prediction | None":
        from ulpfreeze.watch.verdict import judge, note_equivalent_lr

        prediction = judge(run, is_complete)
        if prediction is not None and self._settings.fix:
            note_equivalent_lr(prediction, run, is_complete)
        return prediction

    def results(self, is_complete: bool) -> "list[tuple[int, Prediction]]":
        """Return each process's steps and final result, once the command has ended."""
        self._read()
        judged = [(run.status.steps, self._judge(run, is_complete)) for run in self._runs.values()]
        return [(steps, prediction) for steps, prediction in judged if prediction is not None]

    def is_other_rank(self) -> bool:
        """Return True if this command trained, but rank 0 belongs to another one."""
        return not self._runs and (self._folder / exchange.OTHER_RANK).exists()

    def why_nothing_was_seen(self) -> str:
        folder = self._folder
        if self._runs:
            return "the training ended, or the watching did, before one whole step was measured"
        if (folder / exchange.FAILED).exists():
            cause = (folder / exchange.FAILED).read_text()
            return f"the watcher needs Python 3.11 and NumPy, and did not start in {cause}"
        if not (folder / exchange.PYTHON_STARTED).exists():
            return _NO_PYTHON
        return _NO_STEP if (folder / exchange.TORCH_IMPORTED).exists() else _NO_TORCH
