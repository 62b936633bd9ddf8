"""A tiny real model for both trainers, and independent measurements to compare with."""

import logging
import warnings
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import ml_dtypes
import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SHARE = "ulpfreeze/bf16/frozen_share"


class Net(torch.nn.Module):
    """Dropout makes the run depend on torch's random state, so that a stray draw would show."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 4)
        )

    def forward(self, x, labels):
        predicted = self.layers(x.to(self.layers[0].weight.dtype))
        return {"loss": torch.nn.functional.mse_loss(predicted.float(), labels.float())}


def examples(n=80):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(n, 8, generator=generator)
    y = x[:, :4].sin() + torch.randn(n, 4, generator=generator)
    return [{"x": a, "labels": b} for a, b in zip(x, y, strict=True)]


def flat(model):
    return torch.cat([p.detach().float().ravel() for p in model.parameters()]).numpy().copy()


def frozen_in_bf16(before, after):
    q = before.astype(ml_dtypes.bfloat16).astype(np.float32)
    return float(np.mean((q + (after - before)).astype(ml_dtypes.bfloat16).astype(np.float32) == q))


def scalars(folder, tag):
    (file,) = folder.rglob("events.out.tfevents.*")
    return {event.step: event.value for event in EventAccumulator(str(file)).Reload().Scalars(tag)}


@contextmanager
def our_warnings():
    """Yield a list that, after the block, holds our warnings and then our "log: " lines."""
    messages, logger, handler = [], logging.getLogger("ulpfreeze"), BufferingHandler(100)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    messages += [str(w.message) for w in caught if str(w.message).startswith("ulpfreeze")]
    messages += [f"log: {record.getMessage()}" for record in handler.buffer]
