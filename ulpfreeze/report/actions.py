"""What the user should do about a result: the instruction, its code and its cost in memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import yaml

from ulpfreeze.advice.snippets import WIDTH
from ulpfreeze.report import words
from ulpfreeze.report.words import count, join_sentences
from ulpfreeze.results import findings
from ulpfreeze.results.harm import Harm, other_possible_levels
from ulpfreeze.results.prediction import Advice, Fix, FormatResult, Prediction
from ulpfreeze.results.setup import AND_ALSO, BY_LAUNCHER, BY_RUN, Setup
from ulpfreeze.results.stall import BATCH_NORM, EMA, Stall, averages_to_fix
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import StateDict

_MERGE_WARNING = (
    "Merging the adapters into low-precision weights can lose much of what they learned: see "
    "`ulpfreeze export`."
)
_TRIAL_MEASURES = "`ulpfreeze trial` measures it with short training runs"
_KEEP_THE_MASTER = "Nothing to change in the training, as long as it keeps fp32 master weights."
_NOTHING = "Nothing to change"
_WEIGHTS_NEED_NO_FIX = "The weights' own updates need no fix."
_UNCHECKED = (
    "The model also holds a moving average of its weights, which can stall in 16 bits: check it "
    "with `ulpfreeze preflight --ema-decay`."
)
_FIX_AVERAGE = {
    EMA: "To do: round the EMA stochastically, or keep it in fp32.",
    BATCH_NORM: "To do: keep the BatchNorm layers in fp32, before training starts.",
}
_EMA_IN_FP32 = "To do: keep the EMA in fp32."
_BY_FLAG = "`ulpfreeze run --fix` does that with no change to the script."
_TRAIN_AGAIN = "It cannot bring back the updates that were lost: for those, train again."


class Action(NamedTuple):
    """What the user should do, in the order in which it is shown."""

    instruction: str
    code: str = ""
    remarks: str = ""


def actions(prediction: Prediction, name: str) -> list[Action]:
    stalls, first = prediction[name].stalls or {}, _weights_action(prediction, name)
    if first.instruction.startswith(_NOTHING):
        if Reason.AVERAGE in prediction.left_out.values() and EMA not in stalls:
            first = Action(_WEIGHTS_NEED_NO_FIX, remarks=join_sentences(first.remarks, _UNCHECKED))
        elif first.instruction == f"{_NOTHING}." and _something_else_stalls(stalls, name):
            first = first._replace(instruction=f"{_NOTHING} for the weights' updates.")
    return with_averages(first, stalls)


def _something_else_stalls(stalls: dict[str, Stall], name: str) -> bool:
    """The second moment's entry is for bf16 state, which only bf16 weights get."""
    return any(
        stall.stalls and (kind != "second_moment" or name == "bf16")
        for kind, stall in stalls.items()
    )


def with_averages(for_weights: Action, stalls: dict[str, Stall] | None) -> list[Action]:
    """Add the fix of each moving average that stalls. There is then something to change."""
    others = for_averages(stalls)
    if others and for_weights.instruction.startswith(_NOTHING):
        return [*others, for_weights._replace(instruction=_WEIGHTS_NEED_NO_FIX)]
    return [for_weights, *others]


def for_averages(stalls: dict[str, Stall] | None) -> list[Action]:
    return [
        Action(
            _FIX_AVERAGE[kind] if stall.code else _EMA_IN_FP32, stall.code or "", stall.description
        )
        for kind, stall in averages_to_fix(stalls).items()
    ]


def _weights_action(prediction: Prediction, name: str) -> Action:
    result, setup = prediction[name], prediction.setup
    if findings.is_unsettled_run(prediction, name):
        return Action("To do: watch more steps. The note below says why.")
    if prediction.master:
        if setup and setup.trained == "adapters":
            return Action(_KEEP_THE_MASTER, remarks=_MERGE_WARNING)
        warning = words.final_cast_warning([result])
        return Action(_KEEP_THE_MASTER, remarks=warning or "")
    if setup and setup.master_weights:
        warning = words.final_cast_warning([result])
        return Action("Nothing to change while the run keeps fp32 weights.", remarks=warning or "")
    if setup and name == setup.stored and (setup.edit or setup.harm_without_master):
        return _config_action(prediction, setup, name)
    return _fix_action(prediction, name)


