"""Runs, with the bf16 shares that ml_dtypes gives each step.

`noise_run` feeds real torch optimizers the independent Gaussian gradients that the forecast
assumes. It serves tests of mechanics and of that model's own arithmetic, and says nothing about
accuracy on a real model: test_accuracy.py measures that, on real gradients.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tests.checkpoints.oracle import frozen
from ulpfreeze import Schedule

SCHEDULE = Schedule(1e-3, 400, "cosine", warmup=20, min_lr=2e-5)


def attention_weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "attn.weight": torch.randn(64, 128, generator=generator) * 0.02,
        "emb.weight": torch.randn(64, 64, generator=generator) * 0.02,
        "norm.weight": torch.ones(64),
    }


def adamw(named):
    groups = [
        {
            "params": [(n, p) for n, p in named if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=1.0)


@dataclass
class Run:
    folder: Path
    states: list  # the weights after each step, from 0
    counts: dict  # frozen at each step, from 1, by tensor

    def files(self, part, steps=None):
        paths = sorted((self.folder / part).iterdir(), key=lambda path: int(path.stem[5:]))
        return [path for path in paths if steps is None or int(path.stem[5:]) in steps]

    def share(self, name=None):
        names = [name] if name else self.counts
        return sum(np.array(self.counts[n]) for n in names) / sum(
            self.states[0][n].size for n in names
        )

    def freeze_step(self, name=None):
        return int(np.flatnonzero(self.share(name) < 0.5)[-1]) + 2


def noise_run(folder, schedule=SCHEDULE, *, weights=None, optimizer=adamw, every=40, gradient=None):
    """Saves `state/` and `weights/`. Each group's own lr is its multiple of the schedule."""
    named = [
        (n, torch.nn.Parameter(w.clone())) for n, w in (weights or attention_weights()).items()
    ]
    optimizer = optimizer(named)
    factors = [group["lr"] for group in optimizer.param_groups]
    generator = torch.Generator().manual_seed(1)

    def now():
        return {name: p.detach().numpy().copy() for name, p in named}

    run = Run(Path(folder), [now()], {name: [] for name, _ in named})
    for step in range(1, schedule.steps + 1):
        for group, factor in zip(optimizer.param_groups, factors, strict=True):
            group["lr"] = factor * float(schedule.rates(step))
        for name, p in named:
            drawn = torch.randn(p.shape, generator=generator, dtype=p.dtype)
            p.grad = gradient(name, drawn) if gradient else drawn
        optimizer.step()
        run.states.append(now())
        for name, counts in run.counts.items():
            counts.append(frozen(run.states[-2][name], run.states[-1][name]))
        if step % every == 0:
            saved = {"model": {name: p.detach() for name, p in named}, "step": step}
            for part, more in (("weights", {}), ("state", {"optimizer": optimizer.state_dict()})):
                (run.folder / part).mkdir(parents=True, exist_ok=True)
                torch.save(saved | more, run.folder / part / f"step_{step}.pt")
    return run


def curve_error(prediction, truth, name=None, fmt="bf16", after=0):
    """The RMS difference of the forecast from a share at every step."""
    shares = prediction[fmt].tensors[name] if name else prediction[fmt]
    steps = prediction.forecast_steps
    return float(np.sqrt(np.mean((shares.forecast_share - truth[steps - 1])[steps > after] ** 2)))


def holds(shares, step):
    return shares.freeze_interval[0] <= step <= shares.freeze_interval[1]


def assert_counted(prediction, run):
    result = prediction["bf16"]
    assert result.tensors.keys() == run.counts.keys()
    for name, shares in result.tensors.items():
        truth = np.array(run.counts[name])[result.steps - 1]
        np.testing.assert_allclose(shares.frozen_share * shares.size, truth, atol=1.001)
