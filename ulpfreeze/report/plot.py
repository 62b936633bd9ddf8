"""The shares against the step, as a figure."""

import io
import os
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ulpfreeze.errors import InputError
from ulpfreeze.results.prediction import FormatResult, Prediction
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
