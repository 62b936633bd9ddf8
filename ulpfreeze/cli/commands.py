"""The commands. Each imports its slow modules only when it runs, so that --help is fast."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ulpfreeze
from ulpfreeze.cli import flags, run
from ulpfreeze.cli.flags import option
from ulpfreeze.cli.outputs import Outputs

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(requested: bool) -> None:
    if requested:
        print(f"ulpfreeze {ulpfreeze.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Predict when weights stored in bf16, fp8 or another low-precision format stop changing.

    Without an fp32 master copy, an update is rounded away if it is less than half of the gap
    between the weight and the next representable value. The weight stays frozen for as long as its
    updates are that small.

    Start with `ulpfreeze run --stop-after 40 -- COMMAND` on your training command, or with
    `ulpfreeze demo`.
    """


app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)


@app.command()
def demo(
    as_json: flags.Json = False,
    plot: Annotated[Path, option("FILE", "The file to save the plot in.")] = Path(
        "ulpfreeze-demo.png"
    ),
    steps: Annotated[
        int, Option(metavar="N", min=2, max=10**6, help="The number of training steps in each run.")
    ] = 1500,
    seed: Annotated[
        int, Option(metavar="N", min=0, max=2**63 - 1, help="The seed for the weights and batches.")
    ] = 0,
) -> None:
    """Predict, and then measure, a weight freeze in a small GPT.

    It trains the model in fp32, predicts when bf16 weights would freeze and what that would cost
    in loss, and then trains it in bf16 to measure both.
    """
    Outputs(as_json, plot=plot).check([])
    from ulpfreeze.demo.run import run_demo

    run_demo(steps, seed, plot, as_json)


@app.command()
def formats() -> None:
    """List the number formats that weights can be stored in."""
    from ulpfreeze.report.terminal import show_formats

    show_formats()


