"""Run studies, saving each run as it ends and skipping those already saved."""

from __future__ import annotations

import argparse
import math
import os
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ulpfreeze.errors import InputError
from validation import studies
from validation.context import SCALES, Context
from validation.jobs import Job, Outcome, run_jobs, worst
from validation.results import RESULTS


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m validation", description=__doc__)
    add = parser.add_argument
    add(
        "studies",
        nargs="*",
        metavar="STUDY",
        help=f"any of {', '.join(studies.names())} (default: those with settings for the scale)",
    )
    add("--scale", choices=SCALES, default="smoke")
    add("--device", choices=["cpu", "cuda"], help="default: cuda at the gpu scale, or else cpu")
    add("--data", type=Path, metavar="DIR", help="the folder of the data sets")
    add("--out", type=Path, metavar="DIR", help="where results go (default: papers/results)")
    add("--rerun", action="store_true", help="repeat runs that are already saved")
    add(
        "--minutes",
        type=float,
        default=math.inf,
        help="after this many minutes, save the runs in progress and stop",
    )
    add("--jobs", type=int, metavar="N", help="runs at a time (default: 1; gpu scale: cores - 2)")
    add("--pack", type=Path, metavar="FILE", help="also put the scale's results in one .tar.gz")
    add("--rehearse", action="store_true", help="try the gpu scale on the CPU, at a tiny size")
    add("--against", nargs="+", default=[], metavar="COMMIT", help="`speed` also times these")
    args = parser.parse_args(argv)
    try:
        return _run(args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return Outcome.BAD_INPUT


def _run(args: argparse.Namespace) -> Outcome:
    deadline, gpu = time.time() + 60 * args.minutes, args.scale == "gpu"
    device = args.device or ("cuda" if gpu and not args.rehearse else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"torch sees no CUDA device: use {'--rehearse' if gpu else '--device cpu'}"
        )
    if not args.minutes > 0 or (args.jobs is not None and args.jobs < 1):
        raise InputError("--minutes and --jobs must be positive")
    if args.rehearse and not gpu:
        raise InputError(
            "--rehearse is for --scale gpu: to try the other scales, use --scale smoke"
        )
    if gpu and not args.rehearse and device != "cuda":
        raise InputError("--scale gpu needs a GPU: add --rehearse to try it on the CPU")
    if args.rehearse and args.out and args.out.resolve() == RESULTS:
        raise InputError("a rehearsal would replace real results: choose another --out")
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"  # for the jobs' processes
    workers = args.jobs or (max(1, (os.cpu_count() or 1) - 2) if gpu else 0)

    with ExitStack() as stack:
        root = args.out or RESULTS
        if (args.scale == "smoke" or args.rehearse) and not args.out:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        benchmarks: list[Context] = []
        others: list[Context] = []
        for name in args.studies or (studies.ON_GPU if gpu else studies.names()):
            timed = studies.is_benchmark(studies.load(name))
            if args.studies or gpu or not timed:
                folder, rerun = root / args.scale / name, args.rerun or (timed and not gpu)
                context = Context(
                    *(name, args.scale, device, args.data, folder, rerun, deadline, args.rehearse),
                    against=tuple(args.against),
                    code=studies.code_digest(name) if gpu else None,
                    refresh=gpu and timed,
                )
                (benchmarks if timed else others).append(context)
        outcomes = _run_in_rounds(benchmarks, others, workers, deadline, bool(args.studies), gpu)
        if args.pack:
            _pack(root, args.scale, args.pack)
    for outcome, words in (
        (Outcome.FAILED, "failed"),
        (Outcome.STOPPED, "out of time; run the same command again to resume"),
    ):
        if names := [name for name in outcomes if outcomes[name] == outcome]:
            print(f"{', '.join(names)}: {words}", file=sys.stderr)
    return worst(list(outcomes.values()))


def _run_in_rounds(
    benchmarks: list[Context],
    others: list[Context],
    workers: int,
    deadline: float,
    named: bool,
    gpu: bool,
) -> dict[str, Outcome]:
    """Run the studies. Time on a GPU is short, so there they take three rounds.

    Those are each study's first result, its other runs, and the runs whose code has changed.
    """
    outcomes = {context.study: Outcome.DONE for context in (*benchmarks, *others)}

    def starts(contexts: Iterable[Context]) -> dict[str, list[Job]]:
        return {c.study: [partial(studies.start, c, named)] for c in contexts}

    def run_round(jobs: dict[str, list[Job]], later: dict[str, list[Job]] | None = None) -> None:
        # Benchmarks run one at a time, so that nothing else disturbs their timings.
        for contexts, count, threads in ((benchmarks, min(workers, 1), None), (others, workers, 1)):
            chosen = {c.study: jobs.get(c.study, []) for c in contexts}
            for name, outcome in run_jobs(chosen, count, deadline, threads, later).items():
                outcomes[name] = worst([outcomes[name], outcome])

    later: dict[str, list[Job]] = defaultdict(list)
    run_round(starts([*benchmarks, *others]), later if gpu else None)
    if gpu:
        run_round(later)
        run_round(starts(replace(c, refresh=True) for c in others if c.has_outdated_runs()))
    return outcomes


def _pack(root: Path, scale: str, path: Path) -> None:
    with tarfile.open(path, "w:gz") as archive:
        for result in sorted((root / scale).glob("*/*.json")):
            archive.add(result, result.relative_to(root))


if __name__ == "__main__":
    sys.exit(main())
