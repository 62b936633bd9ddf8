"""A trial's result as terminal text, and as HTML for a notebook."""

from collections.abc import Iterator

from rich.console import Console

from ulpfreeze.advice.trial_advice import NextStep, advise_trial, beats_fp32
from ulpfreeze.report import actions, html, words
from ulpfreeze.report.actions import Action
from ulpfreeze.report.screen import HARM_COLOURS, Screen
from ulpfreeze.report.tables import MAX_DETAILED_FORMATS, Table
from ulpfreeze.report.terminal import add_actions
from ulpfreeze.report.verdict import HARM_LABELS, ROUNDING_NAMES, about_averages, shown_harm
from ulpfreeze.results.findings import acts_as_lower_lr
from ulpfreeze.results.harm import Harm, other_possible_levels
from ulpfreeze.results.trial import AT_EQUIVALENT_LR, Cost, Trial

_INSTRUCTIONS = {
    NextStep.NOTHING: "Nothing to change.",
    NextStep.KEEP_BETTER: "Nothing to change. This learning rate is probably too high for fp32.",
    NextStep.WIDER_RANGE: "To do: use a format with a wider range, or a scaled one such as "
    "e4m3:scaled.",
    NextStep.LONGER_TRIAL: "To do: run a longer trial, or keep fp32 master weights to be safe.",
    NextStep.UNTESTED_FIX: "To do: use {fix}.",
    NextStep.TESTED_FIX: "To do: use {fix}, which did best in this trial.",
    NextStep.MASTER_WEIGHTS: "To do: keep fp32 master weights, since none of the fixes tried "
    "clearly removed the harm.",
}


def format_gap(gap: float | None) -> str:
    """Format a difference in loss, with its sign."""
    if gap is None:
        return "-"
    return f"{gap:+.3f}" if abs(gap) >= 0.01 else f"{gap:+.4f}"


def format_gap_interval(cost: Cost) -> str:
    if cost.loss_gap_interval is None:
        return "-"
    return " to ".join(map(format_gap, cost.loss_gap_interval))


def labelled_costs(trial: Trial) -> Iterator[tuple[str, Cost]]:
    """Yield a label and a cost for each format, followed by those for each of its fixes."""
    for name, cost in trial.items():
        yield name, cost
        for fix, remaining in (cost.fixes or {}).items():
            if fix.endswith(AT_EQUIVALENT_LR) and remaining.lr:
                fix = (
                    f"{fix.removesuffix(AT_EQUIVALENT_LR)}, lr {words.learning_rate(remaining.lr)}"
                )
            yield f"{name}, {fix}", remaining


def _is_what_if(trial: Trial, name: str) -> bool:
    return name in (trial.what_if or ())


def _shown_harm(trial: Trial, name: str) -> str:
    cost = trial[name]
    return shown_harm(Harm.NONE.value if _is_what_if(trial, name) else cost.harm, cost.stalls)


def _headline(trial: Trial, name: str) -> str:
    cost, subject = trial[name], name
    if _is_what_if(trial, name):
        subject = f"A what-if, since this run trains fp32 weights. If they were stored in {name}"
    start = f"{subject}: {HARM_LABELS[Harm(cost.harm)]}"
    if cost.gain_lost is None:
        return f"{start}; its loss was not finite, so there is no forecast."
    if beats_fp32(cost):
        start += ", and it is the better run"
    share = words.harm_percent(abs(cost.gain_lost))
    effect = f"{share} of fp32's loss improvement is lost"
    if cost.gain_lost < 0:
        effect = f"the loss improves {share} more than in fp32"
    return (
        f"{start}; held-out loss {format_gap(cost.loss_gap)} compared with fp32 (90% interval: "
        f"{format_gap_interval(cost)}; higher is worse), so {effect}.{about_averages(cost.stalls)}"
    )


def _actions(trial: Trial, name: str) -> list[Action]:
    cost = trial[name]
    next_step, fix, code_for = advise_trial(trial, name)
    code = actions.select_code(code_for, trial.trainer, len(trial)) if code_for else ""
    remarks = [_learning_rate_remark(name, cost, next_step)]
    if next_step is NextStep.UNTESTED_FIX:
        remarks.append(
            f'To test this fix first, use `ulpfreeze trial --fix {fix}` or fixes=["{fix}"].'
        )
    if next_step in (NextStep.NOTHING, NextStep.UNTESTED_FIX) and cost.gain_lost_interval:
        other_levels = other_possible_levels(cost.harm, cost.gain_lost_interval)
        remarks.append(actions.harm_doubt(other_levels, "a longer trial would narrow it down"))
    instruction = _INSTRUCTIONS[next_step].format(fix=fix and _fix_description(cost, fix))
    if _is_what_if(trial, name) and instruction.startswith("To do:"):
        step = instruction.removeprefix("To do:")
        instruction = f"In fp32 they need no fix. To store them in {name},{step}"
    for_weights = Action(instruction, code, words.join_sentences(*remarks))
    return actions.with_averages(for_weights, cost.stalls)


