"""Run studies, saving each run as it ends and skipping those already saved."""

from __future__ import annotations

import argparse
import math
import os
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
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
        benchmarks: dict[str, Job] = {}
        others: dict[str, Job] = {}
        for name in args.studies or (studies.ON_GPU if gpu else studies.names()):
            timed = studies.is_benchmark(studies.load(name))
            if args.studies or gpu or not timed:
                folder, rerun = root / args.scale / name, args.rerun or (timed and not gpu)
                context = Context(
                    name, args.scale, device, args.data, folder, rerun, deadline, args.rehearse
                )
                job = partial(studies.start, context, named=bool(args.studies))
                (benchmarks if timed else others)[name] = job
        # Benchmarks run one at a time, so that nothing else disturbs their timings.
        outcomes = run_jobs(benchmarks, min(workers, 1), deadline)
        outcomes |= run_jobs(others, workers, deadline, threads=1)
        if args.pack:
            _pack(root, args.scale, args.pack)
    for outcome, words in (
        (Outcome.FAILED, "failed"),
        (Outcome.STOPPED, "out of time; run the same command again to resume"),
    ):
        if names := [name for name in outcomes if outcomes[name] == outcome]:
            print(f"{', '.join(names)}: {words}", file=sys.stderr)
    return worst(list(outcomes.values()))


def _pack(root: Path, scale: str, path: Path) -> None:
    with tarfile.open(path, "w:gz") as archive:
        for result in sorted((root / scale).glob("*/*.json")):
            archive.add(result, result.relative_to(root))


if __name__ == "__main__":
    sys.exit(main())