def _fix_action(prediction: Prediction, name: str) -> Action:
    result = prediction[name]
    other_levels = other_possible_levels(result.harm, result.gain_lost_interval)
    doubt = harm_doubt(other_levels, _TRIAL_MEASURES)
    if result.harm == Harm.NONE:
        return Action("Nothing to change.", remarks=doubt)

    advice = result.advice  # read only here, since it is computed on first use
    if result.harm == Harm.UNDETERMINED:
        if advice is None:
            return Action(f"To do: find out the size of the harm. {_TRIAL_MEASURES}.")
        doubt = f"The harm is unknown; {_TRIAL_MEASURES}."
    lr_advice = _learning_rate_advice(name, result)
    fix = findings.recommended_fix(advice) if advice else None
    to_do = "To do:"
    if words.assumes_no_master(prediction):
        to_do = "To do: if you keep no fp32 master weights,"
    if advice is None or fix is None:
        instruction = f"{to_do} store the weights in fp32, or in a format with more bits."
        return Action(instruction, remarks=join_sentences(lr_advice, doubt))
    code = select_code(fix.code_for or {"loop": fix.code}, prediction.trainer, len(prediction))
    too_late = _TRAIN_AGAIN if prediction.kind == "audit" else None
    is_in_place = fix is findings.in_place_fix(advice, "stochastic")
    flag = _BY_FLAG if prediction.kind == "run" and is_in_place else None
    memory = _fix_memory(prediction, fix, advice)
    remarks = join_sentences(flag, lr_advice, memory, too_late, doubt)
    return Action(f"{to_do} use {fix.description}.", code, remarks)


def _learning_rate_advice(name: str, result: FormatResult) -> str:
    return words.learning_rate_advice(name, result.equivalent_lr_ratio, result.equivalent_lr)


def _config_action(prediction: Prediction, setup: Setup, name: str) -> Action:
    result = prediction[name]
    if setup.settled_by == BY_RUN:
        return Action(f"To do: measure it, with your training command in `{BY_RUN}`.")
    find_out = f"To do: find out whether this run keeps an fp32 master copy, with `{BY_RUN}`."
    if setup.settled_by:
        find_out = (
            f"To do: to find out, use `ulpfreeze run`, or check again with {setup.settled_by}."
        )
    if not setup.edit or AND_ALSO in (setup.settled_by or ""):  # two doubts fill the screen
        return Action(find_out)

    memory_after = setup.edit_bytes_per_parameter or 0
    remarks = join_sentences(
        _learning_rate_advice(name, result),
        _memory_change(prediction, setup.bytes_per_parameter or 0, memory_after),
    )
    if setup.harm_without_master and setup.settled_by != BY_LAUNCHER:
        # The other fixes wait until the doubt is settled, so that the text fits one screen.
        return Action(f"{find_out} With no master copy, set:", _as_yaml(setup.edit), remarks)

    instruction = "To do: set this in the config:"
    if setup.harm_without_master:
        instruction = "To do: give --launcher FILE or --launcher none. For a plain launch, set:"
    remarks = join_sentences(remarks, _cheaper_edit(prediction, setup))
    # These trainers run from a script that the user can edit.
    if setup.trainer in ("trainer", "trl") and not (setup.cheaper_edit and setup.settled_by):
        fix = findings.in_place_fix(result.advice, "stochastic")
        if fix and memory_after > (setup.bytes_per_parameter or 0):
            line = (fix.code_for or {})["trainer"]
            remarks += f" In a script, `{line}` needs no extra memory."
    return Action(instruction, _as_yaml(setup.edit), remarks)


def _cheaper_edit(prediction: Prediction, setup: Setup) -> str | None:
    if not setup.cheaper_edit:
        return None
    keys = " and ".join(f"`{_as_yaml({key: value})}`" for key, value in setup.cheaper_edit.items())
    memory = _memory(prediction, setup.cheaper_edit_bytes_per_parameter or 0)
    needs = " (with torchao)" if "bf16_stochastic_round" in keys else ""
    return f"Or, for {memory}, set {keys}{needs}."


