"""A tiny real training run, and a random walk."""

import numpy as np
import torch
from torch import nn


def decaying_walk(steps=30, size=2000, seed=0):
    """Return a random walk of weights whose updates shrink until bf16 loses most of them."""
    rng = np.random.default_rng(seed)
    updates = rng.normal(size=(steps, size)) * np.geomspace(1e-3, 1e-6, steps)[:, None]
    return np.cumsum([rng.normal(0, 0.02, size), *updates], axis=0).astype(np.float32)


def network(seed=0, width=64):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(45, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 40)
        )


def backward(model, step):
    dtype = next(model.parameters()).dtype
    x = torch.randn(8, 45, generator=torch.Generator().manual_seed(step)).to(dtype)
    loss = (model(x) - x[:, :40]).float().square().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps):
    """Take the numbered steps. Return the weights before the first and after each."""
    states = [weights(model)]
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
        states.append(weights(model))
    return states


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
