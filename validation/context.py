"""What a study is given: its scale, its device, its data and a place for its results."""

from __future__ import annotations

import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

import ulpfreeze
from ulpfreeze.errors import InputError
from validation import cifar, results
from validation import data as datasets
from validation.data import Data, Examples, Text
from validation.jobs import OutOfTime
from validation.loop import Run, curve, train
from validation.recipes import Recipe
from validation.resume import Resume

SCALES = ("smoke", "cpu", "gpu", "full")
T = TypeVar("T")
Result = dict[str, Any]
Extra = Callable[[Run], Result] | None  # computes more fields to save from a finished run


class NoSuchScale(InputError):
    """A study has no settings for the scale."""


@dataclass(frozen=True)
class Context:
    study: str
    scale: str
    device: str
    data: Path | None
    folder: Path
    rerun: bool = False
    deadline: float = math.inf  # a value of `time.time()`
    rehearsal: bool = False  # --rehearse: the gpu scale on the CPU, at a tiny size
    against: tuple[str, ...] = ()  # --against: the commits that a benchmark also times
    code: str | None = None  # a digest of the code that the runs depend on, at the gpu scale
    refresh: bool = False  # True to repeat the runs that were saved with other `code`
    not_before: str = ""  # a run that was started before this time is repeated

    @property
    def tiny(self) -> bool:
        """True if the run only checks the code, on built-in data."""
        return self.scale == "smoke" or self.rehearsal

    def pick(self, *, smoke: T, cpu: T | None, gpu: T | None = None, full: T | None = None) -> T:
        """Return the setting for this scale, or raise `NoSuchScale` if the study gives none."""
        settings = dict(zip(SCALES, (smoke, cpu, gpu, full), strict=True))
        if (setting := settings[self.scale]) is None:
            known = ", ".join(scale for scale in SCALES if settings[scale] is not None)
            raise NoSuchScale(f"study {self.study!r} has no {self.scale} scale: use one of {known}")
        return setting

    def sized(self, recipe: Recipe) -> Recipe:
        """`recipe`, or in a rehearsal a few steps of it on small batches."""
        if not self.rehearsal:
            return recipe
        return replace(
            recipe.shortened(4),
            batch=min(recipe.batch, 10),
            context=min(recipe.context, 8),
            eval_every=2,
            eval_size=20,
        )

    def seeds(self, count: int) -> range:
        return range(1 if self.rehearsal else count)

    def text(self, name: str = "tinyshakespeare.txt") -> Text:
        """The characters of a file in the data folder; if `tiny`, Python's help topics."""
        if self.tiny:
            return datasets.help_topics()
        return datasets.text(self.data_folder(name) / name)

    def mnist(self, train: int | None = None) -> Examples:
        """MNIST from the data folder; if `tiny`, synthetic images."""
        if self.tiny:
            return datasets.synthetic_images()
        return datasets.mnist(self.data_folder("MNIST's IDX files"), train)

    def cifar100(self) -> Examples:
        return cifar.cifar100(self.data_folder("CIFAR-100"))

    def run(
        self, name: str, compute: Callable[[], Result], *, config: Any, data: Data | None = None
    ) -> Result:
        """Run `compute()` and save it as `name`, unless it is saved with this `config` and `data`.

        `config` must hold everything that determines the result, including seeds. The result is
        returned as JSON types with 7 significant digits, whether it is new or was saved.
        """
        path = self._path(name)
        key = results.to_json_types({"config": config, "data": data.source if data else None})
        if path.exists() and not self.rerun:
            saved = results.load(path)
            outdated = self.refresh and saved.get("code") != self.code
            outdated = outdated or saved["started"] < self.not_before
            if not outdated and all(saved.get(field) == value for field, value in key.items()):
                self.say(f"{name}: already saved")
                return saved["result"]
        if time.time() >= self.deadline:
            raise OutOfTime(f"{name}: not started")
        torch.backends.cudnn.allow_tf32 = False  # on by default, and has only 10 mantissa bits
        started, wall, cpu = datetime.now(UTC), time.perf_counter(), time.process_time()
        result = results.to_json_types(compute(), digits=7)
        seconds = round(time.perf_counter() - wall, 2)
        record = {
            "study": self.study,
            "run": name,
            "scale": self.scale,
            **key,
            **({"code": self.code} if self.code else {}),
            "versions": results.versions(),
            "hardware": results.hardware(self.device),
            "started": started.isoformat(timespec="milliseconds"),
            "seconds": seconds,
            "cpu_seconds": round(time.process_time() - cpu, 2),
            "result": result,
        }
        results.save(path, record)
        self.say(f"{name}: done in {seconds:.0f} s")
        return result

    def after(self, prediction: str) -> Context:
        """Return the context for the runs that this saved run predicts. They must follow it."""
        return replace(self, not_before=results.load(self._path(prediction))["started"])

    def has_outdated_runs(self) -> bool:
        saved = map(results.load, self.folder.glob("*.json"))
        return any(record.get("code") != self.code for record in saved)

    def resumable(
        self, name: str, compute: Callable[[Resume], Result], *, config: Any, data: Data
    ) -> Result:
        """Like `run`, but `compute` gets a `Resume` to pass to the training loop."""
        resume = Resume(
            self._path(name).with_suffix(".resume"),
            results.to_json_types([config, data.source, self.device, *filter(None, [self.code])]),
            self.deadline,
        )
        if self.rerun:
            resume.discard()
        result = self.run(name, lambda: compute(resume), config=config, data=data)
        resume.discard()
        return result

    def train(self, name: str, recipe: Recipe, data: Data, extra: Extra = None) -> Result:
        """Train `recipe`, and save and return the run's summary."""

        def compute(resume: Resume) -> Result:
            run = train(recipe, data, device=self.device, resume=resume)
            return run.summary() | (extra(run) if extra else {})

        return self.resumable(name, compute, config=recipe, data=data)

    def predict(
        self, name: str, recipe: Recipe, data: Data, formats: list[str], extra: Extra = None
    ) -> Result:
        """Record the fp32 reference run of `recipe`, and save its summary and `predicted[format]`.

        Call this before `train`, so that the prediction is on disk when the real run starts.
        """
        reference = replace(recipe, storage=None, rounding="nearest", dtype="float32")

        def compute(resume: Resume) -> Result:
            record = {"formats": formats, "sample": None}
            run = train(reference, data, device=self.device, record=[record], resume=resume)
            prediction = ulpfreeze.predict(run.recordings[0])
            predicted = {"predicted": {f: curve(prediction[f]) for f in formats}}
            return run.summary() | predicted | (extra(run) if extra else {})

        config = {"recipe": reference, "formats": formats}
        return self.resumable(name, compute, config=config, data=data)

    def summarize(self, summary: Result, name: str = "summary") -> None:
        """Save and print numbers that were computed from this study's runs."""
        summary = results.to_json_types(summary, digits=7)
        record = {"study": self.study, "run": name, "scale": self.scale, "result": summary}
        results.save(self._path(name), record)
        for key, value in summary.items():
            print(f"{self.study}: {key}: {value}")

    def say(self, message: str) -> None:
        print(f"{self.study}: {message}", file=sys.stderr, flush=True)

    def _path(self, name: str) -> Path:
        return self.folder / (re.sub(r"[^\w.=+-]", "_", name) + ".json")

    def data_folder(self, needed: str) -> Path:
        if self.data is None:
            raise InputError(f"study {self.study!r} needs {needed}: name the folder with --data")
        return self.data


def rmse(predicted: Any, measured: Any) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(measured)) ** 2)))
