"""Matplotlib plots of a prediction's frozen share, and of a trial's losses."""

import io
import os
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ulpfreeze.errors import InputError
from ulpfreeze.report.trial import labelled_costs
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.results.trial import Trial, evaluated_real_steps, training_loss_gap
from ulpfreeze.support.files import write_atomically

_MAX_MARKED_POINTS = 60  # a curve with more points gets no markers
_MAX_INSIDE_LEGEND = 6  # a legend with more entries goes beside the axes


class _Figure(Figure):
    """A figure that a notebook can display without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        return _render(self, "png")


def plot(prediction: Prediction, path: str | os.PathLike[str] | None = None) -> Figure:
    steps, lr = prediction.forecast_steps, prediction.forecast_lr
    if lr is None:
        steps, lr = next(iter(prediction.values())).steps, prediction.lr
    has_lr = lr is not None and bool(np.isfinite(lr).any())
    figure, axes = frozen_share_figure(prediction.threshold, has_lr)
    for i, (name, result) in enumerate(prediction.items()):
        draw_frozen_share(axes[0], result, name, f"C{i % 10}", prediction.forecast_steps)
    axes[0].set_title(
        f"Low-precision weights with no fp32 master copy (evidence: {prediction.evidence})"
    )
    if has_lr and steps is not None and lr is not None:
        axes[1].plot(steps, lr, color="0.3")
    return add_legend_and_save(figure, path)


def plot_trial(trial: Trial, path: str | os.PathLike[str] | None = None) -> Figure:
    figure = _Figure(figsize=(10, 4.2), layout="constrained")
    FigureCanvasAgg(figure)
    held_out, training = figure.subplots(1, 2, sharex=True)
    evaluated = evaluated_real_steps(trial)
    held_out.plot(evaluated, trial.held_out_loss, "ko-", markersize=4, label="fp32")
    training.axhline(0, color="k", linewidth=1)
    for label, cost in labelled_costs(trial):
        # A run that diverged has shorter curves.
        losses, gaps = cost.held_out_loss, training_loss_gap(trial, cost)
        (line,) = held_out.plot(evaluated[: len(losses)], losses, "o-", markersize=4, label=label)
        training.plot(trial.real_steps[: len(gaps)], gaps, color=line.get_color(), linewidth=1)
        if cost.loss_gap is not None and cost.loss_gap_interval is not None:
            error_bar = np.abs(np.subtract(cost.loss_gap_interval, cost.loss_gap))[:, None]
            training.errorbar(
                trial.steps, cost.loss_gap, error_bar, fmt="D", color=line.get_color(), capsize=4
            )
    held_out.set(title="Held-out loss of the proxy runs", ylabel="held-out loss")
    training.set(title="Training loss gap, and held-out forecast (◆)", ylabel="loss minus fp32's")
    figure.supxlabel("corresponding step of the real run", fontsize="medium")
    return add_legend_and_save(figure, path)


def frozen_share_figure(threshold: float, with_lr: bool) -> tuple[Figure, list[Axes]]:
    """Make empty axes for the frozen share, and with `with_lr` for the learning rate below it."""
    figure = _Figure(figsize=(8, 5.2 if with_lr else 4.2), layout="constrained")
    FigureCanvasAgg(figure)
    height_ratios = [3, 1] if with_lr else [3]
    figure.subplots(len(height_ratios), sharex=True, height_ratios=height_ratios)
    axes = figure.axes
    axes[0].axhline(threshold, color="0.6", linewidth=0.8, linestyle=":")
    axes[0].set(ylabel="share of weights frozen (update lost)", ylim=(-0.02, 1.02))
    axes[-1].set_xlabel("step")
    if with_lr:
        axes[1].set_ylabel("learning rate")
    return figure, axes


def draw_frozen_share(
    axes: Axes,
    result: FormatResult,
    name: str,
    color: str,
    forecast_steps: np.ndarray | None = None,
) -> None:
    """Draw one format's frozen share, its freeze step and that step's interval."""
    step = result.freeze_step
    label = f"{name}: no freeze" if step is None else f"{name}: freezes at step {step:,}"
    active = slice(None) if result.idle_share is None else result.idle_share < 1
    steps, share = result.steps[active], result.frozen_share[active]
    mark_points = len(steps) <= _MAX_MARKED_POINTS
    if forecast_steps is not None and result.forecast_share is not None:
        axes.plot(forecast_steps, result.forecast_share, color=color, linewidth=1.2, label=label)
        if mark_points:
            axes.plot(steps, share, "o", color=color, markersize=4)
    else:
        marker = "o" if mark_points else ""
        axes.plot(steps, share, color=color, linewidth=1, marker=marker, markersize=4, label=label)
    if result.unchanged_share is not None:
        unchanged_label = f"{name}: unchanged, but update not lost"
        axes.plot(steps, result.unchanged_share[active], ":", color=color, label=unchanged_label)
    if step is not None:
        axes.axvline(step, color=color, linewidth=0.8, linestyle="--")
    if result.freeze_interval is not None:
        axes.axvspan(*result.freeze_interval, color=color, alpha=0.1, linewidth=0)


def add_legend_and_save(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    """Add the legend, and save the figure if there is a `path`."""
    handles, _ = figure.axes[0].get_legend_handles_labels()
    if len(handles) > _MAX_INSIDE_LEGEND:
        figure.legend(loc="outside right upper", fontsize="x-small")
    else:
        figure.axes[0].legend(loc="best")
    if path is not None:
        write_atomically(path, _render(figure, image_format(path)))
    return figure


def image_format(path: str | os.PathLike[str]) -> str:
    """Return the image format that the file name asks for, or raise InputError."""
    extension = Path(path).suffix.lower().lstrip(".")
    if extension not in ("png", "svg", "pdf", "jpg", "jpeg"):
        raise InputError(f"cannot save a plot as {path}: end its name in .png, .svg or .pdf")
    return extension


def _render(figure: Figure, extension: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=extension, dpi=130)
    return image.getvalue()
