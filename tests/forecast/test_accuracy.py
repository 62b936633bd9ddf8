"""The forecast's accuracy, on models trained by backpropagation on English text.

The truth is ml_dtypes' rounding of every step of the fp32 run. The tolerances come from the docs'
measured errors, not from these runs: a failure is no reason to change one, or a seed.
"""

import functools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.checkpoints.oracle import frozen
from tests.forecast.helpers import Run, assert_counted, curve_error
from ulpfreeze import Schedule, predict, preflight
from validation.data import help_topics
from validation.loop import train
from validation.recipes import DECODER, SMALL_GPT

pytestmark = pytest.mark.slow

STEPS, QUARTER = 1000, 250
TEN = range(100, STEPS + 1, 100)
RECIPES = {
    name: replace(recipe.shortened(STEPS), model_options=recipe.model_options | {"layers": 1})
    for name, recipe in {"gpt": SMALL_GPT, "decoder": DECODER}.items()
}
# From docs/evidence.md, as shares of the run: the worse of the GPT's and the decoder's errors of
# the freeze step, and the interval's median width. Twice each is allowed, since a new run exceeds
# the worst of six one time in seven.
DOCUMENTED = {
    "optimizer-state": (0.011, 0.06),
    "schedule": (0.016, 0.12),
    "weights-only": (0.105, 0.49),
    "optimizer-state, one at a quarter": (0.020, 0.12),
    "optimizer-state, the last alone": (0.025, 0.11),
    "preflight, at a quarter": (0.019, 0.37),
    "preflight, at the start": (0.030, 0.46),
}
# These have no row of their own. They know what the row that they borrow knows.
DOCUMENTED["schedule, one at a quarter"] = DOCUMENTED["preflight, at a quarter"]
DOCUMENTED["schedule, from bf16 weights"] = DOCUMENTED["preflight, at a quarter"]
# From docs/preflight.md: the worst error of a settled share, of an early one, and of the progress.
SETTLED_SHARE, EARLY_SHARE, PROGRESS = 0.036, 0.12, 0.05
# bf16 delivers nearly all of the progress at these rates, so a coarser format is checked too.
DTYPES = {"bf16": ml_dtypes.bfloat16, "e5m2": ml_dtypes.float8_e5m2}

# The errors that miss those tolerances, in steps or as RMS shares; docs/evidence.md says why.
# Each is an expected failure, and a real one once it doubles.
KNOWN_MISSES = {
    ("step", "decoder", "optimizer-state, one at a quarter"): 54,
    ("step", "decoder", "preflight, at a quarter"): 39,
    ("step", "decoder", "preflight, at the start"): 81,
    ("interval", "decoder", "optimizer-state, one at a quarter"): 8,
    ("settled", "decoder", "optimizer-state, one at a quarter"): 0.041,
    ("settled", "decoder", "optimizer-state, the last alone"): 0.045,
    ("settled", "decoder", "preflight, at the start"): 0.068,
    ("settled", "gpt", "preflight, at the start"): 0.048,
    ("whole", "decoder", "optimizer-state, one at a quarter"): 0.124,
    ("whole", "decoder", "optimizer-state, the last alone"): 0.156,
    ("whole", "decoder", "schedule, one at a quarter"): 0.123,
    ("whole", "decoder", "preflight, at a quarter"): 0.124,
    ("whole", "gpt", "optimizer-state, the last alone"): 0.123,
}

every_level = pytest.mark.parametrize("level", DOCUMENTED)


class RealRun(Run):
    """Trains by `recipe`. Of the states it holds only the initial one."""

    def __init__(self, folder, recipe):
        super().__init__(folder, [], {})
        self.recipe = recipe
        # A recipe's cosine is one step ahead of a `Schedule`'s.
        steps = range(1, STEPS + 1)
        self.schedule = Schedule.from_points(steps, [recipe.lr_at(step) for step in steps])
        self._applied, self._intended = dict.fromkeys(DTYPES, 0.0), 0.0
        train(recipe, help_topics(), after_step=self._note)

    def _note(self, step, run):
        weights = {name: p.detach().numpy().copy() for name, p in run.model.named_parameters()}
        if step:
            self._count(self._previous, weights)
        else:
            self.states.append(weights)
        self._previous = weights
        if step in (0, QUARTER, *TEN):
            self._save(step, run.model, run.optimizer)

    def _count(self, before, after):
        for name in after:
            self.counts.setdefault(name, []).append(frozen(before[name], after[name]))
        before, after = (np.concatenate(list(w.values()), None) for w in (before, after))
        update = after - before
        self._intended += float(update @ update)
        for fmt, dtype in DTYPES.items():
            stored = before.astype(dtype).astype(np.float32)
            applied = (stored + update).astype(dtype).astype(np.float32) - stored
            self._applied[fmt] += float(applied @ update)

    def _save(self, step, model, optimizer):
        names = {p: name for name, p in model.named_parameters()}
        state = optimizer.state_dict()
        for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True):
            saved["param_names"] = [names[p] for p in live["params"]]
        weights = {name: p.detach() for p, name in names.items()}
        for part, contents in {
            "weights": {"model": weights},
            "state": {"model": weights, "optimizer": state},
            "bf16": {"model": {name: w.bfloat16() for name, w in weights.items()}},
        }.items():
            (self.folder / part).mkdir(exist_ok=True)
            torch.save(contents | {"step": step}, self.folder / part / f"step_{step}.pt")

    def progress(self, fmt):
        return self._applied[fmt] / self._intended