def _fix_description(cost: Cost, fix: str) -> str:
    """A trial has measured the fix at one learning rate, so name that rate with it."""
    kind = fix.removesuffix(AT_EQUIVALENT_LR)
    description = ROUNDING_NAMES.get(kind, f"the fix {kind}")
    lr = (cost.fixes or {}).get(fix, cost).lr
    if lr is None:
        return description
    return f"{description} with a learning rate of {words.learning_rate(lr)}"


def _learning_rate_remark(name: str, cost: Cost, next_step: NextStep) -> str | None:
    if cost.lr is None or cost.equivalent_lr is None:
        return None
    ratio, lr = cost.equivalent_lr / cost.lr, words.learning_rate(cost.equivalent_lr)
    tried = any(fix.endswith(AT_EQUIVALENT_LR) for fix in cost.fixes or ())
    if next_step in (NextStep.NOTHING, NextStep.WIDER_RANGE) or not acts_as_lower_lr(ratio):
        return None
    if next_step is NextStep.KEEP_BETTER:
        return f"A fix would raise the loss, unless you also lower the learning rate to about {lr}."
    if next_step is NextStep.LONGER_TRIAL:
        return words.learning_rate_advice(name, ratio, cost.equivalent_lr)
    if tried:
        return None
    return f"The fix would train as before at about {lr}; --equivalent-lr tests that rate too."


def _table(trial: Trial) -> Table:
    header = (
        "format, fix",
        "harm",
        "loss vs fp32",
        "90% interval",
        "improvement lost",
        "in proxy runs",
    )
    rows = [
        (
            label,
            cost.harm,
            format_gap(cost.loss_gap),
            format_gap_interval(cost),
            "-" if cost.gain_lost is None else words.harm_percent(cost.gain_lost),
            format_gap(cost.short_gap),
        )
        for label, cost in labelled_costs(trial)
    ]
    return Table(header, rows, text_columns=2)


def _evidence(trial: Trial) -> str:
    """Say which runs the forecast comes from."""
    start, end = trial.held_out_loss[[0, -1]]
    fall = f"the held-out loss fell from {start:.4g} to {end:.4g}"
    steps = f"{words.count(trial.steps, 'step')} with no fp32 master copy"
    if trial.trial_steps == trial.steps:
        return (
            f"This was measured over all {steps}. The interval covers the choice of held-out "
            f"batches, not other seeds. In the fp32 run, {fall}."
        )
    return (
        f"This is a forecast for {steps}, from proxy runs: the same model, trained for up to "
        f"{words.count(trial.trial_steps, 'step')} each ({trial.steps_taken:,} in total). In the "
        f"fp32 proxy run, {fall}."
    )


def show(trial: Trial, out: Console, verbose: bool = False) -> None:
    """Print the result within one screen, or with `verbose` print the table and every note."""
    screen = Screen(out, verbose)
    detailed = len(trial) <= MAX_DETAILED_FORMATS
    for name in trial:
        screen.add_text(_headline(trial, name), f"bold {HARM_COLOURS[_shown_harm(trial, name)]}")
        if detailed:
            add_actions(screen, _actions(trial, name))
    if not detailed:
        harms = {name: cost.harm for name, cost in trial.items()}
        screen.add_text(actions.format_choice(harms), "bold")
    tried_fixes = any(cost.fixes for cost in trial.values())
    if verbose or (detailed and tried_fixes):
        screen.add_table(_table(trial))
    screen.add_blank_line()
    screen.add_text(words.HARM_DEFINITION)
    screen.add_text(_evidence(trial))
    for note in trial.notes:
        screen.add_text(f"Note: {note}", "yellow", optional=True)
    if screen.omitted:
        screen.add_text(f"--verbose shows {words.count(screen.omitted, 'more note')}.", "dim")
    screen.print()


def as_html(trial: Trial) -> str:
    verdicts = [
        html.verdict_box(_shown_harm(trial, name), _headline(trial, name), _actions(trial, name))
        for name in trial
    ]
    return html.notebook_block(
        *verdicts,
        html.html_table(_table(trial)),
        *(html.tag("p", f"Note: {note}", class_="note") for note in trial.notes),
        html.tag("p", words.HARM_DEFINITION, class_="quiet"),
        html.tag("p", _evidence(trial), class_="quiet"),
    )
