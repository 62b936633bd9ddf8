"""A prediction, and the list of formats, as terminal text."""

from rich.console import Console

from ulpfreeze.formats import FORMATS
from ulpfreeze.report import actions, explanations, tables, verdict, words
from ulpfreeze.report.screen import HARM_COLOURS, Screen, console, rich_table
from ulpfreeze.report.tables import MAX_DETAILED_FORMATS, MAX_TENSOR_ROWS, Table
from ulpfreeze.results import findings
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.results.stall import averages_to_fix, other_stalls

_OTHER_FORMATS = """
In a block format, each block of that many values shares one scale, which `bits` includes. Its
largest and smallest values are those of one element, before scaling.

--format also accepts these, where F is any format:
m1 to m23    float32's exponent with that many mantissa bits
eXmY         any other IEEE-style format, with X = 2 to 11 exponent and Y = 1 to 52 mantissa bits
F:scaled     F with a power-of-two scale for each tensor, as in e4m3:scaled
F:saturate   F where overflow gives the largest value; with F:nan or F:inf it gives NaN or infinity
F:nosub      F without subnormal numbers

e4m3 overflows to NaN. The cast in torch 2.13 saturates instead, which is e4m3:saturate.
nvfp4 here has no per-tensor scale. NVIDIA's has one, so nvfp4:scaled is closest to it.
The dtype names of torch and ml_dtypes work too, and case does not matter."""


def show(prediction: Prediction, out: Console, verbose: bool = False) -> None:
    """Print the result within one screen, or with `verbose` print every table and note."""
    screen = Screen(out, verbose)
    names = list(prediction)
    detailed = len(names) <= MAX_DETAILED_FORMATS

    screen.add_text(verdict.master_copy_verdict(prediction), "bold green")
    for name, result in prediction.items():
        colour = HARM_COLOURS[verdict.shown_harm(result.harm, result.stalls)]
        screen.add_text(verdict.headline(prediction, name), f"bold {colour}")
        if detailed:
            add_actions(screen, actions.actions(prediction, name))
            if verbose and not findings.is_unsettled_run(prediction, name):
                _add_format_details(screen, prediction, name)
    if not detailed and not prediction.master:
        harms = {name: result.harm for name, result in prediction.items()}
        screen.add_text(actions.format_choice(harms), "bold")
    if prediction.setup:
        screen.add_text(verdict.setup_summary(prediction.setup))
    # The fixes of moving averages take the table's lines.
    has_averages = any(averages_to_fix(result.stalls) for result in prediction.values())
    is_unsettled = any(findings.is_unsettled_run(prediction, name) for name in names)
    if detailed and not (verbose or has_averages or is_unsettled):
        screen.add_table(tables.kinds_table(prediction, names))
    screen.add_blank_line()

    assumption = words.no_master_assumption(prediction)
    if is_unsettled:
        pass  # there is no harm or freeze step to explain
    elif len(names) == 1 and not verbose:
        for line in explanations.explain_headline(prediction, names[0]):
            screen.add_text(line)
        screen.add_text(assumption, "dim")
        if prediction.kind == "audit":
            for paragraph in explanations.details(prediction, names[0]):
                screen.add_text(paragraph, optional=True)
        else:
            screen.add_text(explanations.badly_frozen_tensors(prediction, names[0]), optional=True)
    else:
        screen.add_text(assumption, "dim", optional=not detailed)
        if not (detailed and verbose):  # otherwise each format's details explain the terms
            for line in explanations.definitions(prediction):
                screen.add_text(line, optional=True)
    for note in prediction.notes:  # a job cannot be repeated just to see its notes
        screen.add_text(f"Note: {note}", "yellow", optional=prediction.kind != "run")

    if verbose:
        screen.add_text(words.mantissa_summary(prediction))
        screen.add_text(words.evidence_in_detail(prediction))
        screen.add_text(words.left_out_tensors(prediction), "dim")
    else:
        for warning in _stall_warnings(prediction, with_averages=not detailed):
            screen.add_text(f"A separate problem: {warning}", "yellow", optional=True)
        screen.add_text(words.evidence(prediction), "dim")
        omitted = f", and {words.count(screen.omitted, 'more note')}" if screen.omitted else ""
        screen.add_text(f"--verbose shows the details{omitted}.", "dim")
    screen.print()


def add_actions(screen: Screen, to_do: list[actions.Action]) -> None:
    for action in to_do:
        screen.add_text(action.instruction, "bold")
        screen.add_code(action.code)
        screen.add_text(action.remarks)


def _stall_warnings(prediction: Prediction, with_averages: bool) -> list[str]:
    """Describe each kind of stall once, and name the other formats that have it."""
    by_kind: dict[str, dict[str, str]] = {}
    for name, result in prediction.items():
        stalls = (result.stalls or {}) if with_averages else other_stalls(result.stalls)
        for kind, stall in stalls.items():
            if stall.stalls:
                by_kind.setdefault(kind, {})[name] = stall.description
    warnings = []
    for descriptions in by_kind.values():
        first = next(iter(descriptions.values()))
        others = [name for name, description in descriptions.items() if description != first]
        warnings.append(f"{first} It also affects {', '.join(others)}." if others else first)
    return warnings


def _add_format_details(screen: Screen, prediction: Prediction, name: str) -> None:
    result = prediction[name]
    screen.add_table(tables.kinds_table(prediction, [name]))
    for line in explanations.explain_headline(prediction, name):
        screen.add_text(line)
    for paragraph in explanations.details(prediction, name):
        screen.add_text(paragraph)
    if len(result.tensors) > 1:
        screen.add_table(tables.narrow_worst_tensors_table(prediction, result))
    unlisted = len(result.tensors) - MAX_TENSOR_ROWS
    if unlisted > 0:
        more = words.count(unlisted, "more tensor")
        screen.add_text(f"... and {more}. --json, --csv and --report list them all.", "dim")
    for stall in other_stalls(result.stalls).values():
        screen.add_text(stall.description, "yellow" if stall.stalls else "")
    if result.advice and len(result.advice.fixes) > 1:
        screen.add_table(tables.fixes_table(result))
    screen.add_blank_line()


def show_formats() -> None:
    """Print the table of storage formats, and the syntax for further ones."""
    header = (
        "format",
        "on overflow",
        "bits",
        "exponent bits",
        "mantissa bits",
        "largest",
        "smallest > 0",
        "block",
    )
    rows = [
        (
            fmt.name,
            fmt.overflow,
            f"{fmt.bits:g}",
            str(fmt.exponent_bits),
            str(fmt.mantissa_bits),
            f"{fmt.largest:.5g}" if fmt.largest < 1e5 else f"{fmt.largest:.2g}",
            f"{fmt.smallest:.3g}",
            str(fmt.block or "-"),
        )
        for fmt in FORMATS.values()
    ]
    console().print(rich_table(Table(header, rows, text_columns=2)), _OTHER_FORMATS, sep="\n")
