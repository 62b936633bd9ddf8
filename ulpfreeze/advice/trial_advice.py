"""What to do after a trial: the next step for one format, and the code for its fix."""

from enum import Enum, auto
from typing import NamedTuple

from ulpfreeze.advice import snippets
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.trial import Trial


class NextStep(Enum):
    NOTHING = auto()  # there is no harm
    WIDER_RANGE = auto()  # the proxy run diverged
    LONGER_TRIAL = auto()  # the harm is undetermined
    UNTESTED_FIX = auto()  # there is harm, and the trial tried no fix
    TESTED_FIX = auto()  # a fix left no harm
    MASTER_WEIGHTS = auto()  # no fix that was tried is known to suffice


class TrialAdvice(NamedTuple):
    next_step: NextStep
    fix: str | None = None  # its name, as in `Cost.fixes`
    code_for: dict[str, str] | None = None  # as `Fix.code_for`


def advise_trial(trial: Trial, format_name: str) -> TrialAdvice:
    cost = trial[format_name]
    if cost.harm == Harm.NONE:
        return TrialAdvice(NextStep.NOTHING)
    if cost.gain_lost is None:
        return TrialAdvice(NextStep.WIDER_RANGE)
    if cost.harm == Harm.UNDETERMINED:
        return TrialAdvice(NextStep.LONGER_TRIAL)
    if not cost.fixes:
        code = _code_for(trial, format_name, "stochastic")
        return TrialAdvice(NextStep.UNTESTED_FIX, "stochastic", code)
    for fix, remaining in cost.fixes.items():
        if remaining.harm == Harm.NONE:
            return TrialAdvice(NextStep.TESTED_FIX, fix, _code_for(trial, format_name, fix))
    return TrialAdvice(NextStep.MASTER_WEIGHTS)


def _code_for(trial: Trial, format_name: str, fix: str) -> dict[str, str] | None:
    """Return the code for a rounding fix. A trial does not store the settings of other fixes."""
    if fix not in ("stochastic", "kahan"):
        return None
    if trial.is_adamw and format_name in ("bf16", "fp16"):
        return snippets.adamw(fix)
    return snippets.rounded(format_name, fix)
