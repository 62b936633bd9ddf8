"""The demo's steps: an fp32 run, a prediction and a trial, and then the real bf16 run."""

import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.nn import functional as F

from ulpfreeze.api.predict import predict
from ulpfreeze.api.trial import trial
from ulpfreeze.demo.model import CharGPT
from ulpfreeze.errors import printable
from ulpfreeze.live.recording import record
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.report import plot, screen, terminal
from ulpfreeze.report.trial import format_gap, format_gap_interval
from ulpfreeze.report.trial import show as show_trial
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.results.serialization import SCHEMA
from ulpfreeze.results.trial import Trial
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.support.progress import progress_bar

BATCH, CONTEXT = 16, 32
PEAK_LR, FINAL_LR = 1e-3, 1e-4


def _make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, PEAK_LR, (0.9, 0.95))


class Training:
    """One training run. The same seed gives the same initial weights and the same batches."""

    def __init__(self, steps: int, seed: int) -> None:
        # The training text is Python's own help, which needs no download.
        text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
        alphabet, codes = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
        windows = torch.from_numpy(codes).unfold(0, CONTEXT + 1, 1)
        split = len(windows) * 9 // 10
        self._train, self._held_out = windows[:split], windows[split + CONTEXT :: CONTEXT]
        self._steps, self._batch_generator = steps, torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = CharGPT(len(alphabet), context=CONTEXT)
        self.optimizer = _make_optimizer(self.model)

    def lr(self, step: int) -> float:
        warmup = self._steps // 15
        if step <= warmup:
            return PEAK_LR * step / warmup
        cosine = math.cos(math.pi * (step - warmup) / (self._steps - warmup))
        return FINAL_LR + (PEAK_LR - FINAL_LR) * (1 + cosine) / 2

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def _batch(self) -> torch.Tensor:
        indices = torch.randint(len(self._train), (BATCH,), generator=self._batch_generator)
        return self._train[indices]

    def trial(self) -> Trial:
        """Run a trial instead of `run`. It consumes the batches that `run` would use."""
        steps = range(1, self._steps + 1)
        return trial(
            self.model,
            _make_optimizer,
            lambda _, windows: self.loss(windows),
            (self._batch() for _ in steps),
            self._held_out.chunk(8),
            Schedule.from_points(steps, [self.lr(step) for step in steps]),
        )

    def step(self, step: int) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr(step)
        self.loss(self._batch()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, description: str) -> float:
        """Train, and return the held-out loss."""
        with progress_bar(description, self._steps) as advance:
            for step in range(1, self._steps + 1):
                self.step(step)
                advance(1)
        with torch.no_grad():
            return self.loss(self._held_out).item()


def run_demo(steps: int, seed: int, plot_path: Path, as_json: bool) -> None:
    """Train in fp32, predict, forecast, and only then train with the weights stored in bf16."""
    out = screen.console()
    out.quiet = as_json
    out.print(
        f"1. Training a small GPT in fp32 for {steps:,} steps, to predict what bf16 would do.\n"
    )
    reference = Training(steps, seed)
    with record(reference.model, reference.optimizer, ["bf16"], sample=None) as recording:
        fp32_loss = reference.run("Training in fp32")
    prediction = predict(recording)
    if not as_json:  # printing computes the advice, which takes time
        terminal.show(prediction, out)

    out.print(
        "\n2. Forecasting the cost in loss from short proxy runs alone (`ulpfreeze trial`).\n"
    )
    trial_result = Training(steps, seed).trial()
    show_trial(trial_result, out)

    out.print(
        "\n3. Training again from the same start with bf16 weights, to check both forecasts.\n"
    )
    bf16_run = Training(steps, seed)
    optimizer = LowPrecision(bf16_run.optimizer, "bf16", model=bf16_run.model)
    bf16_run.optimizer = optimizer
    bf16_loss = bf16_run.run("Training in bf16")

    predicted, measured = prediction["bf16"], optimizer.measured()
    rmse = float(np.sqrt(np.mean((predicted.frozen_share - measured.frozen_share) ** 2)))
    _plot(prediction, measured, plot_path)
    out.print(f"Predicted freeze step: {predicted.freeze_step or 'none'}", style="bold")
    out.print(f"Measured freeze step:  {measured.freeze_step or 'none'}", style="bold")
    out.print(
        f"The predicted share of frozen weights is off by {100 * rmse:.2f} percentage points "
        "(RMSE)."
    )
    cost, gap = trial_result["bf16"], bf16_loss - fp32_loss
    forecast = f"{format_gap(cost.loss_gap)} (90% interval: {format_gap_interval(cost)})"
    out.print(f"Forecast loss gap, bf16 minus fp32: {forecast}", style="bold")
    out.print(f"Measured loss gap, bf16 minus fp32: {format_gap(gap)}", style="bold")
    out.print(f"Held-out loss: {fp32_loss:.3f} in fp32, {bf16_loss:.3f} in bf16.")
    out.print(f"Saved the plot as {printable(str(plot_path))}.")
    if as_json:
        summary = {
            "schema": SCHEMA,
            "steps": len(predicted.steps),
            "predicted_freeze_step": predicted.freeze_step,
            "measured_freeze_step": measured.freeze_step,
            "rmse": rmse,
            "validation_loss": {"fp32": fp32_loss, "bf16": bf16_loss},
            "forecast_loss_gap": cost.loss_gap,
            "forecast_loss_gap_interval": cost.loss_gap_interval,
            "measured_loss_gap": gap,
            "predicted_share": predicted.frozen_share.tolist(),
            "measured_share": measured.frozen_share.tolist(),
        }
        print(json.dumps(summary))


def _plot(prediction: Prediction, measured: FormatResult, path: Path) -> None:
    figure, (share_axes, lr_axes) = plot.frozen_share_figure(prediction.threshold, with_lr=True)
    plot.draw_frozen_share(share_axes, measured, "measured in bf16", "C1")
    plot.draw_frozen_share(share_axes, prediction["bf16"], "predicted from fp32", "C0")
    share_axes.set_title("A small GPT with its weights stored in bf16")
    if prediction.lr is not None:
        lr_axes.plot(measured.steps, prediction.lr, color="0.3")
    plot.add_legend_and_save(figure, path)
