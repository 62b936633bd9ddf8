import itertools

import torch
from torch import nn

import ulpfreeze

LOSS = nn.functional.mse_loss


def network(dropout=0.0):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 32), nn.LayerNorm(32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4)]
    return nn.Sequential(*layers)


def stream(seed=0, size=16):
    generator = torch.Generator().manual_seed(seed)
    teacher = torch.randn(8, 4, generator=torch.Generator().manual_seed(9))
    while True:
        x = torch.randn(size, 8, generator=generator)
        yield x, (x @ teacher).tanh()


def loss(model, batch):
    return LOSS(model(batch[0]), batch[1])


def task(steps=300, lr=2e-4, **changes):
    return {
        "model": network(),
        "make_optimizer": lambda model: torch.optim.AdamW(model.parameters()),
        "loss": loss,
        "batches": stream(),
        "held_out": list(itertools.islice(stream(1, 128), 4)),
        "schedule": ulpfreeze.Schedule(lr, steps, warmup=steps // 20),
    } | changes


def real_run(arguments, wrap=lambda optimizer: optimizer):
    """Train for the whole run in a plain loop, and return the held-out loss."""
    model, schedule = arguments["model"], arguments["schedule"]
    optimizer = wrap(arguments["make_optimizer"](model))
    for step, batch in zip(range(1, schedule.steps + 1), arguments["batches"], strict=False):
        optimizer.param_groups[0]["lr"] = float(schedule.rates(step))
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return torch.stack([loss(model, batch) for batch in arguments["held_out"]]).mean().item()


def real_gap(fmt, make=task, **options):
    def low_precision(optimizer):
        return ulpfreeze.optim.LowPrecision(optimizer, fmt, **options)

    return real_run(make(), low_precision) - real_run(make())
