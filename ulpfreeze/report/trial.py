"""A trial's result in words: for the terminal, and for a notebook."""

from collections.abc import Iterator

from rich.console import Console

from ulpfreeze.advice import snippets
from ulpfreeze.report import html, words
from ulpfreeze.report.screen import COLOURS, Screen
from ulpfreeze.report.tables import DETAILED, Table
from ulpfreeze.report.verdict import HARMS, Action, choice, code_for_trainer, other_classes
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.trial import Cost, Trial

_FIXES = {"stochastic": "stochastic rounding", "kahan": "Kahan summation"}


def signed(value: float | None) -> str:
    return "-" if value is None else f"{value:+.3f}" if abs(value) >= 0.01 else f"{value:+.4f}"


def interval(cost: Cost) -> str:
    return " to ".join(map(signed, cost.loss_gap_interval or (None,)))


def headline(name: str, cost: Cost) -> str:
    start = f"{name}: {HARMS[Harm(cost.harm)]}"
    if cost.gain_lost is None:
        return f"{start}; its loss was not finite, so there is no forecast."
    gap = f"held-out loss {signed(cost.loss_gap)} ({interval(cost)})"
    return f"{start}; {gap}; {words.lost(cost.gain_lost)} of the gain lost."


def action(trial: Trial, name: str) -> Action:
    cost = trial[name]
    others = other_classes(cost.harm, cost.gain_lost_interval) if cost.gain_lost_interval else ""
    doubt = f" The harm may be {others}: a longer trial would narrow it." if others else ""
    if cost.harm == Harm.NONE:
        return Action(f"Nothing to change.{doubt}")
    if cost.gain_lost is None:
        return Action("To do: use a format with a wider range, or one with a scale.")
    if cost.harm == Harm.UNDETERMINED:
        return Action("To do: run a longer trial, or keep fp32 master weights to be safe.")
    if not cost.fixes:
        test = 'To test it first, add --fix stochastic (fixes=["stochastic"] in Python).'
        return Action(
            f"To do: use stochastic rounding. {test}{doubt}", _code(trial, name, "stochastic")
        )
    enough = [fix for fix, left in cost.fixes.items() if left.harm == Harm.NONE]
    if not enough:
        return Action(
            "To do: keep fp32 master weights, since no fix that was tried surely suffices."
        )
    description = _FIXES.get(enough[0], f"the fix {enough[0]}")
    return Action(f"To do: use {description}, which left no harm.", _code(trial, name, enough[0]))


def _code(trial: Trial, name: str, fix: str) -> str:
    if fix not in _FIXES:
        return ""
    if trial.is_adamw and name in ("bf16", "fp16"):
        code = snippets.adamw(fix)
    else:
        code = snippets.rounded(name, fix)
    return code_for_trainer(code, trial.trainer, formats=len(trial))


def costs(trial: Trial) -> Iterator[tuple[str, Cost]]:
    """Each format, and after it each of its fixes."""
    for name, cost in trial.items():
        yield name, cost
        yield from ((f"{name}, {fix}", left) for fix, left in (cost.fixes or {}).items())


def _table(trial: Trial) -> Table:
    rows = [
        (
            label,
            cost.harm,
            signed(cost.loss_gap),
            interval(cost),
            "-" if cost.gain_lost is None else words.lost(cost.gain_lost),
            signed(cost.short_gap),
        )
        for label, cost in costs(trial)
    ]
    header = ("weights", "harm", "loss gap", "90% interval", "gain lost", "in the short runs")
    return Table(header, rows, text_columns=2)


def _basis(trial: Trial) -> str:
    start, end = trial.held_out_loss[[0, -1]]
    return (
        f"A forecast for {words.count(trial.steps, 'step')} with no fp32 master copy, from runs of "
        f"{trial.trial_steps:,} ({trial.steps_taken:,} in all). In fp32, the held-out loss fell "
        f"from {start:.4g} to {end:.4g}."
    )


def show(trial: Trial, out: Console, verbose: bool = False) -> None:
    screen, few = Screen(out, verbose), len(trial) <= DETAILED
    for name, cost in trial.items():
        screen.say(headline(name, cost), f"bold {COLOURS[cost.harm]}")
        if few:
            sentence, code = action(trial, name)
            screen.say(sentence, "bold")
            screen.code(code)
    if not few:
        screen.say(choice({name: cost.harm for name, cost in trial.items()}), "bold")
    if verbose or (few and any(cost.fixes for cost in trial.values())):
        screen.table(_table(trial))
    screen.gap()
    screen.say(_basis(trial))
    for note in trial.notes:
        screen.say(f"Note: {note}", "yellow", optional=True)
    if screen.dropped:
        screen.say(f"--verbose shows {words.count(screen.dropped, 'more note')}.", "dim")
    screen.print()


def as_html(trial: Trial) -> str:
    return html.for_notebook(
        *(html.verdict_box(c.harm, headline(n, c), action(trial, n)) for n, c in trial.items()),
        html.html_table(_table(trial)),
        *(html.tag("p", f"Note: {note}", class_="note") for note in trial.notes),
        html.tag("p", _basis(trial), class_="quiet"),
    )
