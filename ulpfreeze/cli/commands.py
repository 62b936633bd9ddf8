"""The commands."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ulpfreeze
from ulpfreeze.cli import flags
from ulpfreeze.cli.flags import Outputs, takes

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
    plot: Annotated[Path, takes("FILE", "Where the plot goes.")] = Path("ulpfreeze-demo.png"),
    steps: Annotated[
        int, Option(metavar="N", min=2, max=10**6, help="The length of each run.")
    ] = 1500,
    seed: Annotated[
        int, Option(metavar="N", min=0, max=2**63 - 1, help="For the weights and the batches.")
    ] = 0,
) -> None:
    """Predict a small GPT's freeze and its cost, then measure both in bf16."""
    Outputs(as_json, plot=plot).check([])
    from ulpfreeze.demo.run import run_demo

    run_demo(steps, seed, plot, as_json)


@app.command()
def formats() -> None:
    """List the storage formats."""
    from ulpfreeze.report.terminal import show_formats

    show_formats()


@app.command()
@flags.grouped
def predict(
    context: typer.Context,
    paths: flags.Paths,
    *,
    formats: flags.Formats = None,
    method: Annotated[str, takes("M", "projected or carried.")] = "projected",
    rounding: Annotated[str, takes("R", "nearest, stochastic or kahan.")] = "nearest",
    seed: Annotated[int, takes("N", "For stochastic rounding.")] = 0,
    selection: flags.Selection,
    schedule_flags: flags.ScheduleFlags,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    budget: flags.Budget = None,
    skip_broken: flags.SkipBroken = False,
    device: flags.Device = "cpu",
    master: flags.Master = False,
    outputs: Outputs,
) -> None:
    """Predict the freeze from an fp32 run's files."""
    from ulpfreeze.api.predict import predict_files
    from ulpfreeze.replay.options import Options
    from ulpfreeze.spec.flags import OptimizerFlags
    from ulpfreeze.stream.tensor_names import Scope

    job, threshold = context.obj, selection.threshold
    if not (job and job.rank):  # only rank 0 writes, perhaps on another machine
        outputs.check([*paths, schedule_flags.lr_file])
    schedule = schedule_flags.read()
    device = job.device(device) if job else device
    options = Options.of(
        formats or "bf16", method, rounding, threshold, seed, device, budget, master
    )
    scope = Scope.of(selection.include, selection.exclude)
    work = predict_files(
        paths, options, scope, schedule, OptimizerFlags(betas, weight_decay), skip_broken
    )
    if (prediction := job.divide(work) if job else work.run()) is not None:
        outputs.emit(prediction)


@app.command()
@flags.grouped
def preflight(
    source: Annotated[
        str,
        Argument(
            metavar="CONFIG_OR_WEIGHTS",
            help="A trainer's YAML or JSON; or a file, a folder or a Hugging Face model id.",
        ),
    ],
    *,
    launcher: Annotated[
        str | None, takes("FILE", "The config's Accelerate or DeepSpeed file, or none.")
    ] = None,
    weights: Annotated[str | None, takes("PATH", "In place of the config's model.")] = None,
    trainer: Annotated[
        str | None, takes("NAME", "trl, trainer, axolotl, llama-factory or torchtune.")
    ] = None,
    revision: Annotated[str | None, takes("REV", "Of a model id.")] = None,
    optimizer: Annotated[
        str | None, takes("NAME", "adamw (default), sgd, lion, adafactor, muon and others.")
    ] = None,
    adamw_lr: Annotated[float | None, takes("X", "The peak rate of the AdamW beside Muon.")] = None,
    grad_norm: Annotated[float | None, takes("X", "The gradients' usual norm, for SGD.")] = None,
    master: flags.Master = False,
    formats: flags.Formats = None,
    selection: flags.Selection,
    schedule_flags: flags.ScheduleFlags,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    ema_decay: Annotated[float | None, takes("X", "Check an EMA too.")] = None,
    from_step: Annotated[
        int, takes("N", "The steps of the schedule that the weights have had.")
    ] = 0,
    budget: flags.Budget = None,
    outputs: Outputs,
) -> None:
    """Check a training config, or weights and a recipe, before the run."""
    from ulpfreeze.setups.config import is_config

    named = [Path(path) for path in (source, launcher, weights) if path]
    outputs.check([*named, schedule_flags.lr_file])
    schedule = (
        schedule_flags.overrides() if is_config(source) else schedule_flags.required("preflight")
    )
    prediction = ulpfreeze.preflight(
        source,
        schedule,  # type: ignore[arg-type]
        formats or None,
        **vars(selection),
        betas=betas,
        weight_decay=weight_decay,
        ema_decay=ema_decay,
        from_step=from_step,
        budget=budget,
        optimizer=optimizer,
        adamw_lr=adamw_lr,
        grad_norm=grad_norm,
        master=master,
        revision=revision,
        launcher=launcher,
        model=weights,
        trainer=trainer,
    )
    outputs.emit(prediction)


