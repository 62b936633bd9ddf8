"""The commands."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ulpfreeze
from ulpfreeze.cli import flags
from ulpfreeze.cli.outputs import Outputs
from ulpfreeze.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"ulpfreeze {ulpfreeze.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Predict when weights stored in bf16, fp8 or any short format stop changing."""


@app.command()
def demo(
    as_json: flags.Json = False,
    plot: Annotated[Path, Option(metavar="FILE", help="Where the plot goes.")] = Path(
        "ulpfreeze-demo.png"
    ),
    steps: Annotated[int, Option(metavar="N", min=2, help="The length of each run.")] = 1500,
    seed: Annotated[int, Option(metavar="N", min=0, help="For the weights and the batches.")] = 0,
) -> None:
    """Predict a small GPT's freeze, then measure it in bf16."""
    Outputs(as_json, plot).check([])
    from ulpfreeze.demo import show
    from ulpfreeze.demo.run import compare

    if not as_json:
        show.introduction(steps)
    comparison = compare(steps, seed, (lambda _: None) if as_json else show.prediction)
    show.plot(comparison, plot)
    if as_json:
        print(json.dumps(comparison.to_dict()))
    else:
        show.comparison(comparison, plot)


@app.command()
def formats() -> None:
    """List the storage formats."""
    from ulpfreeze.report.format_list import show_formats

    show_formats()


@app.command()
def predict(
    context: typer.Context,
    paths: flags.Paths,
    formats: flags.Formats = None,
    method: Annotated[str, Option(metavar="M", help="projected or carried.")] = "projected",
    rounding: Annotated[str, Option(metavar="R", help="nearest, stochastic or kahan.")] = "nearest",
    seed: Annotated[int, Option(metavar="N", help="For stochastic rounding.")] = 0,
    threshold: flags.Threshold = 0.5,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    lr: flags.Lr = None,
    steps: flags.Steps = None,
    kind: flags.Kind = None,
    warmup: flags.Warmup = None,
    min_lr: flags.MinLr = None,
    decay_steps: flags.DecaySteps = None,
    lr_file: flags.LrFile = None,
    lr_column: flags.LrColumn = None,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    budget: flags.Budget = None,
    skip_broken: flags.SkipBroken = False,
    device: Annotated[str, Option(metavar="D", help="cpu, cuda or another torch device.")] = "cpu",
    as_json: flags.Json = False,
    plot: flags.Plot = None,
    report: flags.Report = None,
    csv: flags.Csv = None,
    fail_on_freeze: flags.FailOnFreeze = False,
) -> None:
    """Predict the freeze from an fp32 run's files."""
    from ulpfreeze.api.predict import predict_files
    from ulpfreeze.replay.options import Options
    from ulpfreeze.stream.tensor_names import Scope

    job, outputs = context.obj, Outputs(as_json, plot, report, csv, fail_on_freeze)
    if not (job and job.rank):  # only rank 0 writes, perhaps on another machine
        outputs.check([*paths, lr_file])
    schedule = flags.schedule_from(lr, steps, kind, warmup, min_lr, decay_steps, lr_file, lr_column)
    device = job.device(device) if job else device
    options = Options.of(formats or "bf16", method, rounding, threshold, seed, device, budget)
    scope = Scope.of(include, exclude)
    work = predict_files(paths, options, scope, schedule, betas, weight_decay, skip_broken)
    if (prediction := job.divide(work) if job else work.run()) is not None:
        outputs.emit(prediction)


@app.command()
def preflight(
    weights: Annotated[str, Argument(help="A file, a folder or a Hugging Face model id.")],
    formats: flags.Formats = None,
    threshold: flags.Threshold = 0.5,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    lr: flags.Lr = None,
    steps: flags.Steps = None,
    kind: flags.Kind = None,
    warmup: flags.Warmup = None,
    min_lr: flags.MinLr = None,
    decay_steps: flags.DecaySteps = None,
    lr_file: flags.LrFile = None,
    lr_column: flags.LrColumn = None,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    ema_decay: Annotated[float | None, Option(metavar="X", help="Check an EMA too.")] = None,
    from_step: Annotated[
        int, Option(metavar="N", help="The steps of the schedule that the weights have had.")
    ] = 0,
    budget: flags.Budget = None,
    as_json: flags.Json = False,
    plot: flags.Plot = None,
    report: flags.Report = None,
    csv: flags.Csv = None,
    fail_on_freeze: flags.FailOnFreeze = False,
) -> None:
    """Forecast the freeze from weights and a recipe alone."""
    outputs = Outputs(as_json, plot, report, csv, fail_on_freeze)
    outputs.check([Path(weights), lr_file])
    schedule = flags.schedule_from(lr, steps, kind, warmup, min_lr, decay_steps, lr_file, lr_column)
    if schedule is None:
        raise InputError("preflight needs a schedule: give --lr and --steps, or --lr-file")
    prediction = ulpfreeze.preflight(
        weights,
        schedule,
        formats or ["bf16"],
        threshold=threshold,
        include=include,
        exclude=exclude,
        betas=betas,
        weight_decay=weight_decay,
        ema_decay=ema_decay,
        from_step=from_step,
        budget=budget,
    )
    outputs.emit(prediction)


@app.command()
def audit(
    paths: flags.Paths,
    threshold: flags.Threshold = 0.5,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    skip_broken: flags.SkipBroken = False,
    as_json: flags.Json = False,
    plot: flags.Plot = None,
    report: flags.Report = None,
    csv: flags.Csv = None,
    fail_on_freeze: flags.FailOnFreeze = False,
) -> None:
    """Find the tensors that stopped in a low-precision run."""
    outputs = Outputs(as_json, plot, report, csv, fail_on_freeze)
    outputs.check(paths)
    outputs.emit(
        ulpfreeze.audit(
            paths, threshold=threshold, include=include, exclude=exclude, skip_broken=skip_broken
        )
    )
