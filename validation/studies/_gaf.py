"""What GAF's studies of images share: the authors' settings, and their data."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.data import Examples
from validation.recipes import Recipe

# The authors' optimizer and number of micro-batches.
MLP = Recipe(
    model="mlp",
    model_options={"hidden": [256]},
    steps=3000,
    batch=100,
    micro_batches=2,
    matched=True,
    optimizer="sgd",
    optimizer_options={"momentum": 0.9, "nesterov": True},
    lr=0.01,
    eval_every=50,
    eval_size=4000,
)
CNN = replace(MLP, model="cnn", model_options={"channels": 32, "hidden": 256}, eval_every=100)
# From examples/1_cifar_100_train_loop_exposed.py in github.com/Fchaubard/
# gradient_agreement_filtering, except for the number of steps: its default is 20 times this.
RESNET = replace(
    MLP,
    model="resnet18",
    model_options={},
    steps=250_000,
    weight_decay=0.01,
    schedule="plateau",
    eval_every=1000,
    eval_size=10_000,
)


def images(context: Context, mnist: int) -> Examples:
    """CIFAR-100 at full scale, and otherwise that many of MNIST's images."""
    return context.cifar100() if context.scale == "full" else context.mnist(train=mnist)
