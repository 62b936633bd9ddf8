"""One format's verdict in words: the headline, the one thing to do, and the details."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.formats import get_format
from ulpfreeze.report import words
from ulpfreeze.report.setup import edit_text
from ulpfreeze.report.words import at_end, count, percent
from ulpfreeze.results.harm import MINOR_FROM, SEVERE_FROM, Harm, Interval, possible
from ulpfreeze.results.prediction import Advice, Cause, Fix, FormatResult, Prediction
from ulpfreeze.results.setup import Setup

HARMS = {
    Harm.NONE: "no harm",
    Harm.MINOR: "minor harm",
    Harm.SEVERE: "severe harm",
    Harm.UNDETERMINED: "harm undetermined",
}
_REMEDIES = {"stochastic": " with stochastic rounding", "kahan": " with Kahan summation"}
_MOSTLY_IDLE = 0.05  # an idle share worth a mention
_NEARLY_ALL = 0.95  # of the progress
_MERGE = " Merging the adapters into short weights can lose much of them: see `ulpfreeze export`."
_TRIAL = "`ulpfreeze trial` measures it"


class Action(NamedTuple):
    sentence: str
    code: str = ""


def headline(prediction: Prediction, name: str) -> str:
    result, setup = prediction[name], prediction.setup
    if prediction.master:
        return _copy_headline(result, name)
    without = setup.harm_without_master if setup and name == setup.stored else None
    harm = Harm(without or result.harm)
    parts = [HARMS[harm] + " (estimated)" * (harm != Harm.UNDETERMINED)]
    if without:
        parts[0] = f"harm undetermined. With an fp32 master, none. Without: {parts[0]}"
    what_if = "What if it were stored in " * bool(setup and name in setup.what_if)
    if result.delivered_progress is not None:
        parts.append(f"{percent(result.delivered_progress)} of the progress")
    parts.append(_stopped(result) if prediction.kind == "audit" else _freeze(prediction, result))
    return f"{what_if}{name}{_REMEDIES.get(prediction.rounding, '')}: {'; '.join(parts)}."


def _copy_headline(result: FormatResult, name: str) -> str:
    shown = (
        ""
        if result.shown_share is None
        else f"; it shows {percent(result.shown_share)} of the master's movement"
    )
    changed = words.small_percent(result.mean_changed_share)
    return f"The {name} copy of an fp32 master: {changed} of it changes at a step{shown}."


def _freeze(prediction: Prediction, result: FormatResult) -> str:
    end, step, interval = words.last_step(prediction), result.freeze_step, result.freeze_interval
    if step is not None and interval and prediction.evidence == "weights-only":
        return f"may freeze between steps {interval[0]:,} and {interval[1]:,}"
    if step is not None:
        return f"freezes at step {step:,} of {end:,}" + ", at little cost" * (
            result.harm == Harm.NONE
        )
    if interval is not None:
        return f"may freeze from step {interval[0]:,} of {end:,}"
    frozen = sum(tensor.freeze_step is not None for tensor in result.tensors.values())
    if frozen:
        return f"only {frozen:,} of {count(len(result.tensors), 'tensor')} will freeze"
    return f"no freeze in {count(end, 'step')}"


def _stopped(result: FormatResult) -> str:
    causes = [tensor.cause for tensor in result.tensors.values()]
    rounded, unknown = causes.count(Cause.ROUNDED), causes.count(Cause.UNDETERMINED)
    tensors = count(len(causes), "tensor")
    if np.isnan(words.unchanged_at_end(result)):
        return f"{rounded + unknown:,} of {tensors} are still all ones or all zeros"
    if rounded and result.cause == Cause.ROUNDED and result.freeze_step is not None:
        return f"frozen by step {result.freeze_step:,}; {rounded:,} of {tensors} have stopped"
    if rounded:
        return f"{rounded:,} of {tensors} have stopped"
    if unknown:
        return f"the files cannot tell whether {unknown:,} of {tensors} are frozen"
    return f"none of {tensors} is frozen"


def other_classes(harm: str, interval: Interval | None) -> str:
    """The classes beside `harm` that the interval reaches, in words; empty if there are none."""
    return " or ".join(level for level in possible(interval) if level != harm)


def action(prediction: Prediction, name: str) -> Action:
    result, setup = prediction[name], prediction.setup
    if prediction.master:
        export = _MERGE if setup and setup.trained == "adapters" else words.on_export([result])
        return Action(f"Nothing to change in the training.{export}")
    if setup and setup.master_weights:
        return Action(f"Nothing to change while it keeps fp32.{words.on_export([result])}")
    if setup and name == setup.stored and (setup.edit or setup.harm_without_master):
        return _config_action(setup, result)
    others = other_classes(result.harm, result.gain_lost_interval)
    doubt = f" The harm may be {others}: {_TRIAL}." if others else ""
    if result.harm == Harm.NONE:
        return Action(f"Nothing to change.{doubt}")
    advice = result.advice
    if result.harm == Harm.UNDETERMINED:
        if prediction.kind != "audit" or advice is None:
            return Action(f"To do: find out before you change anything. {_TRIAL} on short runs.")
        doubt = f" For the size of the harm, {_TRIAL}."
    fix = next((f for f in advice.fixes if f.kind == advice.recommended), None) if advice else None
    if advice is None or fix is None:
        return Action(f"To do: keep the weights in fp32, or in a wider format.{doubt}")
    sentence = f"To do: use {fix.description}{_memory(fix, advice)}.{doubt}"
    code = fix.code_for or {"loop": fix.code}
    return Action(sentence, code_for_trainer(code, prediction.trainer, formats=len(prediction)))


def code_for_trainer(code: dict[str, str], trainer: str | None, formats: int) -> str:
    """That trainer's code. If it is unknown, a loop's, and for a single format Trainer's too."""
    if trainer in code or formats > 1 or "trainer" not in code:
        return code.get(trainer or "loop", code["loop"])
    places = {"loop": "in a loop, or in Lightning's configure_optimizers", "trainer": "for Trainer"}
    return "\n".join(f"# {where}:\n{code[key]}" for key, where in places.items())


