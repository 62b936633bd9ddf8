"""The demo's two training runs, the prediction and the trial between them, and what it shows."""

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
from ulpfreeze.report.trial import interval, signed
from ulpfreeze.report.trial import show as show_trial
from ulpfreeze.results.plain import SCHEMA
from ulpfreeze.results.prediction import FormatResult, Prediction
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
    """One run. The same seed gives the same initial weights and the same batches."""

    def __init__(self, steps: int, seed: int) -> None:
        text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
        letters, codes = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
        windows = torch.from_numpy(codes).unfold(0, CONTEXT + 1, 1)
        split = len(windows) * 9 // 10
        self._train, self._held_out = windows[:split], windows[split + CONTEXT :: CONTEXT]
        self._steps, self._order = steps, torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = CharGPT(len(letters), context=CONTEXT)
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
        return self._train[torch.randint(len(self._train), (BATCH,), generator=self._order)]

    def trial(self) -> Trial:
        """In place of `run`, whose batches it uses up."""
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
        f"1. Training a character GPT in fp32 for {steps:,} steps, on Python's own help text.\n"
    )
    reference = Training(steps, seed)
    with record(reference.model, reference.optimizer, ["bf16"], sample=None) as recording:
        fp32_loss = reference.run("Training in fp32")
    prediction = predict(recording)
    if not as_json:  # showing it works out the advice, which takes time
        terminal.show(prediction, out)

    out.print("\n2. Forecasting the loss gap from short runs, which see neither long one.\n")
    tried = Training(steps, seed).trial()
    show_trial(tried, out)

    out.print("\n3. Training it again from the same start, with the weights stored in bf16.\n")
    real = Training(steps, seed)
    real.optimizer = optimizer = LowPrecision(real.optimizer, "bf16", model=real.model)
    bf16_loss = real.run("Training in bf16")

    predicted, measured = prediction["bf16"], optimizer.measured()
    rmse = float(np.sqrt(np.mean((predicted.frozen_share - measured.frozen_share) ** 2)))
    _plot(prediction, measured, plot_path)
    out.print(f"Predicted freeze step: {predicted.freeze_step or 'none'}", style="bold")
    out.print(f"Measured freeze step:  {measured.freeze_step or 'none'}", style="bold")
    out.print(f"The two share curves differ by an RMSE of {rmse:.4f}.")
    cost, gap = tried["bf16"], bf16_loss - fp32_loss
    out.print(f"Forecast loss gap: {signed(cost.loss_gap)} ({interval(cost)})", style="bold")
    out.print(f"Measured loss gap: {signed(gap)}", style="bold")
    out.print(f"Held-out loss: {fp32_loss:.3f} in fp32, {bf16_loss:.3f} in bf16.")
    out.print(f"The plot is in {printable(str(plot_path))}.")
    if as_json:
        figures = {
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
        print(json.dumps(figures))


def _plot(prediction: Prediction, measured: FormatResult, path: Path) -> None:
    figure, (shares, rates) = plot.share_axes(prediction.threshold, with_lr=True)
    plot.draw(shares, measured, "measured in bf16", "C1")
    plot.draw(shares, prediction["bf16"], "predicted from fp32", "C0")
    shares.set_title("A small GPT with its weights stored in bf16")
    if prediction.lr is not None:
        rates.plot(measured.steps, prediction.lr, color="0.3")
    plot.finish(figure, path)
