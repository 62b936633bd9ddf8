"""Results for the report tests: real replays of small arrays, and synthetic ones of any size."""

import numpy as np
import torch

import ulpfreeze
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import Advice, Fix, FormatResult, Prediction, Shares
from ulpfreeze.results.stall import Stall

HOSTILE = [
    "</script><script>window.broken=1</script>",
    '<img src="missing.png" onerror="window.broken=1">',
    "<!--<script>",
    "=1+1",
    "+1",
    "-1",
    "@SUM(A1)",
    " =2",
    "'quoted",
    'a,"b"',
    "$script ${data} $x$ &amp;",
    "line\nbreak\x1b[31m\u202e\ud800",
    "\t=3",
    "重み.é",
]


def replayed(names=("small", "large"), formats=("bf16", "fp16"), steps=40, **options):
    """Replay shrinking updates. Tensor i starts near 4**i / 64, so later tensors freeze first."""
    rng = np.random.default_rng(0)
    state = {
        name: (rng.uniform(1, 2, 16 * (i + 1)) * 4.0 ** (i % 4) / 64).astype(np.float32)
        for i, name in enumerate(names)
    }
    states = [state]
    for size in np.geomspace(1e-2, 2e-5, steps):
        state = {k: (w + rng.normal(0, size, w.shape)).astype(np.float32) for k, w in state.items()}
        states.append(state)
    return ulpfreeze.predict(states, list(formats), **options)


def shares_of(steps, share, size=1024):
    return Shares(
        size=size,
        freeze_step=freeze.freeze_step(steps, share, 0.5),
        freeze_interval=freeze.freeze_interval(steps, share - 0.02, share + 0.02, 0.5),
        moving_window=freeze.Curves.single(steps, 0.5).windows(share[None])[0],
        delivered_progress=float(1 - share.mean()),
        frozen_share=share,
    )


def built(steps, tensors, formats, curves=40):
    """Build a result with noisy, rising shares. Tensors share a pool of curves to save memory."""
    rng, at = np.random.default_rng(0), np.arange(1, steps + 1)
    pool = [
        shares_of(at, np.clip(0.5 + 0.47 * np.tanh(5 * (at / steps - middle)) + noise, 0, 1))
        for middle in np.linspace(-0.2, 1.4, curves)
        for noise in [rng.normal(0, 0.015, steps)]
    ]
    modules = ("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj", "input_norm")
    names = [f"model.layers.{i // 5}.{modules[i % 5]}.weight" for i in range(tensors)]
    results = {}
    for f in range(formats):
        middle = (f + 1) * curves // (formats + 1)
        is_norm = np.arange(tensors) % 5 == 4  # these freeze earlier
        picks = middle + rng.integers(-2, 3, tensors) - np.where(is_norm, curves // 4, 0)
        shares = {n: pool[i] for n, i in zip(names, np.clip(picks, 0, curves - 1), strict=True)}
        results[f"m{f + 1}"] = FormatResult(**vars(pool[middle]), steps=at, tensors=shares)
    mantissas = [result.freeze_step for result in results.values()] + [None] * (23 - formats)
    return Prediction(
        evidence="every-step",
        method="projected",
        threshold=0.5,
        parameters=1024 * tensors,
        formats=results,
        shortest_mantissa=mantissas.index(None) + 1,
        mantissa_freeze_steps=mantissas,
        lr=3e-4 * np.minimum(at / (0.05 * steps), np.cos(at / steps * np.pi / 2) ** 2),
    )


def hostile():
    """Build a result with markup and control characters in every field that holds users' text."""
    prediction = replayed(HOSTILE)
    prediction.notes = [f"read from {name}" for name in HOSTILE]
    prediction.left_out = {f"{name}.tied": f"tied to {name}" for name in HOSTILE}
    for result in prediction.values():
        fix = Fix(
            kind="keep",
            description=HOSTILE[1],
            bytes_per_parameter=2.5,
            delivered_progress=0.9,
            worst_tensor_progress=0.8,
            suffices=True,
            code=f"</pre>{HOSTILE[0]}\nsecond line",
        )
        result.advice = Advice(recommended="keep", fixes=[fix])
        result.stalls = {"decay": Stall(stalls=True, share=1.0, description=HOSTILE[0])}
    return prediction


def trained(folder, dtype=torch.float32, checkpoint_steps=(10, 20, 30)):
    """Train a linear layer and a norm, and write checkpoints with Adam's state to `folder`."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)).to(dtype)
    optimizer = torch.optim.AdamW(model.named_parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    for step in range(1, max(checkpoint_steps) + 1):
        optimizer.zero_grad()
        (model(torch.randn(8, 16).to(dtype)) - torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if step in checkpoint_steps:
            objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            saved = {key: value.state_dict() for key, value in objects.items()}
            torch.save({**saved, "step": step}, folder / f"step-{step}.pt")
    return folder


KINDS = {
    "one step": lambda _: replayed(["w"], ["bf16"], steps=1),
    "stochastic": lambda _: replayed(rounding="stochastic"),
    "checkpoints": lambda folder: ulpfreeze.predict(trained(folder), ["bf16", "fp16"]),
    "preflight": lambda folder: ulpfreeze.preflight(
        trained(folder) / "step-30.pt", ulpfreeze.Schedule(2e-3, 5000, warmup=100)
    ),
    "audit": lambda folder: ulpfreeze.audit(trained(folder, torch.bfloat16)),
    "audit of one checkpoint": lambda folder: ulpfreeze.audit(
        trained(folder, torch.bfloat16, checkpoint_steps=[10])
    ),
}
