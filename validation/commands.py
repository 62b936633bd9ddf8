"""Runs the command line as a user does: today's, or that of an earlier release."""

from __future__ import annotations

import json
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import BytesIO, StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from ulpfreeze.cli import main
from validation.recipes import Recipe

CHECKOUT = Path(__file__).parents[1]
RELEASE = "11a3736"  # the last one whose estimate ignored whether the learning rate suits fp32
ESTIMATED = (
    "harm",
    "gain_lost",
    "gain_lost_interval",
    "loss_gap",
    "loss_gap_interval",
    "delivered_progress",
    "progress_interval",
    "equivalent_lr",
    "equivalent_lr_interval",
    "cause",
)


@contextmanager
def checkout_of(commit: str) -> Iterator[Path]:
    """Yield a folder that holds the package as it was at `commit`."""
    command = ["git", "archive", commit, "ulpfreeze"]
    archive = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    with TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        yield Path(folder)


def printed(*arguments: object, checkout: Path = CHECKOUT) -> str:
    command = ["ulpfreeze", *map(str, arguments)]
    if checkout != CHECKOUT:
        return subprocess.check_output([sys.executable, "-m", *command], cwd=checkout, text=True)
    with mock.patch.object(sys, "argv", command), redirect_stdout(StringIO()) as text:
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise subprocess.CalledProcessError(int(stop.code), command) from None
    return text.getvalue()


def as_json(*arguments: object) -> dict[str, Any]:
    return json.loads(printed(*arguments, "--json"))


def estimate(*arguments: object, checkout: Path = CHECKOUT) -> dict[str, Any]:
    """Return the whole model's figures for bf16. One that a release does not give is None."""
    result = json.loads(printed(*arguments, "--short-json", checkout=checkout))["formats"]["bf16"]
    never_moved = result.get("never_moved_share") or [None]
    return {name: result.get(name) for name in ESTIMATED} | {"never_moved_share": never_moved[-1]}


def recipe_flags(recipe: Recipe) -> list[object]:
    return [
        *("--lr", recipe.lr, "--steps", recipe.steps, "--schedule", recipe.schedule),
        *("--warmup", recipe.warmup, "--min-lr", recipe.min_lr),
        *("--betas", *recipe.optimizer_options["betas"], "--weight-decay", recipe.weight_decay),
    ]