def _config_action(setup: Setup, result: FormatResult) -> Action:
    settle = f"To do: settle it with {setup.settled_by}." if setup.settled_by else ""
    if not setup.edit:
        return Action(settle or "To do: find out whether this run keeps an fp32 master.")
    after, now = setup.edit_bytes_per_parameter or 0, setup.bytes_per_parameter or 0
    memory = f"{after:.3g} bytes a weight, " + ("as now" if after == now else f"from {now:.3g}")
    sentence = f"{settle} With no master, set" if setup.harm_without_master else "To do: set"
    sentence = f"{sentence.strip()} this in the config ({memory})."
    ours = (
        next((f for f in result.advice.fixes if f.kind == "adamw"), None) if result.advice else None
    )
    if setup.trainer in ("trainer", "trl") and ours and ours.suffices and after > 8:
        sentence += " In your own script, ulpfreeze.optim.AdamW takes 8."
    return Action(sentence, edit_text(setup.edit))


def _memory(fix: Fix, advice: Advice) -> str:
    total, now = fix.total_bytes_per_parameter, advice.current_bytes_per_parameter
    if total is None or now is None:  # an older result
        return ""
    text = f": {total:.3g} bytes a weight, " + ("as now" if total == now else f"from {now:.3g}")
    cheaper = next((f for f in advice.fixes if f.suffices and f.kind == "adamw" != fix.kind), None)
    if cheaper and (cheaper.total_bytes_per_parameter or total) < total:
        text += f". For AdamW, ulpfreeze.optim.AdamW takes {cheaper.total_bytes_per_parameter:.3g}"
    return text


def choice(harms: dict[str, str]) -> str:
    """The one thing to do, among many formats."""
    harmless = [name for name, harm in harms.items() if harm == Harm.NONE]
    if not harmless:
        return "None of these is harmless as it is: ask for one of them to see its fixes."
    return f"The shortest of these that does no harm is {min(harmless, key=_bits)}."


def _bits(name: str) -> float:
    try:
        return get_format(name).bits
    except InputError:  # a user's own `Format`
        return np.inf