@pytest.fixture(scope="session", params=RECIPES)
def real_run(request, tmp_path_factory):
    return RealRun(tmp_path_factory.mktemp(request.param), RECIPES[request.param])


@pytest.fixture(scope="session")
def forecast(real_run):
    """The prediction at a level of `DOCUMENTED`, made once."""
    formats, recipe, schedule = list(DTYPES), real_run.recipe, real_run.schedule

    def from_files(part, steps, schedule=schedule):
        return predict(real_run.files(part, steps), formats, schedule=schedule)

    def from_recipe(step):
        (path,) = real_run.files("weights", [step])
        options = recipe.optimizer_options | {"weight_decay": recipe.weight_decay}
        return preflight(path, schedule, formats, from_step=step, **options)

    levels = {
        "optimizer-state": lambda: from_files("state", TEN),
        "schedule": lambda: from_files("weights", TEN),
        "weights-only": lambda: from_files("weights", TEN, schedule=None),
        "optimizer-state, one at a quarter": lambda: from_files("state", [QUARTER]),
        "optimizer-state, the last alone": lambda: from_files("state", [STEPS]),
        "preflight, at a quarter": lambda: from_recipe(QUARTER),
        "preflight, at the start": lambda: from_recipe(0),
        "schedule, one at a quarter": lambda: from_files("weights", [QUARTER]),
        "schedule, from bf16 weights": lambda: from_files("bf16", TEN),
    }
    return functools.cache(lambda level: levels[level]())


def assert_within(error, tolerance, check, run, level):
    model = next(name for name, recipe in RECIPES.items() if recipe is run.recipe)
    if tolerance < error <= 2 * KNOWN_MISSES.get((check, model, level), 0):
        pytest.xfail(f"{error:.3g} misses {tolerance:.3g}")
    assert error <= tolerance


def test_the_checkpoints_steps_are_counted_exactly(real_run, forecast):
    assert_counted(forecast("optimizer-state"), real_run)


@every_level
def test_the_freeze_step(real_run, forecast, level):
    prediction, (error, _) = forecast(level), DOCUMENTED[level]
    assert prediction.evidence == level.partition(",")[0].replace("preflight", "schedule")
    off = abs(prediction["bf16"].freeze_step - real_run.freeze_step())
    assert_within(off, 2 * error * STEPS, "step", real_run, level)


@every_level
def test_the_interval(real_run, forecast, level):
    result, (_, width) = forecast(level)["bf16"], DOCUMENTED[level]
    assert np.ptp(result.freeze_interval) <= 2 * width * STEPS
    truth = real_run.freeze_step()
    assert_within(
        abs(np.clip(truth, *result.freeze_interval) - truth), 0, "interval", real_run, level
    )


@every_level
def test_the_whole_curve(real_run, forecast, level):
    assert_within(
        curve_error(forecast(level), real_run.share()), EARLY_SHARE, "whole", real_run, level
    )


# The docs measure settled shares only where the rates are known.
@pytest.mark.parametrize("level", [level for level in DOCUMENTED if level != "weights-only"])
def test_the_settled_curve(real_run, forecast, level):
    error = curve_error(forecast(level), real_run.share(), after=TEN[0])
    assert_within(error, SETTLED_SHARE, "settled", real_run, level)


@pytest.mark.parametrize("fmt", DTYPES)
@every_level
def test_the_delivered_progress(real_run, forecast, level, fmt):
    allowed = 2 * PROGRESS if level == "weights-only" else PROGRESS
    assert forecast(level)[fmt].delivered_progress == pytest.approx(
        real_run.progress(fmt), abs=allowed
    )