@app.command()
@flags.grouped
def predict(
    context: typer.Context,
    paths: flags.Paths,
    *,
    formats: flags.Formats = None,
    method: Annotated[
        str,
        option(
            "M",
            "projected applies each update to the rounded fp32 weights. carried lets "
            "rounding errors add up, and needs the weights at every step.",
        ),
    ] = "projected",
    rounding: Annotated[
        str, option("R", "How updates are rounded: nearest, stochastic or kahan.")
    ] = "nearest",
    seed: Annotated[int, option("N", "The seed for stochastic rounding.")] = 0,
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
    """From an fp32 run, predict what low precision would lose.

    It reports how much of the update would get through if the weights were stored in low
    precision, and from which step they would stop changing. The learning rate flags are needed
    only if the files do not include the schedule.
    """
    from ulpfreeze.api.predict import predict_files
    from ulpfreeze.replay.options import Options
    from ulpfreeze.spec.optimizer import OptimizerSpec
    from ulpfreeze.stream.tensor_names import Scope

    job, threshold = context.obj, selection.threshold
    if job is None or job.rank == 0:  # only rank 0 writes, and it may be on another machine
        outputs.check([*paths, schedule_flags.lr_file])
    schedule = schedule_flags.read()
    device = job.device(device) if job else device
    options = Options.of(
        formats or "bf16", method, rounding, threshold, seed, device, budget, master
    )
    scope = Scope.of(selection.include, selection.exclude)
    work = predict_files(
        paths, options, scope, schedule, OptimizerSpec(betas, weight_decay), skip_broken
    )
    prediction = job.divide(work) if job else work.run()
    if prediction is not None:
        outputs.emit(prediction)


@app.command()
@flags.grouped
def preflight(
    source: Annotated[
        str,
        Argument(
            metavar="CONFIG_OR_WEIGHTS",
            help="A training config (YAML or JSON), or a model's weights: a file, a folder or a "
            "Hugging Face model id.",
        ),
    ],
    *,
    launcher: Annotated[
        str | None,
        option(
            "FILE",
            "The Accelerate or DeepSpeed config that launches the run. Give `none` "
            "for plain python or torchrun.",
        ),
    ] = None,
    weights: Annotated[
        str | None, option("PATH", "Use these weights instead of the config's model.")
    ] = None,
    trainer: Annotated[
        str | None,
        option(
            "NAME",
            "The framework that the config is for: trl, trainer (Hugging Face), "
            "axolotl, llama-factory or torchtune.",
        ),
    ] = None,
    revision: Annotated[
        str | None, option("REV", "The branch, tag or commit of a Hugging Face model.")
    ] = None,
    optimizer: Annotated[
        str | None,
        option("NAME", "The optimizer: adamw (default), sgd, lion, adafactor, muon and others."),
    ] = None,
    adamw_lr: Annotated[
        float | None,
        option("X", "With Muon: the peak learning rate of the tensors that AdamW trains."),
    ] = None,
    grad_norm: Annotated[float | None, option("X", "With SGD: the typical gradient norm.")] = None,
    master: flags.Master = False,
    formats: flags.Formats = None,
    selection: flags.Selection,
    schedule_flags: flags.ScheduleFlags,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    ema_decay: Annotated[
        float | None,
        option("X", "Also check whether an EMA of the weights with this decay would stall."),
    ] = None,
    from_step: Annotated[
        int, option("N", "The step of the schedule at which these weights were saved.")
    ] = 0,
    budget: flags.Budget = None,
    outputs: Outputs,
) -> None:
    """Check before training whether rounding will erase your updates.

    Give a training config, whose settings the flags override. Or give a model's weights with --lr
    and --steps. Nothing is trained. For a script, or another trainer's config, use `ulpfreeze run`.
    """
    from ulpfreeze.setups.config import is_config, refuse_script

    refuse_script(source)
    inputs = [Path(path) for path in (source, launcher, weights) if path]
    outputs.check([*inputs, schedule_flags.lr_file])
    if is_config(source):
        schedule = schedule_flags.overrides()
    else:
        schedule = schedule_flags.required("preflight")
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
    """Find the tensors that stopped changing in a low-precision run.

    It compares each checkpoint with the one before, or a base model with its fine-tuned version.
    """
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
        Path,
        option(
            "FILE",
            "The training data: UTF-8 text, or .jsonl rows with `text` or `messages`. The "
            "last tenth is held out.",
        ),
    ],
    formats: flags.Formats = None,
    fixes: Annotated[
        list[str] | None,
        Option(
            "--fix",
            metavar="FIX",
            help="Also test a fix: stochastic, kahan or fp32-norms. Repeat for more.",
        ),
    ] = None,
    equivalent_lr: Annotated[
        bool,
        Option(
            "--equivalent-lr",
            help="Also test the fix at the learning rate that trains like the unfixed run.",
        ),
    ] = False,
    trial_steps: Annotated[
        int | None,
        option("N", "The length of each proxy run. Default: a sixth of --steps, up to 500."),
    ] = None,
    schedule_flags: flags.ScheduleFlags,
    betas: flags.Betas = None,
    weight_decay: flags.WeightDecay = None,
    batch_size: Annotated[int, option("N", "The number of sequences in a batch.")] = 8,
    context: Annotated[
        int | None, option("N", "The sequence length in tokens. Default: up to 256.")
    ] = None,
    micro_batches: Annotated[int, option("N", "The number of gradient accumulation steps.")] = 1,
    seed: Annotated[
        int, option("N", "The seed for shuffling, dropout and stochastic rounding.")
    ] = 0,
    device: flags.Device = "cpu",
    as_json: flags.Json = False,
    plot: flags.Plot = None,
    fail_on: flags.FailOn = None,
    verbose: flags.Verbose = False,
) -> None:
    """Measure what low-precision weights cost in held-out loss.

    It trains the model for a fraction of --steps on the same batches, in fp32 and in each format.
    From these proxy runs it forecasts the difference in held-out loss for the real run.
    """
    outputs = Outputs(as_json, plot=plot, fail_on=fail_on, verbose=verbose)
    outputs.check([Path(model), text, schedule_flags.lr_file])
    schedule = schedule_flags.required("trial")
    from ulpfreeze.api.trial import trial_of
    from ulpfreeze.formats import get_formats
    from ulpfreeze.spec.optimizer import OptimizerSpec
    from ulpfreeze.trials.causal_lm import Batching, causal_lm_task

    chosen_formats = get_formats(formats or "bf16")
    batching = Batching(batch_size, context, micro_batches)
    task = causal_lm_task(
        model, text, schedule, OptimizerSpec(betas, weight_decay), batching, device
    )
    result = trial_of(task, chosen_formats, fixes or (), trial_steps, seed, equivalent_lr)
    outputs.emit_trial(result)


@app.command()
def export(
    base: Annotated[
        str, Argument(help="The model before fine-tuning: a path or a Hugging Face id.")
    ],
    tuned: Annotated[
        str, Argument(help="The fine-tuned fp32 model, the run's output folder, or a LoRA adapter.")
    ],
    formats: flags.Formats = None,
    rounding: Annotated[
        str, option("R", "The rounding for --out: nearest or stochastic. Both are measured.")
    ] = "nearest",
    out: Annotated[
        Path | None, option("FOLDER", "Write the cast model to this new or empty folder.")
    ] = None,
    seed: Annotated[int, option("N", "The seed for stochastic rounding.")] = 0,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Cast a fine-tuned model, and measure what the cast loses.

    It reports how much of the weight change from BASE to TUNED survives the cast. A LoRA adapter
    is merged first. The model is written only with --out.
    """
    result = ulpfreeze.export(base, tuned, formats or "bf16", rounding, out, seed=seed)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        from ulpfreeze.report import export, screen

        export.show(result, screen.console(), verbose)
