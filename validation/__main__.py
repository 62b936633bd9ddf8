"""Run studies, saving each run as it ends and skipping those already saved."""

from __future__ import annotations

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from ulpfreeze.errors import InputError
from validation import studies
from validation.context import Context
from validation.results import RESULTS


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m validation", description=__doc__)
    parser.add_argument(
        "studies",
        nargs="*",
        metavar="STUDY",
        help=f"any of {', '.join(studies.names())} (default: all but the benchmarks)",
    )
    parser.add_argument("--scale", choices=["smoke", "cpu", "full"], default="smoke")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of the data sets")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where results go (default: papers/results; for smoke, a temporary folder)",
    )
    parser.add_argument("--rerun", action="store_true", help="repeat runs that are already saved")
    args = parser.parse_args(argv)
    try:
        _run(args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch sees no CUDA device; use --device cpu")
    chosen = {name: studies.load(name) for name in args.studies or studies.names()}
    with ExitStack() as stack:
        root = args.out or RESULTS
        if args.scale == "smoke" and not args.out:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, study in chosen.items():
            timed = studies.is_benchmark(study)
            if args.studies or not timed:
                folder = root / args.scale / name
                rerun = args.rerun or timed
                study.run(Context(name, args.scale, args.device, args.data, folder, rerun))


if __name__ == "__main__":
    sys.exit(main())
