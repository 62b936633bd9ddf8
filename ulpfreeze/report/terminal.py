"""A prediction as terminal text: one screen, or with `verbose` all of it."""

from rich.console import Console

from ulpfreeze.formats import FORMATS
from ulpfreeze.report import tables, verdict, words
from ulpfreeze.report.screen import COLOURS, Screen, console, draw
from ulpfreeze.report.setup import found, opening
from ulpfreeze.report.tables import DETAILED, WORST, Table, fixes_table, tensor_table
from ulpfreeze.results.prediction import FormatResult, Prediction

_MORE_FORMATS = """
m1 to m23    float32's exponent with that many mantissa bits
eXmY         any other IEEE-style format: 2 to 11 exponent bits, 1 to 52 mantissa bits
F:scaled     with a power-of-two scale for each tensor, as in e4m3:scaled
F:saturate   overflow gives the largest value; F:nan and F:inf choose those instead
F:nosub      without subnormals

A block format's limits are an element's, before its block's scale.
e4m3 overflows to NaN; torch 2.13's cast saturates, as e4m3:saturate does.
nvfp4 has no scale for the tensor; NVIDIA's has one, and nvfp4:scaled is nearest to it.
torch's and ml_dtypes' names are aliases, and case does not matter."""


def show(prediction: Prediction, out: Console, verbose: bool = False) -> None:
    screen, names = Screen(out, verbose), list(prediction)
    few = len(names) <= DETAILED
    screen.say(opening(prediction), "bold green")
    for name in names:
        screen.say(verdict.headline(prediction, name), f"bold {COLOURS[prediction[name].harm]}")
        if few:
            sentence, code = verdict.action(prediction, name)
            screen.say(sentence, "bold")
            screen.code(code)
        if few and verbose:
            _everything(screen, prediction, name)
    if not (few or prediction.master):
        screen.say(verdict.choice({name: prediction[name].harm for name in names}), "bold")
    if prediction.setup:
        screen.say(found(prediction.setup))
    if few and not verbose:
        screen.table(tables.kinds_table(prediction, names))
    screen.gap()
    screen.say(words.modelled(prediction), "dim", optional=not few)
    if len(names) == 1 and not verbose:
        screen.say(verdict.cost(prediction, names[0]))
        if prediction.kind == "audit":
            screen.say(verdict.details(prediction, names[0]), optional=True)
        else:
            screen.say(verdict.culprits(prediction[names[0]]), optional=True)
    for note in prediction.notes:
        screen.say(f"Note: {note}", "yellow", optional=True)
    if verbose:
        screen.say(words.mantissa_sentence(prediction))
        screen.say(words.basis(prediction))
        screen.say(words.left_out_sentence(prediction), "dim")
    else:
        stalls = (s for result in prediction.values() for s in (result.stalls or {}).values())
        for text in dict.fromkeys(stall.description for stall in stalls if stall.stalls):
            screen.say(text, "yellow", optional=True)
        more = f", and {words.count(screen.dropped, 'more note')}" if screen.dropped else ""
        screen.say(f"Evidence: {prediction.evidence}. --verbose shows the details{more}.", "dim")
    screen.print()


def _everything(screen: Screen, prediction: Prediction, name: str) -> None:
    result = prediction[name]
    screen.table(tables.kinds_table(prediction, [name]))
    screen.say(verdict.cost(prediction, name))
    screen.say(verdict.details(prediction, name))
    if len(result.tensors) > 1:
        screen.table(_tensors(prediction, result))
        if (more := len(result.tensors) - WORST) > 0:
            screen.say(f"and {more:,} more; --json, --csv and --report list them all", "dim")
    for stall in (result.stalls or {}).values():
        screen.say(stall.description, "yellow" if stall.stalls else "")
    if result.advice and len(result.advice.fixes) > 1:
        screen.table(fixes_table(result))
    screen.gap()


def _tensors(prediction: Prediction, result: FormatResult) -> Table:
    if prediction.master:
        return tensor_table(prediction, result, tables.COPIED, "tensors")
    if prediction.kind != "audit":
        return tensor_table(prediction, result, tables.NARROW_PREDICTED, "worst tensors")
    table = tensor_table(prediction, result, tables.NARROW_AUDITED, "stillest tensors")
    return table._replace(text_columns=2)


def show_formats() -> None:
    rows = []
    for f in FORMATS.values():
        bits = f"{f.bits:g}", str(f.exponent_bits), str(f.mantissa_bits)
        largest = f"{f.largest:.5g}" if f.largest < 1e5 else f"{f.largest:.2g}"
        rows.append((f.name, f.overflow, *bits, largest, f"{f.smallest:.3g}", str(f.block or "-")))
    header = ("format", "overflow", "bits", "exponent", "mantissa", "largest", "smallest", "block")
    console().print(draw(Table(header, rows, 2)), _MORE_FORMATS, sep="\n")
