"""What the demo prints and draws."""

from __future__ import annotations

from pathlib import Path

from ulpfreeze.demo.run import Comparison
from ulpfreeze.report import plot as plotting
from ulpfreeze.report import terminal
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.support.text import printable


def introduction(steps: int) -> None:
    terminal.console().print(
        f"1. Training a character GPT in fp32 for {steps:,} steps, on Python's own help text.\n"
    )


def prediction(predicted: Prediction) -> None:
    out = terminal.console()
    terminal.show(predicted, out)
    out.print("\n2. Training it again from the same start, with the weights stored in bf16.\n")


def comparison(compared: Comparison, plot_path: Path) -> None:
    out, found = terminal.console(), compared.to_dict()
    for which in ("predicted", "measured"):
        step = found[f"{which}_freeze_step"]
        out.print(f"{which.capitalize() + ' freeze step:':23}{step or 'none'}", style="bold")
    out.print(f"The two share curves differ by an RMSE of {found['rmse']:.4f}.")
    out.print("Held-out loss: {fp32:.3f} in fp32, {bf16:.3f} in bf16.".format(**compared.losses))
    out.print(f"The plot is in {printable(str(plot_path))}.")


def plot(compared: Comparison, path: Path) -> None:
    predicted = compared.prediction
    figure, (shares, rates) = plotting.share_axes(predicted.threshold, with_lr=True)
    plotting.draw(shares, compared.measured, "measured in bf16", "C1")
    plotting.draw(shares, predicted["bf16"], "predicted from fp32", "C0")
    shares.set_title("A small GPT with its weights stored in bf16")
    if predicted.lr is not None:
        rates.plot(compared.measured.steps, predicted.lr, color="0.3")
    plotting.finish(figure, path)