def _memory(prediction: Prediction, bytes_per_weight: float) -> str:
    total = findings.total_bytes(prediction, bytes_per_weight)
    return f"{bytes_per_weight:.3g} bytes a weight" if total is None else words.byte_size(total)


def harm_doubt(other_levels: Sequence[Harm], how_to_find_out: str) -> str:
    """Name the other levels of harm that the likely range includes. Empty if there are none."""
    if not other_levels:
        return ""
    levels = ["negligible" if level == Harm.NONE else level for level in other_levels]
    return f"The harm is uncertain and could be {' or '.join(levels)}; {how_to_find_out}."


def select_code(code_for: dict[str, str], trainer: str | None, format_count: int) -> str:
    """Return the code for that trainer.

    If the trainer is unknown, return the code for a plain loop. With a single format there is
    space to add the code for Hugging Face's Trainer.
    """
    if trainer in code_for:
        return code_for[trainer]
    if format_count > 1 or "trainer" not in code_for:
        return code_for["loop"]
    places = {
        "loop": "in a loop, or in Lightning's configure_optimizers",
        "trainer": "for Trainer, before trainer.train()",
    }
    return "\n".join(_labelled(code_for[place], label) for place, label in places.items())


def _labelled(code: str, label: str) -> str:
    beside = f"{code}  # {label}"
    if "\n" in code or "#" in code or len(beside) > WIDTH:
        return f"# {label}:\n{code}"
    return beside


def _as_yaml(edit: dict[str, object]) -> str:
    """Format a config edit as YAML, with dotted keys nested."""
    nested: StateDict = {}
    for dotted_key, value in edit.items():
        *parent_keys, key = dotted_key.split(".")
        section = nested
        for parent_key in parent_keys:
            section = section.setdefault(parent_key, {})
        section[key] = value
    return yaml.safe_dump(nested, sort_keys=False).strip()


def _fix_memory(prediction: Prediction, fix: Fix, advice: Advice) -> str:
    before, after = advice.current_bytes_per_parameter, fix.total_bytes_per_parameter
    if before is None or after is None:  # a result saved by an older release
        return ""
    text = _memory_change(prediction, before, after)
    kahan = findings.in_place_fix(advice, "kahan")
    if kahan and fix is findings.in_place_fix(advice, "stochastic"):
        extra = (kahan.total_bytes_per_parameter or after) - after
        memory = _memory(prediction, extra)
        text += f' rounding="kahan" adds no noise, for {memory} more.'
    return text


def _memory_change(prediction: Prediction, before: float, after: float) -> str:
    """Describe a change in memory. `before` and `after` are in bytes per weight."""
    total_before = findings.total_bytes(prediction, before)
    total_after = findings.total_bytes(prediction, after)
    if after == before:
        if total_after is None:
            return "This needs no extra memory per trained weight."
        return "This needs no extra memory."

    if after == 2 * before:
        verb = "doubles"
    elif after > before:
        verb = "raises"
    else:
        verb = "lowers"
    if total_before is None or total_after is None:
        return (
            f"This {verb} the memory for each trained weight, with its gradient and optimizer "
            f"state, from {before:.3g} to {after:.3g} bytes."
        )
    return (
        f"This {verb} the memory for the {count(prediction.parameters, 'weight')} checked, with "
        f"gradients and optimizer state, from {words.byte_size(total_before)} to "
        f"{words.byte_size(total_after)}."
    )


def format_choice(harms: Mapping[str, str]) -> str:
    """Say which of many formats to use. `harms` is by format name."""
    smallest = findings.smallest_harmless_format(harms)
    if smallest is None:
        return "None of these formats is known to be harmless. Check one alone to see its fixes."
    return (
        f"The smallest of these formats in which rounding the weights does no harm is {smallest}. "
        "Overflow and underflow in activations and gradients are not checked."
    )