@app.command()
@flags.grouped
def audit(
    paths: flags.Paths,
    *,
    selection: flags.Selection,
    skip_broken: flags.SkipBroken = False,
    outputs: Outputs,
) -> None:
    """Find the tensors that stopped in a low-precision run."""
    outputs.check(paths)
    outputs.emit(ulpfreeze.audit(paths, **vars(selection), skip_broken=skip_broken))


@app.command()
@flags.grouped
def trial(
    model: Annotated[
        str, Argument(help="A causal language model's folder, or its Hugging Face id.")
    ],
    *,
    text: Annotated[
        Path, takes("FILE", "UTF-8 text, or .jsonl rows of text or messages. Its end is held out.")
    ],
    formats: flags.Formats = None,
    fixes: Annotated[
        list[str] | None,
        Option("--fix", metavar="FIX", help="Try stochastic, kahan or fp32-norms too; repeatable."),
    ] = None,
    trial_steps: Annotated[
        int | None, takes("N", "Of each short run. Default: a sixth of --steps, up to 500.")
    ] = None,
    schedule_flags: flags.ScheduleFlags,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    batch_size: Annotated[int, takes("N", "Windows of text in a batch.")] = 8,
    context: Annotated[int | None, takes("N", "Tokens in a window. Default: up to 256.")] = None,
    micro_batches: Annotated[int, takes("N", "Batches in a step.")] = 1,
    seed: Annotated[int, takes("N", "For shuffling, dropout and stochastic rounding.")] = 0,
    device: flags.Device = "cpu",
    as_json: flags.Json = False,
    plot: flags.Plot = None,
    fail_on: flags.FailOn = None,
    verbose: flags.Verbose = False,
) -> None:
    """Forecast the loss that short weights cost, from short paired runs."""
    outputs = Outputs(as_json, plot=plot, fail_on=fail_on, verbose=verbose)
    outputs.check([Path(model), text, schedule_flags.lr_file])
    schedule = schedule_flags.required("trial")
    from ulpfreeze.api.trial import trial_of
    from ulpfreeze.formats import get_formats
    from ulpfreeze.spec.flags import OptimizerFlags
    from ulpfreeze.trials.causal_lm import Batching, causal_lm_task

    chosen, batching = get_formats(formats or "bf16"), Batching(batch_size, context, micro_batches)
    task = causal_lm_task(
        model, text, schedule, OptimizerFlags(betas, weight_decay), batching, device
    )
    outputs.emit_trial(trial_of(task, chosen, fixes or (), trial_steps, seed))


@app.command()
def export(
    base: Annotated[str, Argument(help="The model that was tuned: a path or a Hugging Face id.")],
    tuned: Annotated[str, Argument(help="The fp32 result, a run's folder, or a LoRA adapter.")],
    formats: flags.Formats = None,
    rounding: Annotated[str, takes("R", "nearest or stochastic: the one to write.")] = "nearest",
    out: Annotated[Path | None, takes("FOLDER", "Write the model here, in a new folder.")] = None,
    seed: Annotated[int, takes("N", "For stochastic rounding.")] = 0,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Measure what a cast or a merge loses of a fine-tuning, and write the model."""
    result = ulpfreeze.export(base, tuned, formats or "bf16", rounding, out, seed=seed)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        from ulpfreeze.report import export, screen

        export.show(result, screen.console(), verbose)
