"""What to do after a trial: the next step for one format, and the code for its fix."""

from enum import Enum, auto
from typing import NamedTuple

from ulpfreeze.advice import snippets
from ulpfreeze.results.harm import MINOR_FROM, Harm
from ulpfreeze.results.trial import AT_EQUIVALENT_LR, Cost, Trial


class NextStep(Enum):
    NOTHING = auto()  # there is no harm
    KEEP_BETTER = auto()  # the format does better than fp32, and no fix that was tried beats it
    WIDER_RANGE = auto()  # the proxy run diverged
    LONGER_TRIAL = auto()  # the harm is undetermined
    UNTESTED_FIX = auto()  # there is harm, and the trial tried no fix
    TESTED_FIX = auto()  # the best fix left no harm
    MASTER_WEIGHTS = auto()  # no fix that was tried is known to suffice


class TrialAdvice(NamedTuple):
    next_step: NextStep
    fix: str | None = None  # its name, as in `Cost.fixes`
    code_for: dict[str, str] | None = None  # as `Fix.code_for`


def beats_fp32(cost: Cost) -> bool:
    if cost.gain_lost is None or cost.gain_lost_interval is None:
        return False
    return cost.gain_lost <= -MINOR_FROM and cost.gain_lost_interval[1] < 0


def advise_trial(trial: Trial, format_name: str) -> TrialAdvice:
    cost = trial[format_name]
    if cost.gain_lost is None:
        return TrialAdvice(NextStep.WIDER_RANGE)
    if fix := _best_fix(cost):
        code = _code_for(format_name, fix.removesuffix(AT_EQUIVALENT_LR))
        return TrialAdvice(NextStep.TESTED_FIX, fix, code)
    if cost.harm == Harm.NONE:
        return TrialAdvice(NextStep.KEEP_BETTER if beats_fp32(cost) else NextStep.NOTHING)
    if cost.harm == Harm.UNDETERMINED:
        return TrialAdvice(NextStep.LONGER_TRIAL)
    if cost.fixes:
        return TrialAdvice(NextStep.MASTER_WEIGHTS)
    code = _code_for(format_name, "stochastic")
    return TrialAdvice(NextStep.UNTESTED_FIX, "stochastic", code)


def _best_fix(cost: Cost) -> str | None:
    """Return the harmless fix with the lowest loss, unless a harmless run has no need of it."""
    harmless = {
        fix: remaining.gain_lost or 0.0
        for fix, remaining in (cost.fixes or {}).items()
        if remaining.harm == Harm.NONE
    }
    if not harmless:
        return None
    best = min(harmless, key=harmless.__getitem__)
    margin = MINOR_FROM if cost.harm == Harm.NONE else 0.0
    return best if harmless[best] < (cost.gain_lost or 0.0) - margin else None


def _code_for(format_name: str, fix: str) -> dict[str, str] | None:
    """Return the code for a rounding fix. A trial does not store the settings of other fixes."""
    if fix not in ("stochastic", "kahan"):
        return None
    return snippets.rounded(format_name, fix)