def cost(prediction: Prediction, name: str) -> str | None:
    """The intervals of the headline's figures."""
    result, ranges = prediction[name], []
    if prediction.master:
        sync = f"A sparse sync of the copy takes {words.size(result.sync_bytes or 0)} a step."
        return None if prediction.setup and prediction.setup.stored == "fp32" else sync
    if result.progress_interval and len({*map(percent, result.progress_interval)}) > 1:
        ranges.append("progress {} to {}".format(*map(percent, result.progress_interval)))
    if result.freeze_step and (steps := result.freeze_interval) and steps[0] < steps[1]:
        best = result.likely_freeze_step
        guess = "" if best in (None, result.freeze_step) else f", at best guess {best:,}"
        ranges.append(f"freeze step {words.span(steps)}{guess}")
    sentences = [f"Likely: {'; '.join(ranges)}."] if ranges else []
    if (interval := result.gain_lost_interval) and interval[1] >= MINOR_FROM:
        amount = "{} to {}".format(*map(words.lost, interval))
        if result.gain_lost is not None:
            amount = f"about {words.lost(result.gain_lost)} ({amount})"
        sentences.insert(0, f"{name} costs {amount} of the fall in held-out loss that fp32 gets.")
    if (
        SEVERE_FROM <= (result.gain_lost or 0) < 1
        and (result.delivered_progress or 0) > _NEARLY_ALL
    ):
        sentences.append("A few huge updates make up the progress; the usual ones are lost.")
    return " ".join(sentences) or None


def culprits(result: FormatResult) -> str | None:
    """The frozen tensors by name, where they are few among those that move."""
    frozen = [
        name
        for name, tensor in words.worst_tensors(result)
        if tensor.freeze_step is not None and (tensor.delivered_progress or 0) < 0.5
    ]
    few = 0 < len(frozen) <= len(result.tensors) / 2
    return (
        f"Frozen, with under half of their progress: {abbreviate_names(frozen)}." if few else None
    )


def details(prediction: Prediction, name: str) -> str:
    result = prediction[name]
    if prediction.master:
        ulps, noise = result.movement_in_ulps or 0, result.noise_to_signal or 0
        return f"The median weight moves {ulps:.2g} ULP; the copy's noise is {noise:.2g} of that."
    return " ".join(
        _audited(result) if prediction.kind == "audit" else _predicted(prediction, result)
    )


def _predicted(prediction: Prediction, result: FormatResult) -> Iterator[str]:
    if result.likely_freeze_step not in (None, result.freeze_step):
        yield (
            "The share wavers about the threshold at the freeze, so the best guess for a real run "
            f"is step {result.likely_freeze_step:,}."
        )
    share = percent(at_end(result))
    if result.sampling_error is not None:
        share += f" (±{max(at_end(result, result.sampling_error), 0.001):.1%} from sampling)"
    yield f"At the end, {share} of the weights lose their update at each step."
    if (idle := words.usually_idle(result)) >= _MOSTLY_IDLE:
        yield (
            f"On a typical step {percent(idle)} are idle, which counts as frozen but is not "
            "rounding's fault."
        )
    if result.unchanged_share is not None:
        yield (
            f"{percent(at_end(result, result.unchanged_share))} keep their value on any one step, "
            "which is no freeze: their updates add up."
        )
    if result.never_moved_share is not None:
        yield f"{percent(result.never_moved_share[-1])} never move."
    if result.equivalent_lr is not None:
        yield f"It moves as if its peak lr were {result.equivalent_lr:.2g}."
    if result.noise_to_signal is not None and prediction.rounding == "stochastic":
        yield f"A step's rounding noise is {result.noise_to_signal:.2g} times its update."
    if result.critical_lr is not None:
        yield f"It is frozen at any lr below {result.critical_lr:.2g}."
    frozen = {n: t.freeze_step for n, t in words.worst_tensors(result) if t.freeze_step is not None}
    if frozen and len(result.tensors) > 1:
        tensors, first = count(len(result.tensors), "tensor"), min(frozen, key=frozen.__getitem__)
        yield f"{len(frozen):,} of {tensors} freeze, first {first}."


def _audited(result: FormatResult) -> Iterator[str]:
    ranked, share = words.stillest_tensors(result), words.unchanged_at_end(result)
    if np.isnan(share):
        yield "One checkpoint shows no more than that: give two or more to compare them."
    else:
        never = result.never_moved_share
        yield (
            f"{percent(share)} of the weights were unchanged at step {result.steps[-1]:,}"
            + ("." if never is None else f", and {percent(never[-1])} never changed.")
        )
        if result.unchanged_share is not None:
            yield "Under this run's rounding that is no freeze: their updates add up."
    for cause, text in words.CAUSES.items():
        if names := [name for name, shares in ranked if shares.cause == cause]:
            yield f"{text}: {abbreviate_names(names)}."
