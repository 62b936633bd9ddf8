"""The command `run`. Its own text goes to standard error, since standard output is the job's."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ulpfreeze.cli import flags
from ulpfreeze.cli.flags import option
from ulpfreeze.cli.outputs import Outputs, check_target
from ulpfreeze.errors import InputError, printable
from ulpfreeze.support.files import write_atomically

if TYPE_CHECKING:
    from ulpfreeze.watch.reporter import Reporter

# Everything after the command's name belongs to it, with or without `--`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="The training command, unchanged.")
    ],
    fix: Annotated[
        bool, Option("--fix", help="Apply ulpfreeze.fix to every optimizer of 16-bit weights.")
    ] = False,
    stop_after: Annotated[
        int | None, Option(metavar="N", min=1, help="End the job after N steps. 40 are enough.")
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", min=1, help="The run's length, if no trainer shows it.")
    ] = None,
    trial: Annotated[
        bool, Option("--trial", help="Run a trial in place of a Hugging Face Trainer's training.")
    ] = False,
    out: Annotated[Path | None, option("FILE", "Save the result as JSON.")] = None,
    report: Annotated[Path | None, option("FILE", "Save a self-contained HTML report.")] = None,
    fail_on: flags.FailOn = None,
    verbose: flags.Verbose = False,
) -> None:
    """Check or fix any training command, with no change to it.

    It starts the command, watches every torch optimizer in its Python processes, and measures how
    much of their updates gets through.
    """
    from ulpfreeze.watch import launch
    from ulpfreeze.watch.exchange import Settings
    from ulpfreeze.watch.reporter import Reporter

    if trial and (fix or stop_after or steps):
        raise InputError("--trial replaces the training: drop --fix, --stop-after and --steps")
    outputs = Outputs(report=report, fail_on=fail_on, verbose=verbose)
    named = [Path(argument) for argument in command if os.path.isfile(argument)]
    outputs.check(named)
    if out is not None:
        check_target(out, [path.resolve() for path in (*named, report) if path])

    settings = Settings(os.getpid(), fix, trial, stop_after, steps)
    with tempfile.TemporaryDirectory(prefix="ulpfreeze-", ignore_cleanup_errors=True) as name:
        folder = Path(name).absolute()
        settings.write(folder)
        reporter = Reporter(folder, settings, _say)
        code = launch.launch(command, folder, reporter.poll)
        was_stopped = launch.was_stopped(folder)
        code = 0 if was_stopped else code
        try:
            if trial:
                _end_trial(folder, reporter, outputs, out)
            else:
                _end_watching(reporter, outputs, out, is_complete=not (code or was_stopped))
        except Exception as error:
            # The job's own failure comes first, and a fault of ours fails only a gate or a file.
            if not code and (trial or fail_on or out or report):
                raise
            if not isinstance(error, typer.Exit):
                _say(f"no result: {error}")
    raise typer.Exit(launch.exit_by_signal(-code) if code < 0 else code)


def _say(text: str) -> None:
    lines = "\n".join(map(printable, text.splitlines()))
    with contextlib.suppress(OSError):  # the job may have filled the disk, or closed the pipe
        print(f"\nulpfreeze: {lines}", file=sys.stderr, flush=True)


def _end_watching(
    reporter: "Reporter", outputs: Outputs, out: Path | None, is_complete: bool
) -> None:
    from ulpfreeze.report import words
    from ulpfreeze.results.harm import Harm

    results = reporter.results(is_complete)
    if reporter.is_other_rank():
        return
    if not results:
        _say(f"nothing was checked, which is NOT an all-clear: {reporter.why_nothing_was_seen()}.")
        if outputs.fail_on:
            raise typer.Exit(1)
        return
    for steps, prediction in results:
        when = f"{'at the end,' if is_complete else 'stopped'} after {words.count(steps, 'step')}"
        _say(f"{when}:\n{prediction.to_text(outputs.verbose)}")

    # A script may train several times. The files get the worst result.
    order = [Harm.NONE, Harm.MINOR, Harm.UNDETERMINED, Harm.SEVERE]
    predictions = [prediction for _, prediction in results]
    worst = max(predictions, key=lambda each: max(order.index(Harm(r.harm)) for r in each.values()))
    if out is not None:
        worst.save(out)
    if outputs.report is not None:
        worst.report(outputs.report)
    outputs.fail_on_harm(result for each in predictions for result in each.values())


def _end_trial(folder: Path, reporter: "Reporter", outputs: Outputs, out: Path | None) -> None:
    from ulpfreeze.report.page import as_plain_page
    from ulpfreeze.report.trial import as_html
    from ulpfreeze.results.trial import Trial
    from ulpfreeze.watch.exchange import TORCH_IMPORTED, TRIAL, TRIAL_ERROR

    if (folder / TRIAL_ERROR).exists():
        raise InputError((folder / TRIAL_ERROR).read_text())
    if not (folder / TRIAL).exists():
        why = reporter.why_nothing_was_seen()
        if (folder / TORCH_IMPORTED).exists():
            why = "the command never called the train() of a Hugging Face Trainer"
        raise InputError(f"no trial was run: {why}")
    result = Trial.load(folder / TRIAL)
    _say(f"a trial, in place of the training:\n{result.to_text(outputs.verbose)}")
    if out is not None:
        result.save(out)
    if outputs.report is not None:
        write_atomically(outputs.report, as_plain_page("Trial", as_html(result)))
    outputs.fail_on_trial(result)
