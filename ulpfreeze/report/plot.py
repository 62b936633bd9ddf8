"""Figures: a prediction's shares against the step, and a trial's losses."""

import io
import os
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ulpfreeze.errors import InputError
from ulpfreeze.report.trial import costs
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.results.trial import Trial
from ulpfreeze.support.files import write_atomically


class _Figure(Figure):
    """Shows itself in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        return _render(self, "png")


def plot(prediction: Prediction, path: str | os.PathLike[str] | None = None) -> Figure:
    steps, lr = prediction.forecast_steps, prediction.forecast_lr
    if lr is None:
        steps, lr = next(iter(prediction.values())).steps, prediction.lr
    has_lr = lr is not None and bool(np.isfinite(lr).any())
    figure, axes = share_axes(prediction.threshold, has_lr)
    for i, (name, result) in enumerate(prediction.items()):
        draw(axes[0], result, name, f"C{i % 10}", prediction.forecast_steps)
    title = f"Weights stored short, with no master copy (evidence: {prediction.evidence})"
    axes[0].set_title(title)
    if has_lr and steps is not None and lr is not None:
        axes[1].plot(steps, lr, color="0.3")
    return finish(figure, path)


def plot_trial(trial: Trial, path: str | os.PathLike[str] | None = None) -> Figure:
    figure = _Figure(figsize=(10, 4.2), layout="constrained")
    FigureCanvasAgg(figure)
    held_out, training = figure.subplots(1, 2, sharex=True)
    evaluated = np.append(0, trial.real_steps)[trial.evaluated_steps]
    held_out.plot(evaluated, trial.held_out_loss, "ko-", markersize=4, label="fp32")
    training.axhline(0, color="k", linewidth=1)
    for label, cost in costs(trial):  # a run that diverged has shorter curves
        losses, gaps = cost.held_out_loss, cost.training_loss
        (line,) = held_out.plot(evaluated[: len(losses)], losses, "o-", markersize=4, label=label)
        gaps = gaps - trial.training_loss[: len(gaps)]
        training.plot(trial.real_steps[: len(gaps)], gaps, color=line.get_color(), linewidth=1)
        if cost.loss_gap is not None and cost.loss_gap_interval is not None:
            spread = np.abs(np.subtract(cost.loss_gap_interval, cost.loss_gap))[:, None]
            training.errorbar(
                trial.steps, cost.loss_gap, spread, fmt="D", color=line.get_color(), capsize=4
            )
    held_out.set(title="The short runs", ylabel="held-out loss")
    training.set(title="The gap on each batch, and the forecast (◆)", ylabel="loss above fp32's")
    figure.supxlabel("the real run's step that is stood for", fontsize="medium")
    return finish(figure, path)


def share_axes(threshold: float, with_lr: bool) -> tuple[Figure, list[Axes]]:
    figure = _Figure(figsize=(8, 5.2 if with_lr else 4.2), layout="constrained")
    FigureCanvasAgg(figure)
    ratios = [3, 1][: 1 + with_lr]
    figure.subplots(len(ratios), sharex=True, height_ratios=ratios)
    axes = figure.axes
    axes[0].axhline(threshold, color="0.6", linewidth=0.8, linestyle=":")
    axes[0].set(ylabel="frozen share", ylim=(-0.02, 1.02))
    axes[-1].set_xlabel("step")
    if with_lr:
        axes[1].set_ylabel("learning rate")
    return figure, axes


def draw(
    axes: Axes, result: FormatResult, name: str, color: str, forecast: np.ndarray | None = None
) -> None:
    step = result.freeze_step
    label = f"{name}: {'no freeze' if step is None else f'freezes at step {step:,}'}"
    active = slice(None) if result.idle_share is None else result.idle_share < 1
    steps, share = result.steps[active], result.frozen_share[active]
    if forecast is not None and result.forecast_share is not None:
        axes.plot(forecast, result.forecast_share, color=color, linewidth=1.2, label=label)
        if len(steps) <= 60:
            axes.plot(steps, share, "o", color=color, markersize=4)
    else:
        marker = "o" if len(steps) <= 60 else ""
        axes.plot(steps, share, color=color, linewidth=1, marker=marker, markersize=4, label=label)
    if result.unchanged_share is not None:
        unchanged = result.unchanged_share[active]
        axes.plot(steps, unchanged, ":", color=color, label=f"{name}: unchanged, not lost")
    if step is not None:
        axes.axvline(step, color=color, linewidth=0.8, linestyle="--")
    if result.freeze_interval is not None:
        axes.axvspan(*result.freeze_interval, color=color, alpha=0.1, linewidth=0)


def finish(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if len(figure.axes[0].get_legend_handles_labels()[0]) > 6:
        figure.legend(loc="outside right upper", fontsize="x-small")
    else:
        figure.axes[0].legend(loc="best")
    if path is not None:
        write_atomically(path, _render(figure, image_kind(path)))
    return figure


def image_kind(path: str | os.PathLike[str]) -> str:
    kind = Path(path).suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf", "jpg", "jpeg"):
        raise InputError(f"cannot save a plot as {path}: end its name in .png, .svg or .pdf")
    return kind


def _render(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=130)
    return image.getvalue()
