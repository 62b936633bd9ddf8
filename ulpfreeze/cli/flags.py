"""The flags that commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ulpfreeze.errors import InputError

if TYPE_CHECKING:
    from ulpfreeze.schedules.schedule import Schedule

Paths = Annotated[
    list[Path],
    Argument(
        metavar="PATH...", readable=False, help="A run's folder, its checkpoints, or a trace."
    ),
]
Formats = Annotated[
    list[str] | None,
    Option("--format", "-f", metavar="F", help="A storage format; repeat for more. Default: bf16."),
]
Threshold = Annotated[float, Option(metavar="X", help="The frozen share that counts as a freeze.")]
Include = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Only these tensors; repeatable.")
]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Not these tensors; repeatable.")]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Go on without unreadable checkpoints.")]

Lr = Annotated[float | None, Option(metavar="X", help="The peak learning rate.")]
Steps = Annotated[int | None, Option(metavar="N", help="The run's length in optimizer steps.")]
Kind = Annotated[
    str | None,
    Option(
        "--schedule", metavar="KIND", help="cosine (default), linear, constant, wsd, exponential."
    ),
]
Warmup = Annotated[int | None, Option(metavar="N", help="Steps of linear warm-up.")]
MinLr = Annotated[float | None, Option(metavar="X", help="The final learning rate. Default: 0.")]
DecaySteps = Annotated[int | None, Option(metavar="N", help="wsd's decay. Default: the last 20%.")]
LrFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="The rates as CSV or JSON, in place of --lr and --steps."),
]
LrColumn = Annotated[str | None, Option(metavar="NAME", help="The column of --lr-file to use.")]
Betas = Annotated[tuple[float, float] | None, Option(metavar="B1 B2", help="Adam's betas.")]
WeightDecay = Annotated[float | None, Option(metavar="X", help="Decoupled weight decay.")]
Budget = Annotated[
    str | None,
    Option(metavar="SIZE", help="Also advise the best tensors to keep in fp32 within, say, 200MB."),
]

Json = Annotated[bool, Option("--json", help="Print JSON alone.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Save a plot: .png, .svg or .pdf.")]
Report = Annotated[Path | None, Option(metavar="FILE", help="Save a self-contained HTML page.")]
Csv = Annotated[Path | None, Option(metavar="FILE", help="Save a row for each format and tensor.")]
FailOnFreeze = Annotated[
    bool, Option("--fail-on-freeze", help="Exit 1 if the model, or any of its tensors, freezes.")
]


def schedule_from(
    lr: float | None,
    steps: int | None,
    kind: str | None,
    warmup: int | None,
    min_lr: float | None,
    decay_steps: int | None,
    lr_file: Path | None,
    lr_column: str | None,
) -> Schedule | None:
    from ulpfreeze.schedules.schedule import Schedule

    described = any(flag is not None for flag in (lr, steps, kind, warmup, min_lr, decay_steps))
    if lr_file is not None:
        if described:
            raise InputError(
                "--lr-file holds the whole schedule: drop --lr, --steps and their like"
            )
        return Schedule.from_file(lr_file, column=lr_column)
    if lr_column is not None:
        raise InputError("--lr-column picks a column of --lr-file: give that file too")
    if not described:
        return None
    if lr is None or steps is None:
        raise InputError(
            f"a schedule needs --lr and --steps: add {'--lr' if lr is None else '--steps'}"
        )
    return Schedule(
        lr, steps, kind or "cosine", warmup or 0, min_lr or 0.0, decay_steps=decay_steps
    )
